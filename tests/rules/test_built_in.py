from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_mrm import PartitionedReplayBuffer, Transition
from sb3_mrm.rules import paper
from tests.buffers.streams import ACTIONS, add, make, steps


def transition(obs=(), action=0, **info):
    return Transition(np.array(obs, np.float32), action, 0.0, None, False, False, info)


def buffer_for(env_id, rule, size, **keywords):
    env = gym.make(env_id)
    return env, PartitionedReplayBuffer(size, env.observation_space, env.action_space, rule=rule, **keywords)


@pytest.mark.parametrize(
    ("rule", "given", "label"),
    [
        (paper.cart_pole, transition([9, 9, -0.1, 0.5]), "recovering_from_left"),
        (paper.cart_pole, transition([9, 9, 0.1, -0.5]), "recovering_from_right"),
        (paper.cart_pole, transition([-9, 9, 0.1, 0.5]), "other"),
        (paper.mountain_car, transition([-1, 0.01], 2), "pushing_right"),
        (paper.mountain_car, transition([1, -0.01], 0), "pushing_left"),
        (paper.mountain_car, transition([0, 0.01], 0), "other"),
        (paper.mountain_car, transition([0, -0.01], 1), "other"),
        (paper.ball_avoider_3, transition(collision="wall"), "wall"),
        (paper.ball_avoider_3, transition(collision=None), "other"),
        (paper.ball_avoider_12, transition(action=0, collision="ball", direction="north"), "ball_north"),
        (paper.ball_avoider_12, transition(action=2, collision=None, direction=None), "other_south"),
    ],
)
def test_the_papers_rules(rule, given, label):
    assert rule(given) == label


@pytest.mark.parametrize(
    ("env_id", "rule", "capacities", "quotas"),
    [
        ("CartPole-v1", "cart_pole", [1000] * 3, [32, 32, 64]),
        ("sb3_mrm/MountainCarShaped-v0", "mountain_car", [1000] * 3, [43, 43, 42]),
        ("sb3_mrm/BallAvoider-v0", "ball_avoider_3", [2000, 10_000, 18_000], [256, 256, 128]),
        (
            "sb3_mrm/BallAvoiderRelative-v0",
            "ball_avoider_12",
            np.repeat([500, 2500, 4500], 4),
            np.repeat([64, 64, 32], 4),
        ),
    ],
)
def test_the_papers_memories_have_its_sizes_and_all_fill(env_id, rule, capacities, quotas):
    env, buffer = buffer_for(env_id, rule, int(sum(capacities)))
    obs, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for step in range(8000):
        if step % 25 == 0:
            action = env.action_space.sample()
        next_obs, reward, terminated, truncated, info = env.step(action)
        buffer.add(obs, next_obs, action, reward, terminated or truncated, [info])
        obs = env.reset()[0] if terminated or truncated else next_obs
    stats = buffer.stats().values()
    assert [each["capacity"] for each in stats] == list(capacities)
    assert [each["quota"] * sum(quotas) for each in stats] == pytest.approx(quotas)
    assert all(each["arrivals"] for each in stats)
    assert buffer_for(env_id, rule, 10, capacities="shared")[1].capacities is None


def labels_given(space, observations):
    buffer = PartitionedReplayBuffer(len(observations), space, ACTIONS)
    for step, obs in enumerate(observations):
        buffer.add(obs, obs, 0, step, step % 3 == 0, [{}])
    pairs = [(step, label) for label in buffer.labels for step in buffer.transitions(label).rewards[:, 0]]
    return len(buffer.labels), [label for _, label in sorted(pairs)]


