"""Streams of small images, and buffers that are checked against the arrays that were added."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from gymnasium import spaces

from sb3_mrm import PartitionedReplayBuffer
from tests.buffers.streams import ACTIONS

SIDE = 48
FRAME_BYTES = SIDE * SIDE
STACKS = spaces.Box(0, 255, (4, SIDE, SIDE), np.uint8)


def noise(number):
    return np.random.default_rng(number).integers(0, 256, (SIDE, SIDE), np.uint8)


def scene(number, look=0):
    """A sprite on a background that does not compress by itself. No two are the same."""
    frame = noise(10**9 + look)
    frame[number % 40 : number % 40 + 4, number % 37 : number % 37 + 4] = 255
    frame[-1, :4] = np.array([number], np.uint32).view(np.uint8)
    return frame


def stacked(size, space=STACKS, **keywords):
    np.random.seed(0)
    return PartitionedReplayBuffer(size, space, ACTIONS, "cpu", **{"rule": "uniform"} | keywords)


def play(buffer, steps, frame=scene, info=lambda step: {}):
    """Step ``i`` goes from frames ``i`` to ``i + 3`` to the next four, and has the reward ``i``."""
    frames = np.stack([frame(number) for number in range(steps[0], steps[-1] + 5)])
    for at, step in enumerate(steps):
        buffer.add(
            frames[None, at : at + 4], frames[None, at + 1 : at + 5], [0], [step], [False], [info(step)]
        )
    return buffer


def assert_holds(buffer, frame=scene):
    """Every transition from :func:`play` has its own frames. Returns their steps."""
    steps = []
    for label in buffer.labels:
        batch = buffer.transitions(label)
        for obs, next_obs, (step,) in zip(
            batch[0], batch[2], batch.rewards.astype(int).tolist(), strict=True
        ):
            frames = np.stack([frame(number) for number in range(step, step + 5)])
            assert (obs == frames[:4]).all() and (next_obs == frames[1:]).all()
            steps.append(step)
    return sorted(steps)


def assert_frames_add_up(storage):
    """Each count in a frame storage is what its rows imply."""
    rows, frames, (used, unused) = storage._table
    references = np.bincount(rows.ravel(), minlength=used)
    np.testing.assert_array_equal(references[1:], frames["references"][1:used])
    live, pages, keys = frames[:used][1:][references[1:] > 0], storage._pages.table, storage._compressor.keys
    np.testing.assert_array_equal(np.bincount(live["page"], live["size"], len(pages)), pages["live"])
    np.testing.assert_array_equal(np.bincount(live["key"], minlength=len(keys)), keys["references"])
    for _ in range(used - 1 - len(live)):
        assert unused and not references[unused]
        unused = frames["offset"][unused]
    assert unused == 0


@contextmanager
def in_miniature():
    """Tiny images count, and pages, tables and slots fill up at once."""
    storage = "sb3_mrm.buffers.storage"
    with (
        mock.patch.multiple(f"{storage}.stacks", _SMALLEST_IMAGE=64, _SMALLEST_FRAME=16),
        mock.patch.multiple(f"{storage}.frames", _PAGE_BYTES=(1, 1), _IDS_AT_ONCE=0, _TIDY_EVERY=5),
        mock.patch.multiple(f"{storage}.tables", _MOST_SET_ASIDE=0, _PART_BYTES=100),
        mock.patch(f"{storage}.slots.MOST_BYTES", 150),
    ):
        yield
