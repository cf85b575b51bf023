"""Stepping a vectorised env without SB3's deep copies."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE = (type(None), bool, int, float, str, np.number, np.bool_)


def step_function(env: VecEnv) -> Callable[[np.ndarray], VecEnvStepReturn]:
    """Return a function with the results of ``env.step``, which is quicker for a bare ``DummyVecEnv``."""
    if type(env) is DummyVecEnv and env.keys == [None] and not vars(env).keys() & {"step", "step_wait"}:
        return partial(_step_in_process, env)
    return env.step


def _step_in_process(vec_env: DummyVecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    observations, rewards, dones = vec_env.buf_obs[None], vec_env.buf_rews, vec_env.buf_dones  # type: ignore[index]
    infos = []
    for index, env in enumerate(vec_env.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        dones[index] = done = terminated or truncated
        vec_env.buf_infos[index] = info = _copy_info(info)
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = deepcopy(observation)
            observation, vec_env.reset_infos[index] = env.reset()
        observations[index] = observation
        infos.append(info)
    return observations.copy(), rewards.copy(), dones.copy(), infos


def _copy_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value if isinstance(value, _IMMUTABLE) else deepcopy(value) for key, value in info.items()}
