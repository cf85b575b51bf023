"""Recorded steps on a CPU, and the kernels that replay them, against PyTorch's own."""

import copy
import platform

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_mrm import DQN, PartitionedReplayBuffer, PrioritizedReplayBuffer, QMixDQN, Rainbow
from sb3_mrm.dqn import fast
from sb3_mrm.dqn.fast import cpu_graphs, cpu_kernels, loops
from sb3_mrm.dqn.fast.graphs import Graphs
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.networks import QFunction
from sb3_mrm.dqn.fast.small_products import bind_product
from tests.dqn.helpers import Counter, Noise, assert_same_weights, build
from tests.dqn.test_fast import BUSY, assert_same_runs
from tests.dqn.test_policies import MINATAR, MINIGRID, needs_bfloat16, set_dense
from tests.dqn.test_updates import train_alike, twins

FRAMES = spaces.Box(0, 255, (4, 36, 44), np.uint8)
# Adam would magnify the rounding of gradients near zero.
STEADY = {"optimizer_kwargs": {"eps": 1e-3}}
WIDE = {"net_arch": [200, 170]}


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """Choose kernels as on AMD's processors with one thread, whatever this one is, unless told otherwise."""
    is_amd, threads = getattr(request, "param", (True, 1))
    if not th.backends.mkldnn.is_available():
        is_amd = False
    for module in (cpu_graphs, cpu_kernels):
        monkeypatch.setattr(module, "mkl_is_slow", lambda: is_amd)
    monkeypatch.setattr(th, "get_num_threads", lambda: threads)


every_processor = pytest.mark.parametrize("kernels", [(True, 1), (True, 2), (False, 1)], indirect=True)


class Connected(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 32)
        self.conv, self.activation = nn.Conv2d(4, 16, 3), nn.LeakyReLU()
        self.norm, self.dense = nn.LayerNorm([16, 8, 8]), nn.Linear(1024, 32)

    def forward(self, grids):
        values = self.activation(self.norm(self.conv(grids.permute(0, 3, 1, 2))))
        return F.relu(self.dense(values.view(values.size(0), -1)))


class ViewsChannelsLast(Connected):
    def forward(self, grids):
        return self.dense(self.conv(grids.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1, 1024))


class Counts(Connected):
    def forward(self, grids):
        self.size = grids.size(0)
        return self.dense(self.conv(grids.permute(0, 3, 1, 2)).flatten(1))


class ReadsASetting(Connected):
    mean = 0.5

    def forward(self, grids):
        return self.dense(self.conv(grids.permute(0, 3, 1, 2) - self.mean).flatten(1))


class CallsAFunction(Connected):
    def forward(self, grids):
        return flatten(self.dense(self.conv(grids.permute(0, 3, 1, 2)).flatten(1)))


class Branches(Connected):
    def forward(self, grids):
        values = self.dense(self.conv(grids.permute(0, 3, 1, 2)).flatten(1))
        return values if grids.mean() > 0.5 else -values


def flatten(values):
    return -values


def maker(space, algorithm=DQN, n_envs=1, settings=None, **policy_kwargs):
    def make(is_fast):
        env = make_vec_env(lambda: Noise(space), n_envs)
        policy = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn"
        kwargs = {"train_freq": 8, "target_update_interval": 10, "learning_rate": 1e-3, **(settings or {})}
        return build(algorithm, env, policy, fast=is_fast, policy_kwargs=STEADY | policy_kwargs, **kwargs)

    return make


def is_replayed(model):
    recordings = model._shortcut(fast.TransitionTraining.of, model)._updater._graphs._recordings
    return any(each.replay for each in recordings.values())


@pytest.mark.parametrize("name", ["mm", "addmm", "threshold_backward", "gather"])
def test_pytorchs_kernels_that_write_in_place_are_found(name):
    variant = cpu_kernels._out_variant(getattr(th.ops.aten, name).default)
    assert str(variant) in (f"aten.{name}.out", f"aten.{name}.grad_input")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are features of x86")
