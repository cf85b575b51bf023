"""The goals that episodes achieved, kept apart from the records so that they outlive evicted neighbours.

A step has a place in one table, and an episode's places follow each other. Each env writes into a lane of
its own. When a lane is full, the episodes that no record points to are dropped and new lanes are laid out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.queues import ranges
from sb3_mrm.buffers.records import FIRST_STEP, Column
from sb3_mrm.buffers.storage.pool import Field
from sb3_mrm.buffers.windows import NOW
from sb3_mrm.jit import copy_bytes, entry_kernel, kernel

PLACE = Column("goal_place", np.dtype(np.int64), (), FIRST_STEP)
# A step's position: how many steps of its episode came before it, and how many after.
BEFORE, AFTER = range(2)
LANE = np.dtype(
    [
        ("first", np.int64),  # The place of the running episode's first step.
        ("next", np.int64),
        ("end", np.int64),
        ("steps", np.int64),  # The env's steps that were noted so far.
    ]
)
_FEWEST_SPARE_PLACES = 256  # In each lane.


class GoalArrays(NamedTuple):
    goals: np.ndarray  # Rows of bytes: the goal that each step achieved.
    positions: np.ndarray  # While an episode runs, AFTER is -1 - env.
    lanes: np.ndarray


class Goals:
    def __init__(self, field: Field, n_envs: int, keeps_infos: bool) -> None:
        self._field = field
        self.arrays = GoalArrays(
            np.zeros((0, field.size), np.uint8), np.zeros((0, 2), np.int32), np.zeros(n_envs, LANE)
        )
        self.infos = np.empty(0, object) if keeps_infos else None
        self._used = 0  # Places from here on belong to no lane and no episode.

    @property
    def nbytes(self) -> int:
        """Apart from the infos themselves."""
        return sum(each.nbytes for each in (*self.arrays, self.infos) if each is not None)

    def at(self, places: np.ndarray) -> np.ndarray:
        """These steps' goals, shaped as SB3 samples them."""
        goals = self.arrays.goals.take(places, axis=0).view(self._field.dtype)
        return goals.reshape(len(places), *self._field.sample_shape)

    def next_places(self, engine: Engine) -> np.ndarray:
        """Where each env's next step will be noted."""
        if _is_full(self.arrays.lanes):
            self.compact(engine)
        return self.arrays.lanes["next"].copy()

    def note_step(self, engine: Engine, longest_episode: int) -> None:
        """Note the step that the engine was last given, for each env where it stored it."""
        windows = engine._windows
        reader, step_ids, cursors = windows.reader, windows.arrays.step_ids, windows.arrays.cursors
        if self.infos is not None:
            for env in np.flatnonzero(cursors[:, NOW] > self.arrays.lanes["steps"]).tolist():
                self.infos[self.arrays.lanes["next"][env]] = reader.infos[env]
        step = reader.next_obs, self._field.offset, reader.step.dones
        _note_step(self.arrays, cursors, step_ids, *step, longest_episode)

    def end_episodes(self) -> bool:
        """Returns whether any was running."""
        were_running = (self.arrays.lanes["first"] < self.arrays.lanes["next"]).any()
        _end_episodes(self.arrays)
        return bool(were_running)

    def add_episode(self, goals: np.ndarray, infos: Sequence[dict[str, Any]] | None) -> np.ndarray:
        """Keep a whole episode, and return its steps' places. They hold until the next :meth:`compact`."""
        count, start = len(goals), self._used
        if start + count > len(self.arrays.goals):
            self.arrays, self.infos = self._moved(slice(start), slice(start), (start + count) * 5 // 4)
        places, steps = slice(start, start + count), np.arange(count)
        self._field._replace(offset=0).view(self.arrays.goals[places])[...] = np.reshape(
            goals, (count, *self._field.env_shape)
        )
        self.arrays.positions[places] = np.stack([steps, steps[::-1]], axis=1)
        if self.infos is not None:
            self.infos[places] = infos
        self._used += count
        return start + steps

    def compact_if_grown(self, engine: Engine) -> None:
        """For episodes that come whole, since they fill no lane."""
        if self._used > self.arrays.lanes["end"][-1] * 5 // 4:
            self.compact(engine)

    def restart_lanes(self, n_envs: int) -> None:
        """End the running episodes, and follow envs whose steps the engine counts from zero."""
        self.end_episodes()
        self.arrays = self.arrays._replace(lanes=np.zeros(n_envs, LANE))

    def compact(self, engine: Engine) -> None:
        """Keep the running episodes and those that records point to, and give each lane new room."""
        queues, positions, lanes = engine.queues, self.arrays.positions, self.arrays.lanes
        column = queues.arrays.records.view(engine.record_dtype)[PLACE.name][:, 0]
        slots = np.concatenate([queues.slots(partition) for partition in range(len(queues.arrays.rings))])
        held = column[slots]

        is_needed = np.zeros(len(positions), bool)  # Marks episodes by their first places.
        finished = held[positions[held, AFTER] >= 0]
        is_needed[finished - positions[finished, BEFORE]] = True
        firsts = np.flatnonzero(is_needed)
        lengths = positions[firsts, AFTER].astype(np.int64) + 1

        # The finished episodes come first. Then each running one, with the rest of its lane.
        running = lanes["next"] - lanes["first"]
        spare = max((lengths.sum() + running.sum()) // (4 * len(lanes)), _FEWEST_SPARE_PLACES)
        sizes = np.concatenate([lengths, running + spare])
        firsts, lengths = np.concatenate([firsts, lanes["first"]]), np.concatenate([lengths, running])
        new_firsts, size = np.cumsum(sizes) - sizes, int(sizes.sum())
        sources, targets = ranges(firsts, lengths), ranges(new_firsts, lengths)

        arrays, infos = self._moved(sources, targets, size)
        arrays.lanes["first"] = new_firsts[-len(lanes) :]
        arrays.lanes["next"] = arrays.lanes["first"] + running
        arrays.lanes["end"] = arrays.lanes["next"] + spare
        new_places = np.empty(len(positions), np.int64)
        new_places[sources] = targets
        held = new_places[held]
        if infos is not None:  # Only a step's own record needs its info.
            infos[np.bincount(held, minlength=size) == 0] = None
        try:
            column[slots] = held
        finally:  # Ctrl-C must not come between the two.
            self.arrays, self.infos, self._used = arrays, infos, size

    def _moved(
        self, sources: np.ndarray | slice, targets: np.ndarray | slice, size: int
    ) -> tuple[GoalArrays, Any]:
        def move(old: np.ndarray) -> np.ndarray:
            new = np.zeros((size, *old.shape[1:]), old.dtype)
            new[targets] = old[sources]
            return new

        goals, positions, lanes = self.arrays
        infos = None if self.infos is None else move(self.infos)
        return GoalArrays(move(goals), move(positions), lanes.copy()), infos

    def state(self) -> dict[str, Any]:
        return {"arrays": self.arrays._asdict(), "infos": self.infos, "used": self._used}

    def restore(self, state: dict[str, Any]) -> None:
        n_envs = len(self.arrays.lanes)
        arrays = {name: np.require(each, requirements=["C", "W"]) for name, each in state["arrays"].items()}
        self.arrays, self.infos, self._used = GoalArrays(**arrays), state["infos"], state["used"]
        if len(self.arrays.lanes) != n_envs:
            self.restart_lanes(n_envs)


@kernel
def is_running(table: GoalArrays, place: int) -> bool:
    return table.positions[place, AFTER] < 0


@kernel
def episode_of(table: GoalArrays, place: int) -> tuple[int, int]:
    """The first and the last place of a step's episode, as far as it has come."""
    before, after = table.positions[place, BEFORE], table.positions[place, AFTER]
    return place - before, place + after if after >= 0 else table.lanes[-1 - after].next - 1


@entry_kernel
def _is_full(lanes: np.ndarray) -> bool:
    is_full = False
    for lane in lanes:
        is_full |= lane.next == lane.end
    return is_full


@kernel
def _end_episode(table: GoalArrays, lane: Any) -> None:
    for place in range(lane.first, lane.next):
        table.positions[place, AFTER] = lane.next - 1 - place
    lane.first = lane.next


@entry_kernel
def _end_episodes(table: GoalArrays) -> None:
    for lane in table.lanes:
        _end_episode(table, lane)


@entry_kernel
def _note_step(
    table: GoalArrays,
    cursors: np.ndarray,
    step_ids: np.ndarray,
    next_obs: np.ndarray,
    offset: int,
    dones: np.ndarray,
    longest_episode: int,
) -> None:
    for env, lane in enumerate(table.lanes):
        if lane.steps == cursors[env, NOW]:
            continue
        if not step_ids[env].repeats:  # A reset that nobody announced.
            _end_episode(table, lane)
        copy_bytes(
            table.goals[lane.next].ctypes.data, next_obs[env].ctypes.data + offset, table.goals.shape[1]
        )
        table.positions[lane.next, BEFORE], table.positions[lane.next, AFTER] = (
            lane.next - lane.first,
            -1 - env,
        )
        lane.next += 1
        lane.steps += 1
        if dones[env] or lane.next - lane.first == longest_episode:
            _end_episode(table, lane)
