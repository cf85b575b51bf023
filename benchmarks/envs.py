"""Step speed of our envs beside Gymnasium's CartPole, and the scores of policies that never look.

Run with ``python -m benchmarks.envs``.
"""

import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from sb3_mrm.envs import blind_policy

BASELINE = "CartPole-v1"
TIMED = [BASELINE, "sb3_mrm/BallAvoider-v0", "sb3_mrm/BallAvoiderRelative-v0", "sb3_mrm/Catch-v0"]
STEPS, ROUNDS, EPISODES = 20_000, 15, 30_000


def microseconds_per_step(env_id: str) -> float:
    """CPU time of random play through ``gym.make``'s wrappers, resets included."""
    env = gym.make(env_id)
    env.reset(seed=0)
    # NumPy integers, as SB3 passes them.
    actions = list(np.random.default_rng(0).integers(env.action_space.n, size=STEPS))
    start = time.process_time()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return (time.process_time() - start) / STEPS * 1e6


def play(env_id: str, policy: Callable[[int], int]) -> tuple[np.ndarray, np.ndarray]:
    """The length and success of each episode under a policy that reads only the step number."""
    env = gym.make(env_id)
    env.reset(seed=0)
    lengths, successes = [], []
    for _ in range(EPISODES):
        env.reset()
        step, info = 0, {}
        while "is_success" not in info:
            info = env.step(policy(step))[-1]
            step += 1
        lengths.append(step)
        successes.append(info["is_success"])
    return np.array(lengths), np.array(successes)


def main() -> None:
    # The envs take turns, so that a slow spell of the machine falls on all of them.
    times = np.median([[microseconds_per_step(env_id) for env_id in TIMED] for _ in range(ROUNDS)], axis=0)
    print("| Env | µs per step | Speed over CartPole's |\n|---|---|---|")
    for env_id, cost in zip(TIMED, times, strict=True):
        print(f"| `{env_id}` | {cost:.2f} | {times[0] / cost:.1f}x |")

    rng = np.random.default_rng(1)
    print(f"\n| Env | Policy | Steps, mean ± standard error | Successes in {EPISODES:,} |\n|---|---|---|---|")
    for env_id, name, policy in [
        ("sb3_mrm/BallAvoider-v0", "random", lambda _: int(rng.random() * 4)),
        ("sb3_mrm/BallAvoider-v0", "`blind_policy`", blind_policy),
        ("sb3_mrm/Catch-v0", "random", lambda _: int(rng.random() * 3)),
    ]:
        lengths, successes = play(env_id, policy)
        steps = f"{lengths.mean():.1f} ± {lengths.std(ddof=1) / EPISODES**0.5:.1f}"
        print(f"| `{env_id}` | {name} | {steps} | {successes.sum():,} ({successes.mean():.1%}) |")


if __name__ == "__main__":
    main()