def test_pytorch_names_the_features_that_kernels_are_chosen_by():
    assert {"sse4a", "avx512_f"} <= th.cpu.get_capabilities().keys()


@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
def test_default_settings_are_replayed_and_stepped_by_the_fused_adam(algorithm):
    model = build(algorithm).learn(40)
    assert is_replayed(model) and model._shortcut(fast.TransitionTraining.of, model)._updater._prepared


@every_processor
@pytest.mark.parametrize(
    "make",
    [
        maker(FRAMES, QMixDQN, 2),
        maker(
            MINATAR, settings={"replay_buffer_class": PrioritizedReplayBuffer}, layer_norm=True, dueling=True
        ),
        maker(spaces.Dict(image=MINIGRID, vector=spaces.Box(0, 1, (2,))), settings={"double_q": True}),
        maker(MINATAR, settings={"double_q": True, "loss": "c51"}, noisy=True),
        maker(MINATAR, features_extractor_kwargs={"pooled_filters": 16}),
    ],
    ids=["frames", "grid", "dict", "noisy", "pooled"],
)
def test_convolutions_are_replayed_and_equal_the_plain_path(make):
    assert is_replayed(assert_same_runs(make))


@pytest.mark.parametrize(
    "extractor", [Connected, ViewsChannelsLast, Counts, ReadsASetting, CallsAFunction, Branches]
)
def test_a_users_extractor_is_replayed_only_if_nothing_is_lost(extractor):
    model = assert_same_runs(maker(MINATAR, features_extractor_class=extractor))
    assert is_replayed(model) == (extractor is Connected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.q_net.features_extractor.activation, "negative_slope", -1.0),
        lambda model: setattr(model.q_net.features_extractor, "activation", nn.Dropout().eval()),
        lambda model: setattr(model.q_net.features_extractor, "__class__", CallsAFunction),
        lambda model: model.q_net.load_from_vector(2 * model.q_net.parameters_to_vector()),
        lambda model: model.policy.optimizer.state.clear(),
    ],
)
def test_a_change_to_a_recorded_network_takes_effect(change):
    assert_same_runs(maker(MINATAR, features_extractor_class=Connected), change)


def set_other_parameters(model):
    parameters = copy.deepcopy(model.get_parameters())
    for weight in parameters["policy"].values():
        weight *= 1.5
    for state in parameters["policy.optimizer"]["state"].values():
        state["exp_avg"] *= -3
    model.set_parameters(parameters)


def transpose_in_place(model):
    weight = model.q_net.q_net[2].weight
    weight.data = weight.data.T


def drop_units_in_place(model):
    """Slices start at the same addresses. Adam's moments are cut to fit."""
    model.policy.zero_grad()
    for network in (model.q_net, model.q_net_target):
        middle, last = network.q_net[2], network.q_net[4]
        for weight, part in [
            (middle.weight, np.s_[:170]),
            (middle.bias, np.s_[:170]),
            (last.weight, np.s_[:, :170]),
        ]:
            weight.data = weight.data[part]
            state = model.policy.optimizer.state.get(weight, {})
            state.update({name: value[part] for name, value in state.items() if name != "step"})


def replace_a_bias_that_is_a_buffer(model):
    for network in (model.q_net_target, model.q_net):
        last = network.q_net[4]
        del last.bias
        last.register_buffer("bias", th.zeros(2))
    model.policy.optimizer = th.optim.SGD(model.q_net.parameters(), 0.1)
    model.train(1, 8)
    last.bias = last.bias + 3


def recover_from_a_nan(model):
    bias = model.q_net.q_net[4].bias.data.fill_(th.nan)
    with pytest.raises(ValueError, match="loss"):
        model.train(1, 8)
    bias.zero_()


