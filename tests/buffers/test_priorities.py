import pickle

import numpy as np
import pytest
import torch as th

from sb3_mrm import PrioritizedReplayBuffer
from tests.buffers.streams import add, assert_same, fill, labelled, make, snapshot, steps


def prioritized(priorities, size=100, **keywords):
    buffer = make(size, PrioritizedReplayBuffer, **{"alpha": 1, "priority_offset": 1e-30, **keywords})
    fill(buffer, priorities)
    buffer.update_priorities(handles_of(buffer), priorities)
    return buffer


def handles_of(buffer):
    return buffer.transitions("all").handles


def shares(buffer, length):
    return np.bincount(steps(buffer.draw(100_000)), minlength=length) / 100_000


def test_defaults():
    buffer = make(10, PrioritizedReplayBuffer)
    assert (buffer.alpha, buffer.beta, buffer.labels) == (0.6, 0.4, ("all",))


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 513])
def test_draws_are_proportional_at_every_tree_depth(size):
    priorities = np.random.default_rng(size).uniform(0.1, 3, size)
    expected = priorities**0.5 / (priorities**0.5).sum()
    np.testing.assert_allclose(shares(prioritized(priorities, size, alpha=0.5), size), expected, atol=3e-5)


def test_the_tree_does_not_drift():
    buffer, random = prioritized(np.ones(37), size=1000), np.random.default_rng(0)
    handles = handles_of(buffer)
    for _ in range(10_000):
        buffer.update_priorities(random.choice(handles, 10), 10 ** random.uniform(-8, 8, 10))
    small = np.arange(1, 38) * 1e-8
    buffer.update_priorities(handles, small)
    np.testing.assert_allclose(shares(buffer, 37), small / small.sum(), atol=3e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 1e308])
def test_a_poisoned_error_changes_nothing(poison):
    buffer = prioritized([1, 2, 3])
    before = snapshot(buffer)
    with pytest.raises(ValueError, match="NaN or infinity"):
        buffer.update_priorities(handles_of(buffer), [9, poison, 9])
    assert_same(snapshot(buffer), before)
    np.testing.assert_allclose(shares(buffer, 3), [1 / 6, 2 / 6, 3 / 6], atol=1e-4)


def test_a_late_update_leaves_the_new_occupants_alone():
    buffer = prioritized([1, 1, 1, 1], size=4)
    old_handles = handles_of(buffer)
    fill(buffer, range(3)).update_priorities(old_handles, [7, 7, 7, 7])
    assert buffer.priorities("all").tolist() == [7, 1, 1, 1]


def test_a_new_row_gets_the_largest_priority_with_the_exponent_applied_once():
    buffer = prioritized([1, 16], alpha=0.5)
    add(buffer, 2)
    np.testing.assert_allclose(shares(buffer, 3), [1 / 9, 4 / 9, 4 / 9], atol=1e-4)


def test_an_evicted_maximum_is_not_inherited():
    buffer = prioritized([1e6, 2, 3], size=3)
    add(buffer, 3)
    assert buffer.priorities("all").tolist() == [2, 3, 3]


def test_new_rows_do_not_pass_a_spike_on_to_each_other():
    buffer = prioritized([1e4, 2, 3], size=4)
    add(buffer, 3)
    assert buffer.priorities("all").tolist() == [1e4, 2, 3, 1e4]
    add(buffer, 4)
    assert buffer.priorities("all").tolist() == [2, 3, 1e4, 3]


@pytest.mark.parametrize("scheme", ["proportional", "auto"])
def test_the_shares_are_the_same_at_any_scale_of_error(scheme):
    def shares_at(scale):
        buffer = fill(make(100, PrioritizedReplayBuffer, scheme=scheme, recency=0), range(100))
        buffer.update_priorities(handles_of(buffer), scale * np.array([100] + [1] * 99))
        return shares(buffer, 100)

    alpha, offset = (0.6, 0.0199) if scheme == "proportional" else (0.8, 0.0995)
    odds = ((100 + offset) / (1 + offset)) ** alpha
    for scale in (1e-9, 1e-3, 1, 1e6):
        assert shares_at(scale)[0] == pytest.approx(odds / (odds + 99), abs=1e-4)


def test_errors_of_zero_starve_no_row():
    buffer = prioritized(np.zeros(3), priority_offset=None)
    buffer.update_priorities(handles_of(buffer)[:1], [1])
    assert buffer.priorities("all").tolist() == [1.01, 0.01, 0.01]


def test_lap_draws_small_errors_alike_and_never_weighs():
    buffer = fill(make(3, PrioritizedReplayBuffer, scheme="LAP"), range(3))
    buffer.update_priorities(handles_of(buffer), [0, -0.5, 32])
    buffer.set_progress(1)
    np.testing.assert_allclose(shares(buffer, 3), [1 / 6, 1 / 6, 4 / 6], atol=1e-4)  # 32 ** 0.4 is 4
    assert (buffer.draw(64).weights == 1).all()


