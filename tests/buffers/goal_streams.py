"""A goal env whose goals say which episode and step achieved them."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_mrm import PartitionedHerReplayBuffer

PAIR = spaces.Box(-np.inf, np.inf, (2,), np.float32)
OWN_GOAL = -1
RARE = {"rule": "info:rare", "quotas": {True: 1, False: 3}}


class Counting(gym.Env):
    """Achieves (episode, step). Episode numbers are unique among the envs, and decide the length."""

    observation_space = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], PAIR))
    action_space = spaces.Discrete(3)

    def __init__(self, index=0, n_envs=1, length=None):
        self._episodes, self._length = itertools.count(index, n_envs), length

    def reset(self, *, seed=None, options=None):
        self.episode, self.now = next(self._episodes), 0
        return self._observe(), {}

    def step(self, action):
        self.now += 1
        obs, ended = self._observe(), self.now == (self._length or length_of(self.episode))
        info = {"bonus": 1000 * self.now, "rare": self.episode == 0 and self.now == 2}
        reward = self.compute_reward(obs["achieved_goal"][None], obs["desired_goal"][None], [{}]).item()
        return obs, reward, ended and self.episode % 2 == 0, ended and self.episode % 2 == 1, info

    def _observe(self):
        here = np.array([self.episode, self.now], np.float32)
        goal = np.array([self.episode, OWN_GOAL], np.float32)
        return {"observation": here + 0.5, "achieved_goal": here, "desired_goal": goal}

    def compute_reward(self, achieved, desired, infos):
        return 10 * achieved[:, 1] + desired[:, 1] + [info.get("bonus", 0) for info in infos]


def length_of(episode):
    return 1 + (4 + episode * 3) % 7


def counting(n_envs=1, **keywords):
    return DummyVecEnv([lambda index=index: Counting(index, n_envs, **keywords) for index in range(n_envs)])


def her(env, size=1000, cls=PartitionedHerReplayBuffer, **keywords):
    np.random.seed(0)
    if cls is PartitionedHerReplayBuffer:
        keywords = {"rule": "uniform", **keywords}
    return cls(size, env.observation_space, env.action_space, env, "cpu", env.num_envs, **keywords)


def with_hindsight(algorithm, env, size, **keywords):
    buffer = {"replay_buffer_class": PartitionedHerReplayBuffer, "buffer_size": size}
    return algorithm("MultiInputPolicy", env, replay_buffer_kwargs={"rule": "uniform", **keywords}, **buffer)


def collect(env, steps, *buffers, obs=None):
    """Step the envs as SB3's algorithms do, from ``obs`` or else from a reset. Returns the last ``obs``."""
    obs = obs or env.reset()
    for step in range(steps):
        actions = np.full(env.num_envs, step % 3)
        new_obs, rewards, dones, infos = env.step(actions)
        next_obs = {key: part.copy() for key, part in new_obs.items()}
        for index in np.flatnonzero(dones):
            for key, part in next_obs.items():
                part[index] = infos[index]["terminal_observation"][key]
        for buffer in buffers:
            buffer.add(obs, next_obs, actions, rewards, dones, infos)
        obs = new_obs
    return obs


def read(batch):
    """Each row's episode, the step that it led to, and its goal's step. The goal must be of that episode."""
    episodes, steps = batch.next_observations["achieved_goal"].numpy().astype(int).T
    goal_episodes, goals = batch.observations["desired_goal"].numpy().astype(int).T
    np.testing.assert_array_equal(goal_episodes, episodes)
    return episodes, steps, goals


def pairs(batch, episode):
    """The steps of an episode that were drawn, each with the new goals that it got."""
    rows = zip(*(each.tolist() for each in read(batch)), strict=True)
    return {(step, goal) for each, step, goal in rows if each == episode and goal != OWN_GOAL}


def future_pairs(length):
    return set(itertools.combinations_with_replacement(range(1, length + 1), 2))
