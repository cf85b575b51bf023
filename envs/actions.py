"""A wrapper that lets a DQN play an env whose actions have several parts."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

MAX_ACTIONS = 2**16  # a Q-network has an output for each


class DiscreteActions(gym.ActionWrapper, RecordConstructorArgs):
    """Number every combination of a MultiDiscrete or MultiBinary action from 0, the last part fastest.

    :param env: an env with such actions
    """

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.ActionWrapper.__init__(self, env)
        space = env.action_space
        if isinstance(space, spaces.MultiDiscrete):
            self._choices, self._first = space.nvec, space.start
        elif isinstance(space, spaces.MultiBinary):
            self._choices, self._first = np.full(space.shape, 2), np.zeros(space.shape, int)
        else:
            raise ValueError(f"DiscreteActions needs MultiDiscrete or MultiBinary actions, not {space}")
        count = math.prod(self._choices.ravel().tolist())
        if count > MAX_ACTIONS:
            raise ValueError(
                f"{space} has {count:,} combinations, and DiscreteActions takes {MAX_ACTIONS:,}: "
                "use an algorithm that chooses each part on its own, such as PPO"
            )
        self.action_space = spaces.Discrete(count)

    def action(self, action: Any) -> np.ndarray:
        parts = np.reshape(np.unravel_index(action, self._choices.ravel()), self._choices.shape)
        return (self._first + parts).astype(self.env.action_space.dtype)
