"""Checks the arguments of ``add`` and copies them into the plain arrays that kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.pool import Field


class Step(NamedTuple):
    """One step of every env. Observations and actions are rows of bytes."""

    observations: np.ndarray
    next_observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray  # Meaningful only where done.
    states: np.ndarray


class Intake:
    def __init__(self, n_envs: int, fields: Sequence[Field], action: Field, state_size: int) -> None:
        observations, next_observations = np.zeros((2, n_envs, sum(f.size for f in fields)), np.uint8)
        self.step = Step(
            observations,
            next_observations,
            np.zeros((n_envs, action.size), np.uint8),
            np.zeros(n_envs, np.float32),
            np.zeros(n_envs, bool),
            np.zeros(n_envs, bool),
            np.zeros((n_envs, state_size), np.float32),
        )
        self._views = [(f.key, f.view(observations), f.view(next_observations)) for f in fields]
        self._actions = action.view(self.step.actions)

    def load(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Any], states: Any
    ) -> None:
        step = self.step
        for key, view, next_view in self._views:
            if key is None:
                _put(view, obs, "obs")
                _put(next_view, next_obs, "next_obs")
            else:
                try:
                    part, next_part = obs[key], next_obs[key]
                except (KeyError, IndexError, TypeError):
                    keys = [each[0] for each in self._views]
                    raise ValueError(f"This buffer takes Dict observations with the keys {keys}.") from None
                _put(view, part, key)
                _put(next_view, next_part, key)
        _put(self._actions, action, "action")
        _put(step.rewards, reward, "reward")
        _put(step.dones, done, "done")
        if states is not None or step.states.size:
            _put(step.states, states, "states")
        if not isinstance(infos, (list, tuple, np.ndarray)) or len(infos) != len(step.dones):
            raise ValueError(f"infos must be a list with a dict for each of the {len(step.dones)} envs.")
        for env in step.dones.nonzero()[0].tolist():
            step.timeouts[env] = infos[env].get("TimeLimit.truncated", False)


def _put(target: np.ndarray, value: Any, name: str) -> None:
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
