import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TQC
from scipy import stats
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_mrm
from sb3_mrm import PartitionedHerReplayBuffer
from tests.buffers.goal_streams import (
    OWN_GOAL,
    PAIR,
    RARE,
    Counting,
    collect,
    counting,
    future_pairs,
    her,
    length_of,
    pairs,
    read,
    with_hindsight,
)
from tests.buffers.streams import assert_same


def as_table(samples):
    observations = [each[key] for each in (samples[0], samples[2]) for key in sorted(each)]
    return th.cat([*observations, samples.actions, samples.dones, samples.rewards], 1).numpy()


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize(
    ("n_envs", "keywords"), [(1, {}), (3, {"copy_info_dict": True, "n_sampled_goal": 2})]
)
def test_whole_rows_come_from_the_distribution_of_sb3(strategy, n_envs, keywords):
    env, keywords = counting(n_envs), {"goal_selection_strategy": strategy, **keywords}
    buffers = her(env, cls=HerReplayBuffer, **keywords), her(env, **keywords)
    collect(env, 31, *buffers)
    assert any(each.now for each in env.envs), "an episode should still be running"
    tables = [np.concatenate([as_table(each.sample(64)) for _ in range(300)]) for each in buffers]
    _, kinds = np.unique(np.concatenate(tables), axis=0, return_inverse=True)
    counts = np.array([np.bincount(half, minlength=kinds.max() + 1) for half in kinds.reshape(2, -1)])
    assert counts.all()
    assert stats.chi2_contingency(counts).pvalue > 0.001


@pytest.mark.parametrize("batch_size", [1, 2, 5, 64])
def test_each_batch_has_as_many_new_goals_as_sb3_gives_it(batch_size):
    env = counting()
    collect(env, 20, theirs := her(env, cls=HerReplayBuffer), ours := her(env))
    expected = (read(theirs.sample(batch_size))[2] != OWN_GOAL).sum() if batch_size > 1 else 0
    is_new = read(ours.draw(batch_size, batches=10))[2] != OWN_GOAL
    assert is_new.reshape(10, -1).sum(axis=1).tolist() == [expected] * 10


class Unclipped(VecNormalize):
    def _normalize_obs(self, obs, obs_rms):
        return obs - obs_rms.mean


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (VecNormalize, {}),
        (VecNormalize, {"norm_obs_keys": ["desired_goal"]}),
        (VecNormalize, {"norm_obs": False}),
        (Unclipped, {}),
    ],
)
def test_normalised_rows_are_those_of_sb3(kind, keywords):
    env = counting(2)
    normalizer = kind(counting(2), clip_obs=1.5, clip_reward=2, **keywords)
    collect(normalizer, 20)
    buffers = [her(env, cls=each) for each in (HerReplayBuffer, PartitionedHerReplayBuffer)]
    collect(env, 12, *buffers)
    theirs, ours = (each.sample(5000, normalizer) for each in buffers)
    assert_same(np.unique(as_table(ours), axis=0), np.unique(as_table(theirs), axis=0))


def test_a_running_episode_is_drawn_only_where_nothing_else_is_stored():
    env = counting()
    obs = collect(env, 3, buffer := her(env, **RARE))
    assert pairs(buffer.draw(500), 0) == future_pairs(3)
    collect(env, length_of(0) + length_of(1) - 3 + 2, buffer, obs=obs)
    assert set(read(buffer.draw(500))[0]) == {0, 1}


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_a_rare_row_keeps_its_goals_and_memory_stays_flat(copy_info_dict):
    env, sizes = counting(3), []
    obs = collect(env, 600, buffer := her(env, 90, copy_info_dict=copy_info_dict, **RARE))
    for _ in range(8):
        obs = collect(env, 150, buffer, obs=obs)
        sizes.append(buffer.nbytes)
        episodes, steps, goals = read(batch := buffer.draw(400))
        is_new = goals != OWN_GOAL
        assert pairs(batch, 0) == {(2, goal) for goal in range(2, length_of(0) + 1)}
        assert ((episodes == 0).sum(), (is_new & (episodes == 0)).sum()) == (100, 80)
        assert ((steps <= goals) & (goals <= length_of(episodes)))[is_new].all()
        bonuses = 1000 * steps * is_new * copy_info_dict
        assert batch.rewards.ravel().tolist() == (10 * steps + goals + bonuses).tolist()
    assert max(sizes) < 1.01 * min(sizes)


