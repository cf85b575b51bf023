"""The one replay engine: close a window, label it, queue it; split a batch by quota, draw it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_mrm.buffers.arrivals import evict_excess, has_room, push_all
from sb3_mrm.buffers.queues import Queues
from sb3_mrm.buffers.records import (
    Column,
    Layout,
    as_one_step,
    is_one_step,
    make_layout,
    make_workspace,
    record_dtype,
)
from sb3_mrm.buffers.rings import ADDED, STORED, QueueArrays
from sb3_mrm.buffers.sampling.priorities import Priorities
from sb3_mrm.buffers.sampling.sampler import Choice, Sampler
from sb3_mrm.buffers.settings import Settings
from sb3_mrm.buffers.storage.pool import ObservationPool, PoolArrays, spare_ids
from sb3_mrm.buffers.windows import WindowArrays, Windows, advance, hold_rows
from sb3_mrm.checks import whole_number
from sb3_mrm.jit import entry_kernel, kernel
from sb3_mrm.rules import Arrivals, Partitions
from sb3_mrm.rules.labeller import FunctionLabeller

MAX_BATCH_ROWS = 2**24
MAX_OPEN_STEPS = 2**20
_DONE, _NEEDS_IDS, _NEEDS_SLOTS = range(3)

StepArguments = tuple[Any, ...]  # Those of ``add``.
Label = Callable[[Arrivals, np.ndarray], None]


class Engine:
    def __init__(
        self,
        settings: Settings,
        partitions: Partitions,
        capacity: int,
        n_envs: int,
        observation_space: spaces.Space,
        columns: Sequence[Column],
        before_new_stream: Callable[[bool], None],
        mask_size: int,
    ) -> None:
        self.columns, self.mask_size = columns, mask_size  # The actions in a mask, or 0 if none is kept.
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
        self._windows = self.new_windows(n_envs)
        # Only a rule that is a function can read infos.
        self.keeps_infos = layout.span > 1 and isinstance(self.labeller, FunctionLabeller)
        # Held weakly, so that a buffer's memory is freed as soon as it is dropped.
        self._before_new_stream: Any = weakref.WeakMethod(before_new_stream)
        self._awaits_first_step = True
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
    def holds_env_actions(self) -> bool:
        return self._windows.holds_env_actions

    @holds_env_actions.setter
    def holds_env_actions(self, value: bool) -> None:
        self._windows.holds_env_actions = value

    @property
    def last_slots(self) -> np.ndarray:
        """Those of the last batch that was chosen."""
        return self._work.slots

    def carry_on_from(self, old: "Engine") -> None:
        """Take over an engine's quotas and random stream, and count on from its serial numbers."""
        rings, self.holds_env_actions = old.queues.arrays.rings, old.holds_env_actions
        self.queues.arrays.rings["oldest"] = rings["oldest"] + rings["count"]
        self.queues.arrays.rings["share"] = rings["share"]
        self.queues.arrays.quotas[:] = old.queues.arrays.quotas
        self.sampler.arrays.random_state[:] = old.sampler.arrays.random_state

    def map_actions(self, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Change every action that is held, those of the open windows too."""
        stored = self.queues.arrays.records.view(self.record_dtype)["action"]
        for slots in map(self.queues.slots, range(len(self.queues.arrays.rings))):
            stored[slots] = change(stored[slots])
        recent = self._windows.arrays.columns[..., : self.action_bytes].view(stored.dtype)
        recent[...] = change(recent.reshape(-1, *self.columns[0].shape)).reshape(recent.shape)

    def new_windows(self, n_envs: int, begun_at_once: int = 1) -> Windows:
        """For a stream of steps. The ids of any but the envs' must be released afterwards.

        :param begun_at_once: The most windows that an env can begin in the steps that are cut together.
        """
        return Windows(n_envs, self.layout, self.pool, self.columns, self.mask_size, begun_at_once)

    def add(self, step: StepArguments) -> None:
        """Add a step of the envs."""
        windows = self._windows
        windows.reader.read(*step)
        if self._awaits_first_step or windows.reader.is_from_gymnasium != windows.holds_env_actions:
            self._before_new_stream()(windows.reader.is_from_gymnasium)
            self._awaits_first_step = False
        self.add_read(windows, self.labeller.label)

    def add_read(self, windows: Windows, label: Label, is_demonstrated: bool = False) -> None:
        """Add the step that the reader of ``windows`` holds."""
        windows.cut_step()
        self._store(windows, label, is_demonstrated)
        if self.keeps_infos:
            windows.recent_infos.append([dict(info or ()) for info in windows.reader.infos])

    def close_windows(self, windows: Windows | None = None, label: Label | None = None) -> None:
        (windows := windows or self._windows).cut_open()
        self._store(windows, label or self.labeller.label, False)

    def open_windows(self, labelled: bool) -> tuple[np.ndarray, np.ndarray]:
        """The records that closing them would store and, if asked for, their partitions. Nothing changes."""
        (windows := self._windows).cut_open()
        positions = np.zeros(windows.count, np.int64)
        if labelled and windows.count:
            self.labeller.with_state(self.labeller.state()).label(windows, positions)
        return windows.arrays.closed[: windows.count].copy(), positions

    def _store(self, windows: Windows, label: Label, is_demonstrated: bool) -> None:
        if windows.count:
            label(windows, windows.positions)
        cut = windows.arrays, windows.positions, windows.count, is_demonstrated
        while lack := _commit(*cut, self.layout, self.pool.arrays, self.queues.arrays):
            if lack == _NEEDS_IDS:
                self.pool.make_room(2 * len(windows.arrays.step_ids))
            else:
                self.queues.make_room()

    def choose(self, batch_size: int, batches: int) -> Choice:
        if (batch_size, batches) != self._request:
            size = whole_number("batch_size", batch_size, 1, MAX_BATCH_ROWS)
            rows = size * whole_number("batches", batches, 1, MAX_BATCH_ROWS // size)
            self._work, self._request = make_workspace(self.layout, rows), (size, rows // size)
        queues, windows = self.queues.arrays, self._windows
        if queues.totals.item(STORED) or queues.rings["count"].any():
            return self.sampler.choose(queues, self._work, self._request[0])
        windows.cut_open()
        if not windows.count:
            raise ValueError("The buffer is empty. Add a transition before sampling.")
        return self.sampler.choose_open(windows.arrays.closed[: windows.count], self._work)

    def evict_excess(self) -> None:
        evict_excess(self.queues.arrays, self.layout, self.pool.arrays)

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
        """Refill an empty engine. It may have another capacity and, if no window was open, other envs."""
        self._windows.restore(state["windows"])
        self._awaits_first_step = not state["windows"]["cursors"].any()
        self.pool.restore(state["pool"], *self.queues.restore(state["queues"]), self._windows.held_ids())
        self._windows.acquire_ids()
        self.labeller = self.labeller.with_state(state["labeller"])
        self.sampler.restore(state["sampler"])
        self.priorities.restore(state["priorities"], self.queues.arrays)


@entry_kernel
def _commit(
    windows: WindowArrays,
    positions: np.ndarray,
    count: int,
    is_demonstrated: bool,
    layout: Layout,
    pool: PoolArrays,
    queues: QueueArrays,
) -> int:
    """Apply the last cut. It is one call so that Ctrl-C cannot leave it half done."""
    if spare_ids(pool) < 2 * len(windows.step_ids):
        return _NEEDS_IDS
    if not has_room(queues, positions[:count]):
        return _NEEDS_SLOTS
    if is_one_step(layout):
        _apply(windows, positions[:count], is_demonstrated, as_one_step(layout), pool, queues)
    else:
        _apply(windows, positions[:count], is_demonstrated, layout, pool, queues)
    return _DONE


@kernel
def _apply(
    windows: WindowArrays,
    positions: np.ndarray,
    is_demonstrated: bool,
    layout: Layout,
    pool: PoolArrays,
    queues: QueueArrays,
) -> None:
    for row in range(len(positions)):
        hold_rows(windows.closed[row], layout, pool)
    added = advance(windows, layout, pool)
    queues.totals[ADDED] += 0 if is_demonstrated else added
    push_all(queues, layout, pool, windows.closed, positions)
