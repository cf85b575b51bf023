"""Long sequences: what they let RecurrentDDQN learn, what they cost, and the shortcuts that they take."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_mrm import PartitionedReplayBuffer, RecurrentDDQN
from sb3_mrm.dqn import MlpGruPolicy
from sb3_mrm.dqn.fast import SequenceTraining
from sb3_mrm.dqn.policies import GridCNN
from sb3_mrm.dqn.policies.precision import has_bfloat16
from sb3_mrm.dqn.returns import lambda_returns
from tests.dqn.helpers import AwkwardExtractor, Counter, Noise, build
from tests.dqn.test_fast import assert_same_runs

IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
FORMAT_1 = Path(__file__).with_name("format_1") / "RecurrentDDQN.zip"


class Cue(gym.Env):
    """Shows a cue, then noise, and pays only for repeating the cue 50 steps later."""

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.cue = 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, 0, 0]), {}

    def step(self, action):
        self.steps += 1
        observation, ended = np.float32([0, self.steps == 50, self.np_random.uniform(-1, 1)]), self.steps > 50
        return observation, ended * (1.0 if action == self.cue else -1.0), ended, False, {}


def uneven_envs(*lengths):
    remaining = iter(lengths)
    return make_vec_env(lambda: Counter(next(remaining)), len(lengths))


def test_with_no_settings_it_recalls_a_cue_after_50_steps():
    model = RecurrentDDQN("MlpGruPolicy", make_vec_env(Cue, 4), seed=0, device="cpu").learn(16_000)
    assert evaluate_policy(model, make_vec_env(Cue, 40, seed=1), 40)[0] > 0.9


def test_lambda_returns_by_hand():
    targets, next_values, decays = th.tensor([[3.0, 5, 7, 9], [2, 4, 6, 8], [0.5, 0.5, 0.25, 0.5]])
    # 7 + (9 - 6) / 4 = 7.75; 5 + (7.75 - 4) / 2 = 6.875; 3 + (6.875 - 2) / 2 = 5.4375
    assert lambda_returns(targets, next_values, decays, 1).tolist() == [5.4375, 6.875, 7.75, 9]
    assert lambda_returns(targets, next_values, decays, 2).tolist() == [5.5, 7.5, 7, 9]
    assert lambda_returns(targets, next_values, decays, 5).tolist() == [3, 5, 7, 9]


@pytest.mark.parametrize(("n_steps", "given", "used"), [(1, None, 0.8), (3, None, 0), (3, 0.5, 0.5)])
def test_n_step_returns_get_no_trace_unless_it_is_asked_for(n_steps, given, used):
    assert build(RecurrentDDQN, n_steps=n_steps, q_lambda=given).q_lambda == used


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"q_lambda": 1.5}, "q_lambda"),
        ({"policy_kwargs": {"longest_memory": 1}}, "longest_memory"),
        ({"policy_kwargs": {"dueling": "yes"}}, "dueling"),
        ({"policy_kwargs": {"layer_norm": True, "net_arch": [], "encoder_arch": []}}, "hidden layer"),
    ],
)
def test_bad_settings_are_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        build(RecurrentDDQN, **kwargs)


def test_the_units_start_with_memories_from_one_step_to_the_longest():
    layers = build(RecurrentDDQN, policy_kwargs={"longest_memory": 100}).q_net.gru
    kept = th.sigmoid(layers.bias_ih_l0 + layers.bias_hh_l0).chunk(3)[1]
    assert (1 / (1 - kept))[[0, -1]].tolist() == pytest.approx([1.135, 100], rel=1e-3)


@pytest.mark.parametrize(("n_layers", "lengths"), [(1, [9] * 4), (2, [3, 9, 1, 9]), (1, [2, 5, 5, 1])])
def test_padded_sequences_get_the_values_and_gradients_of_each_alone(n_layers, lengths):
    model = build(RecurrentDDQN, policy_kwargs={"n_gru_layers": n_layers})
    network, states = model.q_net, th.randn(4, model.policy.state_size)
    observations, actions = th.randn(9, 4, 4), th.randint(2, (8, 4))
    padded = network(observations, actions, states, th.tensor(lengths)).q_values
    together, alone = [], []
    for row, length in enumerate(lengths):
        together.append(padded[:length, [row]])
        alone.append(
            network(observations[:length, [row]], actions[: length - 1, [row]], states[[row]]).q_values
        )
    results = [
        (values, th.autograd.grad(values.square().mean(), list(network.parameters())))
        for values in map(th.cat, (together, alone))
    ]
    th.testing.assert_close(*results)


def test_steps_that_only_bootstrap_change_no_value_and_no_gradient():
    model = build(RecurrentDDQN, policy_kwargs={"n_gru_layers": 2})
    batch = (
        th.randn(9, 3, 4),
        th.randint(2, (8, 3)),
        th.randn(3, model.policy.state_size),
        th.tensor([9, 2, 6]),
    )
    results = [
        (values, th.autograd.grad(values[:4].square().mean(), list(model.q_net.parameters())))
        for values in (model.q_net(*batch, learning_steps).q_values for learning_steps in (4, None))
    ]
    th.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("space", "kwargs"),
    [
        (None, {}),
        (None, {"target_update_interval": 3, "gradient_steps": 1}),
        (None, {"double_q": False, "sequence_length": 3, "burn_in": 2}),
        (None, {"policy_kwargs": {"n_gru_layers": 2}, "sequence_length": 5, "burn_in": 1, "n_steps": 2}),
        (IMAGE, {"sequence_length": 3, "gradient_steps": 1, "batch_size": 2, "train_freq": 8}),
    ],
)
def test_fast_and_plain_runs_are_equal(space, kwargs):
    def make(is_fast):
        settings = {"train_freq": 4, "gradient_steps": 2, "target_update_interval": 24, "learning_rate": 1e-4}
        env = Noise(space) if space else uneven_envs(2, 7, 11)
        return build(RecurrentDDQN, env, "Cnn" if space else "Mlp", fast=is_fast, **settings | kwargs)

    model = assert_same_runs(make)
    assert model._shortcut(SequenceTraining.of, model)


def test_the_target_pass_is_skipped_only_while_it_would_repeat_the_online_one():
    model = build(RecurrentDDQN, Counter(), gradient_steps=0).learn(16)
    shortcut = model._shortcut(SequenceTraining.of, model)
    assert shortcut._target_is_fresh()
    model.q_net.scaler.running_mean[0] += 1
    assert not shortcut._target_is_fresh()
    model.q_net_target.load_state_dict(model.q_net.state_dict())
    model.q_net.gru.dropout = model.q_net_target.gru.dropout = 0.5
    assert not model._shortcut(SequenceTraining.of, model)._target_is_fresh()
    model.q_net.gru.dropout = model.q_net_target.gru.dropout = 0.0
    assert model._shortcut(SequenceTraining.of, model)._target_is_fresh()
    model.q_net.head[1].eps = 1.0
    assert not model._shortcut(SequenceTraining.of, model)._target_is_fresh()
    model.q_net_target.head[1].eps = 1.0
    assert model._shortcut(SequenceTraining.of, model)._target_is_fresh()
    model.q_net_target.head[2] = nn.Tanh()
    assert not model._shortcut(SequenceTraining.of, model)._target_is_fresh()


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize(("length", "burn_in"), [(200, 0), (200, 30), (4, 2)])
def test_each_network_encodes_each_real_frame_once(length, burn_in, is_fast):
    encoded, drawn = [], []

    class Counting(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 2)

        def forward(self, observations):
            encoded.append(len(observations))
            return observations

    class Watched(PartitionedReplayBuffer):
        def draw_sequences(self, batch_size, env=None):
            drawn.append(super().draw_sequences(batch_size, env))
            return drawn[-1]

    settings = {"sequence_length": length, "burn_in": burn_in, "gradient_steps": 0, "fast": is_fast}
    settings |= {"replay_buffer_class": Watched, "policy_kwargs": {"features_extractor_class": Counting}}
    model = build(RecurrentDDQN, uneven_envs(3, 10), **settings).learn(64)
    encoded.clear()
    model.train(1, 16)
    (batch,) = drawn
    assert not batch.mask.all()
    assert sum(encoded) == 2 * (batch.mask.sum() + 16 + burn_in * batch.burned_in.sum())


@pytest.mark.parametrize(("length", "burn_in", "n_steps"), [(200, 0, 1), (200, 5, 3), (9, 2, 3), (4, 2, 2)])
def test_a_trimmed_draw_is_the_start_of_a_whole_one_and_decodes_no_padding(length, burn_in, n_steps):
    settings = {"sequence_length": length, "burn_in": burn_in, "n_steps": n_steps, "gradient_steps": 0}
    first, second = (
        build(RecurrentDDQN, uneven_envs(3, 10), **settings).learn(64).replay_buffer for _ in range(2)
    )
    pool, decoded = second._engine.pool, []
    take, pool.take = pool.take, lambda ids: decoded.append(len(ids)) or take(ids)
    whole, trimmed = first.draw_sequences(32), second.draw_sequences(32, trim=True)
    assert len(whole.observations) == burn_in + length + n_steps and len(whole.mask) == length
    assert len(trimmed.observations) == burn_in + min(10, length + n_steps - 1) + 1
    assert trimmed.mask.sum() == whole.mask.sum()
    for ours, theirs in zip(trimmed, whole, strict=True):
        np.testing.assert_array_equal(ours, theirs[: len(ours)])
    assert decoded == [(whole.next_steps[-1] + 1 + burn_in * whole.burned_in).sum()]


@pytest.mark.parametrize("n_steps", [1, 2])
def test_batch_norm_never_gets_a_single_row(n_steps):
    settings = {"sequence_length": 3, "burn_in": 1, "n_steps": n_steps, "batch_size": 2, "gradient_steps": 20}
    extractor = {"features_extractor_class": AwkwardExtractor}
    model = build(RecurrentDDQN, uneven_envs(2, 4), policy_kwargs=extractor, **settings).learn(16)
    assert model._n_updates == 20


def test_the_log_has_the_means_over_real_steps():
    settings = {"gradient_steps": 0, "gamma": 0, "scale_rewards": False, "policy_kwargs": {"dueling": False}}
    model = build(RecurrentDDQN, uneven_envs(2, 7), **settings).learn(32)
    model.q_net.head[-1].weight.data[:], model.q_net.head[-1].bias.data[:] = 0, 3
    model.train(1, 16)
    logged = [model.logger.name_to_value[f"train/{name}"] for name in ("mean_q", "mean_abs_td_error")]
    assert logged == pytest.approx([3, 2])


def test_a_small_grid_gets_a_convolution_that_fits():
    model = build(RecurrentDDQN, Noise(spaces.Box(0, 255, (7, 7, 3), np.uint8)), "Cnn").learn(24)
    assert type(model.q_net.features_extractor) is GridCNN and model._n_updates == 2


@pytest.mark.skipif(not has_bfloat16(th.device("cpu")), reason="this processor has no bfloat16")
def test_bfloat16_reaches_the_convolutions():
    model, dtypes = build(RecurrentDDQN, Noise(IMAGE), "Cnn", bfloat16=True, batch_size=1), set()
    model.q_net.features_extractor.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    assert model.learn(16)._n_updates == 1 and dtypes == {th.bfloat16}


def test_a_former_model_keeps_its_defaults_through_another_save(tmp_path):
    RecurrentDDQN.load(FORMAT_1, device="cpu").save(tmp_path / "again")
    model = RecurrentDDQN.load(tmp_path / "again", device="cpu")
    settings = [model.policy.gru_args[name] for name in ("layer_norm", "dueling")]
    assert settings == [False, False] and model.q_lambda == 0
    assert model.policy.optimizer.param_groups[0]["weight_decay"] == 0.3
    assert RecurrentDDQN.load(FORMAT_1, device="cpu", q_lambda=0.5).q_lambda == 0.5


@pytest.mark.parametrize("is_former", [True, False])
def test_a_policy_saved_alone_keeps_its_network(is_former, tmp_path):
    policy = (RecurrentDDQN.load(FORMAT_1, device="cpu") if is_former else build(RecurrentDDQN)).policy
    if is_former:
        for name in ("layer_norm", "dueling", "longest_memory", "bfloat16"):
            del policy.gru_args[name]
    policy.save(tmp_path / "policy")
    th.testing.assert_close(MlpGruPolicy.load(tmp_path / "policy", "cpu").state_dict(), policy.state_dict())
