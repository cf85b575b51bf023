"""Buffers saved in format 1 must open in every later release. Never regenerate the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.streams import ACTIONS, COUNTER, assert_references_add_up, assert_same, snapshot

FOLDER = Path(__file__).with_name("format_1")
SPACE = spaces.Dict({"counter": COUNTER, "pixels": spaces.Box(0, 255, (2, 3), np.uint8)})
KINDS = {
    "auto": (PartitionedReplayBuffer, {"rule": "signs"}),  # It was saved with no rule.
    "outcome": (PartitionedReplayBuffer, {"rule": "outcome", "bias_correction": 0.5}),
    "prioritized": (PrioritizedReplayBuffer, {"n_steps": 3, "gamma": 0.9, "priority_offset": 0.01}),
    "sequences": (
        PartitionedReplayBuffer,
        {
            "rule": "info:parity",
            "quotas": [1, 2],
            "capacities": [1, 1],
            "sequence_length": 3,
            "burn_in": 1,
            "gamma": 0.9,
        },
    ),
}


def feed(buffer, steps):
    for step in steps:
        obs, next_obs = (
            {"counter": np.float32([[at], [-at]]), "pixels": np.full((2, 2, 3), at * 7 % 11, np.uint8)}
            for at in (step, step + 1)
        )
        infos = [{"parity": step % 2, "TimeLimit.truncated": env == 1} for env in range(2)]
        buffer.add(obs, next_obs, [step % 4, 0], [step, 0], [step % 7 == 6, step % 9 == 8], infos)
    return buffer


def as_saved(kind):
    cls, keywords = KINDS[kind]
    buffer = feed(cls(24, SPACE, ACTIONS, "cpu", 2, **keywords), range(23))
    if buffer.prioritized:
        buffer.update_priorities(buffer.transitions("all").handles, np.arange(24))
    return buffer


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole_and_carries_on(kind, monkeypatch):
    # The files' windows were labelled by their last info alone.
    monkeypatch.setattr("sb3_mrm.buffers.windows.Windows.earlier_infos", lambda *_: [])
    loaded, rebuilt = pickle.loads((FOLDER / f"{kind}.pkl").read_bytes()), as_saved(kind)
    assert (type(loaded), loaded.rule, loaded.alpha) == (type(rebuilt), rebuilt.rule, rebuilt.alpha)
    assert loaded.priority_offset == 0.01 and loaded.recency == 0 and loaded.unclipping is None
    not_saved = "recent_share", "td_error"
    assert_same(*(snapshot(each, not_saved) for each in (loaded, rebuilt)))
    assert_same(*(snapshot(feed(each, range(23, 30)), not_saved) for each in (loaded, rebuilt)))
    assert_references_add_up(loaded)
    monkeypatch.undo()
    assert_references_add_up(feed(pickle.loads((FOLDER / f"{kind}.pkl").read_bytes()), range(23, 30)))
