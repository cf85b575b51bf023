"""The previous reward as an input. ``predict`` is never told a reward, so it travels in the observation."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

KEY = "previous_reward"
Extended = np.ndarray | dict[str, object]


class PreviousReward(gym.Wrapper, RecordConstructorArgs):
    """Add the reward of the step before to each observation; it is 0 at the start of an episode.

    A vector gets one more entry and a Dict gets the key ``"previous_reward"``. Any other observation
    becomes a Dict of ``"observation"`` and that key.

    :param env: any env
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        space, reward_space = env.observation_space, spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        if self._is_vector:
            self.observation_space = spaces.flatten_space(spaces.Tuple([space, reward_space]))
            return
        parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        if KEY in parts:
            raise ValueError(f"The observation already has the key {KEY!r}: wrap the env only once")
        self.observation_space = spaces.Dict({**parts, KEY: reward_space})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Extended, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._extend(observation, 0.0), info

    def step(self, action: object) -> tuple[Extended, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._extend(observation, reward), reward, terminated, truncated, info

    def _extend(self, observation: Any, reward: SupportsFloat) -> Extended:
        entry = np.array([reward], np.float32)
        if self._is_vector:
            return np.concatenate([observation, entry], dtype=self.observation_space.dtype)
        return {
            **(observation if isinstance(observation, dict) else {"observation": observation}),
            KEY: entry,
        }
