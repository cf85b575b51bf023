"""Cuts each env's stream of steps into records while the steps are still together.

Cutting writes only to spare places. Nothing counts until :func:`advance`, so a rule that fails in
between leaves the buffer as it was.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers import records
from sb3_mrm.buffers.records import CUT_SHORT, IDS, TERMINATED, TRUNCATED, Column, Layout
from sb3_mrm.buffers.steps import RESET_FOLLOWS, Step, StepReader
from sb3_mrm.buffers.storage.base import STEP_IDS
from sb3_mrm.buffers.storage.pool import ObservationPool, PoolArrays, acquire, release
from sb3_mrm.jit import copy_bytes, entry_kernel, kernel
from sb3_mrm.rules.labeller import Transition, Unscale

# Columns of a cursor. The first three count the env's own steps.
NOW, OLDEST_OPEN, EPISODE_START, AWAITS_RESET = range(4)
_REWARD_NOT_FINITE = -1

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
_OUTCOME = ("reward", "terminated", "truncated")
_SAVED = ("cursors", "ids", "rewards", "columns")


class WindowArrays(NamedTuple):
    cursors: np.ndarray
    # A ring of recent steps per env, with one spare place for the step being added.
    ids: np.ndarray
    rewards: np.ndarray
    columns: np.ndarray
    # What the last cut would do.
    step_ids: np.ndarray
    next_cursors: np.ndarray
    closed: np.ndarray
    summaries: np.ndarray
    end_ids: np.ndarray  # Each window's first observation, then its last.


class Windows:
    """The open windows of a set of envs, and a rule's view of those just cut."""

    def __init__(
        self,
        n_envs: int,
        layout: Layout,
        pool: ObservationPool,
        columns: Sequence[Column],
        mask_size: int,
        begun_at_once: int,
    ) -> None:
        ring = (n_envs, _ring_size.py_func(layout))
        most_closed = n_envs * (math.ceil(layout.span / layout.stride) + begun_at_once)
        self.arrays = WindowArrays(
            np.zeros((n_envs, 4), np.int64),
            np.full((*ring, 2), -1, np.int32),
            np.zeros(ring, np.float32),
            np.zeros((*ring, layout.columns["bytes"].sum()), np.uint8),
            np.zeros(n_envs, STEP_IDS),
            np.zeros((n_envs, 4), np.int64),
            np.zeros((most_closed, layout.words), np.int32),
            np.zeros(most_closed, _SUMMARY),
            np.zeros(2 * most_closed, np.int32),
        )
        self.positions = np.zeros(most_closed, np.int64)
        self.count, self.span = 0, layout.span
        self.reader = StepReader(n_envs, pool.fields, columns, mask_size)
        self.recent_infos: deque[Sequence[dict[str, Any]]] = deque(maxlen=layout.span - 1)
        self.holds_env_actions = False  # Or else Box actions scaled to [-1, 1], as SB3's algorithms add them.
        self.outcomes = self.arrays.summaries
        self._outcome_columns = [self.outcomes[name] for name in _OUTCOME]
        self._layout, self._pool = layout, pool
        by_name = self.arrays.closed.view(records.record_dtype(layout, columns))[:, 0]
        self._first_actions = by_name["action"][:, layout.burn_in]
        self.acquire_ids()

    def acquire_ids(self) -> None:
        """Take the ids that the next step's observations are written to."""
        step_ids, now = self.arrays.step_ids, self.arrays.cursors[:, NOW]
        self._pool.make_room(2 * len(now))
        step_ids["previous"] = self.arrays.ids[np.arange(len(now)), (now - 1) % self.arrays.ids.shape[1], 1]
        for name in ("obs", "next_obs"):
            step_ids[name] = [acquire.py_func(self._pool.arrays) for _ in now]

    def release_ids(self) -> None:
        """The windows cannot be used afterwards."""
        step_ids = self.arrays.step_ids
        for row_id in (*self.held_ids(), *step_ids["obs"], *step_ids["next_obs"]):
            release.py_func(self._pool.arrays, row_id)

    def cut_step(self) -> None:
        """Cut the windows that end with the reader's step."""
        reader = self.reader
        self._pool.storage.write(self.arrays.step_ids, reader.obs, reader.next_obs)
        self.count = _cut_step(self.arrays, self._layout, reader.step)
        if self.count == _REWARD_NOT_FINITE:
            raise ValueError(
                f"Rewards must be finite, not {reader.step.rewards}. Check the env; nothing was stored."
            )

    def cut_open(self) -> None:
        """Cut every open window short, as a time-out would."""
        self.count = _cut_open(self.arrays, self._layout)

    def transitions(self, unscale: Unscale | None) -> list[Transition]:
        summaries, actions = self.arrays.summaries, self._first_actions
        if actions.ndim > 1 or unscale:
            actions = self._actions(unscale)
        action_of = actions.item if actions.ndim == 1 else actions.__getitem__
        ends, transitions = self._pool.copies(self.arrays.end_ids, 2 * self.count), []
        for row in range(self.count):
            env, terminated, truncated, interrupted, reward, _ = summaries.item(row)
            info = (self.recent_infos[-1] if interrupted else self.reader.infos)[env]
            fields = ends[2 * row], action_of(row), reward, ends[2 * row + 1], terminated, truncated, info
            transitions.append(tuple.__new__(Transition, fields))  # Twice as quick as Transition(*fields).
        return transitions

    def as_arrays(self, unscale: Unscale | None) -> Transition:
        count, infos = self.count, self.reader.infos
        if self.span > 1 or count != len(infos):
            where = self.arrays.summaries[["env", "interrupted"]][:count].tolist()
            infos = [(self.recent_infos[-1] if interrupted else infos)[env] for env, interrupted in where]
        obs: Any = {}
        next_obs: Any = {}
        for key, dtype, shape, _, offset, size in self._pool.fields:
            ends = np.ndarray(
                (2 * count, *shape), dtype, self._pool.read(self.arrays.end_ids, 2 * count, offset, size)
            )
            if key is None:
                obs, next_obs = ends[::2], ends[1::2]
            else:
                obs[key], next_obs[key] = ends[::2], ends[1::2]
        if len(self._outcome_columns[0]) != count:
            self._outcome_columns = [self.outcomes[name][:count] for name in _OUTCOME]
        rewards, terminated, truncated = self._outcome_columns
        fields = (
            obs,
            self._actions(unscale),
            rewards.copy(),
            next_obs,
            terminated.copy(),
            truncated.copy(),
            infos,
        )
        return tuple.__new__(Transition, fields)

    def _actions(self, unscale: Unscale | None) -> np.ndarray:
        actions = self._first_actions[: self.count]
        return unscale(actions) if unscale and not self.holds_env_actions else actions.copy()

    def earlier_infos(self, row: int) -> list[dict[str, Any]]:
        env, _, _, interrupted, _, length = self.arrays.summaries.item(row)
        latest_first = list(reversed(self.recent_infos))
        return [infos[env] for infos in latest_first[interrupted : interrupted + length - 1]]

    def features(self, entries: Sequence[np.ndarray]) -> np.ndarray:
        rows, pool = self.reader.obs, self._pool
        if self._layout.span > 1 or self.count != len(rows):
            rows = pool.read(self.arrays.end_ids[::2].copy(), self.count, 0, pool.row_bytes)
        if not pool.is_dict:
            return rows.view(pool.fields[0].dtype).take(entries[0], axis=1).astype(np.float64)
        parts = [
            rows[:, field.offset : field.offset + field.size].view(field.dtype)[:, chosen]
            for field, chosen in zip(pool.fields, entries, strict=True)
        ]
        return np.concatenate(parts, axis=1, out=np.empty((self.count, sum(map(len, entries)))))

    def held_ids(self) -> np.ndarray:
        """The pool rows that the rings refer to, once per reference."""
        ids, now = self.arrays.ids, self.arrays.cursors[:, NOW]
        is_spare = np.arange(ids.shape[1]) == now[:, None] % ids.shape[1]
        return ids[~is_spare[:, :, None] & (ids >= 0)]

    def state(self) -> dict[str, Any]:
        arrays = {name: getattr(self.arrays, name) for name in _SAVED}
        return arrays | {"recent_infos": list(self.recent_infos), "gymnasium": self.holds_env_actions}

    def restore(self, state: dict[str, Any]) -> None:
        self.holds_env_actions = state["gymnasium"]
        if len(state["cursors"]) != len(self.arrays.cursors):  # Other envs, which start afresh.
            return
        for name in _SAVED:
            getattr(self.arrays, name)[...] = state[name]
        self.recent_infos.extend(state["recent_infos"])
        now, oldest_open, episode_start, _ = self.arrays.cursors.T
        in_order = (episode_start >= 0) & (episode_start <= oldest_open) & (oldest_open <= now)
        is_written = np.arange(self.arrays.ids.shape[1]) < now[:, None]
        has_ids = (self.arrays.ids.min(axis=2) >= 0) | ~is_written
        if not ((in_order & (now - oldest_open < self._layout.span)).all() and has_ids.all()):
            raise ValueError("the open windows are out of order")


