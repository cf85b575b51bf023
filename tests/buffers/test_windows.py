"""n-step windows, checked by hand."""

import numpy as np

from sb3_mrm import Transition
from tests.buffers.streams import add, assert_same, make


def rows(batch):
    columns = (batch.observations, batch.rewards, batch.next_observations, batch.dones, batch.discounts)
    return [tuple(row) for row in np.hstack(columns).tolist()]


def test_windows_stop_at_terminations_and_timeouts_in_a_wrapped_ring():
    buffer = make(8, rule="uniform", n_steps=3, gamma=0.5)
    for step in range(13):
        ends = step in (5, 8)
        add(buffer, step, reward=step, done=step == 5, timeout=step == 8, next_obs=-step if ends else None)
    assert rows(buffer.transitions("all")) == [
        (3, 3 + 4 / 2 + 5 / 4, -5, 1, 1 / 8),
        (4, 4 + 5 / 2, -5, 1, 1 / 4),
        (5, 5, -5, 1, 1 / 2),
        (6, 6 + 7 / 2 + 8 / 4, -8, 0, 1 / 8),
        (7, 7 + 8 / 2, -8, 0, 1 / 4),
        (8, 8, -8, 0, 1 / 2),
        (9, 9 + 10 / 2 + 11 / 4, 12, 0, 1 / 8),
        (10, 10 + 11 / 2 + 12 / 4, 13, 0, 1 / 8),
    ]


def test_open_windows_are_served_shortened_until_one_closes():
    buffer = make(8, rule="signs", n_steps=3, gamma=0.5, alpha=1)
    add(buffer, 0, reward=1)
    add(buffer, 1, reward=2)
    batch = buffer.draw(32)
    assert set(rows(batch)) == {(0, 2, 2, 0, 1 / 4), (1, 2, 2, 0, 1 / 2)}
    add(buffer, 2, reward=4)
    buffer.update_priorities(batch.handles, np.full(32, 9))
    assert set(rows(buffer.draw(32))) == {(0, 3, 3, 0, 1 / 8)}
    assert np.concatenate([buffer.priorities(label) for label in buffer.labels]).tolist() == [1]


def test_the_rule_sees_a_window_as_one_transition_that_it_may_keep():
    seen = []
    buffer = make(1, rule=lambda t: seen.append(t) or 0, quotas=[1], n_steps=2, gamma=0.5)
    add(buffer, 0, reward=1, name="a")
    add(buffer, 1, reward=2, name="b")
    add(buffer, 50, reward=4, done=True, name="c")  # An unannounced reset.
    for step in range(20):
        add(buffer, step)
    expected = [
        (0, 3.0, 2, False, False, "b"),
        (1, 2.0, 2, False, True, "b"),
        (50, 4.0, 51, True, False, "c"),
    ]
    for transition, (obs, reward, next_obs, terminated, truncated, name) in zip(seen, expected, strict=False):
        info = {"TimeLimit.truncated": False, "name": name}
        assert_same(
            transition,
            Transition(np.float32([obs]), 0, reward, np.float32([next_obs]), terminated, truncated, info),
        )


def test_a_window_that_the_buffer_cuts_is_no_death_even_when_timeouts_are():
    buffer = make(rule="uniform", n_steps=3, gamma=0.5, handle_timeout_termination=False)
    add(buffer, 0)
    assert not buffer.draw(2).dones.any()
    add(buffer, 50, timeout=True)
    assert buffer.transitions("all").dones[:, 0].tolist() == [0, 1]
