"""Hindsight for steps that come from elsewhere than the envs."""

import pickle

import numpy as np
import pytest
from stable_baselines3 import DQN, HerReplayBuffer

from sb3_mrm import PartitionedReplayBuffer
from tests.buffers.goal_streams import (
    OWN_GOAL,
    RARE,
    collect,
    counting,
    future_pairs,
    her,
    length_of,
    pairs,
    read,
    with_hindsight,
)

DEMONSTRATED = -7  # An episode that no env plays.


def demonstration(episode=DEMONSTRATED, steps=4):
    achieved = np.array([(episode, step) for step in range(steps + 1)], np.float32)
    desired = np.tile([episode, OWN_GOAL], (steps + 1, 1))
    return {
        "observations": {"observation": achieved + 0.5, "achieved_goal": achieved, "desired_goal": desired},
        "actions": np.zeros(steps, int),
        "rewards": 10 * achieved[1:, 1] + OWN_GOAL,
        "terminations": np.arange(steps) == steps - 1,
        "truncations": np.zeros(steps, bool),
        "infos": {"bonus": 1000 * np.arange(steps + 1)},
    }


def assert_whole(buffer, episodes):
    """These episodes are drawn with each future goal, and every row has the reward of its own info."""
    _, steps, goals = read(batch := buffer.draw(20_000))
    for episode, length in episodes.items():
        assert pairs(batch, episode) == future_pairs(length)
    bonuses = 1000 * steps * (goals != OWN_GOAL) * buffer.copy_info_dict
    assert batch.rewards.ravel().tolist() == (10 * steps + goals + bonuses).tolist()


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_demonstrations_keep_their_goals_for_good(copy_info_dict):
    env = counting(2)
    buffer = her(env, 40, rule="auto", demonstrations=[demonstration()], copy_info_dict=copy_info_dict)
    assert_whole(buffer, {DEMONSTRATED: 4})
    collect(env, 600, buffer)
    (buffer := pickle.loads(pickle.dumps(buffer))).set_env(env)
    assert_whole(buffer, {DEMONSTRATED: 4})
    episodes, _, goals = read(buffer.draw(100))
    assert [(episodes == DEMONSTRATED)[rows].mean() for rows in (goals < 0, goals > 0)] == [0.5, 0.5]
    buffer.reset()
    collect(env, 10, buffer)
    assert_whole(buffer, {DEMONSTRATED: 4})


@pytest.mark.parametrize("kind", ["sb3", "plain", "hindsight"])
def test_extend_takes_a_buffer_beside_a_running_episode(kind):
    other, env = counting(3), counting(length=6)
    source = {
        "sb3": her(other, cls=HerReplayBuffer),
        "plain": PartitionedReplayBuffer(99, other.observation_space, other.action_space, n_envs=3),
        "hindsight": her(other, copy_info_dict=True),
    }[kind]
    collect(other, 7, source)
    for _ in range(50):  # So that its episode is none of the source's.
        env.reset()
    obs = collect(env, 2, buffer := her(env, copy_info_dict=kind == "hindsight"))
    buffer.extend(source)
    collect(env, 4, buffer, obs=obs)
    assert_whole(buffer, {50: 6} | {episode: length_of(episode) for episode in range(3)})


def test_a_buffer_with_infos_serves_as_demonstrations():
    env = counting()
    collect(env, 5, source := her(env, copy_info_dict=True))
    assert_whole(her(env, demonstrations=source, copy_info_dict=True), {0: 5})


def test_episodes_without_the_infos_that_rewards_need_are_refused():
    buffer = her(counting(), copy_info_dict=True)
    with pytest.raises(ValueError, match="Give each episode 'infos'"):
        buffer.extend([demonstration(), demonstration() | {"infos": None}])
    assert buffer.size() == 0


def test_memory_stays_flat_under_extend_alone():
    buffer, sizes = her(counting(), 100), []
    for episode in range(60):
        buffer.extend(demonstration(episode, 50))
        sizes.append(buffer.nbytes)
    assert max(sizes[30:]) <= max(sizes[:30])
    assert_whole(buffer, {})


@pytest.mark.filterwarnings("ignore:The (saved buffer holds|last trajectory)")
@pytest.mark.parametrize(("size", "n_envs"), [(40, 2), (500, 3)])
def test_loading_into_a_model_of_another_size_keeps_the_goals_of_evicted_steps(size, n_envs, tmp_path):
    env, other = counting(2), counting(n_envs, length=3)
    collect(env, 300, saved := her(env, 80, copy_info_dict=True, **RARE))
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(saved))
    model = with_hindsight(DQN, other, size, copy_info_dict=True, **RARE)
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    buffer = model.replay_buffer
    assert (buffer.buffer_size, buffer.n_envs) == (size // n_envs, n_envs)
    assert_whole(buffer, {})
    for _ in range(1000):
        other.reset()
    collect(other, 3, buffer)
    assert_whole(buffer, {1000 * n_envs + index: 3 for index in range(n_envs)})
    assert pairs(buffer.draw(1000), 0) == {(2, goal) for goal in range(2, length_of(0) + 1)}
