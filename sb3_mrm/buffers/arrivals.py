"""Queues the records that arrive, and evicts others to make room for them."""

from typing import Any

import numpy as np

from sb3_mrm.buffers.records import BIRTH, DEMONSTRATED, FLAGS, IDS, Layout, steps_counted
from sb3_mrm.buffers.rings import (
    ADDED,
    ARRIVED,
    HELD_PAGES,
    NOTED,
    RECORDS,
    STORED,
    QueueArrays,
    birth_of,
    free_page,
    leaf_of,
    recency_at,
    refresh_page,
    refresh_trees,
    slot_at,
    take_page,
)
from sb3_mrm.buffers.sampling.sum_tree import FAN
from sb3_mrm.buffers.storage.pool import PoolArrays, release
from sb3_mrm.jit import entry_kernel, kernel, pointer_to, prefetch

_FRONT, _BACK = 1, 2
_AHEAD = 12  # Slots. The processor cannot follow the fronts of many rings by itself.


@kernel
def has_room(queues: QueueArrays, positions: np.ndarray) -> bool:
    """Whether these arrivals fit. If not, ``incoming`` tells ``make_room`` how many each ring gets."""
    for position in positions:
        queues.rings[np.uintp(position)].incoming = 0
    fits, pages = True, queues.totals[HELD_PAGES]
    for position in positions:
        ring = queues.rings[np.uintp(position)]
        place = ring.front + ring.count + ring.incoming
        ring.incoming += 1
        fits &= place < ring.room
        pages += place & ((1 << queues.page_bits) - 1) == 0
    return fits and pages << queues.page_bits <= len(queues.records)


@kernel
def push_all(
    queues: QueueArrays, layout: Layout, pool: PoolArrays, records: np.ndarray, positions: np.ndarray
) -> None:
    """Queue records that already hold their pool rows, evicting as needed."""
    totals, labels = queues.totals, queues.recent_labels
    newest = totals[NOTED] % len(labels)
    for row, partition in enumerate(positions):
        ring, record = queues.rings[np.uintp(partition)], records[row]
        steps = steps_counted(layout, record)
        if partition == queues.rule_partitions:
            record[FLAGS] |= DEMONSTRATED
            _append(queues, layout, ring, record, steps)
            continue
        _make_way(queues, layout, pool, partition, steps, newest)
        _append(queues, layout, ring, record, steps)

        if totals[NOTED] >= len(labels):
            queues.rings[labels[np.uintp(newest)]].recent -= 1
        labels[np.uintp(newest)] = partition
        newest = newest + 1 if newest + 1 < len(labels) else 0
        ring.recent += 1
        totals[ARRIVED] += 1
        totals[NOTED] += 1
        totals[RECORDS] += 1
        totals[STORED] += steps
    _refresh_ends(queues)


@entry_kernel
def evict_excess(queues: QueueArrays, layout: Layout, pool: PoolArrays) -> None:
    """For queues that were filled when they had more space."""
    for partition in range(queues.rule_partitions):
        _make_way(
            queues, layout, pool, partition, np.int64(0), queues.totals[NOTED] % len(queues.recent_labels)
        )
    _refresh_ends(queues)


@kernel
def _make_way(
    queues: QueueArrays, layout: Layout, pool: PoolArrays, partition: int, steps: int, newest: int
) -> None:
    ring = queues.rings[np.uintp(partition)]
    while (queues.totals[STORED] if queues.shares_space else ring.steps) > max(ring.capacity - steps, 0):
        if not queues.shares_space:
            victim = partition
        elif queues.follows_stream:
            victim = _holder_of_oldest(queues, newest)
        else:
            victim = _furthest_over_share(queues, partition, steps)
        _evict_oldest(queues, layout, pool, queues.rings[np.uintp(victim)])


@kernel
def _refresh_ends(queues: QueueArrays) -> None:
    for ring in queues.rings[: len(queues.rings) if queues.has_trees else 0]:
        if ring.stale & _FRONT:
            refresh_trees(queues, ring, ring.front - 1)
        if ring.stale & _BACK:
            refresh_trees(queues, ring, ring.front + ring.count - 1)
        ring.stale = 0


