"""The one replay engine: close a window, label it, queue it; split a batch by quota, draw it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_mrm.buffers.arrivals import has_room, push_all
from sb3_mrm.buffers.queues import Queues
from sb3_mrm.buffers.records import IDS, Column, Layout, make_layout, make_workspace, record_dtype
from sb3_mrm.buffers.rings import ADDED, STORED, QueueArrays
from sb3_mrm.buffers.sampling.priorities import Priorities
from sb3_mrm.buffers.sampling.sampler import Choice, Sampler
from sb3_mrm.buffers.settings import Settings
from sb3_mrm.buffers.storage.pool import ObservationPool, PoolArrays, spare_ids
from sb3_mrm.buffers.windows import WindowArrays, Windows, advance
from sb3_mrm.checks import whole_number
from sb3_mrm.jit import entry_kernel
from sb3_mrm.rules import Arrivals, Partitions
from sb3_mrm.rules.labeller import FunctionLabeller

MAX_BATCH_ROWS = 2**24
MAX_OPEN_STEPS = 2**20
_DONE, _NEEDS_IDS, _NEEDS_SLOTS = range(3)

StepArguments = tuple[Any, ...]  # Those of ``add``.
_Label = Callable[[Arrivals, np.ndarray], None]


class Engine:
    def __init__(
        self,
        settings: Settings,
        partitions: Partitions,
        capacity: int,
        n_envs: int,
        observation_space: spaces.Space,
        columns: Sequence[Column],
    ) -> None:
        self.columns = columns
        self.layout = layout = make_layout(
            settings.n_steps, settings.sequence_length, settings.burn_in, columns
        )
        open_steps = n_envs * (layout.burn_in + layout.span)
        whole_number("n_envs times the steps in a window", open_steps, 1, MAX_OPEN_STEPS)
        self.record_dtype, self.action_bytes = record_dtype(layout, columns), layout.columns["bytes"].item(0)
        scheme = settings.scheme_for(partitions)
        self.pool = ObservationPool(
            observation_space, capacity + 4 * n_envs, settings.compression, settings.storage_dir
        )
        self.labeller = partitions.labeller.with_state(partitions.labeller.state())
        self.queues = Queues(layout, capacity, partitions, scheme.alpha > 0, scheme.recency)
        self.sampler = Sampler(partitions, scheme, settings.bias_correction, settings.beta_steps)
        self.priorities = Priorities(scheme, self.queues.arrays)
        self._windows = Windows(n_envs, layout, self.pool, columns)
        # Only a rule that is a function can read infos.
        self._keeps_infos = layout.span > 1 and isinstance(self.labeller, FunctionLabeller)
        self._work, self._request = make_workspace(layout, 1), (1, 1)

    @property
    def added(self) -> int:
        return self.queues.arrays.totals.item(ADDED)

    @property
    def stored(self) -> int:
        return self.queues.arrays.totals.item(STORED)

    @property
    def nbytes(self) -> int:
        return self.pool.nbytes + self.queues.nbytes + sum(each.nbytes for each in self._windows.arrays)

    @property
    def last_slots(self) -> np.ndarray:
        """Those of the last batch that was chosen."""
        return self._work.slots

    def carry_on_from(self, old: "Engine") -> None:
        """Take over an engine's quotas and random stream, and count on from its serial numbers."""
        rings = old.queues.arrays.rings
        self.queues.arrays.rings["oldest"] = rings["oldest"] + rings["count"]
        self.queues.arrays.rings["share"] = rings["share"]
        self.queues.arrays.quotas[:] = old.queues.arrays.quotas
        self.sampler.arrays.random_state[:] = old.sampler.arrays.random_state

    def add(self, step: StepArguments, windows: Windows | None = None, label: _Label | None = None) -> None:
        """Add a step to the envs' own stream, or else to the one that ``windows`` cuts."""
        windows = windows or self._windows
        windows.reader.read(*step)
        windows.cut_step()
        self._store(windows, label or self.labeller.label)
        if self._keeps_infos:
            windows.recent_infos.append([dict(info or ()) for info in windows.reader.infos])

    def close_windows(self) -> None:
        self._windows.cut_open()
        self._store(self._windows, self.labeller.label)

    def _store(self, windows: Windows, label: _Label) -> None:
        if windows.count:
            label(windows, windows.positions)
        cut = windows.arrays, windows.positions, windows.count
        while lack := _commit(*cut, self.layout, self.pool.arrays, self.queues.arrays):
            if lack == _NEEDS_IDS:
                self.pool.make_room(2 * len(windows.arrays.step_ids))
            else:
                self.queues.make_room()

    def add_all(self, n_envs: int, steps: Callable[[], Iterable[StepArguments]], dry_run: "Engine") -> None:
        """Add another stream of steps, whole or not at all.

        ``dry_run`` is a tiny engine with the same settings. The rule runs there, so that a failure
        midway stores nothing here.
        """
        labeller, answers = self.labeller.with_state(self.labeller.state()), deque[int]()

        def ask(arrivals: Arrivals, positions: np.ndarray) -> None:
            labeller.label(arrivals, positions)
            answers.extend(positions[: arrivals.count].tolist())

        def repeat(arrivals: Arrivals, positions: np.ndarray) -> None:
            positions[: arrivals.count] = [answers.popleft() for _ in range(arrivals.count)]

        dry_run._add_stream(n_envs, steps(), ask)
        self._add_stream(n_envs, steps(), repeat)
        self.labeller = labeller

    def _add_stream(self, n_envs: int, steps: Iterable[StepArguments], label: _Label) -> None:
        windows = Windows(n_envs, self.layout, self.pool, self.columns)
        try:
            for step in steps:
                self.add(step, windows, label)
            windows.cut_open()
            self._store(windows, label)
        finally:
            windows.release_ids()

    def choose(self, batch_size: int, batches: int) -> Choice:
        if (batch_size, batches) != self._request:
            size = whole_number("batch_size", batch_size, 1, MAX_BATCH_ROWS)
            rows = size * whole_number("batches", batches, 1, MAX_BATCH_ROWS // size)
            self._work, self._request = make_workspace(self.layout, rows), (size, rows // size)
        queues, windows = self.queues.arrays, self._windows
        if queues.totals.item(STORED):
            return self.sampler.choose(queues, self._work, self._request[0])
        windows.cut_open()
        if not windows.count:
            raise ValueError("The buffer is empty. Add a transition before sampling.")
        return self.sampler.choose_open(windows.arrays.closed[: windows.count], self._work)

    def state(self) -> dict[str, Any]:
        return {
            "pool": self.pool.state(),
            "windows": self._windows.state(),
            "labeller": self.labeller.state(),
            "queues": self.queues.state(),
            "sampler": self.sampler.state(),
            "priorities": self.priorities.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Refill an empty engine."""
        self._windows.restore(state["windows"])
        held_ids = np.concatenate([self.queues.restore(state["queues"]), self._windows.held_ids()])
        self.pool.restore(state["pool"], held_ids)
        self._windows.acquire_ids()
        self.labeller = self.labeller.with_state(state["labeller"])
        self.sampler.restore(state["sampler"])
        self.priorities.restore(state["priorities"], self.queues.arrays)


@entry_kernel
def _commit(
    windows: WindowArrays,
    positions: np.ndarray,
    count: int,
    layout: Layout,
    pool: PoolArrays,
    queues: QueueArrays,
) -> int:
    """Apply the last cut. It is one call so that Ctrl-C cannot leave it half done."""
    if spare_ids(pool) < 2 * len(windows.step_ids):
        return _NEEDS_IDS
    if not has_room(queues, positions[:count]):
        return _NEEDS_SLOTS
    for row in range(count):
        for column in range(layout.held_ids):
            pool.references[windows.closed[row, IDS + column]] += 1
    queues.totals[ADDED] += advance(windows, pool)
    push_all(queues, layout, pool, windows.closed, positions[:count])
    return _DONE
