"""Mountain Car with the reward of the multiple replay memories paper."""

import numpy as np
from gymnasium.envs.classic_control import MountainCarEnv


class MountainCarShaped(MountainCarEnv):
    """Gymnasium's Mountain Car, rewarded with ``10 * (next_position + 0.5)**2``, or 200 at the goal."""

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, _, terminated, truncated, info = super().step(action)
        reward = 200.0 if terminated else 10 * (float(observation[0]) + 0.5) ** 2
        return observation, reward, terminated, truncated, info
