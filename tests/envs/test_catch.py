import gymnasium as gym
import numpy as np
import pytest

from sb3_mrm.envs import Catch


def play(env, start, policy):
    obs, _ = env.reset(options=start)
    rewards, terminated = [], False
    while not terminated:
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        assert obs in env.observation_space and not truncated
        rewards.append(reward)
    return rewards, info


def chase(obs):
    fruit, _, centre, _ = np.flatnonzero(obs) % 10
    return 1 + np.sign(fruit - centre)


def test_all_80_starts_can_be_won():
    env = gym.make("sb3_mrm/Catch-v0")
    starts = env.unwrapped.starts
    assert len({env.reset(options=start)[0].tobytes() for start in starts}) == len(starts) == 80
    for start in starts:
        assert play(env, start, chase) == ([0] * 8 + [1], {"is_success": True})


def test_random_starts_are_the_same_80():
    env = Catch()
    env.reset(seed=0)
    drawn = {env.reset()[0].tobytes() for _ in range(1500)}
    assert drawn == {env.reset(options=start)[0].tobytes() for start in env.starts}


def test_grid_by_hand():
    env = Catch(rows=3, columns=5)
    assert env.reset(options={"fruit": 4, "basket": 2})[0].reshape(3, 5).tolist() == [
        [0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0],
        [0, 1, 1, 1, 0],
    ]
    assert np.flatnonzero(env.step(0)[0]).tolist() == [9, 10, 11, 12]
    obs, *rest = env.step(0)  # the wall stops the basket
    assert np.flatnonzero(obs).tolist() == [10, 11, 12, 14]
    assert rest == [-1, True, False, {"is_success": False}]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 0.3), ({"rows": 4, "columns": 7, "basket_width": 5}, 5 / 7)]
)
def test_a_blind_basket_catches_its_share_of_the_columns(settings, share):
    env = Catch(**settings)
    actions = np.random.default_rng(0).integers(3, size=env.rows - 1)
    wins = []
    for start in env.starts:
        env.reset(options=start)
        wins.append([env.step(action)[-1] for action in actions][-1]["is_success"])
    assert np.mean(wins) == pytest.approx(share)


@pytest.mark.parametrize(
    "options", [{"fruit": 10}, {"basket": 0}, {"basket": 9}, {"fruit": 1.5}, {"frut": 1}]
)
def test_a_bad_start_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Catch().reset(options=options)
