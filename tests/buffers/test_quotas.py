"""How a batch is split, who is evicted, and the weights that undo the split."""

from collections import Counter

import numpy as np
import pytest

from tests.buffers.streams import add, fill, labelled, make, steps


def rows_by_partition(buffer, size, batches=1):
    partitions = buffer.draw(size, batches=batches).partitions.reshape(batches, size)
    return np.array([np.bincount(row, minlength=len(buffer.labels)) for row in partitions])


def test_shares_that_divide_the_batch_are_exact_in_every_batch():
    buffer = fill(labelled(300, [43, 43, 42]), [0, 1, 2] * 100)
    assert (rows_by_partition(buffer, 128, 500) == [43, 43, 42]).all()


@pytest.mark.parametrize(("size", "partitions"), [(128, 3), (4, 12), (1, 5)])
def test_other_shares_fill_the_batch_and_are_right_on_average(size, partitions):
    buffer = fill(labelled(2000, [1] * partitions), list(range(partitions)) * 100)
    rows = rows_by_partition(buffer, size, 5000)
    assert (rows.sum(axis=1) == size).all()
    assert (abs(rows - size / partitions) < 1).all()
    np.testing.assert_allclose(rows.mean(axis=0), size / partitions, atol=0.025)


def test_a_partition_gives_at_most_what_it_holds_and_the_others_make_up_the_rest():
    buffer = fill(labelled(500, [4, 4, 1, 3, 9]), [0] * 2 + [1] * 10 + [2] * 100 + [3] * 100)
    assert (rows_by_partition(buffer, 32, 50) == [2, 10, 5, 15, 0]).all()


def test_a_buffer_smaller_than_the_batch_follows_the_quotas():
    assert (rows_by_partition(fill(labelled(50, [3, 1, 4]), [0, 1, 1, 1]), 32) == [24, 8, 0]).all()


def test_a_zero_quota_is_drawn_only_while_nothing_else_is_stored():
    buffer = fill(labelled(100, [0, 1]), [0] * 50)
    assert (rows_by_partition(buffer, 8) == [8, 0]).all()
    add(buffer, 50, label=1)
    assert (rows_by_partition(buffer, 8) == [0, 8]).all()


def test_rows_of_a_partition_are_drawn_evenly():
    counts = Counter(steps(fill(labelled(10, [1]), [0] * 27).draw(10, batches=5000)))
    assert sorted(counts) == list(range(17, 27))
    np.testing.assert_allclose(list(counts.values()), 5000, rtol=0.05)


def test_set_quotas_applies_from_the_next_batch():
    buffer = fill(labelled(100, {"a": 1, "b": 1}), "ab" * 50)
    buffer.set_quotas({"b": 3, "a": 1})
    assert (rows_by_partition(buffer, 8) == [2, 6]).all()
    with pytest.raises(ValueError, match="must have"):
        buffer.set_quotas({"a": 1})
    assert buffer.quotas == {"a": 0.25, "b": 0.75}


def test_nothing_is_evicted_while_there_is_room_and_then_the_rare_rows_survive():
    buffer = fill(labelled(100, {"rare": 1, "common": 1}), ["rare"] * 5 + ["common"] * 95)
    assert steps(buffer.transitions("common")) == list(range(5, 100))
    for step in range(100, 1000):
        add(buffer, step, label="common")
    assert steps(buffer.transitions("rare")) == [0, 1, 2, 3, 4]
    assert steps(buffer.transitions("common")) == list(range(905, 1000))


def test_stats_by_hand():
    buffer = fill(labelled(8, {"a": 1, "b": 3}, capacities={"a": 1, "b": 3}), "aaabbb")
    buffer.draw(4)
    keys = ("stored", "capacity", "arrivals", "quota", "sampled", "sampled_share", "age", "prioritized")
    keys += ("recent_share", "td_error")
    assert buffer.stats() == {
        "a": dict(zip(keys, (2, 2, 3, 0.25, 1, 0.25, 3.5, False, 0.25, None), strict=True)),
        "b": dict(zip(keys, (3, 6, 3, 0.75, 3, 0.75, 1.0, False, 0.75, None), strict=True)),
    }


def test_auto_draws_no_row_at_over_ten_times_the_uniform_rate():
    buffer = make(2000)
    for step in range(2000):
        add(buffer, 1 if step == 1000 else 0)
    share = np.mean(np.array(steps(buffer.draw(32, batches=5000))) == 1)
    assert share == pytest.approx(10 / 2000, rel=0.1)


@pytest.mark.parametrize("exponent", [0.5, 1])
def test_bias_correction_follows_recent_arrivals_not_the_fill(exponent):
    labels = ["rare"] * 500 + (["rare"] + ["common"] * 9) * 20
    buffer = fill(labelled(100, {"rare": 1, "common": 1}, bias_correction=exponent), labels)
    assert [stats["stored"] for stats in buffer.stats().values()] == [50, 50]
    batch = buffer.draw(20)
    rare, common = batch.weights[batch.partitions == 0], batch.weights[batch.partitions == 1]
    np.testing.assert_allclose(common / rare, 9**exponent, rtol=1e-6)
    assert batch.weights.mean().item() == pytest.approx(1)


def test_bias_correction_undoes_the_rows_really_drawn_when_a_partition_is_short():
    batch = fill(labelled(100, [1, 1], bias_correction=1), [0] * 2 + [1] * 98).draw(20)
    assert batch.weights[batch.partitions == 0].sum().item() / 20 == pytest.approx(0.02)


def test_full_corrections_of_both_kinds_give_the_uniform_mean():
    buffer = fill(labelled(60, [1, 1], bias_correction=1, alpha=1, beta=1), [0] * 10 + [1] * 50)
    for label in (0, 1):
        stored = buffer.transitions(label)
        buffer.update_priorities(stored.handles, stored.observations + 5)
    batch = buffer.draw(20_000)
    assert ((batch.weights * batch.observations).sum() / batch.weights.sum()).item() == pytest.approx(
        29.5, abs=0.05
    )


def test_a_vanishing_quota_counts_as_zero():
    assert (rows_by_partition(fill(labelled(100, [1, 0, 1e-310]), [1, 2] * 30), 60) == [0, 30, 30]).all()


def test_a_list_goes_by_position_whatever_the_order_of_a_mapping():
    buffer = labelled(10, {1: 1, 0: 3}, capacities=[9, 1])
    assert (buffer.labels, buffer.quotas, buffer.capacities) == ((0, 1), {0: 0.75, 1: 0.25}, {0: 0.9, 1: 0.1})
