"""What each of ``DQN``'s options costs, in Python and on the command line.

Run with ``python -m benchmarks.dqn_parts [parts] [command_line]``.
"""

import tempfile
from functools import partial
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_mrm
from benchmarks.algorithms import dqn, speeds
from benchmarks.contenders import ACTIONS
from benchmarks.timing import print_table, run_tables, seconds_to_run

# The observation, the number of envs, and the steps in a round.
CASES = ("8 floats", 1, 256), ("Dict", 64, 4096), ("84x84x4", 8, 32)


def with_masks(policy: str, envs: DummyVecEnv, **settings: Any) -> sb3_mrm.DQN:
    legal = np.arange(ACTIONS.n) > 0
    for env in envs.envs:
        env.action_masks = legal.copy
    return sb3_mrm.DQN(policy, envs, **settings)


PARTS = {
    "none": sb3_mrm.DQN,
    "action masks": with_masks,
    "double Q": partial(sb3_mrm.DQN, double_q=True),
    "layer norm": partial(sb3_mrm.DQN, policy_kwargs={"layer_norm": True}),
    "dueling": partial(sb3_mrm.DQN, policy_kwargs={"dueling": True}),
    "noisy layers": partial(sb3_mrm.DQN, policy_kwargs={"noisy": True}),
    "C51": partial(sb3_mrm.DQN, loss="c51"),
    "HL-Gauss": partial(sb3_mrm.DQN, loss="hl_gauss"),
    "`Rainbow`": sb3_mrm.Rainbow,
}


def parts() -> None:
    """Each part's env steps per CPU second, over those of SB3's DQN, which has none of them."""
    columns = [
        speeds([dqn(each, name, n_envs, buffer_size=4096) for each in (sb3.DQN, *PARTS.values())], steps)
        for name, n_envs, steps in CASES
    ]
    header = ["Part", *(f"{name}, `n_envs={n_envs}`" for name, n_envs, _ in CASES)]
    print_table(header, zip(["SB3's DQN", *PARTS], *columns, strict=True))


def command_line() -> None:
    """The median wall seconds of a whole process that trains Rainbow, with the same settings either way."""

    def row(steps: int) -> list[object]:
        program = f"import sb3_mrm; sb3_mrm.Rainbow('MlpPolicy', 'CartPole-v1', seed=0).learn({steps})"
        with tempfile.TemporaryDirectory() as folder, open(conf := f"{folder}/rainbow.yml", "w") as file:
            print(f"CartPole-v1: {{policy: MlpPolicy, n_timesteps: {steps}}}", file=file, flush=True)
            train = "-m sb3_mrm train --algo rainbow --env CartPole-v1 --seed 0 --eval-freq -1"
            command = [*train.split(), "--conf-file", conf, "--log-folder", folder]
            turns = [[seconds_to_run("-c", program), seconds_to_run(*command)] for _ in range(3)]
        return [f"{steps:,}", *np.median(turns, axis=0).tolist()]

    print_table(["Steps", "Python, s", "`sb3-mrm train`, s"], map(row, (1000, 10_000)))


if __name__ == "__main__":
    run_tables(parts, command_line)
