"""Chooses the records of a batch, and takes their TD errors back."""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.queues import QueueArrays, Queues, place_of
from sb3_mrm.buffers.quotas import correction_weights, expected_rows, round_rows
from sb3_mrm.buffers.sum_tree import FAN, descend, refresh
from sb3_mrm.jit import entry_kernel, kernel
from sb3_mrm.rules import MAX_PARTITIONS

# A handle is serial * MAX_PARTITIONS + partition, so that it outlives its slot and is never reused.
OPEN_WINDOW = -1  # The handle and partition of a row served before any window has closed.
_LARGEST_ERROR = 1e100
_OK, _BAD_ERROR, _BAD_HANDLE = range(3)
_NOT_HANDLES = (
    "handles holds a value that this buffer never gave out. Pass the handles of a batch from draw(). "
    "No priority was changed."
)


class Choice(NamedTuple):
    records: np.ndarray
    slots: np.ndarray
    weights: np.ndarray
    handles: np.ndarray
    partitions: np.ndarray


class SamplerArrays(NamedTuple):
    """Work space with an entry per partition, and the settings."""

    expected: np.ndarray
    rows: np.ndarray
    corrections: np.ndarray
    rate_limit: float
    bias_correction: float
    alpha: float
    priority_offset: float


class Sampler:
    def __init__(
        self, partitions: int, rate_limit: float, bias_correction: float, alpha: float, priority_offset: float
    ) -> None:
        # SB3 gives a buffer no seed, but seeds NumPy's global generator just before building it.
        self.generator = np.random.default_rng(np.random.randint(2**31, size=4))
        work = np.zeros(partitions), np.zeros(partitions, np.int64), np.ones(partitions)
        self.arrays = SamplerArrays(*work, rate_limit, bias_correction, alpha, priority_offset)

    def choose(self, queues: Queues, batch_size: int, batches: int, beta: float) -> Choice:
        rows = batch_size * batches
        chosen, weights = np.empty((3, rows), np.int64), np.empty((rows, 1), np.float32)
        _choose(
            self.arrays,
            queues.arrays,
            self.generator.random(rows + batches),
            batch_size,
            beta,
            chosen,
            weights,
        )
        return Choice(queues.arrays.records, chosen[0], weights, chosen[1], chosen[2])

    def choose_open(self, records: np.ndarray, rows: int) -> Choice:
        return _unweighted(
            records, self.generator.integers(len(records), size=rows), OPEN_WINDOW, OPEN_WINDOW
        )

    def update(self, queues: Queues, handles: np.ndarray, td_errors: np.ndarray) -> None:
        rows = handles.size
        if rows and handles.dtype.kind not in "iu":
            raise ValueError(_NOT_HANDLES)
        if td_errors.size != rows or td_errors.dtype.kind not in "iuf":
            raise ValueError(
                f"td_errors must hold one number for each of the {rows} handles, but has shape "
                f"{td_errors.shape} and dtype {td_errors.dtype}. No priority was changed."
            )
        handles, td_errors = handles.astype(np.int64).ravel(), td_errors.astype(np.float64).ravel()
        outcome = _update(self.arrays, queues.arrays, handles, td_errors, np.empty((2, rows), np.int64))
        if outcome == _BAD_ERROR:
            raise ValueError(
                "td_errors holds NaN or infinity, so training has diverged; try a lower learning rate or "
                "smaller rewards. No priority was changed."
            )
        if outcome == _BAD_HANDLE:
            raise ValueError(_NOT_HANDLES)


def whole_partition(queues: Queues, partition: int) -> Choice:
    ring, places = queues.arrays.rings[partition], queues.places(partition)
    handles = (ring["oldest"] + np.arange(len(places))) * MAX_PARTITIONS + partition
    return _unweighted(queues.arrays.records, ring["start"] + places, handles, partition)


def _unweighted(records: np.ndarray, slots: np.ndarray, handles: Any, partition: int) -> Choice:
    weights = np.ones((len(slots), 1), np.float32)
    return Choice(records, slots, weights, np.full(len(slots), handles), np.full(len(slots), partition))


