"""Models saved in format 1 must open in every later release. Never regenerate the files."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_mrm

FOLDER = Path(__file__).with_name("format_1")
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
    saved = load_from_zip_file(FOLDER / "QMixDQN.zip", load_data=False, device="cpu")[1]
    policy = sb3_mrm.QMixDQN.load(FOLDER / "QMixDQN.zip", device="cpu").policy
    th.testing.assert_close(policy.q_net_second.state_dict(), saved["q_net_second"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["DQN", "QMixDQN", "RecurrentDDQN"])
def test_it_acts_as_it_did_and_trains_on(name):
    model = getattr(sb3_mrm, name).load(FOLDER / f"{name}.zip", gym.make("CartPole-v1"), device="cpu")
    saved = json.loads((FOLDER / "behaviour.json").read_text())[name]
    assert behaviour(model) == saved
    assert behaviour(model.learn(64, reset_num_timesteps=False))["weights"] != saved["weights"]
    assert model.replay_buffer.labels == ("terminal", "rare_reward", "other")
