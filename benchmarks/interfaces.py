"""A whole process that trains with one feature, from Python and from the command line.

Run with ``python -m benchmarks.interfaces``. Both get the same settings, and take turns.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3

import sb3_mrm
from benchmarks.algorithms import Loop
from benchmarks.contenders import ACTIONS, SPACES
from benchmarks.timing import print_table, run_tables, seconds_to_run

STEPS, ROUNDS = (1000, 10_000), 3
ALGORITHMS = {
    "dqn": sb3.DQN,
    "mrm_dqn": sb3_mrm.DQN,
    "rainbow": sb3_mrm.Rainbow,
    "recurrent_ddqn": sb3_mrm.RecurrentDDQN,
}


class Masked(Loop):
    def action_masks(self) -> np.ndarray:
        return np.arange(ACTIONS.n) > 0


gym.register("Masked-v0", Masked, kwargs={"space": SPACES["8 floats"], "head_start": 0})
gym.register("Pictures-v0", Loop, kwargs={"space": SPACES["84x84x4"], "head_start": 0})
gym.register("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv")


def features(folder: str) -> dict[str, tuple[str, str, dict[str, Any]]]:
    """Each one's algorithm, env and hyperparameters."""

    def buffer(name: str = "PartitionedReplayBuffer", policy: str = "Mlp", **keywords: Any) -> dict[str, Any]:
        return {"policy": f"{policy}Policy", "replay_buffer_class": name, "replay_buffer_kwargs": keywords}

    few_updates = {"train_freq": 200}  # Or the convolutions would hide the buffer.
    return {
        "the default buffer": ("dqn", "CartPole-v1", buffer()),
        "demonstrations": ("dqn", "CartPole-v1", buffer(demonstrations=f"{folder}/shown.pkl")),
        "hindsight replay": ("dqn", "Bits-v0", buffer("PartitionedHerReplayBuffer", "MultiInput")),
        "images on disk": ("dqn", "Pictures-v0", buffer(policy="Cnn", storage_dir=folder) | few_updates),
        "action masks": ("mrm_dqn", "Masked-v0", {"policy": "MlpPolicy"}),
        "`Rainbow`": ("rainbow", "CartPole-v1", {"policy": "MlpPolicy"}),
        "`RecurrentDDQN`": ("recurrent_ddqn", "CartPole-v1", {"policy": "MlpGruPolicy"}),
    }


def train(feature: str, steps: int, folder: str) -> None:
    algorithm, env, settings = features(folder)[feature]
    if name := settings.get("replay_buffer_class"):
        settings["replay_buffer_class"] = getattr(sb3_mrm, name)
    ALGORITHMS[algorithm](env=gym.make(env), seed=0, **settings).learn(steps)


def seconds(feature: str, steps: int, folder: str) -> list[float]:
    """The median wall time of the program, and of the command."""
    algorithm, env, settings = features(folder)[feature]
    (conf := Path(folder, "block.yml")).write_text(json.dumps({env: settings | {"n_timesteps": steps}}))
    program = f"from benchmarks.interfaces import train; train{feature, steps, folder}"
    line = f"-m sb3_mrm train --algo {algorithm} --env {env} --seed 0 --eval-freq -1 --verbose 0"
    command = [*line.split(), "--gym-packages", "benchmarks.interfaces", "-conf", str(conf), "-f", folder]
    turns = [[seconds_to_run("-c", program), seconds_to_run(*command)] for _ in range(ROUNDS)]
    return np.median(turns, axis=0).tolist()


def whole_processes() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shown = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=50_000, learning_starts=50_000, seed=0)
        shown.learn(50_000).save_replay_buffer(f"{folder}/shown.pkl")
        header = ["Feature", *(f"{steps:,} steps, {way}" for steps in STEPS for way in ("Python", "command"))]
        rows = (
            [feature, *(each for steps in STEPS for each in seconds(feature, steps, folder))]
            for feature in features(folder)
        )
        print_table(header, rows)


if __name__ == "__main__":
    run_tables(whole_processes)
