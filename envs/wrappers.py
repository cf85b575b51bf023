"""Wrappers that work on any env."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_mrm.checks import real_number, whole_number

_STANDS_FOR_INFINITY = 1e30  # many envs give the largest float as a bound


class MaskVelocity(gym.ObservationWrapper, RecordConstructorArgs):
    """Drop entries from a Box observation, so that an agent needs memory to recover them.

    :param env: an env with a Box observation space
    :param indices: the entries to drop, along the last axis; negative ones count from the end
    """

    def __init__(self, env: gym.Env, indices: Sequence[int]) -> None:
        RecordConstructorArgs.__init__(self, indices=indices)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or not space.shape:
            raise ValueError(f"MaskVelocity needs a Box observation space with an axis, not {space}")
        if np.ndim(indices) != 1:
            raise ValueError(f"indices must be a list of entries to drop, such as [1, 3], not {indices!r}")
        size = space.shape[-1]
        dropped = [whole_number("Each of the indices", index, -size, size - 1) for index in indices]
        self._kept = np.delete(np.arange(size), dropped)
        if not self._kept.size:
            raise ValueError(f"indices {dropped} would drop all {size} entries: keep at least one")
        self.observation_space = gym.spaces.Box(
            self.observation(space.low), self.observation(space.high), dtype=space.low.dtype.type
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.asarray(observation).take(self._kept, axis=-1)


class ScaleObservation(gym.ObservationWrapper, RecordConstructorArgs):
    """Measure each entry of a Box observation from the middle of its bounds, in fixed units.

    An entry without two bounds is measured from zero.

    :param env: an env with a flat Box observation space
    :param units: what the entries are divided by; a shorter list repeats
    """

    def __init__(self, env: gym.Env, units: Sequence[float]) -> None:
        RecordConstructorArgs.__init__(self, units=units)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise ValueError(f"ScaleObservation needs a flat Box observation space, not {space}")
        if np.ndim(units) != 1 or not len(units) or space.shape[0] % len(units):
            raise ValueError(f"units must be a list whose length divides {space.shape[0]}, not {units!r}")
        checked = [real_number("Each of the units", unit, 1e-30, 1e30) for unit in units]
        self._units = np.resize(np.array(checked, np.float32), space.shape)
        bounds = np.array([space.low, space.high])
        low, high = np.where((abs(bounds) < _STANDS_FOR_INFINITY).all(0), bounds, 0)
        self._middle = low / 2 + high / 2
        with np.errstate(over="ignore"):
            self.observation_space = gym.spaces.Box(self.observation(space.low), self.observation(space.high))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return ((observation - self._middle) / self._units).astype(np.float32, copy=False)


class ReportSuccess(gym.Wrapper, RecordConstructorArgs):
    """Set ``info["is_success"]`` on an episode's last step. Put it outside the time limit.

    :param env: any env
    :param when: ``"survived"`` to the time limit, ``"terminated"`` within it, or ``"rewarded"``:
        terminated with a positive last reward
    """

    def __init__(self, env: gym.Env, when: str) -> None:
        RecordConstructorArgs.__init__(self, when=when)
        gym.Wrapper.__init__(self, env)
        if when not in ("survived", "terminated", "rewarded"):
            raise ValueError(f"when must be 'survived', 'terminated' or 'rewarded', not {when!r}")
        self._when = when

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = _, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            info["is_success"] = self._when == "terminated" or (
                self._when == "rewarded" and float(reward) > 0
            )
        elif truncated:
            info["is_success"] = self._when == "survived"
        return result
