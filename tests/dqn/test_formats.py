"""Models saved in a released format must open in every later release. Never regenerate the files."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_mrm
from sb3_mrm.dqn import GridCNN
from sb3_mrm.dqn.policies.extractors import has_layer_norm
from sb3_mrm.dqn.policies.layers import Dueling

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).with_name(f"format_{number}") for number in (1, 2, 3))
OBSERVATIONS = np.sin(np.arange(160, dtype=np.float32) ** 2).reshape(40, 4)


def behaviour(model):
    actions, state = [], None
    for observation in OBSERVATIONS:
        action, state = model.predict(observation, state, deterministic=True)
        actions.append(int(action))
    parameters = [*model.q_net.parameters(), *model.q_net_target.parameters()]
    weights = sum(parameter.abs().sum().item() for parameter in parameters)
    return {"actions": actions, "weights": round(weights, 2), "steps": model.num_timesteps}


def test_qmixs_second_network_moves_into_its_policy():
    saved = load_from_zip_file(FORMAT_1 / "QMixDQN.zip", load_data=False, device="cpu")[1]
    policy = sb3_mrm.QMixDQN.load(FORMAT_1 / "QMixDQN.zip", device="cpu").policy
    th.testing.assert_close(policy.q_net_second.state_dict(), saved["q_net_second"], rtol=0, atol=0)


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2, FORMAT_3], ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["DQN", "QMixDQN", "RecurrentDDQN"])
def test_it_acts_as_it_did_and_trains_on(name, folder):
    model = getattr(sb3_mrm, name).load(folder / f"{name}.zip", gym.make("CartPole-v1"), device="cpu")
    saved = json.loads((folder / "behaviour.json").read_text())[name]
    assert behaviour(model) == saved
    assert behaviour(model.learn(64, reset_num_timesteps=False))["weights"] != saved["weights"]
    assert model.replay_buffer.labels == ("terminal", "rare_reward", "other")


def test_format_2_keeps_its_new_settings_and_qmixs_policy():
    model = sb3_mrm.DQN.load(FORMAT_2 / "DQN.zip", device="cpu")
    assert (model.fast, model.loss) == (False, "mse")
    saved = load_from_zip_file(FORMAT_2 / "QMixDQN.zip", load_data=False, device="cpu")[1]["policy"]
    policy = sb3_mrm.QMixDQN.load(FORMAT_2 / "QMixDQN.zip", device="cpu").policy
    th.testing.assert_close(dict(policy.state_dict()), dict(saved), rtol=0, atol=0)
    assert not th.equal(saved["q_net_second.q_net.0.weight"], saved["q_net.q_net.0.weight"])


@pytest.mark.parametrize("name", ["DQN", "QMixDQN", "RecurrentDDQN"])
def test_format_3_keeps_dueling_and_layer_norm(name):
    model = getattr(sb3_mrm, name).load(FORMAT_3 / f"{name}.zip", device="cpu")
    assert has_layer_norm(model.q_net) and Dueling in map(type, model.q_net.modules())


def test_format_3_keeps_the_recurrent_defaults_of_its_time():
    model = sb3_mrm.RecurrentDDQN.load(FORMAT_3 / "RecurrentDDQN.zip", device="cpu")
    assert (model.q_lambda, model.policy.optimizer.param_groups[0]["weight_decay"]) == (0.8, 0.01)
    assert "former_defaults" not in model.policy_kwargs


def test_format_3_keeps_the_convolution_for_a_small_grid():
    model = sb3_mrm.DQN.load(FORMAT_3 / "grid.zip", device="cpu")
    assert type(model.q_net.features_extractor) is GridCNN
    q_values = model.q_net(th.as_tensor(OBSERVATIONS[:16].reshape(2, 4, 4, 2)))
    np.testing.assert_allclose(
        q_values.tolist(), json.loads((FORMAT_3 / "behaviour.json").read_text())["grid"], 1e-4
    )