def test_an_episode_without_an_end_is_cut_into_pieces():
    env, sizes = counting(length=10**9), []
    obs = collect(env, 1100, buffer := her(env, 200, goal_selection_strategy="final"))
    for piece in range(1, 4):
        assert {goal for _, goal in pairs(buffer.draw(100), 0)} == {1000 * piece}
        obs = collect(env, 1000, buffer, obs=obs)
        sizes.append(buffer.nbytes)
    assert sizes[-1] < 1.1 * sizes[0]


def test_no_goal_comes_from_beyond_a_reset_that_nobody_announced():
    env = counting(length=6)
    collect(env, 4, buffer := her(env))
    collect(env, 6, buffer)
    assert [pairs(buffer.draw(2000), each) for each in (0, 1)] == [future_pairs(4), future_pairs(6)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_steps_of_gymnasiums_vector_envs(mode):
    envs = gym.vector.SyncVectorEnv([lambda i=i: Counting(i, 2) for i in range(2)], autoreset_mode=mode)
    buffer = her(counting(2), goal_selection_strategy="episode", copy_info_dict=True)
    obs, actions = envs.reset()[0], np.zeros(2, int)
    for _ in range(20):
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        buffer.add(obs, next_obs, actions, rewards, terminations, infos, truncations=truncations)
        obs = next_obs
    _, steps, goals = read(batch := buffer.draw(10_000))
    for episode in range(5):
        every_step = range(1, length_of(episode) + 1)
        assert pairs(batch, episode) == {(step, goal) for step in every_step for goal in every_step}
    assert batch.rewards.ravel().tolist() == (10 * steps + goals + 1000 * steps * (goals > 0)).tolist()


def test_priorities_choose_the_row_and_weights_undo_that_whatever_its_goal():
    env = counting(length=4)
    collect(env, 7, buffer := her(env, alpha=1, beta=1, priority_offset=0))
    buffer.update_priorities(buffer.transitions("all").handles, [1, 2, 3, 4, 5, 5, 5])
    episodes, steps, goals = read(batch := buffer.draw(10, batches=4000))
    assert not episodes.any()
    for rows in (goals == OWN_GOAL, goals != OWN_GOAL):
        assert np.bincount(steps[rows])[1:] / rows.sum() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
    by_batch = steps.reshape(-1, 10)
    np.testing.assert_allclose(batch.weights.reshape(-1, 10), by_batch.min(1, keepdims=True) / by_batch, 1e-5)
    assert_same(batch.handles, buffer.transitions("all").handles[steps - 1])


def test_a_step_that_is_refused_leaves_the_episode_whole():
    env = counting(length=4)
    obs = collect(env, 2, buffer := her(env, **RARE))
    with pytest.raises(RuntimeError, match="Nothing was stored"):
        buffer.add(obs, obs, [0], [0], [True], [{}])
    collect(env, 2, buffer, obs=obs)
    assert pairs(buffer.draw(1000), 0) == future_pairs(4)


def test_reset_forgets_the_goals():
    env = counting(2, length=4)
    obs = collect(env, 602, buffer := her(env, 2000))
    full = buffer.nbytes
    buffer.reset()
    collect(env, 2, buffer, obs=obs)
    assert buffer.nbytes < full
    assert pairs(buffer.draw(1000), 300) == {(3, 3), (3, 4), (4, 4)}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    env = counting(2)  # Its lambdas cannot be pickled.
    keywords = {"copy_info_dict": True, "n_sampled_goal": 1, "goal_selection_strategy": "Episode", "alpha": 1}
    obs = collect(env, 300, buffer := her(env, 100, **keywords, **RARE))
    twin = duplicate(buffer)
    if duplicate is not copy.deepcopy:
        with pytest.raises(RuntimeError, match="set_env"):
            duplicate(buffer).sample(8)
        twin.set_env(env)
    for steps in (0, 2, 300):
        obs = collect(env, steps, buffer, twin, obs=obs)
        assert_same(twin.draw(64), buffer.draw(64))


@pytest.mark.parametrize("algorithm", [DQN, sb3_mrm.DQN])
@pytest.mark.parametrize("truncates", [False, True])
def test_loading_ends_the_running_episode_unless_told_otherwise(algorithm, truncates, tmp_path, recwarn):
    env = counting(length=4)
    model = with_hindsight(algorithm, env, 50)
    obs = collect(env, 6, model.replay_buffer)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncates)
    assert any("will be truncated" in str(each.message) for each in recwarn) == truncates
    collect(env, 2, model.replay_buffer, obs=obs)
    pieces = future_pairs(2) | {(3, 3), (3, 4), (4, 4)}
    assert pairs(model.replay_buffer.draw(2000), 1) == (pieces if truncates else future_pairs(4))


