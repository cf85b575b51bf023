"""Chooses the records of a batch, and weighs them."""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.queues import Queues
from sb3_mrm.buffers.records import DRAWS, Layout, Workspace, make_workspace
from sb3_mrm.buffers.rings import (
    ADDED,
    FADING,
    QueueArrays,
    birth_of,
    leaf_of,
    page_root,
    recency_at,
    slot_at,
)
from sb3_mrm.buffers.sampling.priorities import OPEN_WINDOW
from sb3_mrm.buffers.sampling.quotas import correction_weights, expected_rows, round_rows
from sb3_mrm.buffers.sampling.schemes import Scheme
from sb3_mrm.buffers.sampling.sum_tree import FAN, descend
from sb3_mrm.jit import entry_kernel, kernel
from sb3_mrm.rules import MAX_PARTITIONS, Partitions

DEFAULT_RUN_LENGTH = 100_000  # Beta anneals over it where nobody reports progress.
# The table of records, a workspace whose slots index it, and each row's weight, handle and partition.
Choice = tuple[np.ndarray, Workspace, np.ndarray, np.ndarray, np.ndarray]


class SamplerArrays(NamedTuple):
    random_state: np.ndarray
    progress: np.ndarray  # The share of beta's annealing last reported, and the steps added by then.
    # Work space, with an entry per partition.
    quotas: np.ndarray
    expected: np.ndarray
    rows: np.ndarray
    corrections: np.ndarray
    mass_before: np.ndarray  # With an entry per child of a node.
    rate_limit: float
    bias_correction: float
    beta: float
    beta_steps: float
    weight_limit: float


class Sampler:
    def __init__(
        self, partitions: Partitions, scheme: Scheme, bias_correction: float, beta_steps: int | None
    ) -> None:
        count = len(partitions.labels)
        self.arrays = SamplerArrays(
            random_state=np.zeros(1, np.uint64),
            progress=np.zeros(2),
            quotas=np.zeros(count),
            expected=np.zeros(count),
            rows=np.zeros(count, np.int64),
            corrections=np.ones(count),
            mass_before=np.zeros(FAN),
            rate_limit=partitions.rate_limit,
            bias_correction=bias_correction,
            beta=scheme.beta,
            beta_steps=float(beta_steps or DEFAULT_RUN_LENGTH * scheme.beta_end),
            weight_limit=scheme.weight_limit,
        )

    def beta_at(self, added: int) -> float:
        return _beta_at.py_func(self.arrays, self.arrays.progress.tolist(), added)

    def state(self) -> dict[str, np.ndarray]:
        return {"random_state": self.arrays.random_state, "progress": self.arrays.progress}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.arrays.random_state[:], self.arrays.progress[:] = state["random_state"], state["progress"]

    def choose(self, queues: QueueArrays, work: Workspace, batch_size: int) -> Choice:
        """Fill ``work`` with batches of ``batch_size``."""
        rows = len(work.slots)
        weights = np.empty((rows, 1), np.float32)
        handles, partitions = np.empty(rows, np.int64), np.empty(rows, np.int64)
        _choose(self.arrays, queues, work, batch_size, weights, handles, partitions)
        return queues.records, work, weights, handles, partitions

    def choose_open(self, records: np.ndarray, work: Workspace) -> Choice:
        _choose_uniformly(self.arrays.random_state, len(records), work.slots)
        return _unweighted(records, work, OPEN_WINDOW, OPEN_WINDOW)


def whole_partition(queues: Queues, layout: Layout, partition: int) -> Choice:
    slots = queues.slots(partition)
    work = make_workspace(layout, len(slots))._replace(slots=slots)
    handles = (queues.arrays.rings["oldest"][partition] + np.arange(len(slots))) * MAX_PARTITIONS + partition
    return _unweighted(queues.arrays.records, work, handles, partition)


def _unweighted(records: np.ndarray, work: Workspace, handles: np.ndarray | int, partition: int) -> Choice:
    rows = len(work.slots)
    return records, work, np.ones((rows, 1), np.float32), np.full(rows, handles), np.full(rows, partition)


@kernel
def random_fraction(state: np.ndarray) -> float:
    """Uniform in [0, 1), by SplitMix64. A call to NumPy's generator would add a twentieth to a draw."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@kernel
def _beta_at(sampler: SamplerArrays, progress: np.ndarray, added: int) -> float:
    annealed = progress[0] + (added - progress[1]) / sampler.beta_steps
    return sampler.beta + (1 - sampler.beta) * annealed if annealed < 1 else 1.0


@entry_kernel
def _choose_uniformly(random_state: np.ndarray, count: int, slots: np.ndarray) -> None:
    for row in range(len(slots)):
        slots[row] = int(random_fraction(random_state) * count)


@kernel
def _choose_pages(
    sampler: SamplerArrays,
    queues: QueueArrays,
    ring: Any,
    draws: np.ndarray,
    roots: np.ndarray,
    places: np.ndarray,
) -> None:
    """Stratified draws. Leaves each page's root and first place, and in ``draws`` a mass inside that page."""
    stratum = queues.ring_trees.sums[ring.root] / len(draws)
    for row in range(len(draws)):
        draws[row], roots[row] = (row + draws[row]) * stratum, ring.root
    descend(queues.ring_trees.sums, roots, ring.first_leaf, draws, places, sampler.mass_before)
    for row in range(len(draws)):
        index = places[row] - ring.first_leaf
        roots[row], places[row] = (
            page_root(queues, queues.pages[ring.start + index]),
            index << queues.page_bits,
        )


