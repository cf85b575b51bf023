"""Loops of the user's own that train from ``sample()``."""

import pickle

import numpy as np
import pytest
import torch as th
from torch.nn import functional as F

from tests.buffers.streams import add, assert_same, make, snapshot
from tests.buffers.test_default_scheme import shares_by_reward

SHUFFLE = [2, 0, 3, 1]


def filled(**keywords):
    buffer = make(16, **keywords)
    for step in range(24):
        add(buffer, step % 5, reward=step)
    return buffer


def zeros():
    return th.zeros(4, 1, requires_grad=True)


def train(buffer, loss):
    loss(buffer.sample(4).rewards).backward()
    return buffer


def td_loss(rewards):
    return F.mse_loss(zeros(), rewards)


def is_prioritized(buffer):
    return buffer.stats()[0]["prioritized"]


UNWEIGHABLE = {
    "side loss": lambda rewards: td_loss(rewards) + ((zeros() - rewards) ** 2).mean(),
    "own weight": lambda rewards: F.mse_loss(zeros(), rewards, weight=th.ones(4, 1)),
    "shuffled": lambda rewards: td_loss(2 * rewards[SHUFFLE]),
    "selected": lambda rewards: td_loss(th.index_select(rewards, 0, th.tensor(SHUFFLE))),
    "repeated": lambda rewards: td_loss(rewards[[0, 0, 1, 1]]),
    "torch.func": lambda rewards: th.func.grad(lambda values: F.mse_loss(values, rewards))(zeros()).sum(),
}


@pytest.mark.parametrize("name", UNWEIGHABLE)
def test_a_loss_that_cannot_be_weighted_ends_the_defaults_priorities_and_is_refused_for_others(name):
    with pytest.raises(RuntimeError, match="cannot take importance weights"):
        train(filled(alpha=0.6), UNWEIGHABLE[name])
    buffer = train(filled(), td_loss)
    assert is_prioritized(buffer)
    with pytest.warns(UserWarning, match="drops its priorities"):
        train(buffer, UNWEIGHABLE[name])
    assert not is_prioritized(train(buffer, td_loss))
    np.testing.assert_allclose(buffer.draw(64).weights, 1, rtol=1e-6)


def test_without_its_priorities_the_default_draws_as_if_it_never_had_any():
    buffer, untrained = train(filled(), td_loss), filled()
    with pytest.warns(UserWarning, match="drops its priorities"):
        train(buffer, UNWEIGHABLE["shuffled"])
    for each in (buffer, untrained):
        add(each, 0, reward=24)
    assert_same(snapshot(pickle.loads(pickle.dumps(buffer))), snapshot(buffer))
    np.testing.assert_allclose(shares_by_reward(buffer, 25), shares_by_reward(untrained, 25), atol=3e-3)


@pytest.mark.parametrize(
    "in_order",
    [
        lambda rewards: rewards[:, 0][:, None],
        lambda rewards: rewards.repeat(1, 3)[th.arange(4), [2, 0, 1, 0]][:, None],
        lambda rewards: rewards.repeat(1, 3).gather(1, th.tensor([[2], [0], [1], [0]])),
        lambda rewards: th.stack([rewards, rewards])[1],
    ],
)
def test_indexing_that_keeps_the_order_keeps_the_priorities(in_order):
    buffer = train(filled(alpha=0.6), lambda rewards: td_loss(in_order(rewards)))
    assert_same(snapshot(buffer), snapshot(train(filled(alpha=0.6), td_loss)))


def test_a_running_mean_of_the_rewards_costs_no_batch_its_weights():
    ours, oracle, mean = filled(), filled(), 0
    for _ in range(4):
        rewards, batch, values = ours.sample(4).rewards, oracle.draw(4), zeros()
        F.mse_loss(values, rewards - mean).backward()
        errors = float(mean) - batch.rewards
        oracle.update_priorities(batch.handles, errors)
        th.testing.assert_close(values.grad, batch.weights * errors / 2)
        mean = 0.9 * mean + 0.1 * rewards.mean()


def test_a_compiled_update_gives_the_plain_ones_gradients_and_priorities():
    def loss(values, rewards):
        return F.mse_loss(3 * values, rewards + 1)

    results = []
    for function in (loss, th.compile(loss, backend="aot_eager")):
        buffer, values = filled(), zeros()
        for _ in range(3):
            function(values, buffer.sample(4).rewards).backward()
        results.append((values.grad, snapshot(buffer)))
    assert_same(*results)