@kernel
def _append(queues: QueueArrays, layout: Layout, ring: Any, record: np.ndarray, steps: int) -> None:
    place, now = ring.front + ring.count, queues.totals[ADDED]
    if place & ((1 << queues.page_bits) - 1) == 0:
        queues.pages[ring.start + (place >> queues.page_bits)] = take_page(queues)
    slot, recency = slot_at(queues, ring, place), recency_at(ring, now)
    stored = pointer_to(queues.records, slot * layout.words)
    for word in range(layout.words):
        stored[word] = record[word]
    stored[BIRTH] = np.int32(now)
    if queues.has_trees:
        leaf = queues.new_leaf[0] or queues.ring_trees.maxima[ring.root] or 1.0
        queues.page_trees.sums[np.uintp(leaf_of(queues, slot))] = leaf * recency
        _note_change(queues, ring, place, slot, _BACK)
    ring.recency += recency
    ring.births += now
    ring.count += 1
    ring.steps += steps
    ring.arrivals += 1


@kernel
def _evict_oldest(queues: QueueArrays, layout: Layout, pool: PoolArrays, ring: Any) -> None:
    slot = slot_at(queues, ring, ring.front)
    record, birth = queues.records[np.uintp(slot)], birth_of(queues, slot)
    prefetch(queues.records, (slot + _AHEAD) * layout.words)
    for column in range(layout.held_ids):
        release(pool, record[IDS + column])
    steps = steps_counted(layout, record)
    if queues.has_trees:
        trees, leaf = queues.page_trees, np.uintp(leaf_of(queues, slot))
        prefetch(trees.sums, leaf_of(queues, slot) + _AHEAD)
        prefetch(trees.maxima, leaf_of(queues, slot) + _AHEAD)
        is_inherited = (
            not queues.new_leaf[0] and 0 < trees.maxima[leaf] >= queues.ring_trees.maxima[ring.root]
        )
        trees.sums[leaf] = trees.maxima[leaf] = 0.0
        if is_inherited:
            refresh_trees(queues, ring, ring.front)
        _note_change(queues, ring, ring.front, slot, _FRONT)
    queues.totals[STORED] -= steps
    queues.totals[RECORDS] -= 1
    ring.steps -= steps
    ring.births -= birth
    ring.recency = ring.recency - recency_at(ring, birth) if ring.count > 1 else 0.0
    ring.front += 1
    ring.count -= 1
    ring.oldest += 1
    if ring.front & ((1 << queues.page_bits) - 1) == 0:
        free_page(queues, slot >> queues.page_bits)


@kernel
def _note_change(queues: QueueArrays, ring: Any, place: int, slot: int, end: int) -> None:
    """Each end changes leaf after leaf, so the trees are summed only as it leaves a node's children."""
    ring.stale |= end
    if (place + 1) & ((1 << queues.page_bits) - 1) == 0:
        refresh_trees(queues, ring, place)
        ring.stale &= ~end
    elif (place + 1) % FAN == 0:
        refresh_page(queues, slot)


@kernel
def _excess(queues: QueueArrays, partition: int, steps: int) -> float:
    """How far over its share a partition would be with ``steps`` more."""
    ring = queues.rings[np.uintp(partition)]
    return ring.steps + steps - ring.share * queues.capacity if ring.steps > 0 else -np.inf


@kernel
def _furthest_over_share(queues: QueueArrays, receiver: int, steps: int) -> int:
    """The first of them, in a tie."""
    # Two passes, because keeping the best position makes each comparison wait for the one before.
    largest = own = _excess(queues, receiver, steps)
    for partition in range(queues.rule_partitions):
        excess = _excess(queues, partition, np.int64(0))
        largest = excess if excess > largest else largest
    for partition in range(receiver if own == largest else queues.rule_partitions):
        if _excess(queues, partition, np.int64(0)) == largest:
            return partition
    return receiver


@kernel
def _holder_of_oldest(queues: QueueArrays, newest: int) -> int:
    """The recent labels tell, unless short sequences have outnumbered them."""
    labels, held = queues.recent_labels, queues.totals[RECORDS]
    if held <= min(len(labels), queues.totals[NOTED]) and queues.rings[labels[newest - held]].count:
        return np.int64(labels[newest - held])  # type: ignore[return-value]
    holder, earliest = 0, queues.totals[ADDED] + 1
    for partition in range(queues.rule_partitions):
        ring = queues.rings[partition]
        birth = birth_of(queues, slot_at(queues, ring, ring.front)) if ring.count else earliest
        if birth < earliest:
            holder, earliest = partition, birth
    return holder
