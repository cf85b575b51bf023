import errno
import os
import subprocess
import sys

import pytest
import stable_baselines3 as sb3

from sb3_mrm import DQN
from sb3_mrm.files import replacing, save_whole


def fill_the_disk(monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)


@pytest.mark.parametrize(("method", "suffix"), [("save", "zip"), ("save_replay_buffer", "pkl")])
def test_a_failed_save_leaves_the_old_file(method, suffix, tmp_path, monkeypatch):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100)
    getattr(model, method)(tmp_path / "new folder" / "saved")
    (path,) = (tmp_path / "new folder").iterdir()
    before = path.read_bytes()
    fill_the_disk(monkeypatch)
    with pytest.raises(OSError, match="No space"):
        getattr(model.learn(20), method)(str(path))
    assert (path.name, path.read_bytes()) == (f"saved.{suffix}", before)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["model", "model/", "model.zip", "model.v2"])
def test_files_are_named_as_sb3_names_them(name, tmp_path):
    for folder, algorithm in [("ours", DQN), ("sb3", sb3.DQN)]:
        (tmp_path / folder).mkdir()
        algorithm("MlpPolicy", "CartPole-v1", buffer_size=100).save(f"{tmp_path}/{folder}/{name}")
    assert os.listdir(tmp_path / "ours") == os.listdir(tmp_path / "sb3")


def test_a_link_and_a_private_mode_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link.zip"
    target.touch(0o600)
    link.symlink_to(target)
    save_whole(lambda file: file.write(b"new"), "zip", link)
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


WRITER = """
import pathlib, sys
from sb3_mrm.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(b"theirs")
    print("writing", flush=True)
    input()
"""


def start_writing(path):
    writer = subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert writer.stdout.readline().strip() == b"writing"
    return writer


def test_a_save_clears_a_killed_writers_file_and_spares_a_live_ones(tmp_path):
    (tmp_path / ".notes.partial").touch()
    with start_writing(tmp_path / "live") as live, start_writing(tmp_path / "killed") as killed:
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.glob(".killed.*"))) == 1
        with replacing(tmp_path / "live") as file:
            file.write(b"ours")
        assert not list(tmp_path.glob(".killed.*"))
        live.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "live"]
    assert (live.returncode, (tmp_path / "live").read_bytes()) == (0, b"theirs")


def test_two_writers_in_one_process_do_not_mix(tmp_path):
    with replacing(tmp_path / "file") as first:
        first.write(b"first")
        with replacing(tmp_path / "file") as second:
            second.write(b"the second")
    assert (tmp_path / "file").read_bytes() == b"first"
