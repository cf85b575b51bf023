"""With one partition, the buffer holds what SB3's own buffers hold."""

import numpy as np
import pytest
import torch as th
from gymnasium import Env, spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.streams import assert_references_add_up, assert_same, snapshot

VECTOR = spaces.Box(-5, 5, (3,))
IMAGE = spaces.Box(0, 255, (3, 5, 7), np.uint8)
OBSERVATIONS = {
    "box": VECTOR,
    "float64": spaces.Box(-5, 5, (2, 3), np.float64),
    "float16": spaces.Box(-5, 5, (3,), np.float16),
    "image": IMAGE,
    "discrete": spaces.Discrete(5, start=-2),
    "multi_discrete": spaces.MultiDiscrete([3, 4]),
    "multi_binary": spaces.MultiBinary([2, 3]),
    "dict": spaces.Dict({"image": IMAGE, "state": spaces.Discrete(3), "vector": VECTOR}),
}
ACTIONS = {
    "box": spaces.Box(-1, 1, (2,)),
    "float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "multi_discrete": spaces.MultiDiscrete([3, 4]),
    "multi_binary": spaces.MultiBinary(3),
}
DISCRETE = spaces.Discrete(3)


class Noise(Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.12
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {}


def noise_env(observation_space, action_space=DISCRETE, n_envs=1):
    observation_space.seed(0)
    action_space.seed(0)
    env = DummyVecEnv([lambda: Noise(observation_space, action_space)] * n_envs)
    env.seed(0)
    return env


def play(env, buffers, steps):
    obs = env.reset()
    for _ in range(steps):
        actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        new_obs, rewards, dones, infos = env.step(actions)
        lasts = [info.get("terminal_observation") for info in infos]
        if isinstance(obs, dict):
            next_obs = {
                k: np.array([o if t is None else t[k] for o, t in zip(new_obs[k], lasts, strict=True)])
                for k in obs
            }
        else:
            next_obs = np.array([o if t is None else t for o, t in zip(new_obs, lasts, strict=True)])
        for buffer in buffers:
            buffer.add(obs, next_obs, actions, rewards, dones, infos)
        obs = new_obs


def pair(env, size, sb3_class=None, **keywords):
    sb3_class = sb3_class or (
        DictReplayBuffer if isinstance(env.observation_space, spaces.Dict) else ReplayBuffer
    )
    arguments = (size, env.observation_space, env.action_space, "cpu", env.num_envs)
    return PartitionedReplayBuffer(*arguments, rule="uniform", **keywords), sb3_class(*arguments, **keywords)


def sb3_rows(buffer, monkeypatch, rows=slice(None), env=None):
    """Rows of an SB3 buffer, numbered oldest first and env by env within a step."""
    steps = (np.arange(buffer.size()) + (buffer.pos if buffer.full else 0)) % buffer.buffer_size
    envs = np.tile(np.arange(buffer.n_envs), len(steps))[rows]
    with monkeypatch.context() as patch:
        patch.setattr(np.random, "randint", lambda *_, **__: envs)
        return buffer._get_samples(steps.repeat(buffer.n_envs)[rows], env)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(space, DISCRETE) for space in OBSERVATIONS.values()] + [(VECTOR, space) for space in ACTIONS.values()],
    ids=[*OBSERVATIONS, *(f"{name}_actions" for name in ACTIONS)],
)
def test_every_stored_transition_equals_sb3s(observation_space, action_space, n_envs, monkeypatch):
    env = noise_env(observation_space, action_space, n_envs)
    ours, theirs = pair(env, 50)
    with_default_rule = PartitionedReplayBuffer(1000, observation_space, action_space, n_envs=n_envs)
    for steps in (7, 60):
        play(env, [ours, theirs, with_default_rule], steps)
        assert_same(ours.transitions("all")[:6], sb3_rows(theirs, monkeypatch))
        assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    assert with_default_rule.size() == 67
    assert type(ours.sample(4)) is type(theirs.sample(4))


def test_timeouts_count_as_deaths_when_asked(monkeypatch):
    env = noise_env(VECTOR)
    ours, theirs = pair(env, 50, handle_timeout_termination=False)
    play(env, [ours, theirs], 50)
    assert_same(ours.transitions("all")[:6], sb3_rows(theirs, monkeypatch))


