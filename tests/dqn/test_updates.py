"""Gradient steps against SB3's DQN and against numbers worked out by hand."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_mrm import DQN, PartitionedReplayBuffer, PrioritizedReplayBuffer, RecurrentDDQN
from sb3_mrm.dqn.fast import TransitionTraining
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.networks import QFunction
from sb3_mrm.dqn.losses import greedy_values, huber, mse, sequence_priorities, td_loss, td_targets
from tests.dqn.helpers import (
    DEVICES,
    AwkwardExtractor,
    Counter,
    Noise,
    assert_same_weights,
    build,
    weights_of,
)

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def replay_in_order(model, rows):
    """Make the model's buffer hand out ``rows`` from first to last, however many are asked for at once."""
    position = 0

    def sample(n, env=None):
        nonlocal position
        position += n
        return type(rows)(*(None if field is None else field[position - n : position] for field in rows))

    model.replay_buffer.sample = sample
    model.set_logger(Logger(None, []))


def twins(device="cpu", ours=None, **kwargs):
    """SB3's DQN and ours, with the same weights, a target network that differs, and the same batches."""
    kwargs = {"learning_rate": 1e-3, "device": device, **kwargs}
    filled = build(sb3.DQN, **copy.deepcopy(kwargs), gradient_steps=0).learn(200)
    rows = filled.replay_buffer.sample(1000)
    models = build(sb3.DQN, **copy.deepcopy(kwargs)), build(DQN, **kwargs, **(ours or {}))
    for model in models:
        with th.no_grad():
            for parameter in model.q_net_target.parameters():
                parameter *= 1.5
        replay_in_order(model, rows)
    return *models, rows


def train_alike(*models, steps=12):
    for model in models:
        th.manual_seed(1)
        model.train(steps, 64)
        model.train(1, 64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"max_grad_norm": 0.01},
        {"n_steps": 3, "gamma": 0.8},
        {"policy_kwargs": {"net_arch": []}},
        {"policy_kwargs": {"activation_fn": nn.Tanh}},
        {"policy_kwargs": {"optimizer_class": th.optim.RMSprop}},
        {"policy_kwargs": {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}}},
        {"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}},
        {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-3}}},
        {
            "max_grad_norm": 0.01,
            "policy_kwargs": {
                "features_extractor_class": AwkwardExtractor,
                "optimizer_kwargs": {"weight_decay": 0.1},
            },
        },
    ],
)
@pytest.mark.parametrize("fast", [False, True])
def test_updates_equal_sb3s(kwargs, device, fast):
    stock, ours, _ = twins(device, {"fast": fast}, **kwargs)
    before = weights_of(ours.q_net)
    train_alike(stock, ours)
    assert (weights_of(ours.q_net) - before).abs().max() > 1e-3
    assert_same_weights(ours.policy, stock.policy, **CLOSE)
    states = [model.policy.optimizer.state_dict()["state"] for model in (ours, stock)]
    th.testing.assert_close(*states, **CLOSE, check_device=False)
    logged = ours.logger.name_to_value
    del logged["train/mean_q"], logged["train/mean_abs_td_error"]
    assert logged == pytest.approx(stock.logger.name_to_value, rel=1e-4)


