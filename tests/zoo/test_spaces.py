"""Envs whose spaces need a wrapper, a smaller convolution or Atari's preprocessing."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_mrm.dqn import GridCNN
from sb3_mrm.envs import DiscreteActions
from sb3_mrm.errors import Location, SettingsError
from sb3_mrm.yaml_files import read_value
from sb3_mrm.zoo import ALGORITHM_CLASSES, register_algorithms
from sb3_mrm.zoo.lookup import find_block
from sb3_mrm.zoo.manager import ModelBuilder

GRID, TWO = spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Discrete(2)
DQNS = ["dqn", "qrdqn", *ALGORITHM_CLASSES]
SMALL = {"buffer_size": 100, "learning_starts": 8, "batch_size": 2, "train_freq": 4, "n_envs": 1}


class Noise(gym.Env):
    def __init__(self, observations=TWO, actions=TWO):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 0.0, False, False, {}


@pytest.fixture
def register(monkeypatch):
    def run(*given):
        spec = EnvSpec("Noise-v0", lambda: Noise(*given), max_episode_steps=5, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, spec.id, spec)

    return run


def build(algo, env="Noise-v0", **changes):
    register_algorithms()
    return ModelBuilder(find_block(algo, env).override(SMALL | changes, Location("test")), 0, "cpu").build()


@pytest.mark.parametrize("algo", DQNS)
@pytest.mark.parametrize(
    ("observations", "actions", "cause"),
    [
        (TWO, spaces.MultiDiscrete([2, 3], start=[-1, 5]), "MultiDiscrete actions"),
        (spaces.Tuple([TWO, TWO]), spaces.MultiBinary(2), "Tuple observations or MultiBinary actions"),
        (spaces.Dict(image=GRID, on=TWO, mission=spaces.Text(9)), TWO, "the observation's 'mission'"),
        (spaces.Dict(arm=spaces.Dict(grip=TWO), name=spaces.Text(9)), TWO, "'name' or nested Dict"),
    ],
)
def test_the_wrappers_that_a_refusal_names_make_the_env_train(register, algo, observations, actions, cause):
    register(observations, actions)
    with pytest.raises(SettingsError, match=cause) as refusal:
        build(algo)
    advice = read_value("{" + re.search('Add "(.*)"', str(refusal.value))[1] + "}")
    assert build(algo, **advice).learn(16)._n_updates


@pytest.mark.parametrize("flags", ["", "-optimize", "--eval-freq 0"])
def test_an_observation_that_no_stock_wrapper_mends_is_one_line(register, command, flags):
    register(spaces.Text(9))
    assert "cannot take Text observations" in command(f"train --algo dqn --env Noise-v0 {flags}", 2)


def test_discrete_actions_number_each_combination_once():
    env = DiscreteActions(Noise(actions=spaces.MultiDiscrete([2, 3], start=[-1, 5])))
    combinations = [env.action(number).tolist() for number in range(env.action_space.n)]
    assert combinations == [[-1, 5], [-1, 6], [-1, 7], [0, 5], [0, 6], [0, 7]]
    for actions, cause in [(spaces.MultiBinary(70), "such as PPO"), (TWO, "needs MultiDiscrete")]:
        with pytest.raises(ValueError, match=cause):
            DiscreteActions(Noise(actions=actions))


@pytest.mark.parametrize("algo", DQNS)
@pytest.mark.parametrize("is_dict", [True, False])
def test_a_small_image_gets_a_small_convolution(register, algo, is_dict):
    register(spaces.Dict(image=GRID, direction=TWO) if is_dict else GRID)
    policy = None if is_dict else "CnnGruPolicy" if algo == "recurrent_ddqn" else "CnnPolicy"
    model = build(algo, policy=policy).learn(16)
    assert model._n_updates and any(isinstance(layer, GridCNN) for layer in model.policy.modules())


@pytest.mark.parametrize(
    ("algo", "env", "changes"),
    [
        *[(algo, "ALE/Pong-v5", {}) for algo in ALGORITHM_CLASSES],
        ("recurrent_ddqn", "PongNoFrameskip-v4", {}),
        ("dqn", "Pong-v4", {"env_kwargs": {"difficulty": 1}}),
    ],
)
def test_atari_gets_its_usual_preprocessing(algo, env, changes):
    pytest.importorskip("ale_py")
    model = build(algo, env, **changes)
    assert model.observation_space.shape == (1 if algo == "recurrent_ddqn" else 4, 84, 84)
    assert any(type(layer).__name__ == "Conv2d" for layer in model.policy.modules())
    model.env.reset()
    first, second = (model.env.step([0])[3][0]["frame_number"] for _ in range(2))
    assert second - first == 4
