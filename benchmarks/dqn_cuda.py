"""Env steps per second of SB3's and our DQN on a GPU.

Run with ``python -m benchmarks.dqn_cuda`` on an idle machine.
"""

import statistics
import time

import stable_baselines3
import torch as th

import sb3_mrm
from benchmarks.dqn_speed import WARM_UP_STEPS, ZOO
from benchmarks.timing import print_table

FULL_NETWORK = {
    "policy_kwargs": {"net_arch": [4096, 2048, 1024, 512, 256, 128, 64, 32, 16]},
    "learning_starts": 1000,
    "train_freq": 50,
    "gradient_steps": 20,
}
SETTINGS = {
    "SB3's defaults": ("CartPole-v1", {}),
    "Zoo's CartPole": ("CartPole-v1", ZOO),
    "11 million parameters, 20 x 32 per 50 steps": ("sb3_mrm/BallAvoider-v0", FULL_NETWORK),
}
TIMED_STEPS, REPEATS = 1024, 3


def rates(env: str, kwargs: dict) -> list[float]:
    """The median rate of SB3's DQN and of ours, which take turns."""
    models = [
        algorithm("MlpPolicy", env, device="cuda", seed=0, **kwargs).learn(WARM_UP_STEPS)
        for algorithm in (stable_baselines3.DQN, sb3_mrm.DQN)
    ]
    measured: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for model, own in zip(models, measured, strict=True):
            before, start = model.num_timesteps, time.perf_counter()
            model.learn(TIMED_STEPS, reset_num_timesteps=False)
            th.cuda.synchronize()
            own.append((model.num_timesteps - before) / (time.perf_counter() - start))
    return [statistics.median(own) for own in measured]


def main() -> None:
    print(f"{th.cuda.get_device_name()}, PyTorch {th.__version__}")
    rows = ((name, *rates(*setting)) for name, setting in SETTINGS.items())
    print_table(
        ["Settings", "SB3", "Ours", "Ratio"],
        ((name, f"{sb3:,.0f}", f"{ours:,.0f}", ours / sb3) for name, sb3, ours in rows),
    )


if __name__ == "__main__":
    main()