def train_under_another_default_dtype(model):
    th.set_default_dtype(th.float64)
    try:
        model.train(1, 9)
    finally:
        th.set_default_dtype(th.float32)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: vars(model).update(
            batch_size=13, max_grad_norm=0.01, lr_schedule=lambda left: left / 100
        ),
        lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=0.5, betas=(0.5, 0.6)),
        lambda model: model.q_net.q_net[0].requires_grad_(False),
        lambda model: model.policy.share_memory(),
        set_other_parameters,
        transpose_in_place,
        drop_units_in_place,
        replace_a_bias_that_is_a_buffer,
        recover_from_a_nan,
        train_under_another_default_dtype,
    ],
)
def test_a_change_to_a_wide_network_or_its_training_takes_effect(change):
    settings = BUSY | {"learning_rate": 1e-3, "policy_kwargs": STEADY | {"net_arch": [181, 181]}}
    assert_same_runs(lambda is_fast: build(DQN, fast=is_fast, **settings), change)


def test_the_kernels_for_one_thread_step_aside_for_more(monkeypatch):
    model, calls = build(DQN, policy_kwargs=WIDE).learn(20), []
    monkeypatch.setattr(loops, "adam_step", lambda *_: calls.append("ours"))
    monkeypatch.setattr(th, "get_num_threads", lambda: 2)
    model.train(1, 8)
    recordings = model._shortcut(fast.TransitionTraining.of, model)._updater._graphs._recordings
    assert not calls and len(recordings) == 2


@needs_bfloat16
def test_bfloat16_steps_are_replayed_and_near_the_plain_ones():
    make = maker(
        FRAMES,
        settings={"bfloat16": True, "learning_starts": 15},
        optimizer_class=th.optim.SGD,
        optimizer_kwargs={},
    )
    quick, plain = (make(is_fast).learn(16) for is_fast in (True, False))
    assert is_replayed(quick)
    for ours, theirs in zip(quick.q_net.parameters(), plain.q_net.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.1 * theirs.grad.norm()


@pytest.mark.parametrize(
    "optimizer",
    [
        {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-3}},
        {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5, "eps": 1e-3}},
        {"optimizer_kwargs": {"maximize": True, "eps": 1e-3}},
    ],
)
def test_adams_loop_equals_pytorchs_adam(optimizer):
    stock, ours, _ = twins(policy_kwargs=WIDE | optimizer, max_grad_norm=1)
    train_alike(stock, ours)
    assert_same_weights(ours.policy, stock.policy, rtol=1e-4, atol=1e-5)
    states = [model.policy.optimizer.state_dict()["state"] for model in (ours, stock)]
    th.testing.assert_close(*states, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sides", [(8, 1, 1), (13, 19, 45), (16, 24, 64), (9, 17, 40)])
@pytest.mark.parametrize("by_columns", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_our_product_is_exact_on_whole_numbers_and_stays_inside(sides, by_columns):
    rows, _, columns = sides
    th.manual_seed(0)
    left, right, bias = (th.randint(-9, 9, size).float() for size in [sides[:2], sides[1:], (columns,)])
    operands = [
        each.T.contiguous().T if flag else each for each, flag in zip((left, right), by_columns, strict=True)
    ]
    padded = th.full((rows + 2, columns), 7.0)
    bind_product(padded[1:-1], *operands, bias)()
    assert th.equal(padded[1:-1], left @ right + bias) and (padded[[0, -1]] == 7).all()


@every_processor
@pytest.mark.parametrize("rows", [8, 33])
def test_a_replay_of_a_wide_layer_follows_its_arguments(rows):
    th.manual_seed(0)
    layer, graphs = nn.Linear(1100, 500), Graphs()

    def gradients(inputs):
        hidden = inputs.requires_grad_() + 1
        return th.autograd.grad((layer(hidden.tanh()).relu() * hidden[:, :500]).sum(), [inputs, layer.weight])

    for inputs in th.randn(2, rows, 1100):
        replayed = graphs.call(lambda each: gradients(each.detach()), [inputs], [layer.weight])
        th.testing.assert_close(replayed, gradients(inputs.clone()), rtol=1e-4, atol=1e-4)
    assert all(each.replay for each in graphs._recordings.values())


OPERATIONS = (
    *(th.add, th.sub, th.mul, th.copysign),
    lambda first, second: first.relu() - second.T,
    lambda first, second: first.abs().sqrt() * 0.3,
    lambda first, second: first - second.mean(0),
    lambda first, second: first * second.mean(-1, keepdim=True),
    lambda first, second: first * (second > 0),
    lambda first, second: first.clone().add_(second, alpha=2),
    lambda first, second: first + F.smooth_l1_loss(first, second),
    lambda first, second: first + th.randn(3, 3),
    lambda first, second: first + th.addmm(second[0], first[:1], second.T),
)


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 3), st.integers(1, 3)), max_size=8))
def test_a_replay_of_any_small_program_equals_a_call(program):
    def function(inputs):
        values = [inputs, inputs + 1, inputs * 2]
        for operation, first, second in program:
            values.append(operation(values[-first], values[-second]))
        return values[-1], values[-3]

    graphs = Graphs()
    for seed in range(2):
        inputs = th.randn(3, 3, generator=th.manual_seed(seed))
        replayed = graphs.call(function, [inputs], [th.ones(1)])
        th.randn(3, 3, generator=th.manual_seed(seed))
        th.testing.assert_close(replayed, function(inputs), rtol=1e-3, atol=1e-3)
    assert all(each.replay for each in graphs._recordings.values())


