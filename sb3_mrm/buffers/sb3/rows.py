"""Reads the rows of SB3's own buffers back out, as the steps that were added."""

from collections.abc import Iterator
from operator import itemgetter

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_mrm.buffers.batches import map_observations
from sb3_mrm.buffers.engine import StepArguments


def steps_of(buffer: ReplayBuffer) -> Iterator[StepArguments]:
    """Oldest first. SB3 keeps no ``info``, so each holds the time-out flag alone."""
    size, shares_observations = buffer.buffer_size, buffer.optimize_memory_usage
    # When observations are shared, the newest next observation has overwritten the oldest row's.
    oldest = buffer.pos - size + shares_observations if buffer.full else 0
    for index in range(oldest, buffer.pos):
        if shares_observations:
            next_obs = buffer.observations[(index + 1) % size]
        else:
            next_obs = map_observations(itemgetter(index), buffer.next_observations)
        infos = [{"TimeLimit.truncated": bool(timeout)} for timeout in buffer.timeouts[index].tolist()]
        obs = map_observations(itemgetter(index), buffer.observations)
        yield obs, next_obs, buffer.actions[index], buffer.rewards[index], buffer.dones[index] != 0, infos
