"""The one replay engine: close a window, label it, queue it; split a batch by quota, draw it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from sb3_mrm.buffers.intake import Intake
from sb3_mrm.buffers.queues import ADDED, STORED, QueueArrays, Queues, has_room, push
from sb3_mrm.buffers.records import IDS, Layout, make_workspace
from sb3_mrm.buffers.sampling.sampler import Choice, Sampler
from sb3_mrm.buffers.storage.pool import Field, ObservationPool, PoolArrays, claim
from sb3_mrm.buffers.windows import WindowArrays, Windows, advance
from sb3_mrm.checks import whole_number
from sb3_mrm.jit import entry_kernel
from sb3_mrm.rules import Labeller
from sb3_mrm.rules.labeller import FunctionLabeller

MAX_BATCH_ROWS = 2**24

# The arguments of ``add``, before ``states``.
StepArguments = tuple[Any, Any, Any, Any, Any, Sequence[dict[str, Any]]]


class Engine:
    def __init__(
        self,
        n_envs: int,
        layout: Layout,
        action: Field,
        pool: ObservationPool,
        labeller: Labeller,
        queues: Queues,
        sampler: Sampler,
    ) -> None:
        self.layout, self.action, self.pool = layout, action, pool
        self.labeller, self.queues, self.sampler = labeller, queues, sampler
        self._intake, self._windows = self._open_stream(n_envs)
        self._work, self._request = make_workspace(layout, 1), (1, 1)

    def _open_stream(self, n_envs: int) -> tuple[Intake, Windows]:
        intake = Intake(n_envs, self.pool.fields, self.action, self.layout.state_size)
        return intake, Windows(n_envs, self.layout, self.pool, self.action)

    @property
    def added(self) -> int:
        return self.queues.arrays.totals.item(ADDED)

    @property
    def stored(self) -> int:
        return self.queues.arrays.totals.item(STORED)

    def succeed(self, old: "Engine") -> None:
        """Take over an engine's quotas and random stream, and count on from its serial numbers."""
        rings = old.queues.arrays.rings
        self.queues.arrays.rings["oldest"] = rings["oldest"] + rings["count"]
        self.queues.arrays.quotas[:] = old.queues.arrays.quotas
        self.sampler.arrays.random_state[:] = old.sampler.arrays.random_state

    def add(self, step: StepArguments, states: Any) -> None:
        self._windows.cut_step(self._intake.load(*step, states), step[-1])
        self._store(self._windows, self.labeller)

    def close_windows(self) -> None:
        self._windows.cut_open()
        self._store(self._windows, self.labeller)

    def _store(self, windows: Windows, labeller: Labeller) -> None:
        if windows.count:
            labeller.label(windows, windows.positions)
        while not _commit(
            windows.arrays,
            self.layout,
            self.pool.arrays,
            self.queues.arrays,
            windows.positions,
            windows.count,
        ):
            self.queues.make_room()
        if self.layout.span > 1 and isinstance(self.labeller, FunctionLabeller):  # No other reads info.
            windows.previous_infos = tuple(windows.infos)

    def add_all(self, n_envs: int, steps: Callable[[], Iterable[StepArguments]], rehearsal: "Engine") -> None:
        """Add another stream of steps, whole or not at all.

        ``rehearsal`` is a tiny engine with the same settings. The rule runs there, so that a failure
        midway stores nothing here.
        """
        labeller = self.labeller.with_state(self.labeller.state())
        tape = _LabelTape(labeller)
        rehearsal._add_stream(n_envs, steps(), tape)
        tape.rewind()
        self._add_stream(n_envs, steps(), tape)
        self.labeller = labeller

    def _add_stream(self, n_envs: int, steps: Iterable[StepArguments], labeller: Labeller) -> None:
        intake, windows = self._open_stream(n_envs)
        try:
            for step in steps:
                windows.cut_step(intake.load(*step, None), step[-1])
                self._store(windows, labeller)
            windows.cut_open()
            self._store(windows, labeller)
        finally:
            windows.let_go()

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
            "previous_infos": cloudpickle.dumps(self._windows.previous_infos),
            "labeller": self.labeller.state(),
            "queues": self.queues.state(),
            "sampler": self.sampler.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Refill an empty engine."""
        self._windows.restore(state["windows"])
        self._windows.previous_infos = cloudpickle.loads(state["previous_infos"])
        held_ids = np.concatenate([self.queues.restore(state["queues"]), self._windows.held_ids()])
        self.pool.restore(state["pool"], held_ids)
        self.labeller = self.labeller.with_state(state["labeller"])
        self.sampler.restore(state["sampler"])


class _LabelTape(Labeller):
    """Records a labeller's answers and, once rewound, repeats them."""

    def __init__(self, labeller: Labeller) -> None:
        self._labeller = labeller
        self._positions: list[int] = []
        self._played: int | None = None

    def rewind(self) -> None:
        self._played = 0

    def label(self, arrivals: Any, positions: np.ndarray) -> None:
        if self._played is None:
            self._labeller.label(arrivals, positions)
            self._positions += positions[: arrivals.count].tolist()
        else:
            positions[: arrivals.count] = self._positions[self._played : self._played + arrivals.count]
            self._played += arrivals.count


@entry_kernel
def _commit(
    windows: WindowArrays,
    layout: Layout,
    pool: PoolArrays,
    queues: QueueArrays,
    positions: np.ndarray,
    count: int,
) -> bool:
    """Apply the last cut. It is one call so that Ctrl-C cannot leave it half done."""
    if not has_room(queues, positions[:count]):
        return False
    claim(pool, windows.new_rows[0])
    for row in range(count):
        for column in range(layout.id_count):
            pool.references[windows.closed[row, IDS + column]] += 1
    queues.totals[ADDED] += advance(windows, pool)
    for row in range(count):
        push(queues, layout, pool, windows.closed[row], positions[row])
    return True