@kernel
def _ring_size(layout: Layout) -> int:
    return layout.burn_in + layout.span + 1


@kernel
def _write_record(windows: WindowArrays, layout: Layout, env: int, end: int, flags: int, row: int) -> None:
    """Write ``env``'s oldest open window, which ends before step ``end``."""
    first = windows.next_cursors[env, OLDEST_OPEN]
    burned_in = layout.burn_in > 0 and first > windows.next_cursors[env, EPISODE_START]
    start = first - layout.burn_in if burned_in else first
    ring = _ring_size(layout)
    first_id, last_id = windows.ids[env, first % ring, 0], windows.ids[env, (end - 1) % ring, 1]

    record = windows.closed[row]
    if not records.is_one_step(layout):  # It may have padding.
        for word in range(layout.words):
            record[word] = 0
    record[records.LENGTH] = end - first
    record[records.FLAGS] = flags | (records.BURNED_IN if burned_in else 0) | env << records.ENV_SHIFT
    for at in range(layout.id_count):  # Padding repeats the nearest real observation.
        record[IDS + at] = first_id if at < layout.burn_in else last_id
    if layout.held_ids > layout.id_count:
        record[IDS + layout.id_count] = windows.ids[env, first % ring, 1]
    reward = 0.0
    for step in range(start, end):
        at, place = step - first + layout.burn_in, step % ring
        record[layout.rewards_at + at] = np.float32(windows.rewards[env, place]).view(np.int32)
        if step >= first:
            reward += windows.rewards[env, place]
        if at < layout.action_count:
            record[IDS + at] = windows.ids[env, place, 0]
    for column in layout.columns:
        target, low, high = record.ctypes.data + column.in_record, start, start + 1
        if column.steps == records.EACH_STEP:
            target += (start - first + layout.burn_in) * column.bytes
            high = min(end, first - layout.burn_in + layout.action_count)
        elif column.steps == records.LAST_STEP:
            low, high = end - 1, end
        for step in range(low, high):
            source = windows.columns[env, step % ring].ctypes.data + column.in_step
            copy_bytes(target + (step - low) * column.bytes, source, column.bytes)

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
def _begin_cut(windows: WindowArrays) -> None:
    copy_bytes(windows.next_cursors.ctypes.data, windows.cursors.ctypes.data, windows.cursors.nbytes)


