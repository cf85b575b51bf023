"""Buffers saved in format 2 must open in every later release. Never regenerate the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.goal_streams import RARE, collect, counting, her, length_of, pairs
from tests.buffers.streams import ACTIONS, assert_references_add_up, assert_same, snapshot
from tests.buffers.test_format_1 import KINDS as FORMAT_1_KINDS
from tests.buffers.test_format_1 import SPACE, feed
from tests.buffers.test_her_data import DEMONSTRATED, assert_whole, demonstration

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


def hindsight_as_saved():
    """It has wrapped, so its one rare row has outlived its episode; and both envs are in mid-episode."""
    env, settings = counting(2), {"n_sampled_goal": 3, "copy_info_dict": True, "alpha": 0.5, **RARE}
    buffer = her(env, 24, demonstrations=[demonstration()], **settings)
    obs = collect(env, 44, buffer)
    for label in buffer.labels:
        buffer.update_priorities((rows := buffer.transitions(label)).handles, abs(rows.rewards))
    return buffer, obs


def test_hindsight_with_demonstrations_opens_whole_and_carries_on():
    loaded, (rebuilt, obs) = pickle.loads((FOLDER / "hindsight.pkl").read_bytes()), hindsight_as_saved()
    assert (loaded.env, loaded.her_ratio, loaded.quotas) == (None, 0.75, rebuilt.quotas)
    assert_same(snapshot(loaded), snapshot(rebuilt))
    assert_same(loaded.episodes(), rebuilt.episodes())
    loaded.set_env(env := rebuilt.env)
    running = [each.episode for each in env.envs]
    assert all(each.now for each in env.envs)
    collect(env, 6, loaded, obs=obs)
    assert_whole(loaded, {DEMONSTRATED: 4} | {episode: length_of(episode) for episode in running})
    assert pairs(loaded.draw(1000), 0) == {(2, goal) for goal in range(2, length_of(0) + 1)}
    assert_references_add_up(loaded)
