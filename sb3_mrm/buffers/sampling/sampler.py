"""Chooses the records of a batch, and takes their TD errors back."""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.queues import ADDED, QueueArrays, Queues, place_of
from sb3_mrm.buffers.records import Layout, Workspace, make_workspace
from sb3_mrm.buffers.sampling.quotas import correction_weights, expected_rows, round_rows
from sb3_mrm.buffers.sampling.sum_tree import FAN, descend, refresh
from sb3_mrm.checks import NAN_ADVICE
from sb3_mrm.jit import entry_kernel, kernel
from sb3_mrm.rules import MAX_PARTITIONS

# A handle is serial * MAX_PARTITIONS + partition, so that it outlives its slot and is never reused.
OPEN_WINDOW = -1  # The handle and partition of a row served before any window has closed.
_INT64 = np.dtype(np.int64)
_LARGEST_ERROR = 1e100
_OK, _BAD_ERROR, _BAD_HANDLE = range(3)
_NOT_HANDLES = (
    "handles holds a value that this buffer never gave out. Pass the handles of a batch from draw(). "
    "No priority was changed."
)


# The table of records, a workspace whose slots index it, and each row's weight, handle and partition.
Choice = tuple[np.ndarray, Workspace, np.ndarray, np.ndarray, np.ndarray]


class SamplerArrays(NamedTuple):
    random_state: np.ndarray
    progress: np.ndarray  # The share of beta's annealing last reported, and the steps added by then.
    # Work space, with an entry per partition.
    expected: np.ndarray
    rows: np.ndarray
    corrections: np.ndarray
    rate_limit: float
    bias_correction: float
    alpha: float
    beta: float
    beta_steps: float
    priority_offset: float


class Sampler:
    def __init__(self, partitions: int, **settings: Any) -> None:
        work = np.zeros(partitions), np.zeros(partitions, np.int64), np.ones(partitions)
        self.arrays = SamplerArrays(np.zeros(1, np.uint64), np.zeros(2), *work, **settings)
        self._climbers = np.empty((2, 0), np.int64)  # Partitions and nodes on their way up the trees.

    def seed_from_numpy(self) -> None:
        """SB3 gives a buffer no seed, but seeds NumPy's global generator just before building it."""
        self.arrays.random_state[0] = np.random.randint(2**64, dtype=np.uint64)

    def beta_at(self, added: int) -> float:
        return float(_beta_at.py_func(self.arrays, added))

    def anneal_from(self, fraction_done: float, added: int) -> None:
        self.arrays.progress[:] = fraction_done, added

    def state(self) -> dict[str, np.ndarray]:
        return {"random_state": self.arrays.random_state, "progress": self.arrays.progress}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.arrays.random_state[:], self.arrays.progress[:] = state["random_state"], state["progress"]

    def choose(self, queues: QueueArrays, work: Workspace, batch_size: int) -> Choice:
        """Fill ``work`` with batches of ``batch_size``."""
        rows = len(work.slots)
        weights, handles, partitions = (
            np.empty((rows, 1), np.float32),
            np.empty(rows, np.int64),
            np.empty(rows, np.int64),
        )
        _choose(self.arrays, queues, work, batch_size, weights, handles, partitions)
        return queues.records, work, weights, handles, partitions

    def choose_open(self, records: np.ndarray, work: Workspace) -> Choice:
        _choose_uniformly(self.arrays.random_state, len(records), work.slots)
        return _unweighted(records, work, OPEN_WINDOW, OPEN_WINDOW)

    def update(self, queues: QueueArrays, handles: np.ndarray, td_errors: np.ndarray) -> None:
        if handles.dtype is not _INT64:
            if handles.size and handles.dtype.kind not in "iu":
                raise ValueError(_NOT_HANDLES)
            handles = handles.astype(np.int64)
        if td_errors.size != handles.size or td_errors.dtype.kind not in "iuf":
            raise ValueError(
                f"td_errors must hold one number for each of the {handles.size} handles, but has shape "
                f"{td_errors.shape} and dtype {td_errors.dtype}. No priority was changed."
            )
        if self._climbers.shape[1] < handles.size:
            self._climbers = np.empty((2, handles.size), np.int64)
        outcome = _update(
            self.arrays, queues, handles.ravel(), np.asarray(td_errors, float).ravel(), self._climbers
        )
        if outcome == _BAD_ERROR:
            raise ValueError(f"td_errors holds NaN or infinity. {NAN_ADVICE} No priority was changed.")
        if outcome == _BAD_HANDLE:
            raise ValueError(_NOT_HANDLES)


def whole_partition(queues: Queues, layout: Layout, partition: int) -> Choice:
    ring, places = queues.arrays.rings[partition], queues.places(partition)
    work = make_workspace(layout, len(places))
    work.slots[:] = ring["start"] + places
    handles = (ring["oldest"] + np.arange(len(places))) * MAX_PARTITIONS + partition
    return _unweighted(queues.arrays.records, work, handles, partition)


def _unweighted(records: np.ndarray, work: Workspace, handles: Any, partition: int) -> Choice:
    rows = len(work.slots)
    return records, work, np.ones((rows, 1), np.float32), np.full(rows, handles), np.full(rows, partition)


@kernel
def _random(state: np.ndarray) -> float:
    """Uniform in [0, 1), by SplitMix64. A call to NumPy's generator would add a twentieth to a draw."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@kernel
def _beta_at(sampler: SamplerArrays, added: int) -> float:
    annealed = sampler.progress[0] + (added - sampler.progress[1]) / sampler.beta_steps
    return sampler.beta + (1 - sampler.beta) * annealed if annealed < 1 else 1.0


@entry_kernel
def _choose_uniformly(random_state: np.ndarray, count: int, slots: np.ndarray) -> None:
    for row in range(len(slots)):
        slots[row] = int(_random(random_state) * count)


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
    work: Workspace,
    batch_size: int,
    weights: np.ndarray,
    handles: np.ndarray,
    partitions: np.ndarray,
) -> None:
    slots, draws, beta = work.slots, work.draws, _beta_at(sampler, queues.totals[ADDED])
    for row in range(len(draws)):
        draws[row] = _random(sampler.random_state)
    expected_rows(queues, batch_size, sampler.rate_limit, sampler.expected)
    if sampler.bias_correction:
        correction_weights(queues, sampler.expected, batch_size, sampler.bias_correction, sampler.corrections)
    end = 0
    for _ in range(len(slots) // batch_size):
        round_rows(sampler.expected, batch_size, _random(sampler.random_state), sampler.rows)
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
