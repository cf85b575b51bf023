import errno
import os

import pytest
import stable_baselines3 as sb3

from sb3_mrm import DQN
from sb3_mrm.files import save_whole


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
