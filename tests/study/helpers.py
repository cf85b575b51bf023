"""What the tests of studies and searches share."""

import csv
import json
import time
from pathlib import Path

TUNE = "tune --algo dqn --env Bridge-v0 --gym-packages bridge -conf zoo.yml --eval-episodes 5 --out out"
STUDY = """\
env: Bridge-v0
gym_packages: bridge
algo: dqn
conf: zoo.yml
seeds: 2
eval_episodes: 5
arms:
  uniform: {replay_buffer_class: null}
  split:
"""


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def records(out):
    """Each run file's content, less the time that it took."""
    return {
        path.name: json.loads(path.read_text()) | {"seconds": 0} for path in Path(out).glob("runs/*.json")
    }


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.05)
    return found


def hanging_process(folder):
    """The id of the process whose run obeyed a ``hang-SEED`` file."""
    wait_for((folder / "hanging").exists)
    pid = int((folder / "hanging").read_text())
    (folder / "hanging").unlink()
    return pid
