"""Cuts each env's stream of steps into records while the steps are still together.

Cutting writes only to spare places. Nothing counts until :func:`advance`, so a rule that fails in
between leaves the buffer as it was.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.intake import LoadedStep, Step
from sb3_mrm.buffers.records import (
    BURNED_IN,
    CUT_SHORT,
    FLAGS,
    IDS,
    LENGTH,
    TERMINATED,
    TRUNCATED,
    WORD,
    Layout,
)
from sb3_mrm.buffers.storage.pool import (
    EntryReader,
    Field,
    ObservationPool,
    PoolArrays,
    holds,
    release,
    spare_rows,
    write_spare,
)
from sb3_mrm.jit import copy_bytes, entry_kernel, kernel
from sb3_mrm.rules.labeller import Transition, Unscale

# Columns of a cursor, all counted in the env's own steps.
NOW, OLDEST_OPEN, EPISODE_START = range(3)
POOL_IS_FULL, REWARD_NOT_FINITE = -1, -2

_SUMMARY = np.dtype(
    [
        ("env", np.int32),
        ("terminated", bool),
        ("truncated", bool),
        ("interrupted", bool),  # It ends at the step before the one being added.
        ("reward", np.float64),
        ("length", np.int32),
    ],
    align=True,
)
_SAVED = ("cursors", "ids", "rewards", "actions", "states")


class WindowArrays(NamedTuple):
    cursors: np.ndarray
    # A ring of recent steps per env, with one spare place for the step being added.
    ids: np.ndarray
    rewards: np.ndarray
    actions: np.ndarray
    states: np.ndarray
    # What the last cut would do.
    next_cursors: np.ndarray
    new_rows: np.ndarray
    closed: np.ndarray
    summaries: np.ndarray
    end_ids: np.ndarray  # Each window's first observation, then its last.


class Windows:
    """The open windows of a set of envs, and a rule's view of those just cut."""

    def __init__(self, n_envs: int, layout: Layout, pool: ObservationPool, action: Field) -> None:
        ring = (n_envs, layout.burn_in + layout.span + 1)
        most_closed = n_envs * (math.ceil(layout.span / layout.stride) + 1)
        self.arrays = WindowArrays(
            np.zeros((n_envs, 3), np.int64),
            np.full((*ring, 2), -1, np.int32),
            np.zeros(ring, np.float32),
            np.zeros((*ring, action.size), np.uint8),
            np.zeros((*ring, layout.state_size), np.float32),
            np.zeros((n_envs, 3), np.int64),
            np.zeros(1, np.int64),
            np.zeros((most_closed, layout.words), np.int32),
            np.zeros(most_closed, _SUMMARY),
            np.zeros(2 * most_closed, np.int32),
        )
        self.positions = np.zeros(most_closed, np.int64)
        self.count = 0
        self.infos: Sequence[dict[str, Any]] = ()
        self.previous_infos: Sequence[dict[str, Any]] = ()
        self.outcomes = self.arrays.summaries
        self._layout, self._pool = layout, pool
        self._reader: EntryReader | None = None
        first_action = action._replace(offset=layout.actions_at * WORD + layout.burn_in * action.size)
        self._first_actions = first_action.view(self.arrays.closed.view(np.uint8))

    def cut_step(self, step: LoadedStep, infos: Sequence[dict[str, Any]]) -> None:
        while (count := _cut_step(self.arrays, self._layout, self._pool.arrays, *step)) == POOL_IS_FULL:
            self._pool.grow()
        if count == REWARD_NOT_FINITE:
            raise ValueError(
                f"Rewards must be finite, not {step[-1].rewards}. Check the env; nothing was stored."
            )
        self.count, self.infos = count, infos

    def cut_open(self) -> None:
        """Cut every open window short, as a time-out would."""
        self.count, self.infos = _cut_open(self.arrays, self._layout), ()

    def transitions(self, unscale: Unscale | None) -> list[Transition]:
        summaries, actions = self.arrays.summaries, self._first_actions
        if unscale:
            actions = unscale(actions[: self.count])
        elif actions.ndim > 1:
            actions = actions[: self.count].copy()
        action_of = actions.item if actions.ndim == 1 else actions.__getitem__
        ends, transitions = self._pool.copies(self.arrays.end_ids, 2 * self.count), []
        for row in range(self.count):
            env, terminated, truncated, interrupted, reward, _ = summaries.item(row)
            info = (self.previous_infos if interrupted else self.infos)[env]
            fields = ends[2 * row], action_of(row), reward, ends[2 * row + 1], terminated, truncated, info
            transitions.append(tuple.__new__(Transition, fields))  # Twice as quick as Transition(*fields).
        return transitions

    def features(self, entries: Sequence[np.ndarray]) -> np.ndarray:
        if self._reader is None or self._reader.entries is not entries:
            self._reader = EntryReader(self._pool, entries)
        return self._reader.read(self.arrays.end_ids, self.count)

    def held_ids(self) -> np.ndarray:
        """The pool rows that the rings refer to, once per reference."""
        ids, now = self.arrays.ids, self.arrays.cursors[:, NOW]
        is_spare = np.arange(ids.shape[1]) == now[:, None] % ids.shape[1]
        return ids[~is_spare[:, :, None] & (ids >= 0)]

    def let_go(self) -> None:
        """Give back the rings' pool rows. The windows cannot be used afterwards."""
        _release_all(self._pool.arrays, self.held_ids())

    def state(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.arrays, name) for name in _SAVED}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        for name in _SAVED:
            getattr(self.arrays, name)[...] = state[name]
        now, oldest_open, episode_start = self.arrays.cursors.T
        in_order = (episode_start >= 0) & (episode_start <= oldest_open) & (oldest_open <= now)
        is_written = np.arange(self.arrays.ids.shape[1]) < now[:, None]
        has_ids = (self.arrays.ids.min(axis=2) >= 0) | ~is_written
        if not ((in_order & (now - oldest_open < self._layout.span)).all() and has_ids.all()):
            raise ValueError("the open windows are out of order")


