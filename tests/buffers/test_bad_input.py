import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.streams import (
    ACTIONS,
    COUNTER,
    add,
    assert_references_add_up,
    assert_same,
    fill,
    labelled,
    make,
    snapshot,
)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rule": "autp"}, "Unknown rule 'autp'. Did you mean 'auto'"),
        ({"rule": None}, "Unknown rule None"),
        ({"rule": "no_such.module", "quotas": [1]}, "cannot be imported"),
        ({"rule": "math.pi", "quotas": [1]}, "must name a function"),
        ({"rule": lambda t: 0}, "needs quotas"),
        ({"rule": "info:kind"}, "needs quotas"),
        ({"rule": "cart_pole"}, r"needs observations of shape \(4,\)"),
        ({"quotas": [1, -1]}, r"quotas\[1\] must be a number from 0"),
        ({"quotas": [1, np.nan]}, r"quotas\[1\]"),
        ({"quotas": [0, 0]}, "all zero"),
        ({"quotas": [1, 1, 1]}, "3 entries"),
        ({"quotas": 3}, "mapping"),
        (
            {"rule": "outcome", "quotas": {"terminl": 1, "rare_reward": 1, "other": 1}},
            "Did you mean 'terminal'",
        ),
        (
            {"rule": "info:k", "quotas": {"a": 1, "b": 1}, "capacities": {"a": 1, "c": 1}},
            "capacities has the labels",
        ),
        ({"rule": "info:k", "quotas": {1: 1, "1": 1}}, "twice"),
        ({"rule": "info:k", "quotas": [1] * 4097}, "4,096"),
        ({"capacities": [1, 0]}, "positive"),
        ({"n_steps": 3}, "need gamma"),
        ({"n_steps": 0}, "n_steps"),
        ({"n_steps": 2.5, "gamma": 1}, "whole number"),
        ({"n_steps": 10**9, "gamma": 1}, "2,048"),
        ({"n_steps": 2000, "n_envs": 2000, "gamma": 1}, "n_envs times"),
        ({"gamma": 1.5}, "gamma"),
        ({"alpha": -1}, "alpha"),
        ({"beta": 2}, "beta"),
        ({"beta_steps": 0}, "beta_steps"),
        ({"bias_correction": 2}, "bias_correction"),
        ({"burn_in": 2}, "sequence_length"),
        ({"sequence_length": 2, "burn_in": 3, "gamma": 1}, "burn_in"),
        ({"size": 10**12}, "buffer_size"),
        ({"cls": PrioritizedReplayBuffer, "rule": "auto"}, "Use PartitionedReplayBuffer"),
    ],
)
def test_bad_settings_fail_at_construction_before_any_large_allocation(keywords, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            make(**{"size": 10**9} | keywords)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_settings_as_yaml_gives_them():
    buffer = make(1e3, rule="Auto", quotas={"0": "1e0", "1": 3}, beta_steps="1e5")
    assert (buffer.buffer_size, buffer.quotas, buffer.beta_steps) == (1000, {0: 0.25, 1: 0.75}, 100_000)


@pytest.mark.parametrize(
    ("bad_info", "message"),
    [({"label": "c"}, "unknown label 'c'"), ({"label": ["a"]}, r"unknown label \['a'\]"), ({}, "KeyError")],
)
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_failing_rule_leaves_the_buffer_intact(bad_info, message, n_steps):
    failed, twin = (labelled(6, {"a": 1, "b": 1}, n_envs=2, n_steps=n_steps, gamma=0.9) for _ in range(2))
    for step in range(9):
        obs = np.array([[step], [100 + step]])
        good = (obs, obs + 1, np.zeros(2), np.ones(2), np.zeros(2), [{"label": "a"}, {"label": "b"}])
        with pytest.raises(RuntimeError, match=message + r".*\['a', 'b'\]"):
            failed.add(obs + 0.5, obs, *good[2:4], np.ones(2), [{"label": "a"}, bad_info])
        failed.add(*good)
        twin.add(*good)
    assert_same(snapshot(failed), snapshot(twin))
    assert_references_add_up(failed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((2, 1))}, "n_envs=1"),
        ({"next_obs": np.zeros((1, 3))}, "next_obs has shape"),
        ({"obs": {"x": np.zeros((1, 1))}}, "array of numbers"),
        ({"action": np.array([0.5])}, "cannot hold"),
        ({"action": np.array([np.nan])}, "cannot hold"),
        ({"reward": np.array([np.nan])}, "finite"),
        ({"reward": np.array(["1"])}, "array of numbers"),
        ({"done": np.zeros(2)}, "done has shape"),
        ({"infos": None}, "list"),
        ({"truncations": np.zeros(2)}, "truncations has shape"),
        ({"infos": [{}, {}]}, "list"),
        ({"states": np.zeros((1, 4))}, "states"),
    ],
)
def test_a_bad_step_changes_nothing(change, message):
    buffer = fill(make(4), range(6))
    before = snapshot(buffer)
    good = {"obs": [[6]], "next_obs": [[7]], "action": [0], "reward": [0], "done": [False], "infos": [{}]}
    with pytest.raises(ValueError, match=message):
        buffer.add(**good | change)
    assert_same(snapshot(buffer), before)
    buffer.add(**good)
    assert_references_add_up(buffer)


def test_values_that_would_wrap_around_and_missing_keys_are_refused():
    buffer = PartitionedReplayBuffer(4, spaces.Dict({"pixel": spaces.Box(0, 255, (1,), np.uint8)}), ACTIONS)
    for obs, message in [({"pixel": [[256]]}, "uint8"), ({"pixel": np.int8([[-1]])}, "uint8"), ({}, "keys")]:
        with pytest.raises(ValueError, match=message):
            buffer.add(obs, obs, [0], [0], [False], [{}])


def test_nested_dicts_are_refused():
    with pytest.raises(ValueError, match="nested"):
        PartitionedReplayBuffer(4, spaces.Dict({"outer": spaces.Dict({"inner": COUNTER})}), ACTIONS)


def test_bad_requests():
    buffer = make()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    add(buffer, 0)
    for size in (0, -1, 2.5, 10**12):
        with pytest.raises(ValueError, match="batch_size"):
            buffer.sample(size)
    with pytest.raises(ValueError, match="Unknown label"):
        buffer.transitions("crash")
    with pytest.raises(ValueError, match="holds transitions"):
        buffer.draw_sequences(1)
    with pytest.raises(ValueError, match="holds sequences"):
        make(sequence_length=2, gamma=1).sample(1)