def test_a_function_is_a_scheme_and_is_saved_with_the_buffer():
    buffer = prioritized([1, 2], scheme=lambda errors, offset: errors**2 + offset)
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.update_priorities(handles_of(buffer)[:1], [-3])
    assert buffer.priorities("all").tolist() == [9, 4]


@pytest.mark.parametrize("result", [[1, 0], [1, -1], [1, np.nan], [1, np.inf], [1], 1])
def test_a_faulty_scheme_changes_nothing(result):
    buffer = fill(make(2, PrioritizedReplayBuffer, scheme=lambda *_: result), range(2))
    before = snapshot(buffer)
    with pytest.raises(ValueError, match="positive, finite priority for each"):
        buffer.update_priorities(handles_of(buffer), [5, 5])
    assert_same(snapshot(buffer), before)


def test_one_tiny_priority_does_not_shrink_the_weights():
    batch = prioritized([1e-8, 1, 2, 4], beta=1).draw(64)
    assert dict(zip(steps(batch), batch.weights[:, 0].tolist(), strict=True)) == {1: 1, 2: 0.5, 3: 0.25}
    assert (prioritized([1e-8, 1, 2, 4], beta=0, beta_steps=10**15).draw(64).weights == 1).all()


def test_the_very_transition_comes_back_with_four_envs():
    buffer = make(100, PrioritizedReplayBuffer, n_envs=4, alpha=1)
    for step in range(5):
        obs = (10 * np.arange(4) + step)[:, None]
        buffer.add(obs, obs + 1, np.arange(4), obs[:, 0], np.zeros(4), [{}] * 4)
    drawn = buffer.draw(200)
    buffer.update_priorities(drawn.handles, th.where(drawn.observations == 23, 1e12, 0))
    batch = buffer.draw(50)
    assert [column.unique().tolist() for column in batch[:5]] == [[23], [2], [24], [0], [23]]


def test_priorities_act_inside_partitions_and_leave_the_quotas_alone():
    buffer = fill(labelled(100, [1, 3], alpha=1, beta=1, priority_offset=1e-30), [0, 0, 1, 1])
    buffer.update_priorities(buffer.transitions(0).handles, [1e9, 3e9])
    buffer.update_priorities(buffer.transitions(1).handles, [1e-9, 1e-9])
    np.testing.assert_allclose(shares(buffer, 4), [1 / 16, 3 / 16, 3 / 8, 3 / 8], atol=1e-4)
    batch = buffer.draw(1600)
    assert (batch.weights[batch.partitions == 0].sum() / batch.weights.sum()).item() == pytest.approx(0.25)


def test_beta_anneals_over_added_transitions_or_by_reported_progress():
    by_steps, by_default = (
        fill(make(9, PrioritizedReplayBuffer, beta_steps=steps), range(50)) for steps in (100, None)
    )
    assert (by_steps.beta, by_default.beta) == pytest.approx((0.7, 0.4003))
    for buffer in (by_steps, by_default):
        buffer.set_progress(0.25)
    assert (by_steps.beta, by_default.beta) == pytest.approx((0.7, 0.55))
    assert fill(by_steps, range(200)).beta == 1


@pytest.mark.parametrize(
    "errors",
    [
        [-2, 3],
        np.array([[-2], [3]], np.float16),
        th.tensor([[-2.0], [3.0]], requires_grad=True),
        th.tensor([2, 3]).bfloat16(),
    ],
)
def test_errors_come_as_arrays_or_tensors(errors):
    buffer = prioritized([1, 1], priority_offset=0.5)
    buffer.update_priorities(th.as_tensor(handles_of(buffer)), errors)
    assert buffer.priorities("all").tolist() == [2.5, 3.5]


@pytest.mark.parametrize(
    ("handles", "errors", "message"),
    [
        ([0, 2**40], [5, 5], "never gave out"),
        ([0, 1], [5, 5], "never gave out"),
        ([0, -4096], [5, 5], "never gave out"),
        ([0.0], [5], "never gave out"),
        ([0], [5, 5], "one number for each"),
        ([0], ["5"], "one number for each"),
    ],
)
def test_forged_handles_and_wrong_shapes_change_nothing(handles, errors, message):
    buffer = prioritized([1, 2])
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(handles, errors)
    assert buffer.priorities("all").tolist() == [1, 2]


def test_a_buffer_without_priorities_skips_updates():
    buffer = fill(make(rule="uniform"), range(3))
    buffer.update_priorities(buffer.draw(1).handles, [5])
    assert buffer.priorities("all").tolist() == [1, 1, 1]