@kernel
def _rank_by_priority(queues: QueueArrays, ring: Any, draws: np.ndarray, ranks: np.ndarray) -> None:
    """Stratified draws. Leaves in ``draws`` each row's probability as a multiple of the uniform one."""
    total = queues.forest.sums[ring.root]
    for row in range(len(draws)):
        draws[row] = (row + draws[row]) * (total / len(draws))
    descend(queues.forest, ring.root, ring.first_leaf, draws, ranks)
    for row in range(len(draws)):
        draws[row] = queues.forest.sums[ring.root + ranks[row]] * (ring.count / total)
        rank = ranks[row] - ring.first_leaf - ring.front
        ranks[row] = rank + ring.room if rank < 0 else rank


@entry_kernel
def _choose(
    sampler: SamplerArrays,
    queues: QueueArrays,
    draws: np.ndarray,
    batch_size: int,
    beta: float,
    chosen: np.ndarray,
    weights: np.ndarray,
) -> None:
    slots, handles, partitions = chosen[0], chosen[1], chosen[2]
    expected_rows(queues, batch_size, sampler.rate_limit, sampler.expected)
    if sampler.bias_correction:
        correction_weights(queues, sampler.expected, batch_size, sampler.bias_correction, sampler.corrections)
    end = 0
    for batch in range(len(slots) // batch_size):
        round_rows(sampler.expected, batch_size, draws[len(slots) + batch], sampler.rows)
        for partition in range(len(queues.rings)):
            ring, start, end = queues.rings[partition], end, end + sampler.rows[partition]
            ring.sampled += end - start
            if queues.prioritized and end > start:
                _rank_by_priority(queues, ring, draws[start:end], slots[start:end])
            for row in range(start, end):
                rank = slots[row] if queues.prioritized else int(draws[row] * ring.count)
                slots[row] = ring.start + place_of(ring, rank)
                handles[row] = (ring.oldest + rank) * MAX_PARTITIONS + partition
                partitions[row] = partition
                weights[row, 0] = sampler.corrections[partition]
        if queues.prioritized:
            # Over the batch's largest weight, not the buffer's: one tiny priority would shrink every loss.
            least_likely = np.inf
            for row in range(end - batch_size, end):
                least_likely = draws[row] if draws[row] < least_likely else least_likely
            for row in range(end - batch_size, end):
                weights[row, 0] *= np.float32(least_likely / draws[row]) ** np.float32(beta)


@entry_kernel
def _update(
    sampler: SamplerArrays, queues: QueueArrays, handles: np.ndarray, td_errors: np.ndarray, work: np.ndarray
) -> int:
    rings, forest, partitions, nodes = queues.rings, queues.forest, work[0], work[1]
    for row in range(len(handles)):
        if not abs(td_errors[row]) < _LARGEST_ERROR:
            return _BAD_ERROR
        if handles[row] != OPEN_WINDOW:
            serial, partition = handles[row] // MAX_PARTITIONS, handles[row] % MAX_PARTITIONS
            if partition >= len(rings) or not 0 <= serial < rings[partition].oldest + rings[partition].count:
                return _BAD_HANDLE

    live = 0
    for row in range(len(handles)):
        if handles[row] == OPEN_WINDOW:
            continue
        partition = handles[row] % MAX_PARTITIONS
        ring = rings[partition]
        rank = handles[row] // MAX_PARTITIONS - ring.oldest
        if rank >= 0:  # Otherwise it was evicted after the draw.
            partitions[live], nodes[live] = partition, ring.first_leaf + place_of(ring, rank)
            forest.sums[ring.root + nodes[live]] = (
                abs(td_errors[row]) + sampler.priority_offset
            ) ** sampler.alpha
            live += 1

    # A level at a time. A draw comes sorted, so rows with the same parent are neighbours and merge.
    while live:
        kept = 0
        for row in range(live):
            partition, parent = partitions[row], (nodes[row] - 1) // FAN
            partitions[kept], nodes[kept] = partition, parent
            is_repeat = kept > 0 and (partitions[kept - 1] == partition) & (nodes[kept - 1] == parent)
            kept += (parent >= 0) & (not is_repeat)
        live = kept
        for row in range(live):
            ring = rings[partitions[row]]
            refresh(forest, ring.root, ring.first_leaf, nodes[row])
    return _OK
