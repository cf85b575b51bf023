"""Models saved in format 1 must open in every later release. Never regenerate the files."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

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


@pytest.mark.parametrize("name", ["DQN", "QMixDQN", "RecurrentDDQN"])
def test_it_acts_as_it_did_and_trains_on(name):
    model = getattr(sb3_mrm, name).load(FOLDER / f"{name}.zip", gym.make("CartPole-v1"), device="cpu")
    saved = json.loads((FOLDER / "behaviour.json").read_text())[name]
    assert behaviour(model) == saved
    assert behaviour(model.learn(64, reset_num_timesteps=False))["weights"] != saved["weights"]
    assert model.replay_buffer.labels == ("terminal", "rare_reward", "other")
