"""Turns the TD errors of drawn rows into their priorities."""

import numpy as np

from sb3_mrm.buffers.queues import Queues
from sb3_mrm.buffers.rings import (
    FADING,
    USED_PAGES,
    QueueArrays,
    birth_of,
    leaf_of,
    page_root,
    pass_page_total_up,
    recency_at,
    slot_at,
)
from sb3_mrm.buffers.sampling.schemes import Scheme
from sb3_mrm.buffers.sampling.sum_tree import refresh_above_all
from sb3_mrm.checks import NAN_ADVICE
from sb3_mrm.jit import entry_kernel, kernel
from sb3_mrm.rules import MAX_PARTITIONS

# A handle is serial * MAX_PARTITIONS + partition, so that it outlives its slot and is never reused.
OPEN_WINDOW = -1  # The handle and partition of a row served before any window has closed.
_INT64 = np.dtype(np.int64)
_SMALLEST_ERROR, _LARGEST_ERROR = 1e-30, 1e100
_REPORTS_AVERAGED = 100
_FORGOTTEN_COUNT = 0.01  # Rows. Both sums fade alike, so their ratio would outlast its errors.
_OK, _BAD_PRIORITY, _BAD_HANDLE = range(3)
_NOT_HANDLES = (
    "handles holds a value that this buffer never gave out. Pass the handles of a batch from draw(). "
    "No priority was changed."
)


class Priorities:
    """Keeps the mean of the recent errors, so that a scheme works alike at every scale of reward."""

    def __init__(self, scheme: Scheme, queues: QueueArrays) -> None:
        self._scheme = scheme
        self._is_given_up = False
        self._work = np.empty((4, 0), np.int64)
        self.restore((1.0, 0), queues)

    def state(self) -> tuple[float, int]:
        return self.mean_error, self.reports

    def restore(self, state: tuple[float, int], queues: QueueArrays) -> None:
        self.mean_error, self.reports = state
        if self._scheme.new_priority:
            queues.new_leaf[0] = (self._scheme.new_priority * self.mean_error) ** self._scheme.alpha

    def give_up(self, queues: Queues) -> None:
        """Give every row the priority that it had before any error was reported, and take no more errors."""
        self._is_given_up = True
        self.restore((1.0, 0), queues.arrays)
        queues.forget_priorities()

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
        scheme, errors = self._scheme, td_errors.astype(float).ravel()
        batch_mean = _make_absolute(errors)
        if not batch_mean < _LARGEST_ERROR:
            raise ValueError(f"td_errors holds NaN or infinity. {NAN_ADVICE} No priority was changed.")

        mean, reports, rescale = self.mean_error, self.reports, 1.0
        alpha = 0.0 if self._is_given_up else scheme.alpha  # At 0 the errors go to the statistics alone.
        if alpha and batch_mean > _SMALLEST_ERROR:  # Errors of zero tell nothing of the scale.
            reports += 1
            rate = 1 / min(reports, _REPORTS_AVERAGED)
            mean = (1 - rate) * mean + rate * batch_mean
            if reports == 1 and scheme.new_priority:  # Rows stored so far assumed a mean of 1.
                rescale = mean**scheme.alpha
        offset = scheme.priority_offset or scheme.relative_offset * mean
        priorities = np.array(scheme.priority(errors.copy(), offset), float).ravel() if alpha else errors
        if self._work.shape[1] < handles.size:
            self._work = np.empty((4, handles.size), np.int64)
        outcome = _update(queues, handles.ravel(), errors, priorities, alpha, rescale, self._work)
        if outcome == _BAD_HANDLE:
            raise ValueError(_NOT_HANDLES)
        if outcome == _BAD_PRIORITY:
            raise ValueError("A scheme must return a positive, finite priority for each error.")
        self.restore((mean, reports), queues)


@entry_kernel
def _make_absolute(errors: np.ndarray) -> float:
    """Returns their mean. NumPy's two calls would add a tenth to a small draw and update."""
    total = 0.0
    for row in range(len(errors)):
        errors[row] = abs(errors[row])
        total += errors[row]
    return total / max(len(errors), 1)


@entry_kernel
def _update(
    queues: QueueArrays,
    handles: np.ndarray,
    errors: np.ndarray,
    priorities: np.ndarray,
    alpha: float,
    rescale: float,
    work: np.ndarray,
) -> int:
    rings = queues.rings
    if len(priorities) != len(handles):
        return _BAD_PRIORITY
    for row in range(len(handles)):
        if alpha and not _SMALLEST_ERROR**2 < priorities[row] < 10 * _LARGEST_ERROR:
            return _BAD_PRIORITY
        if handles[row] != OPEN_WINDOW:
            serial, partition = handles[row] // MAX_PARTITIONS, handles[row] % MAX_PARTITIONS
            if partition >= len(rings) or not 0 <= serial < rings[partition].oldest + rings[partition].count:
                return _BAD_HANDLE

    for ring in rings:
        fading = FADING if ring.recent_error_count > _FORGOTTEN_COUNT else 0.0
        ring.recent_errors *= fading
        ring.recent_error_count *= fading
    for row in range(len(handles)):
        if handles[row] != OPEN_WINDOW:
            ring = rings[np.uintp(handles[row] % MAX_PARTITIONS)]
            ring.recent_errors += errors[row]
            ring.recent_error_count += 1
    if rescale != 1:
        for sums in (
            queues.ring_trees.sums,
            queues.page_trees.sums[: page_root(queues, queues.totals[USED_PAGES])],
        ):
            for node in range(len(sums)):
                sums[node] *= rescale
    if alpha:
        _set_leaves(queues, handles, priorities, alpha, work)
    return _OK


@kernel
def _set_leaves(
    queues: QueueArrays, handles: np.ndarray, priorities: np.ndarray, alpha: float, work: np.ndarray
) -> None:
    trees, partitions, places, roots, nodes = queues.page_trees, work[0], work[1], work[2], work[3]
    live = 0
    for row in range(len(handles)):
        if handles[row] == OPEN_WINDOW:
            continue
        partitions[live] = handles[row] % MAX_PARTITIONS
        ring = queues.rings[np.uintp(partitions[live])]
        rank = handles[row] // MAX_PARTITIONS - ring.oldest
        if rank >= 0:  # Otherwise it was evicted after the draw.
            places[live] = ring.front + rank
            slot, value = slot_at(queues, ring, places[live]), priorities[row] ** alpha
            leaf, roots[live] = leaf_of(queues, slot), page_root(queues, slot >> queues.page_bits)
            nodes[live] = leaf - roots[live]
            trees.maxima[np.uintp(leaf)] = value
            trees.sums[np.uintp(leaf)] = value * recency_at(ring, birth_of(queues, slot))
            live += 1
    refresh_above_all(trees, roots[:live], nodes[:live])
    for row in range(live):
        ring = queues.rings[np.uintp(partitions[row])]
        roots[row], nodes[row] = ring.root, pass_page_total_up(queues, ring, places[row])
    refresh_above_all(queues.ring_trees, roots[:live], nodes[:live])
