"""The partitions: first-in first-out queues of records, and the memory that they grow into."""

from typing import Any

import numpy as np

from sb3_mrm.buffers.records import IDS, LENGTH, Layout
from sb3_mrm.buffers.rings import (
    ADDED,
    ARRIVED,
    HELD_PAGES,
    NOTED,
    RECORDS,
    RING,
    STORED,
    TOTALS,
    USED_PAGES,
    QueueArrays,
    birth_of,
    leaf_of,
    page_root,
    recency_at,
    slot_at,
)
from sb3_mrm.buffers.sampling import sum_tree
from sb3_mrm.buffers.sampling.sum_tree import FAN
from sb3_mrm.buffers.storage.tables import mapped_zeros
from sb3_mrm.jit import entry_kernel
from sb3_mrm.rules import Partitions

_SAVED_COLUMNS = (
    *("count", "oldest", "arrivals", "sampled", "births", "recency", "share"),
    *("recently_sampled", "recent_errors", "recent_error_count"),
)
_SPARE_PAGES = 32  # In each ring's list.
# Records move while that is quick. Then address space is reserved, which takes memory only as it fills.
_QUICK_BYTES, _RESERVED_BYTES = 1 << 22, 1 << 31
_BLOCK = 1 << 16  # Records saved together. Loading frees each block once it is in its place.


