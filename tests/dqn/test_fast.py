"""The fast path against the plain one, and its stepping aside."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sb3_mrm import DQN, PartitionedReplayBuffer, PrioritizedReplayBuffer, QMixDQN, Rainbow, RecurrentDDQN
from sb3_mrm.dqn import fast
from sb3_mrm.dqn.fast import guard
from sb3_mrm.dqn.fast.graphs import Graphs
from sb3_mrm.dqn.fast.training import _stock_draw
from sb3_mrm.dqn.symmetries import reverse
from tests.dqn.helpers import ALGORITHMS, AwkwardExtractor, Noise, Strict, Watch, assert_same_weights, build

CLOSE = {"rtol": 1e-3, "atol": 2e-5}
BUSY = {"train_freq": 4, "gradient_steps": 3, "target_update_interval": 10, "exploration_fraction": 0.9}
PRIORITIZED = {"replay_buffer_class": PrioritizedReplayBuffer}
UNWEIGHTED = {"replay_buffer_class": PartitionedReplayBuffer, "replay_buffer_kwargs": {"alpha": 0}}
DICT = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(-1, 1, (2, 2)))


class Unclipping(PrioritizedReplayBuffer):
    unclipping = 0.7


def shortcuts_of(model):
    training = fast.SequenceTraining if isinstance(model, RecurrentDDQN) else fast.TransitionTraining
    acting, collecting = model._rollout_shortcuts(model.env, model.replay_buffer)
    assert (acting is None) == (collecting is None)
    return acting is not None, model._shortcut(training.of, model) is not None


def run(model, change=None):
    """Return each step's actions and latest loss, and the next random numbers. ``change`` comes midway."""

    def read(callback):
        if change and callback.n_calls == 14:
            change(model)
        return callback.locals["actions"].copy(), model.logger.name_to_value.get("train/loss", 0)

    watch = Watch(read)
    model.learn(32 * model.n_envs, watch, log_interval=None)
    return *zip(*watch.seen, strict=True), (np.random.random(), th.rand(()).item())


def assert_same_runs(make, change=None):
    runs = []
    for is_fast in (True, False):
        model = make(is_fast)
        runs.append((model, *run(model, change)))
    (quick, actions, losses, dice), (plain, plain_actions, plain_losses, plain_dice) = runs
    np.testing.assert_equal((actions, dice), (plain_actions, plain_dice))
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-3)
    assert losses[-1] > 0 and shortcuts_of(plain) == (False, False)
    assert_same_weights(quick.policy, plain.policy, **CLOSE)
    return quick


@pytest.mark.parametrize(
    ("algorithm", "n_envs", "kwargs"),
    [
        (DQN, 1, {}),
        (DQN, 3, {"tau": 0.3, "max_grad_norm": 0.01, "buffer_size": 30}),
        (DQN, 1, {"n_steps": 3, "double_q": True, "loss": "mse", "augment": reverse}),
        (DQN, 3, PRIORITIZED),
        (DQN, 1, {"replay_buffer_class": Unclipping, "n_steps": 3}),
        (DQN, 2, UNWEIGHTED),
        (DQN, 2, {"normalize": True}),
        (DQN, 2, {"space": DICT}),
        (DQN, 1, {"space": spaces.Discrete(5)}),
        (DQN, 1, {"loss": lambda values, targets: (values - targets).abs()}),
        (DQN, 1, {"policy_kwargs": {"optimizer_class": th.optim.SGD}}),
        (DQN, 2, {"policy_kwargs": {"layer_norm": True, "dueling": True}, "double_q": True}),
        (DQN, 1, {"policy_kwargs": {"net_arch": [200, 170]}, "max_grad_norm": 0.5}),
        (DQN, 1, {"policy_kwargs": {"noisy": True}}),
        (QMixDQN, 2, {"policy_kwargs": {"noisy": True}, "weight_copy": "mask"}),
        (QMixDQN, 1, {"weight_copy": "mask"}),
        (QMixDQN, 3, {}),
        (QMixDQN, 3, {"exploration": "epsilon_greedy", **PRIORITIZED}),
        (RecurrentDDQN, 2, {"n_steps": 2}),
        (RecurrentDDQN, 1, {"n_steps": 2, "replay_buffer_class": Unclipping, "loss": "huber"}),
    ],
)
def test_fast_and_plain_runs_are_equal(algorithm, n_envs, kwargs):
    def make(is_fast):
        settings = BUSY | {"learning_rate": 1e-3} | kwargs
        space = settings.pop("space", None)
        env = make_vec_env("CartPole-v1" if space is None else lambda: Noise(space), n_envs)
        env = VecNormalize(env) if settings.pop("normalize", False) else env
        return build(algorithm, env, "MultiInput" if space is DICT else "Mlp", fast=is_fast, **settings)

    model = assert_same_runs(make)
    assert shortcuts_of(model) == (True, True) and model._shortcut(_stock_draw, model.replay_buffer)


