"""Reads the rows of SB3's own buffers back out, as the steps that were added."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_mrm.buffers.batches import map_observations
from sb3_mrm.buffers.engine import StepArguments


def steps_of(buffer: ReplayBuffer, at_once: int = 1) -> Iterator[StepArguments]:
    """Oldest first, with the envs of up to ``at_once`` steps one after the other.

    SB3 keeps no ``info``, so each holds the time-out flag alone.
    """
    size, shares_observations = buffer.buffer_size, buffer.optimize_memory_usage
    # When observations are shared, the newest next observation has overwritten the oldest row's.
    oldest = buffer.pos + shares_observations if buffer.full else size
    for first, end in ((oldest, size), (0, buffer.pos)):
        for start in range(first, end, at_once):
            rows = partial(_rows, steps := slice(start, min(start + at_once, end)))
            if shares_observations:
                next_obs: Any = _rows(np.arange(start + 1, steps.stop + 1) % size, buffer.observations)
            else:
                next_obs = map_observations(rows, buffer.next_observations)
            infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in rows(buffer.timeouts).tolist()]
            obs = map_observations(rows, buffer.observations)
            yield obs, next_obs, rows(buffer.actions), rows(buffer.rewards), rows(buffer.dones) != 0, infos


def _rows(steps: slice | np.ndarray, column: np.ndarray) -> np.ndarray:
    taken = column[steps]
    return taken.reshape(len(taken) * taken.shape[1], *taken.shape[2:])
