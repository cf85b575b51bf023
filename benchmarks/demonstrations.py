"""The steps that SB3's DQN needs on a sparse reward, with 20 demonstrations and without.

Run with ``python -m benchmarks.demonstrations``; it needs the ``tasks`` extra. Each finished run is a row of
the CSV file, and is not run again.
"""

import argparse
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC
from minigrid.wrappers import ImgObsWrapper
from scipy import stats
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.timing import print_table
from sb3_mrm import PartitionedReplayBuffer

ENV, BUDGET, TEST_EVERY, TEST_EPISODES, TEST_STEPS, THRESHOLD = (
    "MiniGrid-DoorKey-6x6-v0",
    200_000,
    4000,
    20,
    40,
    0.8,
)
SETTINGS = {
    **{"learning_rate": 1e-3, "buffer_size": BUDGET, "batch_size": 64, "gamma": 0.9, "train_freq": 1},
    **{"learning_starts": 1000, "target_update_interval": 500, "exploration_fraction": 0.1, "device": "cpu"},
}
N_ENVS = 8
# Each arm's keywords for our buffer, or None for SB3's, and how it gets the demonstrations.
ARMS = {
    "SB3's buffer": (None, None),
    "SB3's buffer, demonstrations added": (None, "added"),
    "uniform, demonstrations=": ({"rule": "uniform"}, "partition"),
    "default, demonstrations=": ({}, "partition"),
}


def make_env() -> gym.Env:
    return gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make(ENV)))


def way_to(env: gym.Env, kind: str) -> list[int]:
    """The shortest moves after which the agent faces the object of this kind."""
    world = env.unwrapped
    start = (*world.agent_pos, world.agent_dir)
    frontier, seen = deque([(start, [])]), {start}
    while True:
        (x, y, facing), moves = frontier.popleft()
        ahead = tuple(np.add((x, y), DIR_TO_VEC[facing]))
        if (cell := world.grid.get(*ahead)) is not None and cell.type == kind:
            return moves
        options = {Actions.left: (x, y, (facing - 1) % 4), Actions.right: (x, y, (facing + 1) % 4)}
        if cell is None or cell.can_overlap():
            options[Actions.forward] = (*ahead, facing)
        for move, state in options.items():
            if state not in seen:
                seen.add(state)
                frontier.append((state, [*moves, move]))


def demonstrate(seed: int) -> dict[str, np.ndarray]:
    """A planner fetches the key, opens the door and walks to the goal."""
    env, steps = make_env(), []
    first, _ = env.reset(seed=seed)
    for kind, last in (("key", Actions.pickup), ("door", Actions.toggle), ("goal", Actions.forward)):
        steps += [(action, *env.step(action)[:4]) for action in [*way_to(env, kind), last]]
    actions, observations, *outcomes = map(np.array, zip(*steps, strict=True))
    named = dict(zip(("rewards", "terminations", "truncations"), outcomes, strict=True))
    return {"observations": np.vstack([first, observations]), "actions": actions, **named}


def add_to_buffer(model: DQN, episodes: list[dict[str, np.ndarray]]) -> None:
    """Into SB3's buffer, whose rows take a step for each env. The first steps fill the last row up."""
    columns = [
        np.concatenate(parts)
        for parts in zip(
            *(
                (e["observations"][:-1], e["observations"][1:], e["actions"], e["rewards"], e["terminations"])
                for e in episodes
            ),
            strict=True,
        )
    ]
    for start in range(0, len(columns[0]), N_ENVS):
        rows = np.arange(start, start + N_ENVS) % len(columns[0])
        model.replay_buffer.add(*(column[rows] for column in columns), [{}] * N_ENVS)


class StopAtThreshold(BaseCallback):
    """Plays greedily on layouts drawn with seeds that neither training nor the demonstrations use."""

    def _on_training_start(self) -> None:
        self.envs, self.has_learned = make_vec_env(make_env, TEST_EPISODES, seed=10**6), False

    def _on_step(self) -> bool:
        if self.num_timesteps % TEST_EVERY == 0:
            obs, has_won = self.envs.reset(), np.zeros(TEST_EPISODES, bool)
            for _ in range(TEST_STEPS):
                obs, rewards, _, _ = self.envs.step(self.model.predict(obs, deterministic=True)[0])
                has_won |= rewards > 0
            self.has_learned = has_won.mean() >= THRESHOLD
        return not self.has_learned


def run(arm: str, seed: int) -> dict[str, object]:
    (keywords, how), buffer = ARMS[arm], {}
    episodes = [demonstrate(10**5 + 20 * seed + index) for index in range(20)]
    if keywords is not None:
        keywords = keywords | ({"demonstrations": episodes} if how else {})
        buffer = {"replay_buffer_class": PartitionedReplayBuffer, "replay_buffer_kwargs": keywords}
    model = DQN("MlpPolicy", make_vec_env(make_env, N_ENVS), seed=N_ENVS * seed, **SETTINGS, **buffer)
    if how == "added":
        add_to_buffer(model, episodes)
    model.learn(BUDGET, callback := StopAtThreshold())
    return {"arm": arm, "seed": seed, "steps": model.num_timesteps, "learned": callback.has_learned}


def summarise(runs: pd.DataFrame) -> None:
    """A run that never learned counts as the whole budget, which flatters its arm."""
    steps = {arm: rows["steps"].to_numpy() for arm, rows in runs.groupby("arm")}

    def ratio(arm: str, baseline: str) -> str:
        def of_means(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
            return first.mean(axis) / second.mean(axis)

        pair = steps[arm], steps[baseline]
        low, high = stats.bootstrap(pair, of_means, method="percentile", rng=0).confidence_interval
        return "" if arm == baseline else f"{of_means(*pair):.2f} ({low:.2f} to {high:.2f})"

    baselines, learned = list(ARMS)[:2], runs.groupby("arm")["learned"].sum()
    print_table(
        ["Arm", "Runs that learned", "Mean steps", *(f"Over {each}" for each in baselines)],
        (
            [
                arm,
                f"{learned[arm]} of {len(steps[arm])}",
                f"{steps[arm].mean():,.0f}",
                *(ratio(arm, each) for each in baselines),
            ]
            for arm in ARMS
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demonstrations.csv"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    options = parser.parse_args()
    th.set_num_threads(1)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    done = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    for seed in options.seeds:
        for arm in ARMS:
            if not any((row["arm"], row["seed"]) == (arm, seed) for row in done):
                done.append(run(arm, seed))
                pd.DataFrame(done).to_csv(options.out, index=False)
    summarise(pd.DataFrame(done))