@kernel
def _choose_by_priority(
    sampler: SamplerArrays,
    queues: QueueArrays,
    draws: np.ndarray,
    places: np.ndarray,
    work: np.ndarray,
    nodes: np.ndarray,
) -> None:
    end = 0
    for partition, ring in enumerate(queues.rings):
        start, end = end, end + sampler.rows[partition]
        if end > start:
            _choose_pages(sampler, queues, ring, draws[start:end], work[start:end], places[start:end])
    descend(queues.page_trees.sums, work, queues.page_first_leaf, draws, nodes, sampler.mass_before)
    for row in range(len(places)):
        places[row] += nodes[row] - queues.page_first_leaf


@kernel
def _odds(queues: QueueArrays, ring: Any, slot: int) -> float:
    """How many times likelier its priority made a row."""
    leaf, total = queues.page_trees.sums[np.uintp(leaf_of(queues, slot))], queues.ring_trees.sums[ring.root]
    return leaf / recency_at(ring, birth_of(queues, slot)) * (ring.recency / total)


@kernel
def _undo_priorities(odds: np.ndarray, beta: float, limit: float, weights: np.ndarray) -> None:
    """Importance weights, either capped at ``limit`` or divided by the largest."""
    # The batch's largest weight, not the buffer's: one tiny priority would shrink every loss.
    unit = 1.0 if limit else np.inf
    for row in range(0 if limit else len(odds)):
        unit = odds[row] if odds[row] < unit else unit
    for row in range(len(odds)):
        weights[row, 0] *= min(np.float32(unit / odds[row]) ** np.float32(beta), np.float32(limit or 1.0))


@kernel
def weigh(
    sampler: SamplerArrays,
    queues: QueueArrays,
    work: Workspace,
    batch_size: int,
    partitions: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Write the weights of the rows at ``work.slots``."""
    for row, partition in enumerate(partitions):
        weights[row, 0] = sampler.corrections[np.uintp(partition)]
    if queues.has_trees:
        for row, partition in enumerate(partitions):
            work.draws[row] = _odds(queues, queues.rings[np.uintp(partition)], work.slots[row])
        beta = _beta_at(sampler, sampler.progress, queues.totals[ADDED])
        for first in range(0, len(weights), batch_size):
            _undo_priorities(
                work.draws[first : first + batch_size], beta, sampler.weight_limit, weights[first:]
            )


@kernel
def choose_again(
    sampler: SamplerArrays,
    queues: QueueArrays,
    work: Workspace,
    row: int,
    partition: int,
    handles: np.ndarray,
) -> None:
    """Replace a chosen row by another draw from its partition. The batch must then be weighed again."""
    ring, at = queues.rings[partition], slice(row, row + 1)
    queues.records[work.slots[row], DRAWS] -= 1
    work.draws[row] = random_fraction(sampler.random_state)
    rank = int(work.draws[row] * ring.count)
    if queues.has_trees:
        _choose_pages(sampler, queues, ring, work.draws[at], handles[at], work.slots[at])
        first_place, first_leaf = work.slots[row], queues.page_first_leaf
        descend(
            queues.page_trees.sums,
            handles[at],
            first_leaf,
            work.draws[at],
            work.slots[at],
            sampler.mass_before,
        )
        rank = first_place + work.slots[row] - first_leaf - ring.front
    work.slots[row] = slot_at(queues, ring, ring.front + rank)
    handles[row] = (ring.oldest + rank) * MAX_PARTITIONS + partition
    queues.records[work.slots[row], DRAWS] += 1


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
    slots, draws = work.slots, work.draws
    for row in range(len(draws)):
        draws[row] = random_fraction(sampler.random_state)
    expected_rows(queues, batch_size, sampler.rate_limit, sampler.quotas, sampler.expected)
    if sampler.bias_correction:
        correction_weights(queues, sampler.expected, sampler.bias_correction, sampler.corrections)
    for first in range(0, len(slots), batch_size):
        batch, end = slice(first, first + batch_size), first
        round_rows(sampler.expected, batch_size, random_fraction(sampler.random_state), sampler.rows)
        if queues.has_trees:  # The slots hold places for now, and the last two arrays serve as work space.
            _choose_by_priority(
                sampler, queues, draws[batch], slots[batch], handles[batch], partitions[batch]
            )
        for partition, ring in enumerate(queues.rings):
            start, end = end, end + sampler.rows[partition]
            ring.sampled += end - start
            ring.recently_sampled = ring.recently_sampled * FADING + (end - start)
            for row in range(start, end):
                rank = slots[row] - ring.front if queues.has_trees else int(draws[row] * ring.count)
                slots[row] = slot_at(queues, ring, ring.front + rank)
                handles[row] = (ring.oldest + rank) * MAX_PARTITIONS + partition
                partitions[row] = partition
    for slot in slots:
        queues.records[np.uintp(slot), DRAWS] += 1
    weigh(sampler, queues, work, batch_size, partitions, weights)
