"""Observations on disk, and the warning that a buffer will not fit."""

import copy
import gc
import os
import pickle
import shutil
import sys
import tempfile
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from stable_baselines3 import DQN

from sb3_mrm import PartitionedReplayBuffer
from sb3_mrm.buffers.storage import forecast
from sb3_mrm.files import DamagedFileError
from tests.buffers.pictures import FRAME_BYTES, assert_holds, in_miniature, noise, play, stacked
from tests.buffers.streams import assert_same, fill, make, snapshot

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It uses /proc, fork or resource limits.")


def test_vectors_on_disk_are_those_in_memory(tmp_path):
    on_disk, in_memory = (fill(make(50, storage_dir=each), range(80)) for each in (tmp_path / "new", None))
    assert_same(snapshot(on_disk), snapshot(in_memory))
    assert on_disk._engine.pool.storage.file_bytes >= 50 * 4
    on_disk._rebuild(storage_dir=None), in_memory._rebuild(storage_dir=tmp_path)
    assert_same(snapshot(fill(on_disk, range(9))), snapshot(fill(in_memory, range(9))))
    assert in_memory._engine.pool.storage.file_bytes > on_disk._engine.pool.storage.file_bytes == 0


@pytest.mark.parametrize("steps", range(1, 60, 4))
def test_vectors_leave_the_disk_unchanged_wherever_the_unused_ids_lie(steps, tmp_path):
    with in_miniature():
        buffer = fill(make(6, storage_dir=tmp_path), range(steps))
        expected = snapshot(buffer)
        buffer._rebuild(storage_dir=None)
    assert_same(snapshot(buffer), expected)


def test_a_buffer_that_holds_another_keeps_its_own_storage(tmp_path):
    outer = fill(make(9), range(5))
    outer.reserve = fill(make(9, storage_dir=tmp_path), range(3))
    loaded = pickle.loads(pickle.dumps(outer))
    assert (loaded.storage_dir, loaded.reserve.storage_dir) == (None, str(tmp_path))
    assert_same(snapshot(loaded.reserve), snapshot(outer.reserve))


@on_linux
def test_buffers_share_a_folder_and_their_files_go_with_them(tmp_path):
    def open_files():
        links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) for link in links)

    gc.disable()
    try:
        first = play(stacked(50, storage_dir=tmp_path), range(60))
        second, third = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
        play(first, range(60, 200)), play(second, range(500, 600))
        assert [assert_holds(each)[0] for each in (first, second, third)] == [150, 550, 10]
        assert open_files() == 3 and not os.listdir(tmp_path)  # With no name, none can outlive a kill.
        first.reset()
        del second, third
        assert open_files() == 0
    finally:
        gc.enable()


def test_the_file_stops_growing_once_the_buffer_is_full(tmp_path):
    buffer = play(stacked(500, storage_dir=tmp_path), range(2500), noise)
    assert os.fstat(buffer._engine.pool.storage._pages._file.opened().fileno()).st_size < 800 * FRAME_BYTES


def test_saving_and_loading_take_little_memory(tmp_path):
    buffer, path = play(stacked(3000, storage_dir=tmp_path / "pages"), range(3000), noise), tmp_path / "saved"
    assert buffer._engine.pool.nbytes < 60 * 3000
    pickle.loads(pickle.dumps(play(stacked(9), range(2))))  # Compiles.
    tracemalloc.start()
    try:
        with path.open("wb") as file:
            pickle.dump(buffer, file, 5)
        shutil.rmtree(tmp_path / "pages")
        with path.open("rb") as file:
            loaded = pickle.load(file)
        assert tracemalloc.get_traced_memory()[1] < 3000 * FRAME_BYTES / 2
    finally:
        tracemalloc.stop()
    assert assert_holds(loaded, noise) == list(range(3000))


def test_it_loads_where_its_folder_cannot_be_made(tmp_path):
    saved = pickle.dumps(play(stacked(20, storage_dir=tmp_path / "a" / "b"), range(30)))
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "a").touch()
    with pytest.warns(UserWarning, match="cannot be used here"):
        loaded = pickle.loads(saved)
    assert loaded.storage_dir == tempfile.gettempdir()
    assert assert_holds(play(loaded, range(30, 35))) == list(range(15, 35))
    with pytest.raises(OSError, match=r"storage_dir=.*another folder"):
        play(stacked(20, storage_dir=tmp_path / "a" / "b"), [0])


def test_a_damaged_page_is_refused(tmp_path):
    saved = bytearray(pickle.dumps(play(stacked(99, storage_dir=tmp_path), range(99), noise), 5))
    saved[len(saved) // 2] ^= 1
    with pytest.raises(DamagedFileError):
        pickle.loads(saved)


@on_linux
def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    import resource

    buffer = play(stacked(500, storage_dir=tmp_path), range(9), noise)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(204.5 * FRAME_BYTES), limits[1]))
    try:
        for start in (9, 200):
            with pytest.raises(OSError, match=r"storage_dir=.*Nothing stored is lost\. Free some space"):
                play(buffer, range(start, 300), noise)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert assert_holds(buffer, noise) == list(range(200))
    assert assert_holds(play(buffer, range(200, 300), noise), noise) == list(range(300))


@on_linux
def test_a_forked_process_cannot_write_over_the_file(tmp_path):
    buffer = play(stacked(20, storage_dir=tmp_path), range(20))
    if (child := os.fork()) == 0:
        try:
            play(buffer, range(20, 500))
        finally:
            os._exit(int("forked process" not in str(sys.exc_info()[1])))
    assert os.waitpid(child, 0)[1] == 0
    assert assert_holds(buffer) == list(range(20))


def test_a_buffer_that_will_not_fit_says_so_early_and_once(monkeypatch, tmp_path):
    monkeypatch.setattr(forecast, "free_memory", lambda: 10**9)
    with pytest.warns(
        RuntimeWarning, match=r"out of memory.* 2\.4 GB.*buffer_size to 3\d\d,.*storage_dir"
    ) as said:
        play(stacked(10**6), range(2200), noise)
    assert len(said) == 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.warns(RuntimeWarning, match="out of disk space"):
        play(stacked(10**6, storage_dir=tmp_path), range(1100), noise)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        play(stacked(10**6), range(1100))


def test_a_short_run_is_not_warned_about_a_large_buffer(monkeypatch):
    def learn(steps):
        model = DQN(
            "MlpPolicy", "CartPole-v1", learning_starts=10**9, replay_buffer_class=PartitionedReplayBuffer
        )
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model.learn(steps, lambda *_: model.num_timesteps < 1500)
        return [each for each in said if "run out of memory" in str(each.message)]

    monkeypatch.setattr(forecast, "free_memory", lambda: 10**7)
    monkeypatch.setattr("sb3_mrm.buffers.storage.plain._CHUNK_BYTES", 4096)
    assert not learn(20_000) and learn(10**6)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "{limit}", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "{limit}"}),
        ("5:cpu:/other\n4:memory:/docker/unseen\n0::/", {"memory/memory.limit_in_bytes": "{limit}"}),
    ],
)
def test_a_containers_limit_counts(groups, files, tmp_path, monkeypatch):
    limit = psutil.Process().memory_info().rss + 10**8
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(limit=limit) + "\n")
    monkeypatch.setattr(forecast, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(forecast, "_GROUPS", tmp_path)
    np.testing.assert_allclose(forecast.free_memory(), 10**8, rtol=0.1)
