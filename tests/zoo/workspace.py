"""Fixtures that put a test in a user's folder, with their env, rule and Zoo YAML."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from sb3_mrm.cli import main

SCRIPT = str(Path(sys.executable).with_name("sb3-mrm"))
ZOO_YAML = """\
Bridge-v0:
  n_timesteps: 2e2
  learning_rate: 1e-3
  buffer_size: 1e3
  learning_starts: 50
  batch_size: 8
  policy_kwargs: "dict(net_arch=[8])"
  replay_buffer_class: PartitionedReplayBuffer
  replay_buffer_kwargs:
    rule: bridge.fell
    quotas: {fall: 1, other: 3}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("bridge.py"), tmp_path)
    (tmp_path / "zoo.yml").write_text(ZOO_YAML)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "orig_argv", ["sb3-mrm"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


@pytest.fixture
def command(folder, capsys):
    """Run ``sb3-mrm`` in this process, check its exit status, and return what it printed."""

    def run(line, status=0):
        capsys.readouterr()
        found = main(shlex.split(line))
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run
