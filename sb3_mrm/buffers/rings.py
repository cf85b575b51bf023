"""Where each partition's records and priorities lie: in pages, so that no partition's growth moves them.

A ring lists its pages, oldest first, and a place counts slots along that list. Each page has a sum tree
over its slots, and each ring one over its pages.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.records import BIRTH
from sb3_mrm.buffers.sampling.sum_tree import FAN, Forest, refresh_above
from sb3_mrm.jit import kernel

_WHOLE_NUMBERS = (
    "start",  # Where its list of pages begins in the shared array.
    "room",  # Places that the list has room for.
    "front",  # The place of its oldest record.
    "count",  # Records.
    "oldest",  # The serial number of its oldest record. Serial numbers are never reused.
    "steps",  # Stored steps; equal to count unless records are sequences.
    "capacity",  # In steps.
    "root",
    "first_leaf",
    "incoming",
    "stale",  # Which of its ends have leaves that its trees do not yet sum.
    "arrivals",
    "recent",  # Its share of the latest arrivals, as a count.
    "sampled",
    "births",  # Summed over its records.
)
_REAL_NUMBERS = (
    "exponent",  # Of a row's arrival time.
    "recency",  # Summed over its records.
    "share",  # Of the space, where partitions share it.
    # Sums in which the past fades.
    "recently_sampled",
    "recent_errors",
    "recent_error_count",
)
RING = np.dtype([(name, np.int64) for name in _WHOLE_NUMBERS] + [(name, float) for name in _REAL_NUMBERS])
# The totals: steps added, records arrived, steps and records stored, and labels noted, all without
# demonstrations; pages ever used, pages in use, and the last page freed, whose first word names the next.
ADDED, ARRIVED, STORED, RECORDS, NOTED, USED_PAGES, HELD_PAGES, FREE_PAGE = TOTALS = range(8)
FADING = 0.99  # Per batch.


class QueueArrays(NamedTuple):
    rings: np.ndarray
    pages: np.ndarray
    records: np.ndarray
    # The sums are of priority ** alpha times recency. The maxima are of priority ** alpha where an
    # error was measured, so new rows cannot inherit from each other.
    page_trees: Forest
    ring_trees: Forest
    new_leaf: np.ndarray  # One value: a new row's priority ** alpha, or 0 for its partition's largest.
    quotas: np.ndarray  # The rule's sum to 1. That of the demonstrations is their share of a batch.
    recent_labels: np.ndarray  # A ring, as long as the memory of a uniform buffer of this size.
    totals: np.ndarray
    capacity: int
    rule_partitions: int  # A ring after these holds the demonstrations.
    page_bits: int
    page_first_leaf: int
    shares_space: bool
    follows_stream: bool
    has_trees: bool


@kernel
def slot_at(queues: QueueArrays, ring: Any, place: int) -> int:
    page = queues.pages[np.uintp(ring.start + (place >> queues.page_bits))]
    return page << queues.page_bits | place & ((1 << queues.page_bits) - 1)


@kernel
def page_root(queues: QueueArrays, page: int) -> int:
    return page * (FAN - 1 + queues.page_first_leaf + (1 << queues.page_bits)) + FAN - 1


@kernel
def leaf_of(queues: QueueArrays, slot: int) -> int:
    """Its index in ``page_trees``."""
    bits = queues.page_bits
    return slot + ((slot >> bits) + 1) * (FAN - 1 + queues.page_first_leaf)


@kernel
def birth_of(queues: QueueArrays, slot: int) -> int:
    """The steps that had been added when a record arrived. The record holds only the low 32 bits."""
    now = queues.totals[ADDED]
    return now - ((now - queues.records[np.uintp(slot), BIRTH]) & 0xFFFFFFFF)


@kernel
def recency_at(ring: Any, birth: int) -> float:
    """A power of the arrival time never needs updating, and prefers the same share of any length of run."""
    if ring.exponent == 1.5:  # The default, at a fifth of the cost.
        return birth * np.sqrt(np.float64(birth))
    return np.float64(birth) ** ring.exponent if ring.exponent else 1.0


@kernel
def pass_page_total_up(queues: QueueArrays, ring: Any, place: int) -> int:
    """Copy the root of this place's page to its leaf in the ring's tree. Returns that leaf."""
    root = page_root(queues, queues.pages[ring.start + (place >> queues.page_bits)])
    node = ring.first_leaf + (place >> queues.page_bits)
    queues.ring_trees.sums[ring.root + node] = queues.page_trees.sums[root]
    queues.ring_trees.maxima[ring.root + node] = queues.page_trees.maxima[root]
    return node


@kernel
def refresh_page(queues: QueueArrays, slot: int) -> None:
    root = page_root(queues, slot >> queues.page_bits)
    refresh_above(queues.page_trees, root, leaf_of(queues, slot) - root)


@kernel
def refresh_trees(queues: QueueArrays, ring: Any, place: int) -> None:
    """Sum again everything above this place's leaf."""
    refresh_page(queues, slot_at(queues, ring, place))
    refresh_above(queues.ring_trees, ring.root, pass_page_total_up(queues, ring, place))


@kernel
def take_page(queues: QueueArrays) -> int:
    totals = queues.totals
    if totals[HELD_PAGES] == totals[USED_PAGES]:
        page = totals[USED_PAGES]
        totals[USED_PAGES] += 1
    else:
        page = totals[FREE_PAGE]
        totals[FREE_PAGE] = queues.records[page << queues.page_bits, 0]
    totals[HELD_PAGES] += 1
    return page


@kernel
def free_page(queues: QueueArrays, page: int) -> None:
    queues.records[page << queues.page_bits, 0] = queues.totals[FREE_PAGE]
    queues.totals[FREE_PAGE] = page
    queues.totals[HELD_PAGES] -= 1
