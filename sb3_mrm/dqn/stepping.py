"""Stepping a vectorised env without SB3's deep copies."""

from collections import OrderedDict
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
    is_bare = type(env) is DummyVecEnv and not vars(env).keys() & {"step", "step_wait"}
    return partial(_step_in_process, env) if is_bare else env.step  # type: ignore[arg-type]


def _step_in_process(vec_env: DummyVecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    parts: dict[Any, np.ndarray] = vec_env.buf_obs
    whole, rewards, dones = parts.get(None), vec_env.buf_rews, vec_env.buf_dones
    infos = []
    for index, env in enumerate(vec_env.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        dones[index] = done = terminated or truncated
        vec_env.buf_infos[index] = info = _copy_info(info)
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = deepcopy(observation)
            observation, vec_env.reset_infos[index] = env.reset()
        if whole is None:
            for key, part in parts.items():
                part[index] = observation[key]
        else:
            whole[index] = observation
        infos.append(info)
    copies = OrderedDict((key, part.copy()) for key, part in parts.items()) if whole is None else whole.copy()
    return copies, rewards.copy(), dones.copy(), infos


def _copy_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value if isinstance(value, _IMMUTABLE) else deepcopy(value) for key, value in info.items()}
