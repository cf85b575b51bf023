"""``DQN`` and ``QMixDQN`` beside SBX on wide perceptrons, and beside SB3 on images and grids, on one core.

Run with ``python -m benchmarks.dqn_targets [perceptrons] [images] [grids]``. It needs the ``bench`` and
``tasks`` extras. Figures are env steps per CPU second, and median ratios within a round.
"""

import os
import time
from functools import partial
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from minatar.gym import BaseEnv as MinAtar
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import sb3_mrm
from benchmarks.algorithms import dqn
from benchmarks.dqn_speed import ZOO, sbx_dqn
from benchmarks.timing import print_table, run_tables
from sb3_mrm.dqn.policies.precision import has_bfloat16

ROUNDS = 9
LUNAR_LANDER = {
    "policy_kwargs": {"net_arch": [256, 256]},
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
}


class OwnExtractor(BaseFeaturesExtractor):
    """MinAtar's network with layer norm, as a user of SB3 writes it."""

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space, 128)
        self.layers = nn.Sequential(
            *(nn.Conv2d(observation_space.shape[2], 16, 3), nn.GroupNorm(1, 16), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * 8 * 8, 128), nn.LayerNorm(128), nn.ReLU()),
        )

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations.permute(0, 3, 1, 2))


def speeds(models: list[Any], warm_up: int, steps: int) -> list[str]:
    """The first model's rate, and the others' ratios to it. They take turns."""

    def rate(model: Any) -> float:
        start = time.process_time()
        model.learn(steps, reset_num_timesteps=False)
        if not isinstance(model, sb3.DQN):
            model.predict(model.observation_space.sample(), deterministic=True)  # waits for JAX's last update
        return steps / (time.process_time() - start)

    for model in models:
        model.learn(warm_up)
    rates = np.array([list(map(rate, models)) for _ in range(ROUNDS)])
    ratios = np.median(rates[:, 1:] / rates[:, :1], axis=0)
    return [f"{np.median(rates[:, 0]):,.0f}", *(f"{ratio:.2f}x" for ratio in ratios)]


def perceptrons() -> None:
    """At the Zoo's settings."""

    def row(env: str, settings: dict[str, Any], warm_up: int, steps: int) -> list[object]:
        models = [each("MlpPolicy", env, seed=0, device="cpu", **settings) for each in (sbx_dqn, sb3_mrm.DQN)]
        return [env, *speeds(models, warm_up, steps)]

    cases = ("CartPole-v1", ZOO, 2048, 1024), ("LunarLander-v3", LUNAR_LANDER, 256, 128)
    print_table(["Env", "SBX", "`DQN`"], (row(*case) for case in cases))


def images() -> None:
    """NatureCNN at SB3's defaults, on an env that costs nothing."""
    columns: dict[str, Any] = {"SB3": sb3.DQN, "`DQN`": sb3_mrm.DQN, "`QMixDQN`": sb3_mrm.QMixDQN}
    if has_bfloat16(th.device("cpu")):
        columns |= {f"{name}, bfloat16": partial(columns[name], bfloat16=True) for name in list(columns)[1:]}

    def row(n_envs: int) -> list[object]:
        models = [dqn(each, "84x84x4", n_envs, buffer_size=1024) for each in columns.values()]
        return [n_envs, *speeds(models, 16 * n_envs, 8 * n_envs)]

    print_table(["Envs", *columns], map(row, (1, 8, 64)))


def grids() -> None:
    """One convolution and one dense layer with layer norm, on MinAtar's Breakout."""
    own = {"features_extractor_class": OwnExtractor, "net_arch": []}
    columns = {
        "SB3": partial(sb3.DQN, policy_kwargs=own),
        "`DQN`, the same extractor": partial(sb3_mrm.DQN, policy_kwargs=own),
        "`DQN`, `layer_norm=True`": partial(sb3_mrm.DQN, policy_kwargs={"layer_norm": True}),
    }
    shared = {"exploration_initial_eps": 0.05, "learning_starts": 0, "buffer_size": 20_000, "device": "cpu"}

    def row(n_envs: int, train_freq: int, batch_size: int) -> list[object]:
        settings = {"train_freq": train_freq, "batch_size": batch_size, "seed": 0, **shared}
        envs = partial(make_vec_env, partial(MinAtar, "breakout"), n_envs)
        models = [each("CnnPolicy", envs(), **settings) for each in columns.values()]
        steps = 40 * n_envs * train_freq
        return [n_envs, train_freq, batch_size, *speeds(models, steps, steps)]

    cases = (1, 4, 32), (1, 1, 32), (16, 1, 64)  # SB3's defaults, MinAtar's own, and many envs
    print_table(["Envs", "`train_freq`", "Batch", *columns], (row(*case) for case in cases))


if __name__ == "__main__":
    # Before JAX loads, so that every thread it starts inherits the one core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["JAX_PLATFORMS"] = "cpu"
    run_tables(perceptrons, images, grids)