def test_a_replay_underflows_quietly_as_pytorch_does():
    with np.errstate(all="raise"):  # SB3's page on NaNs advises this
        assert Graphs().call(lambda each: each * each, [th.full((2,), 1e-30)], [th.ones(1)]).tolist() == [
            0,
            0,
        ]


def test_a_second_call_of_learn_records_nothing_again(monkeypatch):
    model = build(Rainbow).learn(40)
    monkeypatch.setattr(cpu_graphs, "record", lambda *arguments: pytest.fail("recorded again"))
    assert model.learn(40)._n_updates > 10 and is_replayed(model)


def test_what_a_user_keeps_is_not_overwritten():
    errors = []

    class Keeps(PrioritizedReplayBuffer):
        def update_priorities(self, handles, td_errors):
            errors.append((td_errors, td_errors.clone()))

    model = build(DQN, replay_buffer_class=Keeps).learn(20)
    function = QFunction(Guard(), model.q_net)
    kept = [function.detached(th.ones(1, 4)), *(each.grad for each in model.q_net.parameters())]
    copies = [each.clone() for each in kept]
    model.train(2, 8)
    function.detached(th.zeros(1, 4))
    th.testing.assert_close(kept, copies, rtol=0, atol=0)
    assert len(errors) == 5 and all(th.equal(*pair) for pair in errors)


@pytest.mark.parametrize("is_fast", [False, True])
def test_q_values_errors_and_beta_are_logged(is_fast):
    settings = {"gamma": 0.5, "learning_rate": 0, "policy_kwargs": {"net_arch": []}, "learning_starts": 0}
    model = build(DQN, Counter(99), fast=is_fast, replay_buffer_class=PrioritizedReplayBuffer, **settings)
    set_dense(model.q_net.q_net[0], [[0, 0]] * 3, [7, 7, 7])
    set_dense(model.q_net_target.q_net[0], [[0, 0]] * 3, [2, 4, 0])
    logged = model.learn(8).logger.name_to_value
    assert (logged["train/mean_q"], logged["train/mean_abs_td_error"]) == (7, 4)  # targets of 1 + 0.5 * 4
    assert logged["train/beta"] == model.replay_buffer.beta


@pytest.mark.parametrize("is_fast", [False, True])
def test_a_buffer_without_priorities_gets_errors_if_it_tracks_them(is_fast):
    buffer = {"replay_buffer_class": PartitionedReplayBuffer, "replay_buffer_kwargs": {"alpha": 0}}
    model, sizes = build(DQN, fast=is_fast, **buffer).learn(20), []
    model.replay_buffer.update_priorities = lambda handles, errors: sizes.append((len(handles), len(errors)))
    model.train(3, 8)
    model.replay_buffer.track_td_errors = True
    model.train(2, 8)
    assert sizes == [(8, 8)] * 2 and "train/beta" not in model.logger.name_to_value