def test_auto_is_the_sign_pattern_about_the_running_mean():
    observations = np.random.default_rng(0).normal([5, -3, 100], [1, 0.01, 50], (300, 3)).astype(np.float32)
    means = np.cumsum(observations, axis=0, dtype=float) / np.arange(1, 301)[:, None]
    expected = (observations > means) @ [1, 2, 4]
    assert labels_given(spaces.Box(-np.inf, np.inf, (3,)), observations) == (8, expected.tolist())


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (24,)),
        spaces.Box(0, 255, (4, 84, 84), np.uint8),
        spaces.Discrete(500),
        spaces.MultiBinary(40),
        spaces.Dict({"image": spaces.Box(0, 255, (3, 20, 20), np.uint8), "state": spaces.Discrete(4)}),
    ],
)
def test_auto_spreads_any_large_space_over_sixteen_partitions(space):
    space.seed(0)
    partitions, labels = labels_given(space, [space.sample() for _ in range(400)])
    assert partitions == len(set(labels)) == 16
    assert max(Counter(labels).values()) < 80


def test_auto_reads_each_dict_key_in_its_own_dtype():
    dtypes = {"a": np.uint8, "b": np.float16, "c": np.float16, "d": np.int64}
    space = spaces.Dict({key: spaces.Box(0, 200, (1,), dtype) for key, dtype in dtypes.items()})
    values = np.random.default_rng(0).integers(200, size=(100, 4))
    expected = (values > np.cumsum(values, axis=0) / np.arange(1, 101)[:, None]) @ [1, 2, 4, 8]
    observations = [dict(zip(dtypes, row[:, None], strict=True)) for row in values]
    assert labels_given(space, observations) == (16, expected.tolist())


@pytest.mark.parametrize("lay_out", [np.copy, np.asfortranarray, lambda x: np.repeat(x, 2, axis=0)[::2]])
def test_a_rule_may_keep_and_change_what_it_sees_and_the_caller_may_reuse_its_arrays(lay_out):
    seen = []

    def keep(t):
        seen.append((t.obs.tolist(), t.next_obs))
        t.obs[...] = 0
        return 0

    frames = np.arange(2 * 3 * 4 * 5, dtype=np.uint8).reshape(2, 3, 4, 5)
    space = spaces.Box(0, 255, (4, 5), np.uint8)
    buffer = PartitionedReplayBuffer(9, space, ACTIONS, n_envs=3, rule=keep, quotas=[1])
    obs, next_obs = lay_out(frames[0]), lay_out(frames[1])
    buffer.add(obs, next_obs, [0] * 3, [0] * 3, [False] * 3, [{}] * 3)
    obs[...] = next_obs[...] = 0
    stored = buffer.transitions(0)
    np.testing.assert_array_equal([stored.observations, stored.next_observations], frames)
    np.testing.assert_array_equal(list(zip(*seen, strict=True)), frames)


def test_auto_recovers_from_a_nan():
    assert labels_given(spaces.Box(-9, 9, (1,)), [[0], [np.nan], [np.inf], [2], [-2]]) == (2, [0, 0, 0, 1, 0])


def outcomes(rewards, terminal=()):
    buffer = make(len(rewards), rule="outcome")
    for step, reward in enumerate(rewards):
        add(buffer, step, reward, done=step in terminal, timeout=step % 50 == 49)
    return steps(buffer.transitions("terminal")), steps(buffer.transitions("rare_reward"))


def test_outcome_finds_terminations_and_small_bonuses_beside_large_ones():
    rewards = np.full(300, -1.0)
    rewards[[30, 60, 90, 200]] = 1000, -0.9, 50, 0
    assert outcomes(rewards, terminal=[90, 120]) == ([90, 120], [30, 60, 200])


def test_outcome_finds_outliers_among_dense_rewards():
    rewards = np.random.default_rng(0).uniform(-1, 1, 300)
    rewards[[100, 250]] = 10, -10
    assert outcomes(rewards) == ([], [100, 250])


def went_left(t):
    return "left" if t.action == 0 else "right"


def test_a_rule_by_its_import_path():
    buffer = make(rule="tests.rules.test_built_in.went_left", quotas={"left": 1, "right": 1})
    add(buffer, 7)
    assert steps(buffer.transitions("left")) == [7]


def test_outcome_does_not_take_a_shortened_window_for_a_rare_reward():
    buffer = make(500, rule="outcome", n_steps=3, gamma=0.99)
    for step in range(400):
        add(buffer, step, reward=-0.1, timeout=step % 100 == 99)
    assert buffer.stats()["other"]["stored"] == 400