@pytest.mark.parametrize(
    ("algorithm", "n_envs", "kwargs"),
    [
        (DQN, 1, {}),
        (DQN, 3, {"double_q": True, "n_steps": 3}),
        (DQN, 2, {"loss": "hl_gauss", **PRIORITIZED}),
        (Rainbow, 2, {}),
        (QMixDQN, 3, {}),
        (QMixDQN, 2, {"exploration": "epsilon_greedy"}),
        (RecurrentDDQN, 2, {"sequence_length": 3, "burn_in": 2}),
        (RecurrentDDQN, 1, {"n_steps": 2, "double_q": False}),
    ],
)
def test_fast_and_plain_runs_with_action_masks_are_equal(algorithm, n_envs, kwargs):
    settings = BUSY | {"learning_rate": 1e-3} | kwargs
    model = assert_same_runs(lambda on: build(algorithm, make_vec_env(Strict, n_envs), fast=on, **settings))
    assert shortcuts_of(model) == (True, True)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_default_buffer_unclips_alike(algorithm):
    def make(is_fast):
        settings = BUSY | {"learning_rate": 1e-3, "learning_starts": 11, "n_steps": 3, "loss": "huber"}
        settings["replay_buffer_class"] = PartitionedReplayBuffer
        model = build(algorithm, make_vec_env("CartPole-v1", 3), fast=is_fast, **settings)
        list(model.q_net.parameters())[-1].data -= 5  # errors that the loss clips
        return model

    model = assert_same_runs(make)
    assert shortcuts_of(model) == (True, True) and model.replay_buffer.unclipping == 1


def test_dropout_and_batch_norm_are_switched_alike():
    policy_kwargs = {"features_extractor_class": AwkwardExtractor, "optimizer_class": th.optim.SGD}
    assert_same_runs(lambda on: build(DQN, fast=on, double_q=True, policy_kwargs=policy_kwargs, **BUSY))


