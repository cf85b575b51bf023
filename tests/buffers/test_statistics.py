"""What a buffer tells of its draws, and how it grows."""

import copy

import numpy as np
import pytest
from stable_baselines3 import DQN

from sb3_mrm import PartitionedReplayBuffer, PartitionStatsCallback
from tests.buffers.streams import assert_references_add_up, fill, labelled, make, steps


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_each_row_counts_its_draws(alpha):
    buffer = fill(labelled(20, {"a": 1, "b": 2}, alpha=alpha), "abb" * 6)
    counts = np.bincount([step for _ in range(9) for step in steps(buffer.draw(7))], minlength=18)
    for label in "ab":
        assert buffer.replay_counts(label).tolist() == counts[steps(buffer.transitions(label))].tolist()
    fill(buffer, "ab" * 20)
    assert not buffer.replay_counts("a").any()


def test_a_quota_of_zero_changes_the_mix_alone():
    buffer = fill(labelled(1000, {"shown": 1, "other": 1}), ["shown"] * 400 + ["other"] * 600)
    buffer.draw(10, batches=500)
    buffer.set_quotas({"shown": 0, "other": 1})
    fill(buffer, ["other"] * 500).draw(10, batches=500)
    stats = buffer.stats()["shown"]
    assert (stats["stored"], stats["sampled_share"]) == (400, 0.25)
    assert stats["recent_share"] == pytest.approx(0.5 * 0.99**500, rel=0.01)


def test_a_first_quota_brings_a_share_of_the_space():
    buffer = fill(labelled(90, {"late": 0, "other": 1}), ["other"] * 90)
    buffer.set_quotas({"late": 1, "other": 1})
    assert fill(buffer, ["late", "other"] * 90).stats()["late"]["stored"] == 30


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_the_td_error_is_a_fading_mean_for_each_partition(alpha):
    buffer = fill(labelled(20, {"a": 1, "b": 1}, alpha=alpha), "aab")
    buffer.track_td_errors = True
    handles = buffer.transitions("a").handles
    buffer.update_priorities(handles, [1, -3])
    buffer.update_priorities(handles[:1], [10])
    assert buffer.stats()["a"]["td_error"] == pytest.approx((0.99 * 4 + 10) / (0.99 * 2 + 1))
    assert buffer.stats()["b"]["td_error"] is None and buffer.stats()["a"]["prioritized"] == bool(alpha)


def test_a_partition_that_is_no_longer_drawn_forgets_its_td_error():
    buffer = fill(labelled(20, {"a": 1, "b": 1}), "ab")
    buffer.track_td_errors = True
    buffer.update_priorities(buffer.transitions("a").handles, [7])
    buffer, handles = copy.deepcopy(buffer), buffer.transitions("b").handles
    for _ in range(500):
        buffer.update_priorities(handles, [2])
    assert [row["td_error"] for row in buffer.stats().values()] == [None, pytest.approx(2)]


def test_the_callback_logs_errors_without_priorities_and_changes_nothing_that_is_learned():
    settings = {"replay_buffer_class": PartitionedReplayBuffer, "replay_buffer_kwargs": {"rule": "outcome"}}
    watched, plain = (
        DQN("MlpPolicy", "CartPole-v1", seed=0, **settings).learn(200, callback)
        for callback in (PartitionStatsCallback(), None)
    )
    assert watched.logger.name_to_value["replay_td_error/terminal"] > 0
    assert (watched.policy.parameters_to_vector() == plain.policy.parameters_to_vector()).all()


@pytest.mark.parametrize("size", [600, 20_000])
def test_pages_of_every_size_are_reused_and_drawn_by_priority(size):
    buffer, envs = make(size, n_envs=200, rule=lambda t: t.action, quotas=[1, 1], alpha=1), np.arange(200)
    random, sizes = np.random.default_rng(0), []
    for step in range(4 * size // 200):
        now = step * 200 + envs
        buffer.add(now, now + 200, random.random(200) < 0.2, 0 * envs, 0 * envs, [{}] * 200)
        sizes.append(buffer.nbytes)
    assert sizes[-1] < 1.1 * sizes[len(sizes) // 2]
    assert_references_add_up(buffer)
    rows = buffer.transitions(0)
    errors = np.full(len(rows.handles), 1e-9)
    errors[[0, len(errors) // 2, -1]] = 1e6, 2e6, 5e6
    buffer.update_priorities(rows.handles, errors)
    drawn = buffer.draw(32, batches=50).handles
    shares = [np.mean(drawn == rows.handles[at]) for at in (0, len(errors) // 2, -1)]
    assert shares == pytest.approx([1 / 16, 2 / 16, 5 / 16], abs=0.01)
