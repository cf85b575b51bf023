"""RecurrentDDQN against sb3-contrib's RecurrentPPO: speed, and the steps until masked CartPole is solved.

Run with ``python -m benchmarks.recurrent [--tables speed padding cartpole]`` on an idle machine.
"""

import argparse
import math
import os
import statistics
import time
from functools import partial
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
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.algorithms import BUFFERS, GRID, POLICIES, Loop, speeds
from benchmarks.contenders import SPACES
from benchmarks.timing import microseconds, print_table
from sb3_mrm import RecurrentDDQN

ENV_ID, THRESHOLD, EVALUATE_EVERY, EPISODES = "sb3_mrm/CartPoleNoVel-v1", 475, 2000, 10
ROLLOUT, SEQUENCE = 256, 64  # Env steps between gradient steps, and the default sequence_length.
NO_SETTINGS = {"policy": "MlpGruPolicy", "n_timesteps": 24_000}
# name: (class, package, file, block, changes to policy_kwargs)
ARMS: dict[str, tuple[Any, str, str, str | None, dict[str, Any]]] = {
    "RecurrentPPO": (RecurrentPPO, "rl_zoo3", "ppo_lstm.yml", "CartPoleNoVel-v1", {}),
    "RecurrentDDQN": (RecurrentDDQN, "sb3_mrm", "recurrent_ddqn.yml", ENV_ID, {}),
    "defaults": (RecurrentDDQN, "sb3_mrm", "recurrent_ddqn.yml", None, {}),
    "no-differences": (RecurrentDDQN, "sb3_mrm", "recurrent_ddqn.yml", ENV_ID, {"differences": False}),
}


class Episodes(Loop):
    """Its episodes all have the same length, so that the steps in a batch are known."""

    def __init__(self, name: str, length: int) -> None:
        SPACES[name].seed(0)
        super().__init__(SPACES[name], 0)
        self._length = length

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._step = step = (self._step + 1) % self._length
        return self._observations[step % 16], step / self._length, step == 0, False, {}


def speed() -> None:
    """Both have 64 recurrent units, and take one gradient step on 256 real steps for every 256 env steps."""
    columns: dict[str, dict[str, Any]] = {
        "`RecurrentDDQN`": {},
        "with a lagging target": {"target_update_interval": 10**6},
        **{f"with {name}": {"replay_buffer_class": cls} for name, cls in BUFFERS.items()},
    }

    def row(name: str, n_envs: int) -> list[object]:
        def envs() -> DummyVecEnv:
            return DummyVecEnv([partial(Episodes, name, 3 * SEQUENCE)] * n_envs)

        shared = {"seed": 0, "device": "cpu"}
        lstm = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        theirs = {"n_steps": ROLLOUT // n_envs, "batch_size": ROLLOUT, "n_epochs": 1, "policy_kwargs": lstm}
        ours = {"train_freq": ROLLOUT // n_envs, "batch_size": ROLLOUT // SEQUENCE, "buffer_size": 20_000}
        ours |= {"learning_starts": SEQUENCE * n_envs, "target_update_interval": ROLLOUT}
        models = [RecurrentPPO(f"{POLICIES[name]}LstmPolicy", envs(), **theirs, **shared)]
        for changes in columns.values():
            model = RecurrentDDQN(f"{POLICIES[name]}GruPolicy", envs(), **ours | changes, **shared)
            models.append(model.learn(SEQUENCE * n_envs))  # until whole sequences are stored
            model.learning_starts = 0  # or the next learn() would begin with another warm-up
            assert model.replay_buffer.draw_sequences(model.batch_size).mask.sum() == ROLLOUT
        cells = speeds(models, ROLLOUT)
        assert all(model._n_updates >= model.num_timesteps // ROLLOUT for model in models)
        return [name, n_envs, *cells]

    print_table(["Observation", "Envs", "RecurrentPPO", *columns], (row(*case) for case in GRID))


def padding() -> None:
    """Microseconds to draw a batch of episodes of 51 steps and take a gradient step on it."""

    def row(name: str) -> list[object]:
        calls = {}
        for length in (51, 200):
            settings = {"sequence_length": length, "gradient_steps": 0, "buffer_size": 1000, "device": "cpu"}
            model = RecurrentDDQN(f"{POLICIES[name]}GruPolicy", Episodes(name, 51), **settings).learn(210)
            calls[str(length)] = partial(model.train, 1, 4)
        exact, padded = microseconds(calls).values()
        return [name, exact, padded, f"{padded / exact:.2f}x"]

    print_table(["Observation", "`sequence_length=51`", "`sequence_length=200`", "Ratio"], map(row, POLICIES))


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
    blocks = yaml.safe_load((files(package) / "hyperparams" / file).read_text())
    settings = dict(NO_SETTINGS if block is None else blocks[block])
    for name, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            settings[name] = SimpleLinearSchedule(value.removeprefix("lin_"))
    settings["policy_kwargs"] = eval(str(settings.get("policy_kwargs", {})), {"nn": th.nn}) | changes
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


def cartpole(arms: list[str], seeds: list[int]) -> None:
    """Each arm is evaluated on 10 greedy episodes every 2,000 steps, and the seconds leave that out."""
    for arm in arms:  # loads or compiles kernels
        build(arm, 0)[0].learn(512)

    results: dict[str, list[Result]] = {arm: [] for arm in arms}
    for seed in seeds:
        for arm in arms:
            results[arm].append(run(arm, seed))
    print("\n| Arm | Median steps | Median seconds | Steps (thousands) | Seconds | Final returns |")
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


def main() -> None:
    tables = {"speed": speed, "padding": padding, "cartpole": lambda: cartpole(args.arms, args.seeds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS)[:3])
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    th.set_num_threads(1)
    for name in args.tables:
        tables[name]()


if __name__ == "__main__":
    main()
