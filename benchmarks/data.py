"""Getting episodes into a buffer and out of it, in CPU microseconds for each transition.

Run with ``python -m benchmarks.data``. Each call starts from a new buffer.
"""

import os
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.contenders import ACTIONS, EPISODE_STEPS, SPACES, by_first_entry
from benchmarks.timing import print_table, run_tables
from sb3_mrm import PartitionedReplayBuffer

CASES = ("8 floats", 1000), ("8 floats", 200_000), ("84x84x4", 4000)
ROUNDS = 5
Episodes = list[dict[str, np.ndarray]]


def random_episodes(space: spaces.Box, steps: int) -> Episodes:
    random, is_last = np.random.default_rng(0), np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1
    shape = (EPISODE_STEPS + 1, *space.shape)
    return [
        {
            "observations": (random.random(shape, np.float32) * space.high).astype(space.dtype),
            "actions": random.integers(ACTIONS.n, size=EPISODE_STEPS),
            "rewards": random.random(EPISODE_STEPS, np.float32),
            "terminations": is_last,
            "truncations": np.zeros_like(is_last),
        }
        for _ in range(steps // EPISODE_STEPS)
    ]


def into_sb3(space: spaces.Box, steps: int, episodes: Episodes) -> ReplayBuffer:
    buffer = ReplayBuffer(steps, space, ACTIONS, "cpu")
    for observations, actions, rewards, dones, _ in map(dict.values, episodes):
        buffer.extend(observations[:-1], observations[1:], actions, rewards, dones, [[{}]] * EPISODE_STEPS)
    return buffer


def into_cpprb(space: spaces.Box, steps: int, episodes: Episodes) -> None:
    observation = {"shape": space.shape, "dtype": space.dtype}
    fields = {"obs": observation, "next_obs": observation, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    buffer = cpprb.PrioritizedReplayBuffer(steps, fields)
    for observations, actions, rewards, dones, _ in map(dict.values, episodes):
        buffer.add(obs=observations[:-1], next_obs=observations[1:], act=actions, rew=rewards, done=dones)


def calls(space: spaces.Box, steps: int) -> dict[str, Callable[[], object]]:
    new = partial(PartitionedReplayBuffer, steps, space, ACTIONS, "cpu")

    def extended(source: Any, **keywords: Any) -> PartitionedReplayBuffer:
        (buffer := new(**keywords)).extend(source)
        return buffer

    episodes = random_episodes(space, steps)
    full = extended(episodes)
    dataset = minari.create_dataset_from_buffers(
        f"random{steps}-v0",
        [EpisodeBuffer(**each) for each in episodes],
        observation_space=space,
        action_space=ACTIONS,
    )
    return {
        "SB3's `extend`": partial(into_sb3, space, steps, episodes),
        "cpprb's prioritized `add`, by the episode": partial(into_cpprb, space, steps, episodes),
        "`extend` with episodes": partial(extended, episodes),
        "the same with a rule in Python": partial(extended, episodes, **by_first_entry(3)),
        "`extend` with one of our buffers": partial(extended, full),
        "`extend` with SB3's buffer": partial(extended, into_sb3(space, steps, episodes)),
        "`extend` with a Minari dataset": partial(extended, dataset),
        "`demonstrations`": partial(new, demonstrations=episodes),
        "`episodes()`": full.episodes,
    }


def microseconds_per_step(name: str, steps: int) -> dict[str, float]:
    timed = calls(SPACES[name], steps)
    rounds = [
        [timeit.timeit(call, timer=time.process_time, number=1) for call in timed.values()]
        for _ in range(ROUNDS)
    ]
    return dict(zip(timed, np.median(rounds, axis=0) / steps * 1e6, strict=True))


def in_and_out() -> None:
    warnings.filterwarnings("ignore", module="minari")  # It asks for the dataset's author and the like.
    with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
        columns = [microseconds_per_step(*case) for case in CASES]
    header = ["Call", *(f"{steps:,} of {name}" for name, steps in CASES)]
    print_table(header, ([call, *(column[call] for column in columns)] for call in columns[0]))


if __name__ == "__main__":
    run_tables(in_and_out)
