"""Checks the arguments of ``add`` and turns them into the plain arrays that kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.storage.pool import Field

_BYTE = np.dtype(np.uint8)


class Step(NamedTuple):
    """One step of every env, apart from its observations. Actions are rows of bytes."""

    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray  # Meaningful only where done.
    states: np.ndarray


# The observations, then the next ones, as the bytes of one env after another.
LoadedStep = tuple[np.ndarray, np.ndarray, Step]


class Intake:
    def __init__(self, n_envs: int, fields: Sequence[Field], action: Field, state_size: int) -> None:
        self._step = Step(
            np.zeros((n_envs, action.size), np.uint8),
            np.zeros(n_envs, np.float32),
            np.zeros(n_envs, bool),
            np.zeros(n_envs, bool),
            np.zeros((n_envs, state_size), np.float32),
        )
        self._actions = action.view(self._step.actions)
        self._obs, self._next_obs = (_Observations(name, n_envs, fields) for name in ("obs", "next_obs"))

    def load(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any], states: Any
    ) -> LoadedStep:
        _, rewards, dones, timeouts, own_states = self._step
        loaded = self._obs.as_bytes(obs), self._next_obs.as_bytes(next_obs), self._step
        _put(self._actions, action, "action")
        _put(rewards, reward, "reward")
        _put(dones, done, "done")
        if states is not None or own_states.size:
            _put(own_states, states, "states")
        if not isinstance(infos, (list, tuple, np.ndarray)) or len(infos) != len(dones):
            raise ValueError(f"infos must be a list with a dict for each of the {len(dones)} envs.")
        if any(dones.tobytes()):  # The quickest way to ask.
            for env in dones.nonzero()[0].tolist():
                timeouts[env] = infos[env].get("TimeLimit.truncated", False)
        return loaded


class _Observations:
    def __init__(self, name: str, n_envs: int, fields: Sequence[Field]) -> None:
        rows = np.zeros((n_envs, sum(field.size for field in fields)), np.uint8)
        self._name, self._bytes = name, rows.ravel()
        self._views = {field.key: field.view(rows) for field in fields}
        self._only = self._views.get(None)
        self._dtype, self._shape = fields[0].dtype, (n_envs, *fields[0].env_shape)

    def as_bytes(self, value: Any) -> np.ndarray:
        if self._only is None:
            for key, view in self._views.items():
                try:
                    part = value[key]
                except (KeyError, IndexError, TypeError):
                    raise ValueError(
                        f"This buffer takes Dict observations with the keys {list(self._views)}."
                    ) from None
                _put(view, part, key)
        elif type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._shape:
            return value.ravel().view(_BYTE)  # Spares a copy of each image.
        else:
            _put(self._only, value, self._name)
        return self._bytes


def _put(target: np.ndarray, value: Any, name: str | None) -> None:
    if type(value) is np.ndarray and value.dtype is target.dtype and value.shape == target.shape:
        target[...] = value
        return
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of numbers of shape {target.shape}, not {value!r:.80}.")
    if given.shape != target.shape:
        # Axes of length 1 may come and go, and each env's part may be flat. Nothing is broadcast.
        if given.squeeze().shape != target.squeeze().shape and given.shape != (len(target), target[0].size):
            raise ValueError(
                f"{name} has shape {given.shape}, but this buffer takes {target.shape}, with n_envs="
                f"{len(target)} first. Use the spaces and n_envs that it was built with."
            )
        given = given.reshape(target.shape)
    if target.dtype.kind in "fb" or given.dtype == target.dtype:
        target[...] = given
        return
    with np.errstate(invalid="ignore"):
        target[...] = given
    if (target != given).any():
        raise ValueError(
            f"{name} has values that the space's {target.dtype} cannot hold. Declare a wider space."
        )
