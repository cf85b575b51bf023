"""Stepping and storing without SB3's checks and deep copies."""

from collections import OrderedDict
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.observations import Observation

if TYPE_CHECKING:
    from sb3_mrm.dqn import DQN

_IMMUTABLE = (type(None), bool, int, float, str, np.number, np.bool_)
_STEPPING_METHODS = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")


class Collecting:
    """Stands in for the env, and the model's storing. Only for a model that ``Acting`` applies to."""

    def __init__(self, guard: Guard, model: "DQN", env: VecEnv, buffer: ReplayBuffer) -> None:
        self._model: Any = model
        is_bare = type(env) is DummyVecEnv and guard.is_stock(env, *_STEPPING_METHODS)
        self.step = partial(_step_in_process, env) if is_bare else lambda actions: env.step(actions)  # type: ignore[arg-type]
        # SB3's deep copy is needless if `add` changes no argument. RecurrentDDQN has more to store.
        add = type(buffer).add if model._acting_networks and guard.is_stock(buffer, "add") else None
        self._adds_as_given = add in (ReplayBuffer.add, DictReplayBuffer.add, PartitionedReplayBuffer.add)
        is_usual = isinstance(env.observation_space, spaces.Box) and not buffer.optimize_memory_usage
        self._writes_rows = add is ReplayBuffer.add and is_usual

    def _store_transition(
        self,
        buffer: ReplayBuffer,
        actions: np.ndarray,
        new_obs: Observation,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        model, has_ended = self._model, True in dones.tolist()
        if self._writes_rows and model._vec_normalize_env is None:
            row = buffer.pos
            buffer.observations[row], buffer.next_observations[row] = model._last_obs, new_obs
            buffer.actions[row, :, 0], buffer.rewards[row] = actions, rewards
            buffer.dones[row] = buffer.timeouts[row] = 0.0
            for index in dones.nonzero()[0].tolist() if has_ended else ():
                if (last := infos[index].get("terminal_observation")) is not None:
                    buffer.next_observations[row, index] = last
                timed_out = infos[index].get("TimeLimit.truncated", False)
                buffer.timeouts[row, index] = timed_out and buffer.handle_timeout_termination
                buffer.dones[row, index] = 1.0
            buffer.pos = (row + 1) % buffer.buffer_size
            buffer.full |= buffer.pos == 0
        elif self._adds_as_given and model._vec_normalize_env is None and not has_ended:
            buffer.add(model._last_obs, new_obs, actions, rewards, dones, infos)  # type: ignore[arg-type]
        else:
            return model._store_transition(buffer, actions, new_obs, rewards, dones, infos)
        model._last_original_obs, model._last_obs = model._last_obs, new_obs


def _step_in_process(vec_env: DummyVecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    parts: dict[Any, np.ndarray] = vec_env.buf_obs
    whole, rewards, dones = parts.get(None), vec_env.buf_rews, vec_env.buf_dones
    infos = []
    for index, env in enumerate(vec_env.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        dones[index] = done = terminated or truncated
        vec_env.buf_infos[index] = info = _copy(info)
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = _copy(observation)
            observation, vec_env.reset_infos[index] = env.reset()
        if whole is None:
            for key, part in parts.items():
                part[index] = observation[key]
        else:
            whole[index] = observation
        infos.append(info)
    copies = OrderedDict((key, part.copy()) for key, part in parts.items()) if whole is None else whole.copy()
    return copies, rewards.copy(), dones.copy(), infos


def _copy(value: Any) -> Any:
    """``deepcopy``, quicker for what an info or an observation usually holds."""
    if type(value) is dict:
        return {key: each if isinstance(each, _IMMUTABLE) else _copy(each) for key, each in value.items()}
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)