@pytest.mark.parametrize(
    ("algorithm", "keywords"),
    [(each, {}) for each in (DQN, SAC, TD3, TQC, sb3_mrm.DQN)] + [(sb3_mrm.DQN, {"rule": "uniform"})],
)
def test_algorithms_train_save_and_resume(algorithm, keywords, tmp_path):
    def bits():
        return DummyVecEnv([lambda: BitFlippingEnv(4, continuous=not issubclass(algorithm, DQN))] * 2)

    buffer = {"replay_buffer_class": PartitionedHerReplayBuffer, "replay_buffer_kwargs": keywords}
    small = {"buffer_size": 50, "learning_starts": 0, "batch_size": 16, "policy_kwargs": {"net_arch": [8]}}
    model = algorithm("MultiInputPolicy", bits(), train_freq=4, seed=0, **small, **buffer).learn(64)
    priorities = np.concatenate([*map(model.replay_buffer.priorities, model.replay_buffer.labels)])
    assert len(set(priorities)) == 1 if keywords else len(set(priorities)) > 20
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = algorithm.load(tmp_path / "model", bits())
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    model.learn(16, reset_num_timesteps=False)
    assert sum(each["arrivals"] for each in model.replay_buffer.stats().values()) == 80


def test_our_dqn_learns_bit_flipping_only_with_hindsight():
    def success(n_sampled_goal):
        env = DummyVecEnv([lambda: BitFlippingEnv(12)] * 8)
        model = sb3_mrm.DQN(
            "MultiInputPolicy",
            env,
            replay_buffer_class=PartitionedHerReplayBuffer,
            replay_buffer_kwargs={"n_sampled_goal": n_sampled_goal},
            **{"learning_rate": 3e-3, "gamma": 0.8, "batch_size": 128, "train_freq": 1, "seed": 0},
            **{"target_update_interval": 200, "policy_kwargs": {"net_arch": [128]}},
        )
        return np.mean(model.learn(8000).ep_success_buffer)

    assert success(4) > 0.8 > 0.4 > success(0)


@pytest.mark.parametrize("kind", ["discrete_obs_space", "image_obs_space"])
def test_goals_of_other_spaces(kind):
    env = DummyVecEnv([lambda: BitFlippingEnv(3, **{kind: True})])
    env.seed(0)
    collect(env, 12, *(buffers := (her(env, 20, HerReplayBuffer), her(env, 20))))
    goals = [each.sample(300).observations["desired_goal"].numpy() for each in buffers]
    assert_same(*({"goals": sorted({row.tobytes() for row in each}), "first": each[:0]} for each in goals))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"n_steps": 3, "gamma": 0.9}, "single steps"),
        ({"sequence_length": 4, "gamma": 0.9}, "single steps"),
        ({"goal_selection_strategy": "futur"}, "Did you mean 'future'"),
        ({"n_sampled_goal": -1}, "n_sampled_goal must be"),
        ({"copy_info_dict": "no"}, "True or False"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        her(counting(), **keywords)


def test_envs_and_subclasses_that_cannot_work_are_refused():
    def build(space, env=None):
        return PartitionedHerReplayBuffer(10, space, Counting.action_space, env)

    with pytest.raises(ValueError, match="the keys 'achieved_goal' and 'desired_goal'"):
        build(PAIR)
    with pytest.raises(ValueError, match="same space"):
        build(spaces.Dict(achieved_goal=PAIR, desired_goal=spaces.MultiBinary(2)))
    with pytest.raises(ValueError, match="compute_reward"):
        build(Counting.observation_space, DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    with pytest.raises(TypeError, match="DummyVecEnv"):
        build(Counting.observation_space, Counting())
    with pytest.raises(TypeError, match="overrides _sample_goals"):
        her(counting(), cls=type("Own", (PartitionedHerReplayBuffer,), {"_sample_goals": lambda *_: None}))


@pytest.mark.parametrize("reward", [lambda *_: 1.0, lambda goals, *_: np.full(len(goals), np.nan)])
def test_a_reward_that_is_not_one_number_for_each_goal_is_refused(reward):
    env = counting()
    collect(env, 10, buffer := her(env))
    env.envs[0].compute_reward = reward
    with pytest.raises(RuntimeError, match="a finite reward for each"):
        buffer.sample(10)
