"""Env steps per second of SB3's, SBX's and our DQN on CartPole-v1, on one core.

Run with ``python -m benchmarks.dqn_speed`` on an idle machine. It needs the ``bench`` extra.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

WARM_UP_STEPS = 1536  # past `learning_starts`, so that SBX and torch.compile have compiled everything
PAPER = {
    "policy_kwargs": {"net_arch": [256, 128, 64, 32]},
    "learning_rate": 1e-3,
    "gamma": 0.9,
    "buffer_size": 3000,
    "learning_starts": 1000,
    "train_freq": (1, "episode"),
    "exploration_initial_eps": 0.9,
    "exploration_final_eps": 0.01,
    "exploration_fraction": 0.5,
}
ZOO = {
    "policy_kwargs": {"net_arch": [256, 256]},
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
# name: (keywords, timed steps)
SETTINGS: dict[str, tuple[dict[str, Any], int]] = {
    "SB3's defaults": ({}, 4096),
    "Paper, 1 x 128 per episode": ({**PAPER, "batch_size": 128, "target_update_interval": 100}, 4096),
    "Paper, 4 x 32 per episode": ({**PAPER, "gradient_steps": 4, "target_update_interval": 100}, 4096),
    "Zoo's CartPole": (ZOO, 2048),
}


def sbx_dqn(policy: str, env: str, **kwargs: Any) -> Any:
    """SBX's DQN with the others' network. By itself it always builds two layers, of 256 units by default."""
    import flax.linen as nn
    import sbx

    widths = kwargs.get("policy_kwargs", {}).get("net_arch", [64, 64])

    class QNetwork(sbx.dqn.policies.QNetwork):
        @nn.compact
        def __call__(self, values: Any) -> Any:
            for width in widths:
                values = self.activation_fn(nn.Dense(width)(values))
            return nn.Dense(self.n_actions)(values)

    with mock.patch("sbx.dqn.policies.QNetwork", QNetwork):
        return sbx.DQN(policy, env, **kwargs)


def contenders() -> dict[str, Callable[..., Any]]:
    import stable_baselines3

    import sb3_mrm

    return {
        "SB3": stable_baselines3.DQN,
        "SBX": sbx_dqn,
        "DQN": sb3_mrm.DQN,
        "QMixDQN": sb3_mrm.QMixDQN,
        "DQN, compiled": partial(sb3_mrm.DQN, compile=True),
    }


def measure(algorithm: Callable[..., Any], kwargs: dict[str, Any], steps: int, seed: int) -> dict[str, float]:
    """Warm a new model up, then time it."""
    model = algorithm("MlpPolicy", "CartPole-v1", seed=seed, device="cpu", **kwargs)
    start = time.perf_counter()
    model.learn(WARM_UP_STEPS)
    warm_up = time.perf_counter() - start
    steps_before, updates_before = model.num_timesteps, model._n_updates
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    model.predict(model.observation_space.sample(), deterministic=True)  # waits for JAX's last update
    seconds = time.perf_counter() - start
    steps = model.num_timesteps - steps_before
    return {"rate": steps / seconds, "updates": (model._n_updates - updates_before) / steps, "warm": warm_up}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    # Before PyTorch and JAX load, so that every thread they start inherits the one core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu")
    algorithms = contenders()

    print("| Settings | Algorithm | Steps/s | Range | Updates per 100 steps | x SB3 | x SBX |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # empty, so the first compile is a cold one
        for setting, (kwargs, steps) in SETTINGS.items():
            names = [name for name in algorithms if kwargs is ZOO or "compiled" not in name]
            runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
            for seed in range(repeats):
                for name in names:
                    runs[name].append(measure(algorithms[name], kwargs, steps, seed))
            rate = {name: statistics.median(run["rate"] for run in runs[name]) for name in names}
            for name in names:
                rates = [run["rate"] for run in runs[name]]
                updates = 100 * statistics.mean(run["updates"] for run in runs[name])
                print(
                    f"| {setting} | {name} | {rate[name]:,.0f} | {min(rates):,.0f}-{max(rates):,.0f} "
                    f"| {updates:.1f} | {rate[name] / rate['SB3']:.2f} | {rate[name] / rate['SBX']:.2f} |",
                    flush=True,
                )
    seconds = runs["DQN, compiled"][0]["warm"] - runs["DQN"][0]["warm"]
    print(f"\nCompiling with an empty cache took {seconds:.0f} s.")


if __name__ == "__main__":
    main()
