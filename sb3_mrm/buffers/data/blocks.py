"""Adds a block of steps that follow each other: the fast path of ``pouring``.

``add`` makes several calls from Python for each step. Here one call cuts all the steps, one labels the
windows, and one queues them. The stages are those of ``add``, and so are the results.
"""

import numpy as np

from sb3_mrm.buffers.arrivals import has_room, push_all
from sb3_mrm.buffers.engine import Engine, Label
from sb3_mrm.buffers.records import IDS, Layout
from sb3_mrm.buffers.rings import ADDED, QueueArrays
from sb3_mrm.buffers.steps import Step, StepReader
from sb3_mrm.buffers.storage.plain import Chunks, PlainStorage, write_rows
from sb3_mrm.buffers.storage.pool import PoolArrays, release
from sb3_mrm.buffers.windows import WindowArrays, Windows, advance, cut_each_env, hold_rows
from sb3_mrm.jit import entry_kernel


def can_add_at_once(engine: Engine, block: StepReader) -> bool:
    """Frames are stored from Python, earlier infos are kept by the step, and a bad reward needs its error."""
    is_plain = isinstance(engine.pool.storage, PlainStorage)
    return is_plain and not engine.keeps_infos and bool(np.isfinite(block.step.rewards).all())


def add_at_once(engine: Engine, windows: Windows, label: Label, is_demonstrated: bool) -> None:
    """Add the block that the reader of ``windows`` holds. After an error, they can only be released."""
    layout, pool, arrays, block = engine.layout, engine.pool, windows.arrays, windows.reader
    n_envs = len(arrays.cursors)
    # The windows that a step closes lie between its bound and the next.
    bounds, steps_queued = np.zeros(len(block.obs) // n_envs + 1, np.int64), np.zeros(1, np.int64)
    pool.make_room(2 * len(block.obs))
    try:
        chunks = pool.storage.chunks  # type: ignore[attr-defined]
        _cut(arrays, layout, pool.arrays, chunks, block.obs, block.next_obs, block.step, bounds)
        windows.count = bounds.item(-1)
        if windows.count:
            label(windows, windows.positions)
        cut = arrays.closed, windows.positions, bounds, steps_queued, 0 if is_demonstrated else n_envs
        while not _queue(*cut, layout, pool.arrays, engine.queues.arrays):
            engine.queues.make_room()
    finally:
        for row_id in arrays.closed[bounds[steps_queued[0]] : bounds[-1], IDS : IDS + layout.held_ids].flat:
            release.py_func(pool.arrays, row_id)


@entry_kernel
def _cut(
    windows: WindowArrays,
    layout: Layout,
    pool: PoolArrays,
    chunks: Chunks,
    obs: np.ndarray,
    next_obs: np.ndarray,
    block: Step,
    bounds: np.ndarray,
) -> None:
    n_envs = len(windows.cursors)
    for step in range(len(bounds) - 1):
        rows = slice(step * n_envs, (step + 1) * n_envs)
        write_rows(chunks, windows.step_ids, obs[rows], next_obs[rows])
        one = Step(block.rewards[rows], block.dones[rows], block.endings[rows], block.columns[rows])
        bounds[step + 1] = cut_each_env(windows, layout, one, bounds[step])
        for row in range(bounds[step], bounds[step + 1]):
            hold_rows(windows.closed[row], layout, pool)
            windows.summaries[row].env += rows.start  # Where a rule finds its info.
        advance(windows, layout, pool)


@entry_kernel
def _queue(
    closed: np.ndarray,
    positions: np.ndarray,
    bounds: np.ndarray,
    steps_queued: np.ndarray,
    added_per_step: int,
    layout: Layout,
    pool: PoolArrays,
    queues: QueueArrays,
) -> bool:
    """Go on from ``steps_queued``. Returns whether there was room for all."""
    for step in range(steps_queued[0], len(bounds) - 1):
        rows = slice(bounds[step], bounds[step + 1])
        if not has_room(queues, positions[rows]):
            return False
        queues.totals[ADDED] += added_per_step
        push_all(queues, layout, pool, closed[rows], positions[rows])
        steps_queued[0] += 1
    return True
