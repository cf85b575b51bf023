"""How well stock algorithms learn from each hindsight buffer: ``python -m benchmarks.her_learning``.

Each finished run is a row of the CSV file, and is not run again. PointMaze needs gymnasium-robotics.
"""

import argparse
import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from scipy import stats
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.timing import print_table
from sb3_mrm import PartitionedHerReplayBuffer

ARMS = {
    "sb3": None,
    "uniform": {"rule": "uniform"},
    "priorities": {"rule": "uniform", "scheme": "proportional"},
    "auto": {"rule": "auto"},
    "auto-without-priorities": {"rule": "auto", "alpha": 0},
}
TASKS = {
    "bits": {
        "env": lambda: BitFlippingEnv(16),
        "algorithm": DQN,
        "steps": 20_000,
        "settings": {"gamma": 0.8, "target_update_interval": 200, "policy_kwargs": {"net_arch": [128]}},
    },
    "maze": {
        "env": lambda: gym.make("gymnasium_robotics:PointMaze_UMaze-v3"),
        "algorithm": SAC,
        "steps": 32_000,
        "settings": {
            **{"gamma": 0.97, "tau": 0.05, "ent_coef": 0.02, "learning_starts": 4000},
            "policy_kwargs": {"net_arch": [64, 64]},
        },
    },
}
SHARED = {"learning_rate": 3e-3, "batch_size": 128, "train_freq": 1, "learning_starts": 400, "device": "cpu"}
TRAINING_ENVS, TESTS, EPISODES_PER_TEST = 8, 8, 20
COLUMNS = ["task", "arm", "seed", *(f"success_{test + 1}" for test in range(TESTS))]


def success_rate(model: DQN | SAC, env: VecEnv) -> float:
    """The share of the envs in which the greedy policy reaches the goal within one episode."""
    obs, has_reached, has_ended = env.reset(), np.zeros(env.num_envs, bool), np.zeros(env.num_envs, bool)
    while not (has_reached | has_ended).all():
        obs, _, dones, infos = env.step(model.predict(obs, deterministic=True)[0])
        has_reached |= ~has_ended & [bool(info.get("is_success", info.get("success"))) for info in infos]
        has_ended |= dones
    return has_reached.mean()


def run(task: str, arm: str, seed: int) -> list[float]:
    """The success rate at evenly spaced points of one run."""
    make_env, algorithm, steps, settings = TASKS[task].values()
    test_env, rates = make_vec_env(make_env, EPISODES_PER_TEST, seed=10**6 + 100 * seed), []
    model = algorithm(
        "MultiInputPolicy",
        make_vec_env(make_env, TRAINING_ENVS),
        buffer_size=steps,
        replay_buffer_class=PartitionedHerReplayBuffer if ARMS[arm] else HerReplayBuffer,
        replay_buffer_kwargs=ARMS[arm],
        seed=100 * seed,  # Each env adds its index.
        **SHARED | settings,
    )

    def test_when_due(*_: object) -> bool:
        if model.num_timesteps >= steps * (len(rates) + 1) // TESTS:
            rates.append(success_rate(model, test_env))
        return True

    model.learn(steps, callback=test_when_due)
    return rates


def read(path: Path) -> dict[tuple[str, str, int], list[float]]:
    with path.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return {(task, arm, int(seed)): [*map(float, rates)] for task, arm, seed, *rates in rows}


def with_interval(values: np.ndarray) -> str:
    """The mean, and the half-width of its 95% interval by Student's t."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.3f} ± {half_width:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--csv", type=Path, default=Path("her-learning.csv"))
    options = parser.parse_args()
    th.set_num_threads(1)

    seeds = range(options.first_seed, options.first_seed + options.seeds)
    if not options.csv.exists():
        options.csv.write_text(",".join(COLUMNS) + "\n")
    for key in [(task, arm, seed) for task in options.tasks for seed in seeds for arm in options.arms]:
        if key not in read(options.csv):
            row = [*key, *run(*key)]
            with options.csv.open("a") as file:
                print(*row, sep=",", file=file)

    def rows():
        runs = read(options.csv)
        for task in options.tasks:
            rates = {arm: np.array([runs[task, arm, seed] for seed in seeds]) for arm in options.arms}
            for arm, each in rates.items():
                gains = (each - rates[options.arms[0]]).mean(axis=1)
                yield task, arm, *map(with_interval, (each.mean(axis=1), each[:, -1], gains))

    header = [
        "Task",
        "Buffer",
        "Success over the run",
        "At its end",
        f"Over the run, minus {options.arms[0]}",
    ]
    print_table(header, rows())


if __name__ == "__main__":
    main()