@kernel
def _write_record(windows: WindowArrays, layout: Layout, env: int, end: int, flags: int, row: int) -> None:
    """Write ``env``'s oldest open window, which ends before step ``end``."""
    first = windows.next_cursors[env, OLDEST_OPEN]
    burned_in = layout.burn_in > 0 and first > windows.next_cursors[env, EPISODE_START]
    start = first - layout.burn_in if burned_in else first
    ring = windows.ids.shape[1]
    first_id, last_id = windows.ids[env, first % ring, 0], windows.ids[env, (end - 1) % ring, 1]

    record = windows.closed[row]
    for word in range(layout.words):
        record[word] = 0
    record[LENGTH] = end - first
    record[FLAGS] = flags | (BURNED_IN if burned_in else 0)
    for column in range(layout.id_count):  # Padding repeats the nearest real observation.
        record[IDS + column] = first_id if column < layout.burn_in else last_id
    reward = 0.0
    for step in range(start, end):
        column, place = step - first + layout.burn_in, step % ring
        record[layout.rewards_at + column] = np.float32(windows.rewards[env, place]).view(np.int32)
        if step >= first:
            reward += windows.rewards[env, place]
        if column < layout.action_count:
            record[IDS + column] = windows.ids[env, place, 0]
            target = record[layout.actions_at :].ctypes.data + column * layout.action_bytes
            copy_bytes(target, windows.actions[env, place].ctypes.data, layout.action_bytes)
    state = windows.states[env, start % ring]
    copy_bytes(record[layout.state_at :].ctypes.data, state.ctypes.data, layout.state_size * WORD)

    summary = windows.summaries[row]
    summary.env, summary.reward, summary.length = env, reward, end - first
    summary.terminated, summary.truncated = flags & TERMINATED != 0, flags & (TRUNCATED | CUT_SHORT) != 0
    summary.interrupted = end == windows.cursors[env, NOW]
    windows.end_ids[2 * row], windows.end_ids[2 * row + 1] = first_id, last_id


