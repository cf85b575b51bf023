"""Undoes what SB3 does to an observation on its way from the env to a buffer."""

from typing import Any

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_mrm.callers import caller

ORIGINAL_LAST_OBS = "original_terminal_observation"


def _working_model() -> OffPolicyAlgorithm | None:
    """The model that is building, loading or filling the buffer, if any."""
    return caller(OffPolicyAlgorithm, "collect_rollouts", "_setup_model", "load_replay_buffer")


def transposed_images() -> dict[str | None, tuple[int, ...]]:
    """By Dict key, the stored shape of each image that the working model's env has channels last."""
    model = _working_model()
    transposer: Any = model and model.env and unwrap_vec_wrapper(model.env, VecTransposeImage)
    if transposer is None or transposer.skip:
        return {}
    space, keys = transposer.observation_space, getattr(transposer, "image_space_keys", [None])
    return {key: (space if key is None else space[key]).shape for key in keys}


class EnvView:
    def __init__(self) -> None:
        self.transposed: dict[str | None, tuple[int, ...]] = {}
        self.is_normalized = False
        self._env: VecEnv | None = None
        self.follow_model()

    def follow_model(self) -> None:
        """Take note of the working model's env."""
        model = _working_model()
        if model is None or model.env is None or model.env is self._env:
            return
        self._env, self.transposed = model.env, transposed_images()
        normalizer = model.get_vec_normalize_env()
        self.is_normalized = normalizer is not None
        if normalizer is not None and not isinstance(normalizer.venv.step_wait, _KeepsLastObs):
            normalizer.venv.step_wait = _KeepsLastObs(normalizer.venv)  # type: ignore[method-assign]

    def follow_data(self, transposed: dict[str | None, tuple[int, ...]]) -> None:
        """Take note of what stored steps tell of their env, unless a model has shown its own."""
        if self._env is None:
            self.transposed = transposed

    def in_env_layout(self, obs: Any, key: str | None = None) -> Any:
        """An observation, or an array of them."""
        if isinstance(obs, dict):
            return {key: self.in_env_layout(part, key) for key, part in obs.items()}
        return np.moveaxis(obs, -3, -1) if np.shape(obs)[-3:] == self.transposed.get(key) else obs


class _KeepsLastObs:
    """Notes an episode's last observation before ``VecNormalize`` clips it, which cannot be undone.

    It is no wrapper, because SB3 demands the same wrappers on the training and the evaluation env.
    """

    def __init__(self, env: VecEnv) -> None:
        self._step_wait = env.step_wait

    def __call__(self) -> VecEnvStepReturn:
        result = self._step_wait()
        for info in result[-1]:
            if "terminal_observation" in info:
                info[ORIGINAL_LAST_OBS] = info["terminal_observation"]
        return result