@pytest.mark.skipif(th.__version__ < "2.13", reason="compile=True needs PyTorch 2.13")
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_updates_equal_sb3s(device):
    stock, ours, _ = twins(device, ours={"compile": True}, policy_kwargs={"net_arch": []}, max_grad_norm=0.1)
    th._dynamo.utils.counters.clear()
    train_alike(stock, ours, steps=3)
    assert_same_weights(ours.policy, stock.policy, **CLOSE)
    ours.learn(0).train(1, 64)
    assert th._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_updates_follow_changes_made_between_them(device):
    stock, ours, _ = twins(device)
    function = QFunction(Guard(), ours.q_net)
    donor = build(sb3.DQN, seed=5, device=device).learn(40)
    changes = [
        lambda model: model.set_parameters(copy.deepcopy(donor.get_parameters())),
        lambda model: model.q_net.load_from_vector(donor.q_net_target.parameters_to_vector()),
        lambda model: model.q_net.q_net[0].requires_grad_(False),
        lambda model: setattr(model.policy, "optimizer", th.optim.Adam(model.q_net.parameters(), eps=1e-3)),
    ]
    observations = np.ones((2, 4), np.float32)
    for change in changes:
        for model in (stock, ours):
            change(model)
        train_alike(stock, ours, steps=2)
        assert_same_weights(ours.policy, stock.policy, **CLOSE)
        expected = stock.q_net(th.as_tensor(observations, device=device)).numpy(force=True)
        np.testing.assert_allclose(function.evaluate(observations), expected, **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
def test_a_hook_on_a_parameter_sees_every_step(device):
    model, calls = build(DQN, device=device).learn(20), []
    model.q_net.q_net[0].weight.register_hook(lambda _: calls.append("step"))
    model.train(5, 8)
    assert len(calls) == 5


@pytest.mark.parametrize("device", DEVICES)
def test_any_number_of_batch_sizes_gives_the_networks_values(device):
    network = build(DQN, device=device).q_net
    function = QFunction(Guard(), network)
    batches = [th.randn(rows, 4, device=device) for rows in [*range(1, 12), 1, 1]]
    values = [function.detached(batch) for batch in batches]
    th.testing.assert_close(values, [network(batch) for batch in batches], **CLOSE)
    th.testing.assert_close(copy.deepcopy(function).detached(batches[0]), values[0], **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
def test_a_held_value_and_inference_mode_do_not_disturb_training(device):
    used, fresh = (build(DQN, device=device) for _ in range(2))
    held = used.q_net(th.ones(1, 4, device=device))
    with th.inference_mode():
        used._shortcut(TransitionTraining.of, used)._online.detached(th.ones(8, 4, device=device))
    for model in (used, fresh):
        model.set_random_seed(0)
        model.replay_buffer.add(np.ones((1, 4)), np.ones((1, 4)), np.ones(1), 1, False, [{}])
        model.set_logger(Logger(None, []))
        model.train(3, 8)
    assert_same_weights(used.policy, fresh.policy)
    assert not th.equal(held, used.q_net(th.ones(1, 4, device=device)))


def test_hooks_are_called():
    model, calls = build(DQN), set()
    model.q_net.q_net[0].register_forward_hook(lambda *_: calls.add("forward"))
    model.learn(20)
    model.policy.optimizer.register_step_post_hook(lambda *_: calls.add("step"))
    model.train(1, 8)
    assert calls == {"forward", "step"}


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_perceptrons_skip_the_modules_and_agree_with_them(rows):
    network = build(DQN).q_net
    function, observations = QFunction(Guard(), network), np.random.default_rng(0).normal(size=(rows, 4))
    assert function.is_perceptron
    expected = network(th.as_tensor(observations)).detach().numpy()
    np.testing.assert_allclose(function.evaluate(observations), expected, **CLOSE)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("last", [spaces.Box(0, 9, (2, 3), np.int64), spaces.Discrete(3)])
def test_dict_networks_agree_with_their_modules(rows, last):
    space = spaces.Dict([("z", spaces.Box(0, 1, (2,), np.float64)), ("a", last)])
    network = build(DQN, Noise(space), "MultiInput").q_net
    function = QFunction(Guard(), network)
    assert function.is_perceptron == isinstance(last, spaces.Box)
    observations = {key: np.stack([space[key].sample() for _ in range(rows)]) for key in ("a", "z")}
    expected = network(obs_as_tensor(observations, "cpu")).detach().numpy()
    np.testing.assert_allclose(function.evaluate(observations), expected, **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
def test_double_q_with_squared_error_equals_a_plain_loop(device):
    reference, ours, rows = twins(device, ours={"double_q": True, "loss": "mse"}, max_grad_norm=np.inf)
    for model in (reference, ours):
        model.q_net_target.load_state_dict(build(DQN, seed=9).q_net.state_dict())
    ours.train(10, 64)
    for start in range(0, 640, 64):
        obs, actions, next_obs, dones, rewards = (field[start : start + 64] for field in rows[:5])
        best = reference.q_net(next_obs).argmax(1, keepdim=True)
        targets = rewards + 0.99 * (1 - dones) * reference.q_net_target(next_obs).gather(1, best).detach()
        reference.policy.optimizer.zero_grad()
        (reference.q_net(obs).gather(1, actions) - targets).square().mean().backward()
        reference.policy.optimizer.step()
    assert_same_weights(ours.policy, reference.policy, **CLOSE)


@pytest.mark.parametrize(
    ("buffer_class", "kwargs"),
    [(PrioritizedReplayBuffer, {}), (PartitionedReplayBuffer, {"rule": "outcome", "bias_correction": 1})],
)
def test_weights_and_priorities_equal_a_plain_loop(buffer_class, kwargs):
    model = build(DQN, replay_buffer_class=buffer_class, replay_buffer_kwargs=kwargs, n_steps=2).learn(100)
    reference, buffer = build(DQN), copy.deepcopy(model.replay_buffer)
    reference.set_parameters(copy.deepcopy(model.get_parameters()))
    for _ in range(5):
        model.train(1, 16)
        batch = buffer.draw(16)
        assert batch.weights.std() > 0
        future = batch.discounts * (1 - batch.dones) * reference.q_net_target(batch.next_observations)
        targets = batch.rewards + future.amax(1, keepdim=True).detach()
        values = reference.q_net(batch.observations).gather(1, batch.actions)
        reference.policy.optimizer.zero_grad()
        (batch.weights * nn.functional.smooth_l1_loss(values, targets, reduction="none")).mean().backward()
        reference.policy.optimizer.step()
        if buffer.prioritized:
            buffer.update_priorities(batch.handles, (targets - values).detach())
    assert_same_weights(model.policy, reference.policy, **CLOSE)
    label = buffer.labels[0]
    np.testing.assert_allclose(model.replay_buffer.priorities(label), buffer.priorities(label), **CLOSE)


def test_targets_by_hand():
    target_q, online_q = th.tensor([[1.0, 4.0], [3.0, 2.0]]), th.tensor([[9.0, 0.0], [0.0, 9.0]])
    assert greedy_values(target_q).tolist() == [[4], [3]]
    assert greedy_values(target_q, online_q).tolist() == [[1], [2]]
    rewards, dones, values = th.tensor([1.0, 2.0]), th.tensor([0.0, 1.0]), th.tensor([4.0, 4.0])
    assert td_targets(rewards, dones, 0.5, values).tolist() == [3, 2]
    assert td_targets(rewards, dones, th.tensor([0.25, 0.5]), values).tolist() == [2, 2]


def test_losses_by_hand():
    values, targets = th.tensor([[3.0], [0.5], [0.0], [1.0]], requires_grad=True), th.zeros(4, 1)
    assert td_loss(huber, values, targets) == (2.5 + 0.125 + 0.5) / 4
    assert td_loss(mse, values, targets) == (9 + 0.25 + 1) / 4
    td_loss(mse, values, targets, th.tensor([[1.0], [0.0], [0.0], [0.0]])).backward()
    assert values.grad.tolist() == [[6 / 4], [0], [0], [0]]
    errors, mask = th.tensor([[-4.0], [2.0], [100.0]]), th.tensor([[True], [True], [False]])
    assert sequence_priorities(errors, mask).item() == pytest.approx(0.9 * 4 + 0.1 * 3)


@pytest.mark.parametrize(
    ("loss", "unclipping", "gradients"),
    [
        (huber, None, [2, -0.5]),
        (huber, 0.0, [2, -0.5]),
        (huber, 0.5, [6, -0.5]),
        (huber, th.tensor(1.0), [18, -0.5]),
        (mse, 1.0, [36, -1]),
    ],
)
def test_unclipping_by_hand(loss, unclipping, gradients):
    values = th.tensor([9.0, -0.5], requires_grad=True)
    td_loss(loss, values, th.zeros(2), th.tensor([4.0, 2.0]), unclipping).backward()
    assert values.grad.tolist() == gradients


@pytest.mark.parametrize("algorithm", [DQN, RecurrentDDQN])
def test_a_buffers_unclipping_reaches_the_loss(algorithm):
    losses = []
    for exponent in (0.0, 1.0):
        buffer_class = type("Unclipping", (PrioritizedReplayBuffer,), {"unclipping": exponent})
        settings = {"loss": "huber", "gradient_steps": 0, "n_steps": 8, "policy_kwargs": {"dueling": False}}
        model = build(algorithm, Counter(), replay_buffer_class=buffer_class, **settings)
        for parameter in model.learn(32).q_net.parameters():
            parameter.data.zero_()
        list(model.q_net.parameters())[-1].data[:] = -1000
        model.train(1, 8)
        losses.append(model.logger.name_to_value["train/loss"])
    assert losses[1] / losses[0] == pytest.approx(1000, rel=0.01)


def test_a_loss_that_reduces_its_rows_is_refused():
    with pytest.raises(ValueError, match="one value per row"):
        build(DQN, loss="torch.nn.functional.l1_loss").learn(12)
