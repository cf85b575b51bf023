"""The buffer with no arguments."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from torch.nn import functional as F

import sb3_mrm
from benchmarks.true_values import learned_over_true
from sb3_mrm import PartitionedReplayBuffer
from tests.buffers.streams import ACTIONS, add, assert_same, fill, make, snapshot


def visit(buffer, states, actions=None, rewards=None):
    for step, state in enumerate(states):
        action, reward = (0, step) if actions is None else (actions[step], rewards[step])
        buffer.add([state], [state], [action], [reward], [True], [{}])
    return buffer


def over_states(size, **keywords):
    np.random.seed(0)
    return PartitionedReplayBuffer(size, spaces.Discrete(16), ACTIONS, "cpu", **keywords)


def shares_by_reward(buffer, rows, weighted=False):
    batch = buffer.draw(4, batches=50_000)
    weights = batch.weights[:, 0] if weighted else None
    return np.bincount(batch.rewards[:, 0].int(), weights, rows) / 200_000


def report(buffer, errors_by_reward):
    for label in buffer.labels:
        rows = buffer.transitions(label)
        buffer.update_priorities(rows.handles, np.take(errors_by_reward, rows.rewards[:, 0].astype(int)))


def test_a_row_counts_by_a_power_of_its_arrival_time_and_a_partition_by_the_root_of_its_rows():
    states = np.array([0, 1, 0, 0, 1, 0, 1, 0] * 3)
    recency = np.arange(1, 25) ** 1.5
    totals = np.bincount(states, recency)
    expected = (totals**0.5 / (totals**0.5).sum() / totals)[states] * recency
    buffer = visit(over_states(100), states)
    np.testing.assert_allclose(shares_by_reward(buffer, 24), expected, atol=2e-3)

    report(buffer, np.random.default_rng(0).exponential(size=24))
    buffer.set_progress(0.6)
    assert abs(shares_by_reward(buffer, 24) - expected).max() > 0.02
    np.testing.assert_allclose(shares_by_reward(buffer, 24, weighted=True), expected, atol=4e-3)


def test_quotas_multiply_the_shares():
    buffer = visit(over_states(100, quotas=[1, 3] + [1] * 14, recency=0), [0] * 36 + [1] * 4)
    assert np.mean(buffer.draw(4, batches=100).partitions == 1) == 0.5


def test_it_keeps_the_latest_rows_however_rare_the_old_ones_are():
    states = np.random.default_rng(0).geometric(0.4, 2000).clip(max=15)
    buffer = visit(over_states(200), states)
    stored = np.concatenate([buffer.transitions(label).rewards[:, 0] for label in buffer.labels])
    assert sorted(stored) == list(range(1800, 2000))


def test_it_follows_a_change_in_every_state_however_unevenly_they_are_visited():
    random, odds = np.random.default_rng(0), 0.8 ** np.arange(16)
    buffer = over_states(2000)
    for right, steps in [(0, 10_000), (1, 4000)]:
        actions = random.integers(2, size=steps)
        visit(buffer, random.choice(16, steps, p=odds / odds.sum()), actions, actions == right)
    batch = buffer.draw(64, batches=200)
    assert (batch.rewards == batch.actions).all() and len(batch.observations.unique()) == 16


def test_draws_and_weights_do_not_depend_on_the_scale_of_the_errors():
    def run(scale):
        buffer, random, drawn = make(50), np.random.default_rng(0), []
        for step in range(200):
            add(buffer, step % 7)
            if step > 30:
                drawn.append(batch := buffer.draw(8))
                buffer.update_priorities(batch.handles, scale * random.standard_cauchy(8))
        return [np.concatenate([getattr(each, name) for each in drawn]) for name in ("handles", "weights")]

    (handles, weights), (scaled_handles, scaled_weights) = run(1), run(1e-4)
    assert (handles == scaled_handles).all() and weights.std() > 0.1
    np.testing.assert_allclose(weights, scaled_weights, rtol=1e-5)


def test_a_new_row_gets_three_mean_errors_and_a_weight_is_at_most_a_hundred():
    buffer = visit(over_states(1000, alpha=1, beta=1, recency=0, priority_offset=1e-9), [0] * 999)
    report(buffer, [2.0] * 500 + [0.002] * 499)
    assert visit(buffer, [0]).priorities(0)[-1] == pytest.approx(3 * 1000.998 / 999)
    assert buffer.draw(500, batches=20).weights.max() == 100


@pytest.mark.parametrize(("progress", "exponent"), [(0, 0.3), (0.3, 0.65), (0.6, 1), (1, 1)])
@pytest.mark.parametrize(
    ("loss", "options", "clipped_at", "slope"),
    [(F.smooth_l1_loss, {}, 1, 1), (F.smooth_l1_loss, {"beta": 2}, 2, 1), (F.huber_loss, {"delta": 2}, 2, 2)],
)
def test_the_huber_loss_becomes_the_squared_error(progress, exponent, loss, options, clipped_at, slope):
    buffer, errors = fill(make(), range(4)), th.tensor([[0.5], [-0.25], [4], [-50]], requires_grad=True)
    buffer.set_progress(progress)
    loss(errors, buffer.sample(4).rewards, reduction="sum", **options).backward()
    sizes = [
        0.5 / clipped_at,
        -0.25 / clipped_at,
        (4 / clipped_at) ** exponent,
        -((50 / clipped_at) ** exponent),
    ]
    assert errors.grad[:, 0].tolist() == pytest.approx([slope * size for size in sizes])


def test_other_rules_and_alpha_0_leave_the_loss_alone():
    for keywords in ({"alpha": 0}, {"rule": "outcome"}, {"rule": "signs"}):
        buffer = fill(make(**keywords), range(4))
        assert not buffer.weighted and buffer.unclipping is None
        assert type(buffer.sample(4).rewards) is th.Tensor
    buffer = make(rule="outcome", alpha=0.5)
    assert (buffer.unclipping, buffer.recency, buffer.beta) == (None, 0, 0.4)


def test_a_saved_buffer_carries_on_exactly():
    def carry_on(buffer):
        for step in range(80):
            add(buffer, step % 5)
            batch = buffer.draw(4)
            buffer.update_priorities(batch.handles, batch.observations * step)
        return buffer

    original = carry_on(make(30))
    loaded = pickle.loads(pickle.dumps(original))
    assert_same(snapshot(carry_on(loaded)), snapshot(carry_on(original)))
    assert_same(loaded.draw(16), original.draw(16))


@pytest.mark.parametrize(
    ("algorithm", "bet", "scale"),
    [(DQN, "loss", 1), (DQN, "jackpot", 20), (sb3_mrm.DQN, "loss", 1), (SAC, "loss", 1)],
)
def test_it_ends_on_the_true_mean_of_a_bet(algorithm, bet, scale):
    quick = {"steps": 48_000, "policy_kwargs": {"net_arch": [64, 64]}}
    ratio = learned_over_true(algorithm, PartitionedReplayBuffer, bet, scale, seed=0, **quick)
    assert ratio == pytest.approx(1, abs=0.15)