def wrap(owner, name, change):
    """Replace a method on an instance by one whose result is changed."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: change(method(*args, **kwargs)))


def halve_gradients(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad /= 2


def set_gradient_to_one(parameter):
    parameter.grad.fill_(1)


def add_a_tripled_reward(buffer):
    add = buffer.add
    buffer.add = lambda obs, next_obs, action, reward, *rest: add(obs, next_obs, action, 3 * reward, *rest)


def share_a_layer_with_the_target(model):
    model.q_net_target.q_net[4], model.target_update_interval = model.q_net.q_net[4], 10**6


def optimize_the_last_layer(model):
    model.policy.optimizer, model.max_grad_norm = th.optim.SGD(model.q_net.q_net[4].parameters(), 0.1), 1


def add_a_head_with_gradients(model):
    model.policy.head, model.max_grad_norm = nn.Linear(4, 4), 1
    model.policy.head(th.full((4,), 99.0)).sum().backward()


def add_a_parameter(model):
    for network, value in [(model.q_net, 1.0), (model.q_net_target, 0.0)]:
        network.scale = nn.Parameter(th.tensor(value))


CHANGES = {
    "shared layer": share_a_layer_with_the_target,
    "partial optimizer": optimize_the_last_layer,
    "added head": add_a_head_with_gradients,
    "added parameter": add_a_parameter,
    "class": lambda m: setattr(m.q_net.q_net[1], "__class__", nn.Tanh),
    "batch mean": lambda m: wrap(m.q_net_target, "forward", lambda values: 99 * (values - values.mean())),
    "_obs_from_buf": lambda m: wrap(m.env, "_obs_from_buf", np.negative),
    "forward hook": lambda m: m.q_net.q_net[0].register_forward_hook(lambda _, __, output: -output),
    "forward pre-hook": lambda m: m.q_net_target.register_forward_pre_hook(lambda _, inputs: 9 * inputs[0]),
    "backward pre-hook": lambda m: m.q_net.q_net[2].register_full_backward_pre_hook(lambda _, g: (-g[0],)),
    "tensor hook": lambda m: m.q_net.q_net[0].weight.register_hook(th.neg),
    "accumulation hook": lambda m: m.q_net.q_net[0].bias.register_post_accumulate_grad_hook(
        set_gradient_to_one
    ),
    "optimizer hook": lambda m: m.policy.optimizer.register_step_pre_hook(halve_gradients),
    "layer": lambda m: m.q_net.q_net.__setitem__(1, nn.Tanh()),
    "added layer": lambda m: m.q_net.q_net.append(nn.Tanh()),
    "parameter": lambda m: setattr(m.q_net.q_net[4], "bias", nn.Parameter(th.tensor([9.0, 0.0]))),
    "frozen layer": lambda m: m.q_net.q_net[0].requires_grad_(False),
    "forward": lambda m: wrap(m.q_net.q_net[2], "forward", th.neg),
    "extract_features": lambda m: wrap(m.q_net, "extract_features", lambda features: -9 * features),
    "_predict": lambda m: wrap(m.q_net, "_predict", lambda actions: 1 - actions),
    "policy.predict": lambda m: wrap(m.policy, "predict", lambda result: (1 - result[0], None)),
    "optimizer": lambda m: setattr(m.policy, "optimizer", th.optim.SGD(m.q_net.parameters(), 0.1)),
    "optimizer.step": lambda m: setattr(m.policy.optimizer, "step", lambda: None),
    "zero_grad": lambda m: setattr(m.policy.optimizer, "zero_grad", lambda: None),
    "env.step": lambda m: wrap(m.env, "step", lambda step: (step[0], 5 * step[1], *step[2:])),
    "add": lambda m: add_a_tripled_reward(m.replay_buffer),
    "to_torch": lambda m: wrap(m.replay_buffer, "to_torch", th.zeros_like),
    "buffer": lambda m: setattr(m, "replay_buffer", copy.deepcopy(m.replay_buffer)),
    "settings": lambda m: vars(m).update(loss="mse", double_q=True, gamma=0.1, augment=reverse, tau=0.5),
    "compiled policy": lambda m: setattr(m, "policy", th.compile(m.policy, backend="eager")),
    "fast": lambda m: setattr(m, "fast", False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_by_a_callback_takes_effect_as_on_the_plain_path(change):
    assert_same_runs(lambda is_fast: build(DQN, fast=is_fast, learning_rate=1e-3, **BUSY), CHANGES[change])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "register",
    [nn.modules.module.register_module_forward_hook, register_optimizer_step_post_hook],
)
def test_global_hooks_are_called_and_the_shortcuts_return_after_them(algorithm, register):
    model, calls = build(algorithm).learn(20), []
    with register(lambda *_: calls.append("hook")):
        model.train(1, 8)
        assert calls and not shortcuts_of(model)[1]
    assert shortcuts_of(model) == (True, True)


@pytest.mark.skipif(th.__version__ < "2.13", reason="compile=True needs PyTorch 2.13")
def test_a_moving_unclipping_is_compiled_once():
    def make(is_fast):
        settings = {"replay_buffer_class": Unclipping, "policy_kwargs": {"net_arch": []}, "n_steps": 3}
        return build(DQN, fast=is_fast, compile=is_fast, **settings)

    th._dynamo.utils.counters.clear()
    assert_same_runs(make, lambda model: setattr(model.replay_buffer, "unclipping", 0.2))
    assert th._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("kwargs", [{}, {"replay_buffer_class": Unclipping, "n_steps": 3}])
def test_what_a_gpu_would_record_takes_only_tensors_and_equals_the_plain_path(kwargs, monkeypatch):
    kinds = set()

    def call(_, function, arguments, *__):
        kinds.update(map(type, arguments))
        return function(*arguments)

    monkeypatch.setattr(Graphs, "call", call)
    assert_same_runs(lambda is_fast: build(DQN, fast=is_fast, **BUSY, **kwargs))
    assert kinds - {type(None)} == {th.Tensor}


@pytest.mark.parametrize("owner", [ReplayBuffer, BaseBuffer])
def test_a_patched_class_is_called(owner, monkeypatch):
    model, calls, sample = build(DQN).learn(20), [], owner.sample
    monkeypatch.setattr(owner, "sample", lambda *args, **kw: calls.append(1) or sample(*args, **kw))
    model.train(3, 8)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("owner", "name"),
    [(th, "_fused_adam_"), (th._C._nn, "flatten_dense_tensors"), (th.autograd.graph, "_engine_run_backward")],
)
def test_the_plain_path_takes_over_when_a_private_name_has_gone(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    model = assert_same_runs(lambda is_fast: build(DQN, fast=is_fast, **BUSY))
    assert shortcuts_of(model) == (True, False)


def test_the_plain_path_takes_over_when_hooks_are_no_longer_numbered(monkeypatch):
    monkeypatch.setattr(guard, "RemovableHandle", object)
    assert shortcuts_of(build(DQN).learn(20)) == (False, False)


def test_a_replaced_action_space_draws_the_random_actions():
    assert_same_runs(
        lambda is_fast: build(
            QMixDQN, make_vec_env("CartPole-v1", 3), fast=is_fast, one_hot_scale=99, **BUSY
        ),
        lambda model: setattr(model, "action_space", spaces.Discrete(2, seed=5)),
    )


def test_no_shortcut_keeps_a_dropped_buffer_alive():
    model = build(DQN).learn(20)
    buffer, model.replay_buffer = weakref.ref(model.replay_buffer), None
    gc.collect()
    assert buffer() is None