@entry_kernel
def _cut_open(windows: WindowArrays, layout: Layout) -> int:
    _begin_cut(windows)
    count = np.int64(0)
    for env in range(len(windows.cursors)):
        count = _cut(windows, layout, env, np.int64(CUT_SHORT), count)
    return int(count)


@entry_kernel
def _cut_step(windows: WindowArrays, layout: Layout, step: Step) -> int:
    if records.is_one_step(layout):
        return cut_each_env(windows, records.as_one_step(layout), step, np.int64(0))
    return cut_each_env(windows, layout, step, np.int64(0))


@kernel
def cut_each_env(windows: WindowArrays, layout: Layout, step: Step, count: int) -> int:
    """Write the windows that end with ``step`` after the first ``count``. Returns the new count."""
    _begin_cut(windows)
    for env, ids in enumerate(windows.step_ids):
        if not math.isfinite(step.rewards[env]):
            return _REWARD_NOT_FINITE
        cursor, ending = windows.next_cursors[env], step.endings[env] if step.dones[env] else 0
        is_reset = cursor[AWAITS_RESET] and ids.repeats and step.rewards[env] == 0 and not ending
        cursor[AWAITS_RESET] = ending & RESET_FOLLOWS
        if is_reset:
            continue
        if not ids.repeats:  # A new episode, or a reset that nobody announced: no window may span the jump.
            count = _cut(windows, layout, env, np.int64(CUT_SHORT), count)
        place = cursor[NOW] % _ring_size(layout)
        windows.ids[env, place, 0] = ids.previous if ids.repeats else ids.obs
        windows.ids[env, place, 1] = ids.next_obs
        windows.rewards[env, place] = step.rewards[env]
        copy_bytes(
            windows.columns[env, place].ctypes.data, step.columns[env].ctypes.data, step.columns.shape[1]
        )
        cursor[NOW] += 1
        count = _cut(windows, layout, env, ending & ~RESET_FOLLOWS, count)
    return count


@kernel
def hold_rows(record: np.ndarray, layout: Layout, pool: PoolArrays) -> None:
    for column in range(layout.held_ids):
        pool.references[np.uintp(record[IDS + column])] += 1


@kernel
def advance(windows: WindowArrays, layout: Layout, pool: PoolArrays) -> int:
    """Make the last cut count, once its records hold their rows. Returns the steps added."""
    ring, added = _ring_size(layout), 0
    for env, ids in enumerate(windows.step_ids):
        now = windows.cursors[env, NOW]
        if windows.next_cursors[env, NOW] > now:
            added += 1
            # The ring takes over the reference to each id that it now holds.
            if ids.repeats:
                pool.references[ids.previous] += 1
            else:
                ids.obs = acquire(pool)
            ids.previous, ids.next_obs = ids.next_obs, acquire(pool)
            for end in range(2):
                oldest_id = windows.ids[env, (now + 1) % ring, end]
                if oldest_id >= 0:
                    release(pool, oldest_id)
    copy_bytes(windows.cursors.ctypes.data, windows.next_cursors.ctypes.data, windows.cursors.nbytes)
    return added