@pytest.mark.parametrize(("name", "keys"), [("box", None), ("dict", ["vector"])])
def test_samples_are_normalised_as_sb3s_are(name, keys, monkeypatch):
    env = noise_env(OBSERVATIONS[name], n_envs=2)
    normalizer = VecNormalize(env, norm_obs_keys=keys, clip_obs=1, clip_reward=0.5)
    play(normalizer, [], 20)
    ours, theirs = pair(env, 50)
    play(env, [ours, theirs], 40)
    batch = ours.draw(64, normalizer)
    rows = np.searchsorted(ours.transitions("all").handles, batch.handles)
    assert_same(batch[:6], sb3_rows(theirs, monkeypatch, rows, normalizer))


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("n_steps", [1, 2, 5])
def test_closed_windows_equal_sb3s_n_step_buffer(n_steps, n_envs, normalise, monkeypatch):
    env = noise_env(VECTOR, n_envs=n_envs)
    normalizer = VecNormalize(env, clip_reward=0.5) if normalise else None
    play(normalizer or env, [], 20)
    ours, theirs = pair(env, 500, NStepReplayBuffer, n_steps=n_steps, gamma=0.9)
    play(env, [ours, theirs], 40)
    batch, expected = ours.draw(3000, normalizer), sb3_rows(theirs, monkeypatch, env=normalizer)
    row_of = {tuple(obs): row for row, obs in enumerate(expected.observations.tolist())}
    rows = [row_of[tuple(obs)] for obs in batch.observations.tolist()]
    assert set(rows) >= set(range((41 - n_steps) * n_envs))
    for mine, other in zip(batch, expected, strict=False):
        th.testing.assert_close(mine, other[rows], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["box", "discrete", "dict"])
@pytest.mark.parametrize("steps", [10, 70])
def test_extend_routes_in_an_sb3_buffer_with_another_n_envs(name, steps, monkeypatch):
    env = noise_env(OBSERVATIONS[name], n_envs=3)
    theirs = pair(env, 60)[1]
    play(env, [theirs], steps)
    ours = PrioritizedReplayBuffer(100, env.observation_space, env.action_space)
    ours.extend(theirs)
    assert_same(ours.transitions("all")[:6], sb3_rows(theirs, monkeypatch))
    assert_references_add_up(ours)


def test_extend_labels_as_adding_would():
    env = noise_env(VECTOR)
    direct, routed = (PartitionedReplayBuffer(99, VECTOR, DISCRETE, n_steps=3, gamma=0.9) for _ in range(2))
    theirs = ReplayBuffer(99, VECTOR, DISCRETE)
    play(env, [direct, theirs], 60)
    direct.close_windows()
    routed.extend(theirs)
    play(env, [direct, routed], 20)
    assert_same(snapshot(routed), snapshot(direct))


def test_extend_leaves_out_the_row_that_optimize_memory_usage_overwrote(monkeypatch):
    env = noise_env(VECTOR)
    ours, theirs = pair(env, 20, optimize_memory_usage=True, handle_timeout_termination=False)
    play(env, [theirs], 33)
    ours.extend(theirs)
    assert_same(ours.transitions("all")[:6], sb3_rows(theirs, monkeypatch, slice(1, None)))


def test_extend_stores_nothing_when_a_late_row_fails():
    env = noise_env(VECTOR)
    ours, theirs = pair(env, 20)
    play(env, [ours, theirs], 15)
    theirs.rewards[14] = np.nan
    before = snapshot(ours)
    with pytest.raises(ValueError, match="finite"):
        ours.extend(theirs)
    with pytest.raises(TypeError, match="cannot extend itself"):
        ours.extend(ours)
    with pytest.raises(ValueError, match="with the spaces"):
        ours.extend(ReplayBuffer(9, VECTOR, spaces.Discrete(9)))
    assert_same(snapshot(ours), before)


def test_each_observation_is_stored_once():
    env = noise_env(IMAGE, n_envs=2)
    ours, theirs = pair(env, 1000, NStepReplayBuffer, n_steps=3, gamma=0.9)
    play(env, [ours, theirs], 100)
    episodes = 2 + theirs.dones[:99].sum()
    next_step = 2 * 2
    assert sum(map(len, ours._engine.pool.state()["chunks"])) == 200 + episodes + next_step


def test_a_million_atari_frames_reserve_nothing():
    frames = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = PartitionedReplayBuffer(10**6, frames, DISCRETE)
    play(noise_env(frames), [buffer], 3)
    assert buffer.sample(2).observations.shape == (2, 4, 84, 84)
