"""What stock DQN and SAC learn of a bet whose outcome is rare and large, as a multiple of its true mean."""

import argparse
from itertools import product

import gymnasium as gym
import numpy as np
import torch as th
from scipy import stats
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.timing import print_table
from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer

BUFFERS = {"uniform": None, "prioritized": PrioritizedReplayBuffer, "default": PartitionedReplayBuffer}
# The usual reward, the rare one, and its chance.
BETS = {"loss": (1, -50, 0.06), "jackpot": (-1, 50, 0.06), "rarer loss": (1, -400, 0.01)}
CASES = [*product([DQN], BETS, [0.01, 1, 100]), (SAC, "loss", 1), (SAC, "loss", 100)]


class Bet(gym.Env):
    """One step. Discrete action 0 declines the bet, and any other action takes it."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, usual, rare, chance, action_space):
        self.usual, self.rare, self.chance, self.action_space = usual, rare, chance, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = self.rare if self.np_random.random() < self.chance else self.usual
        return np.ones(1, np.float32), reward * bool(action), True, False, {}


def learned_over_true(algorithm, buffer_class, bet, scale, seed, steps=96_000, **settings):
    (usual, rare, chance), is_dqn = BETS[bet], issubclass(algorithm, DQN)
    actions = gym.spaces.Discrete(2) if is_dqn else gym.spaces.Box(-1, 1, (1,))
    model = algorithm(
        "MlpPolicy",
        DummyVecEnv([lambda: Bet(usual * scale, rare * scale, chance, actions)] * 48),
        learning_rate=LinearSchedule(0.003, 0, 1),
        batch_size=128,
        train_freq=1,
        replay_buffer_class=buffer_class,
        seed=seed,
        device="cpu",
        **{"exploration_final_eps": 1} if is_dqn else {},
        **settings,
    ).learn(steps, log_interval=None)
    state = th.ones(1, 1)
    value = model.q_net(state)[0, 1] if is_dqn else model.critic(state, model.actor(state))[0]
    return value.item() / (scale * (usual + chance * (rare - usual)))


def cell(ratios):
    return f"{np.mean(ratios):.2f} ± {stats.sem(ratios) * stats.t.ppf(0.975, len(ratios) - 1):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--buffers", nargs="+", choices=BUFFERS, default=list(BUFFERS))
    args = parser.parse_args()
    # Env i has the run's seed plus i, so runs with neighbouring seeds would share their luck.
    seeds = [100 * seed for seed in range(args.first_seed, args.first_seed + args.seeds)]

    def row(algorithm, bet, scale):
        runs = (
            [learned_over_true(algorithm, BUFFERS[name], bet, scale, seed) for seed in seeds]
            for name in args.buffers
        )
        return [algorithm.__name__, bet, f"{scale:g}", *map(cell, runs)]

    print_table(["Algorithm", "Bet", "Reward scale", *args.buffers], (row(*case) for case in CASES))


if __name__ == "__main__":
    main()
