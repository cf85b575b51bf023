"""The engine with parts exchanged."""

import os
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest

from sb3_mrm.buffers.records import EACH_STEP, FIRST_STEP, LAST_STEP, Column
from sb3_mrm.buffers.settings import Settings
from sb3_mrm.buffers.storage.base import Storage
from tests.buffers.streams import assert_references_add_up, assert_same, make, snapshot
from tests.buffers.test_format_1 import KINDS, as_saved, feed

AS_PYTHON = """
import pickle, sys
from tests.buffers.test_seams import exercise_every_kernel
sys.stdout.buffer.write(pickle.dumps(exercise_every_kernel()))
"""


class Zipped(Storage):
    def __init__(self, _row_bytes, _expected_rows):
        self.rows = {}

    def nbytes(self, _count):
        return sum(map(len, self.rows.values()))

    def reserve(self, count):
        return count

    def write(self, ids, obs, next_obs):
        for env, (previous, obs_id, next_obs_id, _) in enumerate(ids.tolist()):
            self.rows[obs_id], self.rows[next_obs_id] = zlib.compress(obs[env]), zlib.compress(next_obs[env])
            ids["repeats"][env] = self.rows.get(previous) == self.rows[obs_id]

    def read(self, ids, offset, out):
        for row, row_id in zip(out, ids, strict=False):
            row[:] = np.frombuffer(zlib.decompress(self.rows[row_id]), np.uint8, len(row), offset)

    def state(self, count):
        return {"rows": self.rows, "count": count}

    def restore(self, state):
        self.rows = state["rows"]
        return state["count"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_storage_in_plain_python_holds_the_same(kind, monkeypatch):
    expected = snapshot(feed(as_saved(kind), range(40, 60)))
    monkeypatch.setattr("sb3_mrm.buffers.storage.pool.PlainStorage", Zipped)
    buffer = feed(pickle.loads(pickle.dumps(as_saved(kind))), range(40, 60))
    assert type(buffer._engine.pool.storage) is Zipped
    assert_same(snapshot(buffer), expected)
    assert_references_add_up(buffer)


@pytest.mark.parametrize(
    ("windows", "each", "first", "last"),
    [
        ({"n_steps": 3}, [[1], [2], [3], [4], [5]], [1, 2, 3, 4, 5], [3, 4, 5, 5, 5]),
        ({"sequence_length": 2, "burn_in": 1}, [[0, 1, 2], [2, 3, 4], [4, 5, 0]], [1, 2, 4], [2, 4, 5]),
    ],
)
def test_a_new_column_is_cut_into_windows_and_saved(windows, each, first, last, monkeypatch):
    more = [
        Column("each", np.dtype(np.uint8), (), EACH_STEP),
        Column("first", np.dtype(np.float64), (), FIRST_STEP),
        Column("last", np.dtype(np.int16), (), LAST_STEP),
    ]
    usual = Settings.columns
    monkeypatch.setattr(Settings, "columns", lambda *arguments: usual(*arguments) + more)
    buffer = make(rule="uniform", gamma=1, **windows)
    for step in range(1, 6):
        extras = dict.fromkeys(["each", "first", "last"], step)
        buffer._engine.add(([step], [step + 1], [0], [0], [step == 5], [{}], None, extras))
        buffer = pickle.loads(pickle.dumps(buffer))
    stored = buffer._engine.queues.arrays.records[: len(each)].view(buffer._engine.record_dtype)[:, 0]
    assert [stored[column.name].tolist() for column in more] == [each, first, last]


def exercise_every_kernel():
    np.random.seed(0)
    results = []
    for buffer in map(as_saved, KINDS):
        batch = buffer.draw_sequences(8) if buffer.sequence_length else buffer.draw(8)
        buffer.update_priorities(batch.handles, np.arange(8))
        buffer.close_windows()
        rewards = None if buffer.sequence_length else np.array(buffer.rewards)
        results.append((batch.handles, batch.rewards, rewards, [each[0] for each in snapshot(buffer)[0]]))
    return results


def test_the_kernels_give_the_same_as_plain_python_with_bounds_checked():
    output = subprocess.check_output(
        [sys.executable, "-c", AS_PYTHON], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}
    )
    assert_same(pickle.loads(output), exercise_every_kernel())
