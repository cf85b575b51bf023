"""The partitions: first-in first-out rings of records in one shared array."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.records import BIRTH, IDS, LENGTH, Layout, steps_counted
from sb3_mrm.buffers.sampling import sum_tree
from sb3_mrm.buffers.sampling.sum_tree import Forest, set_leaf
from sb3_mrm.buffers.storage.pool import PoolArrays, release
from sb3_mrm.jit import copy_bytes, kernel
from sb3_mrm.rules import Partitions

RING = np.dtype(
    [
        (name, np.int64)
        for name in (
            "start",  # Its first slot in the shared array.
            "room",  # Slots.
            "front",  # The place of its oldest record, counted from start.
            "count",  # Records.
            "oldest",  # The serial number of its oldest record. Serial numbers are never reused.
            "steps",  # Stored steps; equal to count unless records are sequences.
            "capacity",  # In steps.
            "root",
            "first_leaf",
            "incoming",
            "arrivals",
            "recent",  # Its share of the latest arrivals, as a count.
            "sampled",
            "births",  # Summed over its records.
        )
    ]
    + [("recency", np.float64)]  # Summed over its records.
)
ADDED, ARRIVED, STORED = range(3)
_SAVED_COLUMNS = ("room", "front", "count", "oldest", "capacity", "arrivals", "sampled", "births", "recency")
_FIRST_SLOTS = 1 << 14


class QueueArrays(NamedTuple):
    rings: np.ndarray
    records: np.ndarray
    # By place in the ring. The sums are of priority ** alpha times recency. The maxima are of
    # priority ** alpha where an error was measured, so new rows cannot inherit from each other.
    forest: Forest
    new_leaf: np.ndarray  # One value: a new row's priority ** alpha, or 0 for its partition's largest.
    quotas: np.ndarray
    recent_labels: np.ndarray  # A ring, as long as the memory of a uniform buffer of this size.
    totals: np.ndarray  # Steps ADDED, records ARRIVED, steps STORED.
    capacity: int
    shares_space: bool
    follows_stream: bool
    has_trees: bool
    recency: float  # The exponent of a row's arrival time.


class Queues:
    def __init__(
        self, layout: Layout, capacity: int, partitions: Partitions, prioritized: bool, recency: float
    ) -> None:
        quotas, capacities = partitions.quotas, partitions.capacities
        rings = np.zeros(len(quotas), RING)
        if capacities is None:
            rings["capacity"] = capacity
        else:
            edges = np.rint(np.cumsum(capacities) * capacity)
            rings["capacity"] = np.maximum(np.diff(edges, prepend=0), 1)
        self._layout = layout
        self.arrays = QueueArrays(
            rings,
            np.zeros((0, layout.words), np.int32),
            sum_tree.allocate(np.zeros(0, np.int64))[0],
            np.zeros(1),
            np.array(quotas),
            np.zeros(max(capacity // layout.stride, 1), np.uint16),
            np.zeros(3, np.int64),
            capacity,
            capacities is None,
            partitions.follows_stream,
            prioritized or recency > 0,
            recency,
        )

    def places(self, partition: int) -> np.ndarray:
        """Where a partition's records lie in its ring, oldest first."""
        ring = self.arrays.rings[partition]
        return np.concatenate(_filled_slices(np.arange(ring["room"]), ring))

    def leaves(self, partition: int) -> np.ndarray:
        """A partition's priorities raised to alpha, oldest first."""
        if not self.arrays.has_trees:
            return np.ones(self.arrays.rings[partition]["count"])
        return self._leaves(partition)[0] / self._recencies(partition)

    def forget_priorities(self) -> None:
        """Give every row the priority of a new one."""
        partitions = range(len(self.arrays.rings))
        leaves = (np.outer([self.arrays.new_leaf[0], 0], self._recencies(each)) for each in partitions)
        self._lay_out(self.arrays.rings.copy(), map(self._records, partitions), leaves)

    def _recencies(self, partition: int) -> np.ndarray:
        now = self.arrays.totals[ADDED]
        return (now - ((now - self._records(partition)[:, BIRTH]) & 0xFFFFFFFF)) ** self.arrays.recency

    def _leaves(self, partition: int) -> np.ndarray:
        """A row of a partition's leaves in the sums, and one of those in the maxima."""
        ring = self.arrays.rings[partition]
        start = ring["root"] + ring["first_leaf"]
        trees = self.arrays.forest.sums, self.arrays.forest.maxima
        return np.stack([np.concatenate(_filled_slices(tree[start:], ring)) for tree in trees])

    def _records(self, partition: int) -> np.ndarray:
        ring = self.arrays.rings[partition]
        return np.concatenate(_filled_slices(self.arrays.records[ring["start"] :], ring))

    def stats(self) -> list[dict[str, float]]:
        columns = self.arrays.rings[["steps", "capacity", "arrivals", "sampled", "count", "births"]].tolist()
        all_sampled, now = int(self.arrays.rings["sampled"].sum()), self.arrays.totals.item(ADDED)
        return [
            {
                "stored": steps,
                "capacity": capacity,
                "arrivals": arrivals,
                "quota": quota,
                "sampled": sampled,
                "sampled_share": sampled / max(all_sampled, 1),
                "age": now - births / count if count else 0.0,
            }
            for (steps, capacity, arrivals, sampled, count, births), quota in zip(
                columns, self.arrays.quotas.tolist(), strict=True
            )
        ]

    def make_room(self) -> None:
        """Lay the rings out again, each with slack in proportion to what it holds."""
        rings = self.arrays.rings.copy()
        spread = max(rings["count"].sum() // 8, _FIRST_SLOTS // self._layout.stride) // len(rings)
        rings["room"] = np.minimum(
            rings["count"] * 5 // 4 + rings["incoming"] + spread + 1, rings["capacity"]
        )
        rings["front"] = 0
        self._lay_out(rings, *self._contents())

    def _contents(self) -> tuple[Iterator[np.ndarray], Iterator[np.ndarray]]:
        """Each partition's records and, where there are priorities, its leaves, copied one at a time."""
        partitions = range(len(self.arrays.rings))
        return map(self._records, partitions), map(self._leaves, partitions if self.arrays.has_trees else ())

    def _lay_out(
        self, rings: np.ndarray, records: Iterable[np.ndarray], leaves: Iterable[np.ndarray]
    ) -> None:
        rooms = rings["room"].copy()
        rings["start"] = np.cumsum(rooms) - rooms
        table, forest = np.zeros((rooms.sum(), self._layout.words), np.int32), self.arrays.forest
        for ring, rows in zip(rings, records, strict=True):
            _fill_ring(table[ring["start"] :], ring, rows)
        if self.arrays.has_trees:
            forest, roots, first_leaves = sum_tree.allocate(rooms)
            rings["root"], rings["first_leaf"] = roots, first_leaves
            for ring, values in zip(rings, leaves, strict=True):
                for tree, row in zip(forest[:2], values, strict=True):
                    _fill_ring(tree[ring["root"] + ring["first_leaf"] :], ring, row)
            sum_tree.rebuild(forest, roots, first_leaves, rooms)
        self.arrays = self.arrays._replace(rings=rings, records=table, forest=forest)

    def state(self) -> dict[str, Any]:
        records, leaves = self._contents()
        arrays = self.arrays
        return {
            **{name: arrays.rings[name].copy() for name in _SAVED_COLUMNS},
            "records": list(records),
            "leaves": list(leaves),
            "quotas": arrays.quotas,
            "recent_labels": arrays.recent_labels[: arrays.totals[ARRIVED]],
            "added": int(arrays.totals[ADDED]),
        }

    def restore(self, state: dict[str, Any]) -> np.ndarray:
        """Refill empty queues. Returns the pool rows that they refer to, once per reference."""
        layout, arrays, rings = self._layout, self.arrays, self.arrays.rings
        for name in _SAVED_COLUMNS:
            rings[name] = state[name]
        records, leaves, recent = state["records"], state["leaves"], state["recent_labels"]
        lengths = np.concatenate([rows[:, LENGTH] for rows in records])
        if not (
            [len(rows) for rows in records] == rings["count"].tolist()
            and ((rings["count"] <= rings["room"]) & (rings["room"] <= rings["capacity"])).all()
            and ((rings["front"] >= 0) & (rings["front"] < np.maximum(rings["room"], 1))).all()
            and np.allclose(state["quotas"], arrays.quotas, atol=0)
            and ((lengths >= 1) & (lengths <= layout.span)).all()
            and all(((values[0] > 0) & np.isfinite(values)).all() for values in leaves)
        ):
            raise ValueError("the partitions contradict their own counts")
        rings["steps"] = [np.minimum(rows[:, LENGTH], layout.stride).sum() for rows in records]
        rings["recent"] = np.bincount(recent, minlength=len(rings))
        arrays.quotas[:] = state["quotas"]
        arrays.recent_labels[: len(recent)] = recent
        arrays.totals[:] = state["added"], rings["arrivals"].sum(), rings["steps"].sum()
        self._lay_out(rings, records, leaves)
        return np.concatenate([rows[:, IDS : IDS + layout.id_count] for rows in records]).ravel()


def _filled_slices(slots: np.ndarray, ring: np.void) -> tuple[np.ndarray, np.ndarray]:
    """A ring's filled slots before and after it wraps. ``slots`` begins at the ring's start."""
    before_wrap = slots[ring["front"] : ring["room"]][: ring["count"]]
    return before_wrap, slots[: ring["count"] - len(before_wrap)]


def _fill_ring(slots: np.ndarray, ring: np.void, values: np.ndarray) -> None:
    before_wrap, after_wrap = _filled_slices(slots, ring)
    before_wrap[...], after_wrap[...] = np.split(values, [len(before_wrap)])


@kernel
def place_of(ring: Any, rank: int) -> int:
    """Where the ring's ``rank``-th oldest record lies."""
    place = ring.front + rank
    return place - ring.room if place >= ring.room else place


@kernel
def birth_of(queues: QueueArrays, slot: int) -> int:
    """The steps that had been added when a record arrived. The record holds only the low 32 bits."""
    now = queues.totals[ADDED]
    return now - ((now - queues.records[slot, BIRTH]) & 0xFFFFFFFF)


@kernel
def recency_of(queues: QueueArrays, slot: int) -> float:
    """A power of the arrival time never needs updating, and prefers the same share of any length of run."""
    return float(birth_of(queues, slot)) ** queues.recency if queues.recency else 1.0


@kernel
def has_room(queues: QueueArrays, positions: np.ndarray) -> bool:
    """Whether these arrivals fit. If not, ``incoming`` tells ``make_room`` how many each ring gets."""
    for position in positions:
        queues.rings[position].incoming = 0
    fits = True
    for position in positions:
        ring = queues.rings[position]
        ring.incoming += 1
        fits &= min(ring.count + ring.incoming, ring.capacity) <= ring.room
    return fits


@kernel
def _evict_oldest(queues: QueueArrays, layout: Layout, pool: PoolArrays, partition: int) -> None:
    ring = queues.rings[partition]
    record = queues.records[ring.start + ring.front]
    for column in range(layout.id_count):
        release(pool, record[IDS + column])
    if queues.has_trees:
        set_leaf(queues.forest, ring.root, ring.first_leaf, ring.front, 0.0)
    steps = steps_counted(layout, record)
    queues.totals[STORED] -= steps
    ring.steps -= steps
    ring.births -= birth_of(queues, ring.start + ring.front)
    ring.recency = ring.recency - recency_of(queues, ring.start + ring.front) if ring.count > 1 else 0.0
    ring.front = place_of(ring, np.int64(1))
    ring.count -= 1
    ring.oldest += 1


@kernel
def _excess(queues: QueueArrays, partition: int, steps: int) -> float:
    """How far over its quota's share a partition would be with ``steps`` more."""
    at = np.uintp(partition)
    held = queues.rings[at].steps
    return held + steps - queues.quotas[at] * queues.capacity if held > 0 else -np.inf


@kernel
def _furthest_over_quota(queues: QueueArrays, receiver: int, steps: int) -> int:
    """The first of them, in a tie."""
    # Two passes, because keeping the best position makes each comparison wait for the one before.
    largest = own = _excess(queues, receiver, steps)
    for partition in range(len(queues.rings)):
        excess = _excess(queues, partition, np.int64(0))
        largest = excess if excess > largest else largest
    for partition in range(receiver if own == largest else len(queues.rings)):
        if _excess(queues, partition, np.int64(0)) == largest:
            return partition
    return receiver


@kernel
def _holder_of_oldest(queues: QueueArrays) -> int:
    holder, earliest = 0, queues.totals[ADDED] + 1
    for partition, ring in enumerate(queues.rings):
        birth = birth_of(queues, ring.start + ring.front) if ring.count else earliest
        if birth < earliest:
            holder, earliest = partition, birth
    return holder


@kernel
def push(queues: QueueArrays, layout: Layout, pool: PoolArrays, record: np.ndarray, partition: int) -> None:
    """Queue a record that already holds its pool rows, evicting as needed."""
    ring, totals, steps = queues.rings[partition], queues.totals, steps_counted(layout, record)
    while (totals[STORED] if queues.shares_space else ring.steps) > max(ring.capacity - steps, 0):
        if not queues.shares_space:
            victim = partition
        elif queues.follows_stream:
            victim = _holder_of_oldest(queues)
        else:
            victim = _furthest_over_quota(queues, partition, steps)
        _evict_oldest(queues, layout, pool, victim)

    place = place_of(ring, ring.count)
    record[BIRTH] = totals[ADDED]
    copy_bytes(queues.records[ring.start + place].ctypes.data, record.ctypes.data, record.nbytes)
    recency = recency_of(queues, ring.start + place)
    if queues.has_trees:
        leaf = queues.new_leaf[0] or queues.forest.maxima[ring.root] or 1.0
        set_leaf(queues.forest, ring.root, ring.first_leaf, place, leaf * recency)
    ring.recency += recency
    ring.count += 1
    ring.steps += steps
    ring.births += totals[ADDED]
    totals[STORED] += steps

    recent_place = totals[ARRIVED] % len(queues.recent_labels)
    if totals[ARRIVED] >= len(queues.recent_labels):
        queues.rings[queues.recent_labels[recent_place]].recent -= 1
    queues.recent_labels[recent_place] = partition
    ring.recent += 1
    ring.arrivals += 1
    totals[ARRIVED] += 1
