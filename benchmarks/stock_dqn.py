"""Env steps per CPU second of SB3's own DQN on CartPole, with its buffer and with ours.

Run with ``python -m benchmarks.stock_dqn``.
"""

import statistics
import time

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.timing import print_table
from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer

BUFFERS = {"SB3's": None, "prioritized": PrioritizedReplayBuffer, "partitioned": PartitionedReplayBuffer}
ROUNDS, STEPS_PER_ENV = 25, 200
# Constant exploration, so that every round does the same work.
SETTINGS = {"exploration_initial_eps": 0.05, "seed": 0, "device": "cpu"}
CASES = {
    "SB3's defaults": (1, {}),
    "an update every step": (1, {"train_freq": 1}),
    "8 envs": (8, {}),
    "64 envs": (64, {}),
}


def speed(model: DQN) -> float:
    steps, start = STEPS_PER_ENV * model.n_envs, time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.process_time() - start)


def row(name: str, n_envs: int, keywords: dict) -> list[str]:
    models = [
        DQN(
            "MlpPolicy", make_vec_env("CartPole-v1", n_envs), replay_buffer_class=cls, **SETTINGS, **keywords
        ).learn(1000)
        for cls in BUFFERS.values()
    ]
    rounds = [[speed(model) for model in models] for _ in range(ROUNDS)]
    baseline, *others = map(statistics.median, zip(*rounds, strict=True))
    return [name, f"{baseline:,.0f}", *(f"{other:,.0f} ({other / baseline:.2f}x)" for other in others)]


if __name__ == "__main__":
    th.set_num_threads(1)
    print_table(["Settings", *BUFFERS], (row(name, *case) for name, case in CASES.items()))
