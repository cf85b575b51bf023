"""Buffers saved in format 2 must open in every later release. Never regenerate the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.streams import ACTIONS, assert_references_add_up, assert_same, snapshot
from tests.buffers.test_format_1 import KINDS as FORMAT_1_KINDS
from tests.buffers.test_format_1 import SPACE, feed

FOLDER = Path(__file__).with_name("format_2")
KINDS = {
    "default": (PartitionedReplayBuffer, {}),
    "lap": (PrioritizedReplayBuffer, {"scheme": "lap", "n_steps": 3, "gamma": 0.9}),
    "sequences": FORMAT_1_KINDS["sequences"],
}


def train(buffer, steps):
    for step in steps:
        feed(buffer, [step])
        batch = buffer.draw_sequences(4) if buffer.sequence_length else buffer.draw(4)
        buffer.update_priorities(batch.handles, np.arange(4) * step)
    return buffer


def as_saved(kind):
    np.random.seed(0)
    cls, keywords = KINDS[kind]
    return train(cls(24, SPACE, ACTIONS, "cpu", 2, **keywords), range(23))


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole_and_carries_on(kind, monkeypatch):
    saved = (FOLDER / f"{kind}.pkl").read_bytes()
    loaded, rebuilt = pickle.loads(saved), as_saved(kind)
    # A seed draws other rows in another release, so the priorities are those that the file itself lists.
    monkeypatch.setattr(PartitionedReplayBuffer, "_from_state", lambda self, state: vars(self).update(state))
    queues = pickle.loads(saved).engine["queues"]
    for label, records, leaves in zip(
        loaded.labels, queues["records"], queues["leaves"], strict=loaded.prioritized
    ):
        expected = (leaves[0] / records[:, 0] ** loaded.recency) ** (1 / loaded.alpha)
        np.testing.assert_allclose(loaded.priorities(label), expected)
    assert [row["sampled"] for row in loaded.stats().values()] == queues["sampled"].tolist()
    for steps in (range(0), range(23, 30)):
        assert_same(
            *(snapshot(train(each, steps), ("recent_share", "td_error"))[1] for each in (loaded, rebuilt))
        )
        for label in loaded.labels:
            assert_same(loaded.transitions(label), rebuilt.transitions(label))
    assert_references_add_up(loaded)