@kernel
def _cut(windows: WindowArrays, layout: Layout, env: int, flags: int, count: int) -> int:
    """Cut ``env``'s full windows, or all of them when ``flags`` end the episode."""
    cursor = windows.next_cursors[env]
    end = cursor[NOW]
    while end - cursor[OLDEST_OPEN] >= (1 if flags else layout.span):
        _write_record(windows, layout, env, end, flags, count)
        cursor[OLDEST_OPEN] += layout.stride
        count += 1
    if flags:
        cursor[OLDEST_OPEN] = cursor[EPISODE_START] = end
    return count


@kernel
def _begin_cut(windows: WindowArrays) -> int:
    copy_bytes(windows.next_cursors.ctypes.data, windows.cursors.ctypes.data, windows.cursors.nbytes)
    windows.new_rows[0] = 0
    return 0


@entry_kernel
def _cut_open(windows: WindowArrays, layout: Layout) -> int:
    count = _begin_cut(windows)
    for env in range(len(windows.cursors)):
        count = _cut(windows, layout, env, np.int64(CUT_SHORT), count)
    return count


@entry_kernel
def _cut_step(
    windows: WindowArrays, layout: Layout, pool: PoolArrays, obs: np.ndarray, next_obs: np.ndarray, step: Step
) -> int:
    n_envs, ring = windows.rewards.shape
    if spare_rows(pool) < 2 * n_envs:
        return POOL_IS_FULL
    count = new_rows = np.int64(_begin_cut(windows))
    for env in range(n_envs):
        if not math.isfinite(step.rewards[env]):
            return REWARD_NOT_FINITE
        now, start = windows.cursors[env, NOW], env * pool.row_bytes
        obs_id = windows.ids[env, (now - 1) % ring, 1]
        if obs_id < 0 or not holds(pool, obs_id, obs[start:]):
            # A new episode, or a reset that nobody announced: no window may span the jump.
            count = _cut(windows, layout, env, np.int64(CUT_SHORT), count)
            obs_id = write_spare(pool, new_rows, obs[start:])
            new_rows += 1
        place = now % ring
        windows.ids[env, place, 0] = obs_id
        windows.ids[env, place, 1] = write_spare(pool, new_rows, next_obs[start:])
        new_rows += 1
        windows.rewards[env, place] = step.rewards[env]
        copy_bytes(
            windows.actions[env, place].ctypes.data, step.actions[env].ctypes.data, layout.action_bytes
        )
        copy_bytes(
            windows.states[env, place].ctypes.data, step.states[env].ctypes.data, layout.state_size * WORD
        )
        windows.next_cursors[env, NOW] += 1
        flags = (TRUNCATED if step.timeouts[env] else TERMINATED) if step.dones[env] else 0
        count = _cut(windows, layout, env, flags, count)
    windows.new_rows[0] = new_rows
    return int(count)


@kernel
def advance(windows: WindowArrays, pool: PoolArrays) -> int:
    """Make the last cut count, once its records hold their rows. Returns the steps added."""
    ring, added = windows.rewards.shape[1], 0
    for env in range(len(windows.cursors)):
        now = windows.cursors[env, NOW]
        if windows.next_cursors[env, NOW] > now:
            added += 1
            for side in range(2):
                pool.references[windows.ids[env, now % ring, side]] += 1
            for side in range(2):
                oldest_id = windows.ids[env, (now + 1) % ring, side]
                if oldest_id >= 0:
                    release(pool, oldest_id)
    copy_bytes(windows.cursors.ctypes.data, windows.next_cursors.ctypes.data, windows.cursors.nbytes)
    return added


@entry_kernel
def _release_all(pool: PoolArrays, ids: np.ndarray) -> None:
    for index in range(len(ids)):
        release(pool, ids[index])
