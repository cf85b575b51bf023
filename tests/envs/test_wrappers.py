import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d.lunar_lander import heuristic

from sb3_mrm.envs import MaskVelocity, ReportSuccess, ScaleObservation


def push_with_the_velocity(env, obs):
    return 2 if obs[1] >= 0 else 0


def swing(env, obs):
    return 2 if obs[5] > 0 else 0


def balance(env, obs):
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def idle(env, obs):
    return 0


@pytest.mark.parametrize(
    ("name", "kept", "expert"),
    [
        ("CartPoleNoVel-v1", [0, 2], balance),
        ("LunarLanderNoVel-v3", [0, 1, 4, 6, 7], heuristic),
        ("MountainCarNoVel-v0", [0], push_with_the_velocity),
        ("AcrobotNoVel-v1", [0, 1, 2, 3], swing),
    ],
)
@pytest.mark.parametrize("skilled", [True, False])
def test_masked_envs_are_gymnasiums_without_the_velocities(name, kept, expert, skilled):
    masked, full = gym.make(f"sb3_mrm/{name}"), gym.make(name.replace("NoVel", ""))
    assert masked.spec.max_episode_steps == full.spec.max_episode_steps
    assert masked.spec.reward_threshold == full.spec.reward_threshold
    assert masked.observation_space.high.tolist() == full.observation_space.high[kept].tolist()
    obs, _ = full.reset(seed=0)
    assert masked.reset(seed=0)[0].tolist() == obs[kept].tolist()
    done = False
    while not done:
        action = (expert if skilled else idle)(full, obs)
        obs, *outcome, _ = full.step(action)
        masked_obs, *masked_outcome, info = masked.step(action)
        assert (masked_obs.tolist(), masked_outcome) == (obs[kept].tolist(), outcome)
        done = any(outcome[1:])
        info.pop("TimeLimit.truncated", None)  # The Zoo, once imported, makes Gymnasium add it.
        assert info == ({"is_success": skilled} if done else {})


@pytest.mark.parametrize("policy", [push_with_the_velocity, idle])
def test_shaped_mountain_car(policy):
    shaped, plain = gym.make("sb3_mrm/MountainCarShaped-v0"), gym.make("MountainCar-v0")
    obs, _ = plain.reset(seed=0)
    shaped.reset(seed=0)
    terminated = truncated = False
    while not (terminated or truncated):
        action = policy(plain, obs)
        obs, _, terminated, truncated, _ = plain.step(action)
        shaped_obs, reward, *flags, info = shaped.step(action)
        assert (shaped_obs.tolist(), flags) == (obs.tolist(), [terminated, truncated])
        assert reward == pytest.approx(200 if terminated else 10 * (obs[0] + 0.5) ** 2, rel=1e-5)
    assert info["is_success"] is (policy is not idle)


def test_the_mask_drops_along_the_last_axis_of_any_box():
    stacked = gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 4)
    env = MaskVelocity(stacked, [-1])
    obs, _ = env.reset(seed=0)
    assert env.observation_space == gym.spaces.Box(-1, 1, (4, 2))
    assert obs.tolist() == stacked.reset(seed=0)[0][:, :2].tolist()


@pytest.mark.parametrize("indices", [[4], [-5], [0.5], [True, False], "1", 1, [0, 1, 2, 3]])
def test_bad_indices_are_refused(indices):
    with pytest.raises(ValueError, match="indices"):
        MaskVelocity(gym.make("CartPole-v1"), indices)


def test_other_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="Box"):
        MaskVelocity(gym.make("FrozenLake-v1"), [0])
    with pytest.raises(ValueError, match="survived"):
        ReportSuccess(gym.make("CartPole-v1"), "won")


def test_scaled_observations_start_from_the_middle_of_the_bounds():
    raw, _ = gym.make("sb3_mrm/BallAvoider-v0").reset(seed=0)
    env = ScaleObservation(gym.make("sb3_mrm/BallAvoider-v0"), [100, "5e1", 10, 10])
    scaled, _ = env.reset(seed=0)
    np.testing.assert_allclose(
        scaled.reshape(6, 4), (raw.reshape(6, 4) - [400, 200, 0, 0]) / [100, 50, 10, 10]
    )
    assert scaled in env.observation_space
    assert env.observation_space.high[:4].tolist() == [4, 4, 1, 1]
    raw, _ = gym.make("CartPole-v1").reset(seed=0)  # its velocities have no bounds
    np.testing.assert_array_equal(ScaleObservation(gym.make("CartPole-v1"), [0.5]).reset(seed=0)[0], 2 * raw)


@pytest.mark.parametrize(
    ("env", "units", "message"),
    [
        ("FrozenLake-v1", [1], "flat Box"),
        ("MountainCar-v0", [1, 1, 1], "divides 2"),
        ("MountainCar-v0", [], "divides 2"),
        ("MountainCar-v0", [0], "Each of the units"),
    ],
)
def test_scaling_that_cannot_work_is_refused(env, units, message):
    with pytest.raises(ValueError, match=message):
        ScaleObservation(gym.make(env), units)
