"""What each of ``DQN``'s options costs.

Run with ``python -m benchmarks.dqn_parts``.
"""

from functools import partial
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_mrm
from benchmarks.algorithms import dqn, speeds
from benchmarks.contenders import ACTIONS
from benchmarks.timing import print_table, run_tables

# The observation, the number of envs, and the steps in a round.
CASES = ("8 floats", 1, 256), ("Dict", 64, 4096), ("84x84x4", 8, 32)


def with_masks(policy: str, envs: DummyVecEnv, **settings: Any) -> sb3_mrm.DQN:
    legal = np.arange(ACTIONS.n) > 0
    for env in envs.envs:
        env.action_masks = legal.copy
    return sb3_mrm.DQN(policy, envs, **settings)


PARTS = {
    "no option": sb3_mrm.DQN,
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


if __name__ == "__main__":
    run_tables(parts)