class Queues:
    def __init__(
        self, layout: Layout, capacity: int, partitions: Partitions, prioritized: bool, recency: float
    ) -> None:
        rings, count = np.zeros(len(partitions.quotas), RING), partitions.rule_partitions
        of_rule = rings[:count]
        of_rule["exponent"], of_rule["share"] = recency, partitions.quotas[:count]
        if partitions.capacities is None:
            of_rule["capacity"] = capacity
        else:
            edges = np.rint(np.cumsum(partitions.capacities) * capacity)
            of_rule["capacity"] = np.maximum(np.diff(edges, prepend=0), 1)
        records = max(capacity // layout.stride, 1)
        page_bits = 3 + 3 * sum(records >= count * least for least in (1 << 8, 1 << 13))
        no_trees = sum_tree.allocate(np.zeros(0, np.int64))[0]
        self._layout = layout
        self.arrays = QueueArrays(
            rings=rings,
            pages=np.zeros(0, np.int64),
            records=np.zeros((0, layout.words), np.int32),
            page_trees=no_trees,
            ring_trees=no_trees,
            new_leaf=np.zeros(1),
            quotas=np.array(partitions.quotas),
            recent_labels=np.zeros(records, np.uint16),
            totals=np.zeros(len(TOTALS), np.int64),
            capacity=capacity,
            rule_partitions=count,
            page_bits=page_bits,
            page_first_leaf=(1 << page_bits) // (FAN - 1),
            shares_space=partitions.capacities is None,
            follows_stream=partitions.follows_stream,
            has_trees=prioritized or recency > 0,
        )

    @property
    def nbytes(self) -> int:
        arrays = self.arrays
        in_use = *self._used_parts(arrays), arrays.recent_labels[: arrays.totals[NOTED]]
        return sum(each.nbytes for each in (arrays.rings, arrays.pages, *arrays.ring_trees, *in_use))

    def set_quotas(self, quotas: tuple[float, ...]) -> None:
        """Shares of the space stay, so that nothing is evicted, but a first quota brings one."""
        shares = self.arrays.rings["share"][: self.arrays.rule_partitions]
        self.arrays.quotas[:] = quotas
        if (first := np.where(shares == 0, quotas[: len(shares)], 0)).any():
            shares[:] = (shares + first) / (1 + first.sum())

    def slots(self, partition: int) -> np.ndarray:
        """Where a partition's records lie, oldest first."""
        slots = np.empty(self.arrays.rings["count"][partition], np.int64)
        _find_slots(self.arrays, partition, slots)
        return slots

    def births(self, slots: np.ndarray) -> np.ndarray:
        return birth_of.py_func(self.arrays, slots)

    def leaves(self, partition: int) -> np.ndarray:
        """A partition's priorities raised to alpha, oldest first."""
        slots = self.slots(partition)
        if not self.arrays.has_trees:
            return np.ones(len(slots))
        return self.arrays.page_trees.sums[self._leaves(slots)] / self._recencies(partition, slots)

    def forget_priorities(self) -> None:
        """Give every row the priority of a new one."""
        sums, maxima = self.arrays.page_trees
        for partition in range(len(self.arrays.rings)):
            leaves = self._leaves(slots := self.slots(partition))
            sums[leaves], maxima[leaves] = self.arrays.new_leaf[0] * self._recencies(partition, slots), 0
        self._sum_all()

    def _leaves(self, slots: np.ndarray) -> np.ndarray:
        return leaf_of.py_func(self.arrays, slots)

    def _recencies(self, partition: int, slots: np.ndarray) -> np.ndarray:
        return recency_at.py_func(self.arrays.rings.view(np.recarray)[partition], self.births(slots))

    def stats(self) -> list[dict[str, Any]]:
        rings, now = self.arrays.rings, self.arrays.totals.item(ADDED)
        sampled, recently_sampled = rings["sampled"].sum().item(), rings["recently_sampled"].sum().item()
        return [
            {
                "stored": ring["steps"],
                "capacity": ring["capacity"] or ring["steps"],
                "arrivals": ring["arrivals"],
                "sampled": ring["sampled"],
                "sampled_share": ring["sampled"] / max(sampled, 1),
                "recent_share": ring["recently_sampled"] / max(recently_sampled, 1),
                "td_error": ring["recent_errors"] / errors
                if (errors := ring["recent_error_count"])
                else None,
                "age": now - ring["births"] / ring["count"] if ring["count"] else 0.0,
            }
            for ring in (dict(zip(RING.names or (), row, strict=True)) for row in rings.tolist())
        ]

    def make_room(self) -> None:
        """Make room for each ring's ``incoming`` records."""
        arrays, bits = self.arrays, self.arrays.page_bits
        pages = arrays.totals[HELD_PAGES] + self._pages_for(arrays.rings["incoming"]).sum()
        if pages << bits > len(arrays.records):
            self._reserve(pages)
        first, ends = arrays.rings["front"] >> bits, arrays.rings["front"] + arrays.rings["count"]
        self._list_pages(arrays.pages[ranges(arrays.rings["start"] + first, self._pages_for(ends) - first)])

    def _pages_for(self, places: Any) -> Any:
        return -(-places >> self.arrays.page_bits)

    def _reserve(self, pages: int) -> None:
        old, bits = self.arrays, self.arrays.page_bits
        page_bytes, outside = self._layout.words * 4 << bits, old.rings["count"][old.rule_partitions :].sum()
        when_full = self._pages_for(len(old.recent_labels) * 65 // 64 + outside) + 3 * len(old.rings)
        wanted = (
            2 * pages if pages * page_bytes < _QUICK_BYTES else max(2 * pages, _RESERVED_BYTES // page_bytes)
        )
        pages = min(wanted, when_full) if pages <= when_full else pages * 3 // 2
        nodes = page_root.py_func(old, pages) + 1 if old.has_trees else 0
        # NumPy's huge pages suit a large buffer, but small arrays would stay in its heap.
        is_large = pages * page_bytes > 4 * _QUICK_BYTES
        new = old._replace(
            records=(np.zeros if is_large else mapped_zeros)((pages << bits, self._layout.words), np.int32),
            page_trees=sum_tree.zeros(nodes)
            if is_large
            else sum_tree.Forest(*mapped_zeros((2, nodes), float)),
        )
        for target, source in zip(self._used_parts(new), self._used_parts(old), strict=True):
            target[...] = source
        self.arrays = new

    @staticmethod
    def _used_parts(arrays: QueueArrays) -> list[np.ndarray]:
        used = arrays.totals.item(USED_PAGES)
        nodes = page_root.py_func(arrays, used) if used else 0
        return [arrays.records[: used << arrays.page_bits], *(tree[:nodes] for tree in arrays.page_trees)]

    def _list_pages(self, held: np.ndarray) -> None:
        """Start each ring's list anew with the pages that it holds, which come ring by ring."""
        arrays, rings = self.arrays, self.arrays.rings.copy()
        rings["front"] &= (1 << arrays.page_bits) - 1
        counts = self._pages_for(rings["front"] + rings["count"])
        rooms = counts * 3 // 2 + self._pages_for(rings["incoming"]) + _SPARE_PAGES
        rings["start"], rings["room"] = np.cumsum(rooms) - rooms, rooms << arrays.page_bits
        pages, trees = np.zeros(rooms.sum(), np.int64), arrays.ring_trees
        pages[ranges(rings["start"], counts)] = held
        if arrays.has_trees:
            trees, roots, first_leaves = sum_tree.allocate(rooms)
            rings["root"], rings["first_leaf"] = roots, first_leaves
            for tree, of_pages in zip(trees, arrays.page_trees, strict=True):
                tree[ranges(roots + first_leaves, counts)] = of_pages[page_root.py_func(arrays, held)]
            sum_tree.rebuild(trees, roots, first_leaves, rooms)
        self.arrays = arrays._replace(rings=rings, pages=pages, ring_trees=trees)

    def _sum_all(self) -> None:
        arrays, used = self.arrays, self.arrays.totals.item(USED_PAGES)
        shapes = (np.full(used, each) for each in (arrays.page_first_leaf, 1 << arrays.page_bits))
        sum_tree.rebuild(arrays.page_trees, page_root.py_func(arrays, np.arange(used)), *shapes)
        self.make_room()

    def state(self) -> dict[str, Any]:
        arrays, records, leaves = self.arrays, [], []
        for slots in map(self.slots, range(len(arrays.rings))):
            for block in np.split(slots, range(_BLOCK, len(slots), _BLOCK)):
                records.append(arrays.records[block])
                if arrays.has_trees:
                    leaves.append(np.stack([tree[self._leaves(block)] for tree in arrays.page_trees]))
        return {
            **{name: arrays.rings[name].copy() for name in _SAVED_COLUMNS},
            "records": records,
            "leaves": leaves,
            "quotas": arrays.quotas,
            "recent_labels": arrays.recent_labels[: arrays.totals[NOTED]],
            "noted": int(arrays.totals[NOTED]),
            "added": int(arrays.totals[ADDED]),
        }

    def restore(self, state: dict[str, Any]) -> list[np.ndarray]:
        """Refill empty queues of any capacity, using ``state`` up. Returns the pool ids that they hold."""
        rings, totals, count = self.arrays.rings, self.arrays.totals, self.arrays.rule_partitions
        for name in _SAVED_COLUMNS:
            rings[name] = state[name]
        if not (
            rings["count"].min() >= 0
            and sum(map(len, state["records"])) == rings["count"].sum()
            and np.allclose(state["quotas"][:count], self.arrays.quotas[:count], atol=0)
            and all(0 <= share <= 1 for share in state["quotas"][count:])
        ):
            raise ValueError("the partitions contradict their own counts")
        self.arrays.quotas[:] = state["quotas"]
        self._restore_recent_labels(np.roll(state["recent_labels"], -state["noted"]))
        pages = self._pages_for(rings["count"])
        self._reserve(pages.sum())
        totals[[USED_PAGES, HELD_PAGES]] = pages.sum()
        starts = (np.cumsum(pages) - pages) << self.arrays.page_bits
        ends = starts + rings["count"]
        for ring, start, end in zip(rings, starts.tolist(), ends.tolist(), strict=True):
            while start < end:
                start += self._restore_block(state, ring, start)
        totals[[ADDED, ARRIVED]] = state["added"], rings["arrivals"][:count].sum()
        totals[[STORED, RECORDS]] = rings["steps"][:count].sum(), rings["count"][:count].sum()
        self._list_pages(np.arange(pages.sum()))
        if self.arrays.has_trees:
            self._sum_all()
        ids = self.arrays.records[:, IDS : IDS + self._layout.held_ids]
        return [ids[start:end] for start, end in zip(starts, ends, strict=True)]

    def _restore_recent_labels(self, oldest_first: np.ndarray) -> None:
        rings, labels = self.arrays.rings, oldest_first[-len(self.arrays.recent_labels) :]
        self.arrays.recent_labels[: len(labels)], self.arrays.totals[NOTED] = labels, len(labels)
        for start in range(0, len(labels), _BLOCK):
            rings["recent"] += np.bincount(labels[start : start + _BLOCK], minlength=len(rings))

    def _restore_block(self, state: dict[str, Any], ring: np.void, start: int) -> int:
        """Move the next block of records to the slots from ``start`` on. Returns how many it had."""
        records = state["records"].pop(0)
        lengths = records[:, LENGTH]
        if not ((lengths >= 1) & (lengths <= self._layout.span)).all():
            raise ValueError("a window has an impossible length")
        self.arrays.records[start : start + len(records)] = records
        ring["steps"] += np.minimum(lengths, self._layout.stride).sum()
        if self.arrays.has_trees:
            values, leaves = state["leaves"].pop(0), self._leaves(np.arange(start, start + len(records)))
            if not ((values[0] > 0) & np.isfinite(values)).all():
                raise ValueError("a priority is not a positive number")
            self.arrays.page_trees.sums[leaves], self.arrays.page_trees.maxima[leaves] = values
        return len(records)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges with these starts and lengths, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)


@entry_kernel
def _find_slots(queues: QueueArrays, partition: int, slots: np.ndarray) -> None:
    ring = queues.rings[partition]
    for row in range(len(slots)):
        slots[row] = slot_at(queues, ring, ring.front + row)
