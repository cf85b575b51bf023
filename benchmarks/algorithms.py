"""``learn()`` of ``DQN`` and ``QMixDQN`` beside SB3's DQN, over observations, envs and buffers.

Run with ``python -m benchmarks.algorithms [TABLE ...]``. The env costs almost nothing, so that it hides
no overhead. Figures are env steps per CPU second.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_mrm
from benchmarks.contenders import ACTIONS, EPISODE_STEPS, GAMMA, SPACES, by_first_entry
from benchmarks.timing import print_table, run_tables

ROUNDS, SECONDS_PER_ROUND = 15, 0.1
POLICIES = {"8 floats": "Mlp", "Dict": "MultiInput", "84x84x4": "Cnn"}
BUFFERS = {"the default": sb3_mrm.PartitionedReplayBuffer, "priorities": sb3_mrm.PrioritizedReplayBuffer}
GRID = [(name, n_envs) for name in POLICIES for n_envs in (1, 8, 64)]


class Loop(gym.Env):
    """Repeats a few random observations. Its first episode is shorter by ``head_start`` steps."""

    action_space = ACTIONS

    def __init__(self, space: gym.Space, head_start: int) -> None:
        self.observation_space, self._step = space, head_start
        self._observations = [space.sample() for _ in range(16)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._step = step = (self._step + 1) % EPISODE_STEPS
        return self._observations[step % 16], step / EPISODE_STEPS, step == 0, False, {}


def envs(name: str, n_envs: int) -> DummyVecEnv:
    SPACES[name].seed(0)
    return DummyVecEnv([partial(Loop, SPACES[name], 3 * index) for index in range(n_envs)])


def speeds(models: list[Any], unit: int) -> list[str]:
    """The first model's median rate, and the others' median ratios to it within a round.

    They take turns, for the same whole number of ``unit`` steps.
    """

    def rate(model: Any, steps: int) -> float:
        start = time.process_time()
        model.learn(steps, reset_num_timesteps=False)
        return steps / (time.process_time() - start)

    slowest = min(rate(model.learn(2 * unit), unit) for model in models)
    steps = unit * (1 + int(SECONDS_PER_ROUND * slowest / unit))
    rates = np.array([[rate(model, steps) for model in models] for _ in range(ROUNDS)])
    ratios = np.median(rates[:, 1:] / rates[:, :1], axis=0)
    return [f"{np.median(rates[:, 0]):,.0f}", *(f"{ratio:.2f}x" for ratio in ratios)]


def dqn(algorithm: Callable[..., Any], name: str, n_envs: int, **keywords: Any) -> Any:
    """At SB3's defaults, but with constant exploration, so that every round does the same work."""
    settings = {"exploration_initial_eps": 0.05, "learning_starts": 0, "buffer_size": 20_000, **keywords}
    return algorithm(f"{POLICIES[name]}Policy", envs(name, n_envs), seed=0, device="cpu", **settings)


def shapes() -> None:
    columns = {
        "SB3's DQN": (sb3.DQN, None),
        **{f"with {name}": (sb3.DQN, cls) for name, cls in BUFFERS.items()},
        "Our `DQN`": (sb3_mrm.DQN, None),
        **{f"ours with {name}": (sb3_mrm.DQN, cls) for name, cls in BUFFERS.items()},
        "`QMixDQN`": (sb3_mrm.QMixDQN, None),
    }

    def row(name: str, n_envs: int) -> list[object]:
        models = [
            dqn(algorithm, name, n_envs, replay_buffer_class=cls) for algorithm, cls in columns.values()
        ]
        return [name, n_envs, *speeds(models, 4 * n_envs)]

    print_table(["Observation", "Envs", *columns], (row(*case) for case in GRID))


def rules() -> None:
    """A Python rule and n-step returns, on 8 floats."""

    def rows() -> Iterator[list[object]]:
        for partitions, n_steps in ((2, 1), (256, 1), (16, 5)):
            buffer = {
                "replay_buffer_class": sb3_mrm.PartitionedReplayBuffer,
                "replay_buffer_kwargs": {**by_first_entry(partitions), "n_steps": n_steps, "gamma": GAMMA},
            }
            for n_envs in (1, 8, 64):
                models = [dqn(sb3.DQN, "8 floats", n_envs, n_steps=n_steps)]
                models += [dqn(each, "8 floats", n_envs, **buffer) for each in algorithms]
                yield [partitions, n_steps, n_envs, *speeds(models, 4 * n_envs)]

    algorithms = sb3.DQN, sb3_mrm.DQN, sb3_mrm.QMixDQN
    header = ["Partitions", "`n_steps`", "Envs", "SB3's DQN", "with partitions", "Our `DQN`", "`QMixDQN`"]
    print_table(header, rows())


if __name__ == "__main__":
    run_tables(shapes, rules)
