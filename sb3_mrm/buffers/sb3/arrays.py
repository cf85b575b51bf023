"""The attributes that code written for SB3's buffers reads and writes, worked out from the engine.

Records fill the arrays ``(buffer_size, n_envs, ...)`` in time order, and the newest is in row ``pos - 1``.
"""

import sys
from functools import partial
from threading import RLock
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.records import FLAGS, IDS, TERMINATED, TRUNCATED
from sb3_mrm.buffers.rings import ARRIVED
from sb3_mrm.buffers.sb3.lazy_array import LazyArray
from sb3_mrm.buffers.sb3.time_order import ranks_of, slots_at
from sb3_mrm.buffers.settings import Settings
from sb3_mrm.buffers.storage.pool import Field

_ENDED = TERMINATED | TRUNCATED


def _refuse(name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"Cannot write to {name}: {reason}. Store steps with add() or extend(), after reset() if they "
        "replace the old ones; to change each batch, override sample(). Nothing was changed."
    )


class _Array:
    """One of SB3's arrays, or for Dict observations a dict of them."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: "SB3Arrays | None", _owner: type) -> Any:
        if buffer is None:
            return self
        if sys._getframe(1).f_code is OffPolicyAlgorithm._setup_learn.__code__:
            # Under optimize_memory_usage it feigns a termination, as SB3 would lose a next observation.
            buffer.close_windows()
            return {}
        if buffer._engine.layout.is_sequence:
            raise AttributeError(
                f"This buffer holds sequences, so it has no {self._name}. Use transitions()."
            )

        def array(field: Field | None) -> LazyArray:
            read = partial(buffer._read_rows, self._name, field)
            write = partial(buffer._write_rows, self._name)
            return LazyArray(buffer.buffer_size, read, write, buffer._engine_lock)

        if not self._name.endswith("observations"):
            return array(None)
        arrays = _DictOfArrays({field.key: array(field) for field in buffer._engine.pool.fields})
        return arrays if buffer._engine.pool.is_dict else arrays[None]

    def __set__(self, buffer: "SB3Arrays", value: Any) -> None:
        if isinstance(arrays := getattr(buffer, self._name), dict):
            _refuse(self._name, "neighbouring rows share them")
        arrays[:] = value


class _DictOfArrays(dict[Any, LazyArray]):
    def __setitem__(self, key: str, value: Any) -> None:
        self[key][:] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class SB3Arrays(ReplayBuffer):
    _engine: Engine
    _engine_lock: RLock
    _settings: Settings
    _overrides_helpers = False

    observations = _Array()
    next_observations = _Array()
    actions = _Array()
    rewards = _Array()
    dones = _Array()
    timeouts = _Array()

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        helpers = ("to_torch", "_normalize_obs", "_normalize_reward")  # A draw is quicker without SB3's.
        cls._overrides_helpers = any(
            getattr(cls, name) is not getattr(ReplayBuffer, name) for name in helpers
        )

    def _through_own_helpers(self, env: VecNormalize | None) -> Any:
        return SimpleNamespace(
            normalize_obs=lambda obs: self._normalize_obs(obs, env),
            normalize_reward=lambda rewards: self._normalize_reward(rewards, env),
        )

    def close_windows(self) -> None:
        """End the open n-step windows and sequences, as a time-out would. Call it on a manual reset."""
        with self._engine_lock:
            self._engine.close_windows()

    def size(self) -> int:
        return min(-(-self._engine.stored // self.n_envs), self.buffer_size)

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        engine = self._engine
        if full and not engine.added and engine.queues.arrays.shares_space:  # SB3's new arrays hold zeros.
            zeros = {field.key: np.zeros((self.n_envs, *field.env_shape)) for field in engine.pool.fields}
            obs, nothing = zeros.get(None, zeros), np.zeros(self.n_envs)
            actions = np.zeros((self.n_envs, self.action_dim))
            for _ in range(self.buffer_size):
                self.add(obs, obs, actions, nothing, nothing, [{}] * self.n_envs)  # type: ignore[arg-type]
            self.close_windows()
        elif full != self.full:
            _refuse("full", "it follows from what is stored")

    @property
    def pos(self) -> int:
        arrived = self._engine.queues.arrays.totals.item(ARRIVED)
        return -(-arrived // self.n_envs) % self.buffer_size if self.full else self.size()

    @pos.setter
    def pos(self, pos: int) -> None:
        if pos != self.pos:
            _refuse("pos", "it follows from what is stored")

    def _ranks(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each env in each of these rows, its rank in time and whether a record is there."""
        rows_before = (rows - self.pos + self.size()) % self.buffer_size
        ranks = rows_before[:, None] * self.n_envs + np.arange(self.n_envs)
        return ranks, ranks < self._engine.stored

    def _rows_of(self, slots: np.ndarray) -> np.ndarray:
        if not self._engine.stored:  # They are of open windows.
            return np.zeros_like(slots)
        ranks = ranks_of(self._engine.queues.arrays, slots)
        return (ranks // self.n_envs + self.pos - self.size()) % self.buffer_size

    def _slots_in(self, rows: np.ndarray) -> np.ndarray:
        """The slot of a record in each row, from an env picked as SB3 picks it."""
        ranks, is_filled = self._ranks(rows)
        if not (is_filled[:, 0] & (-self.buffer_size <= rows) & (rows < self.buffer_size)).all():
            raise IndexError(f"An index names a row that holds nothing. The buffer has {self.size()} rows.")
        envs = np.random.randint(0, high=self.n_envs, size=(len(rows),)) % is_filled.sum(axis=1)
        return slots_at(self._engine.queues.arrays, ranks[:, 0] + envs)

    def _read_rows(self, name: str, field: Field | None, rows: np.ndarray) -> np.ndarray:
        layout, queues = self._engine.layout, self._engine.queues.arrays
        ranks, is_filled = self._ranks(rows)
        records = queues.records[slots_at(queues, ranks[is_filled])]
        by_name = records.view(self._engine.record_dtype)[:, 0]
        if field is not None:
            ids = records[:, IDS + (name == "next_observations")].copy()
            values = self._engine.pool.read(ids, len(ids), field.offset, field.size).view(field.dtype)
            values = values.reshape(len(ids), *field.sample_shape)
        elif name == "actions":
            values = by_name["action"].reshape(len(records), self.action_dim)
        elif name == "rewards":
            discounts = (self._settings.gamma or 0.0) ** np.arange(layout.span)
            values = (by_name["rewards"] @ discounts).astype(np.float32)
        else:
            flags = _ENDED if name == "dones" else TRUNCATED * self.handle_timeout_termination
            values = (records[:, FLAGS] & flags != 0).astype(np.float32)
        block = np.zeros(is_filled.shape + values.shape[1:], values.dtype)
        block[is_filled] = values
        return block

    def _write_rows(self, name: str, rows: np.ndarray, block: np.ndarray) -> None:
        layout, queues = self._engine.layout, self._engine.queues.arrays
        ranks, is_filled = self._ranks(rows)
        if name.endswith("observations"):
            _refuse(name, "neighbouring rows share them")
        if layout.span > 1:
            _refuse(name, "each step lies in several n-step windows (close_windows() ends an episode)")
        if name == "timeouts" and not self.handle_timeout_termination:
            _refuse(name, "this buffer has handle_timeout_termination=False")
        if block[~is_filled].any():
            _refuse(name, "a row holds nothing yet")
        if name == "rewards" and not np.isfinite(block).all():
            _refuse(name, "they must be finite")
        if name in ("dones", "timeouts") and not np.isin(block, (0, 1)).all():
            _refuse(name, "they must be 0 or 1")

        slots, values = slots_at(queues, ranks[is_filled]), block[is_filled]
        if name in ("actions", "rewards"):
            column = queues.records.view(self._engine.record_dtype)["action" if name == "actions" else name]
            column[slots] = values.reshape(len(values), *column.shape[1:])
        else:
            old = queues.records[slots, FLAGS] & _ENDED
            if name == "dones":
                new = np.where(values, np.where(old, old, TERMINATED), 0)
            else:
                new = np.where(values, TRUNCATED, np.where(old, TERMINATED, 0))
            queues.records[slots, FLAGS] += new - old
