"""The time of hindsight replay beside SB3's: ``python -m benchmarks.her [sample] [add]``.

The steps have the shapes, episode length and reward of the Fetch tasks. The target for sampling is 2x.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from benchmarks.timing import microseconds, print_table, run_tables
from sb3_mrm import PartitionedHerReplayBuffer

WIDTHS = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
EPISODE_LENGTH = 50
BUFFERS = {
    "SB3": HerReplayBuffer,
    "uniform": partial(PartitionedHerReplayBuffer, rule="uniform"),
    "default": PartitionedHerReplayBuffer,
}
COLUMNS = ["SB3, µs", "Uniform, µs", "Times as fast", "Default, µs", "Times as fast"]


class Fetch(gym.Env):
    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (n,), np.float64) for key, n in WIDTHS.items()})
    action_space = spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, _infos: object) -> np.ndarray:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def adder(buffer: HerReplayBuffer) -> Callable[[], None]:
    """A function that adds the next step of an episode that repeats."""
    generator, n_envs, steps = np.random.default_rng(0), buffer.n_envs, []
    obs = [
        {key: generator.random((n_envs, n)) for key, n in WIDTHS.items()} for _ in range(EPISODE_LENGTH + 1)
    ]
    for step in range(EPISODE_LENGTH):
        is_last = step == EPISODE_LENGTH - 1
        infos = [{"is_success": False, "TimeLimit.truncated": is_last} for _ in range(n_envs)]
        actions, rewards = np.zeros((n_envs, 4), np.float32), np.zeros(n_envs, np.float32)
        steps.append((obs[step], obs[step + 1], actions, rewards, np.full(n_envs, is_last), infos))
    stream = cycle(steps)
    return lambda: buffer.add(*next(stream))


def filled(env: VecEnv, size: int, n_envs: int, **keywords: object) -> dict[str, HerReplayBuffer]:
    """Each buffer, full and in the middle of an episode."""
    buffers = {}
    for name, cls in BUFFERS.items():
        buffers[name] = cls(size, env.observation_space, env.action_space, env, "cpu", n_envs, **keywords)
        add = adder(buffers[name])
        for _ in range(size // n_envs + EPISODE_LENGTH // 2):
            add()
    return buffers


def compared(calls: dict[str, Callable[[], object]]) -> tuple[float, ...]:
    theirs, uniform, default = microseconds(calls).values()
    return theirs, uniform, theirs / uniform, default, theirs / default


def sample() -> None:
    def rows():
        env = DummyVecEnv([Fetch])
        cases = [(10_000, 1, ""), (10_000, 16, ""), (100_000, 1, ""), (1_000_000, 16, "")]
        for size, n_envs, setting in [*cases, (10_000, 16, "VecNormalize"), (10_000, 16, "copy_info_dict")]:
            buffers = filled(env, size, n_envs, copy_info_dict=setting == "copy_info_dict")
            normalizer = VecNormalize(env) if setting == "VecNormalize" else None
            for batch_size in (32, 256, 2048):
                calls = {name: partial(each.sample, batch_size, normalizer) for name, each in buffers.items()}
                yield f"{size:,}", n_envs, setting, batch_size, *compared(calls)

    print_table(["Rows", "Envs", "With", "Batch", *COLUMNS], rows())


def add() -> None:
    def rows():
        for n_envs in (1, 16, 256):
            buffers = filled(DummyVecEnv([Fetch]), 102_400, n_envs)
            yield n_envs, *compared({name: adder(each) for name, each in buffers.items()})

    print_table(["Envs in one add", *COLUMNS], rows())


if __name__ == "__main__":
    run_tables(sample, add)
