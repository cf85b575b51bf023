"""Returns of our DQN at the RL Zoo's tuned settings, beside the published returns of SB3's.

Run with ``python -m benchmarks.dqn_returns``; it takes about 45 minutes on one core. Finished runs are
kept in the ``--results`` file, so an interrupted benchmark resumes.
"""

import argparse
import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import stable_baselines3
import torch as th
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_mrm

# From sb3-contrib's QR-DQN page, where LunarLander was v2.
PUBLISHED = {
    "CartPole-v1": "500 ± 0",
    "MountainCar-v0": "-107 ± 4",
    "Acrobot-v1": "-74 ± 2",
    "LunarLander-v3": "195 ± 28",
}
ALGORITHMS = {"ours": sb3_mrm.DQN, "sb3": stable_baselines3.DQN}
EVALUATION_EPISODES = 20


def final_return(algorithm: str, env_id: str, seed: int) -> float:
    """Train at the Zoo's settings, and return the final greedy policy's mean return."""
    settings = yaml.safe_load((files("rl_zoo3") / "hyperparams" / "dqn.yml").read_text())[env_id]
    steps = int(settings.pop("n_timesteps"))
    settings["policy_kwargs"] = eval(settings["policy_kwargs"])  # the Zoo writes it as Python
    model = ALGORITHMS[algorithm](env=env_id, seed=seed, device="cpu", **settings).learn(steps)
    env = make_vec_env(env_id, n_envs=EVALUATION_EPISODES, seed=10_000 + 100 * seed)
    return float(np.mean(evaluate_policy(model, env, EVALUATION_EPISODES)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="ours")
    parser.add_argument("--envs", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=Path("logs/dqn_returns.json"))
    args = parser.parse_args()
    th.set_num_threads(1)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    args.results.parent.mkdir(parents=True, exist_ok=True)

    print("| Env | Published | Mean ± standard error | Each seed |\n|---|---|---|---|")
    for env_id in args.envs:
        returns = []
        for seed in range(args.seeds):
            key = f"{args.algorithm} {env_id} {seed}"
            if key not in results:
                results[key] = final_return(args.algorithm, env_id, seed)
                args.results.write_text(json.dumps(results, indent=1))
            returns.append(results[key])
        error = np.std(returns, ddof=1) / np.sqrt(len(returns))
        each = ", ".join(f"{value:.0f}" for value in returns)
        print(
            f"| {env_id} | {PUBLISHED[env_id]} | {np.mean(returns):.0f} ± {error:.0f} | {each} |", flush=True
        )


if __name__ == "__main__":
    main()
