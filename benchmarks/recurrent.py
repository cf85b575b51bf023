"""Steps and seconds until velocity-masked CartPole is solved: RecurrentDDQN against RecurrentPPO.

Run with ``python -m benchmarks.recurrent`` on an idle machine. Each algorithm has the settings of its
Zoo YAML. Both are evaluated on 10 greedy episodes every 2,000 steps, and the seconds leave that out.
"""

import argparse
import math
import os
import statistics
import time
from importlib.resources import files
from typing import Any, NamedTuple

import torch as th
import yaml
from rl_zoo3.utils import SimpleLinearSchedule
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm import RecurrentDDQN

ENV_ID, THRESHOLD, EVALUATE_EVERY, EPISODES = "sb3_mrm/CartPoleNoVel-v1", 475, 2000, 10
# name: (class, package, file, block, changes to policy_kwargs)
ARMS: dict[str, tuple[Any, str, str, str, dict[str, Any]]] = {
    "RecurrentPPO": (RecurrentPPO, "rl_zoo3", "ppo_lstm.yml", "CartPoleNoVel-v1", {}),
    "RecurrentDDQN": (RecurrentDDQN, "sb3_mrm", "recurrent_ddqn.yml", ENV_ID, {}),
    "no-differences": (RecurrentDDQN, "sb3_mrm", "recurrent_ddqn.yml", ENV_ID, {"differences": False}),
}


class Result(NamedTuple):
    steps: float
    seconds: float
    final_return: float


def evaluate(model: BaseAlgorithm, seed: int) -> float:
    env: Any = make_vec_env(ENV_ID, EPISODES, seed=seed)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        env = VecNormalize(env, training=False, norm_reward=False)
        env.obs_rms = normalizer.obs_rms
    return statistics.mean(evaluate_policy(model, env, EPISODES, return_episode_rewards=True)[0])  # type: ignore[arg-type]


class UntilSolved(BaseCallback):
    """Notes the steps and training seconds at the first evaluation that reaches the threshold."""

    def __init__(self, seed: int, stop: bool) -> None:
        super().__init__()
        self.seed, self.stop = seed, stop
        self.steps = self.seconds = math.inf

    def _on_training_start(self) -> None:
        self.start = time.perf_counter()

    def _on_step(self) -> bool:
        if self.steps == math.inf and self.num_timesteps % EVALUATE_EVERY == 0:
            paused = time.perf_counter()
            if evaluate(self.model, 10**6 * (self.seed + 1) + self.num_timesteps) >= THRESHOLD:
                self.steps, self.seconds = self.num_timesteps, paused - self.start
                return not self.stop
            self.start += time.perf_counter() - paused
        return True


def build(arm: str, seed: int) -> tuple[BaseAlgorithm, int]:
    """Return a model with the arm's Zoo settings, and its budget."""
    algorithm, package, file, block, changes = ARMS[arm]
    settings = yaml.safe_load((files(package) / "hyperparams" / file).read_text())[block]
    for name, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            settings[name] = SimpleLinearSchedule(value.removeprefix("lin_"))
    settings["policy_kwargs"] = eval(settings.get("policy_kwargs", "{}"), {"nn": th.nn}) | changes
    env: Any = make_vec_env(ENV_ID, settings.pop("n_envs", 1), seed=seed)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings["gamma"])
    steps = int(settings.pop("n_timesteps"))
    return algorithm(env=env, seed=seed, device="cpu", **settings), steps


def run(arm: str, seed: int) -> Result:
    """RecurrentPPO stops when it has solved the task; ours runs on, to show whether it stays solved."""
    model, steps = build(arm, seed)
    callback = UntilSolved(seed, stop=arm == "RecurrentPPO")
    model.learn(steps, callback)
    final_return = math.nan if callback.stop else evaluate(model, 10**6 * (seed + 1))
    return Result(callback.steps, callback.seconds, final_return)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS)[:2])
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    th.set_num_threads(1)
    for arm in args.arms:  # loads or compiles kernels
        build(arm, 0)[0].learn(512)

    results: dict[str, list[Result]] = {arm: [] for arm in args.arms}
    for seed in args.seeds:
        for arm in args.arms:
            results[arm].append(run(arm, seed))
    print("| Arm | Median steps | Median seconds | Steps (thousands) | Seconds | Final returns |")
    print("|---|---|---|---|---|---|")
    for arm, runs in results.items():
        steps, seconds, returns = zip(*runs, strict=True)
        columns = [
            [step / 1000 for step in steps],
            seconds,
            [value for value in returns if not math.isnan(value)],
        ]
        each = " | ".join(", ".join(f"{value:.0f}" for value in column) for column in columns)
        print(f"| {arm} | {statistics.median(steps):,.0f} | {statistics.median(seconds):.1f} | {each} |")


if __name__ == "__main__":
    main()
