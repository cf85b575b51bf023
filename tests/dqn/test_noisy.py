"""Noisy layers, and the preset that uses them."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_mrm import DQN, PrioritizedReplayBuffer, QMixDQN, Rainbow
from sb3_mrm.dqn.policies.layers import NoisyLinear, drawing_noise
from tests.dqn.helpers import DEVICES, assert_same_weights, build
from tests.dqn.test_fast import BUSY, assert_same_runs

GREEDY = {"exploration_initial_eps": 0, "exploration_final_eps": 0}


def test_the_layer_by_hand(monkeypatch):
    layer = NoisyLinear(nn.Linear(4, 1))
    assert layer.weight_sigma.tolist() == [[0.25] * 4] and layer.bias_sigma.tolist() == [0.25]
    layer.weight.data, layer.bias.data = th.tensor([[1.0, 2, 3, 4]]), th.tensor([5.0])
    inputs = th.tensor([[1.0, 1, 2, 0]])
    assert layer(inputs).item() == 14
    monkeypatch.setattr(th, "randn", lambda *size, **kind: th.tensor([[4.0, -1, 16, 1, -9]]))
    layer.draws_noise = True
    assert layer(inputs).item() == 14 - 3 * 0.25 * (2 - 1 + 2 * 4 + 1)


@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
def test_the_noise_explores_in_each_env_and_never_in_a_deterministic_action(algorithm):
    model, same = build(algorithm, policy_kwargs={"noisy": True}, **GREEDY), np.zeros((200, 4), np.float32)
    assert set(model.predict(same)[0]) == {0, 1}
    assert len(set(model.predict(same, deterministic=True)[0])) == 1
    assert model.q_net(th.as_tensor(same)).std(0).max() < 1e-6


def test_the_size_of_the_noise_is_learned_in_a_convolutional_network_too():
    model = build(DQN, "MinAtar/Breakout-v1", "Cnn", policy_kwargs={"noisy": True}).learn(20)
    layers = [each for each in model.q_net.modules() if isinstance(each, nn.Linear | NoisyLinear)]
    assert len(layers) == 2 and all(each.weight_sigma.std() > 0 for each in layers)
    with drawing_noise(model.q_net):
        assert all(each.draws_noise for each in layers)


def test_a_users_call_between_the_passes_neither_sees_nor_ends_the_noise():
    def make(is_fast):
        def augment(observations, actions, next_observations):
            model.predict(observations.numpy())
            return observations + model.q_net(observations).detach().mean(), actions, next_observations

        model = build(DQN, fast=is_fast, policy_kwargs={"noisy": True}, augment=augment, **BUSY)
        return model

    assert assert_same_runs(make).q_net.q_net[0].weight_sigma.std() > 0


def test_switching_the_noise_off_holds_for_a_subclass_of_the_network():
    def make(is_fast):
        model = build(DQN, fast=is_fast, policy_kwargs={"noisy": True}, **BUSY | GREEDY)
        model.q_net.__class__ = model.q_net_target.__class__ = type("Own", (type(model.q_net),), {})
        return model

    def switch_off(model):
        model.q_net.noisy = model.q_net_target.noisy = False

    assert_same_runs(make, switch_off)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("loss", ["huber", "c51"])
def test_the_fast_path_draws_the_plain_ones_noise(loss, n_envs):
    buffer = {} if loss == "c51" else {"replay_buffer_class": None}
    assert_same_runs(
        lambda fast: build(
            Rainbow, make_vec_env("CartPole-v1", n_envs), fast=fast, loss=loss, **BUSY | buffer
        )
    )


def test_rainbow_is_dqn_with_six_parts():
    parts = {"double_q": True, "replay_buffer_class": PrioritizedReplayBuffer, "n_steps": 3, "loss": "c51"}
    by_hand = build(DQN, policy_kwargs={"dueling": True, "noisy": True}, **parts | GREEDY).learn(40)
    assert_same_weights(build(Rainbow).learn(40).policy, by_hand.policy)


@pytest.mark.parametrize("device", DEVICES)
def test_rainbow_keeps_the_parts_that_were_changed(device, tmp_path):
    model = build(
        Rainbow, policy_kwargs={"noisy": False, "net_arch": [8]}, loss="mse", n_steps=1, device=device
    )
    model.learn(20).save(tmp_path / "model")
    loaded = Rainbow.load(tmp_path / "model", device=device)
    assert_same_weights(loaded.policy, model.policy)
    assert loaded.q_net.dueling and not loaded.q_net.noisy
    assert (loaded.loss, loaded.replay_buffer.n_steps, loaded.exploration_final_eps) == ("mse", 1, 0.05)
