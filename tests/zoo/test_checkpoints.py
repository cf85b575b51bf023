"""A checkpoint is whole or absent, and plays and resumes with its own statistics."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecNormalize

from tests.test_files import fill_the_disk

BRIDGE = "--env Bridge-v0 --gym-packages bridge"
TRAIN = f"train --algo dqn {BRIDGE} -conf zoo.yml --seed 0 --save-replay-buffer -params normalize:true"
RUN = Path("logs/dqn/Bridge-v0_1")
# 120 steps of mrm_dqn with normalize and a buffer with no rule; the best model is that of step 60.
RELEASED = Path(__file__).with_name("format_1")


@pytest.fixture
def steps_seen(command, monkeypatch):
    """Run a command, and return how many steps the saved statistics that it loads have seen."""
    counts, set_venv = [], VecNormalize.set_venv

    def noted(normalizer, env):
        counts.append(round(normalizer.ret_rms.count))
        set_venv(normalizer, env)

    def run(line):
        counts.clear()
        command(line)
        (count,) = set(counts)
        return count

    monkeypatch.setattr(VecNormalize, "set_venv", noted)
    return run


def test_each_model_plays_and_resumes_with_its_own_statistics(command, steps_seen):
    command(f"{TRAIN} -n 70 --save-freq 30 --eval-freq 40")
    enjoy = f"enjoy --algo dqn {BRIDGE} --no-render -n 2"
    flags = ["--load-checkpoint 30", "--load-best", "--load-last-checkpoint", ""]
    assert [steps_seen(f"{enjoy} {flag}") for flag in flags] == [30, 40, 60, 72]
    assert steps_seen(f"record-video --algo dqn {BRIDGE} -n 2 --load-best") == 40
    assert list(RUN.glob("videos/best*.mp4"))
    names = ["rl_model_30_steps", "best_model", "Bridge-v0"]
    assert [steps_seen(f"{TRAIN} -n 1 -i {RUN}/{name}.zip") for name in names] == [30, 40, 72]


# Two checkpoints of three files, a best model of two, and a final save of three.
@pytest.mark.parametrize("writes", range(11))
def test_whichever_write_fails_each_model_left_is_whole(command, steps_seen, monkeypatch, writes):
    sync, left = os.fsync, iter(range(writes))

    def sync_while_there_is_room(file):
        if next(left, None) is None:
            fill_the_disk(patched)
            os.fsync(file)
        sync(file)

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", sync_while_there_is_room)
        assert "No space left" in command(f"{TRAIN} -n 20 --save-freq 8 --eval-freq 12", 1)
    models = list(RUN.glob("*.zip"))
    assert len(models) == sum(writes > at for at in (2, 4, 7, 9))
    for path in models:
        steps = DQN.load(path).num_timesteps
        assert steps_seen(f"{TRAIN} -n 1 -i {path}") == steps
        if path.name.startswith("rl_model"):
            assert (RUN / f"rl_model_replay_buffer_{steps}_steps.pkl").exists()
            assert (
                steps_seen(f"enjoy --algo dqn {BRIDGE} --exp-id 1 --no-render -n 1 --load-checkpoint {steps}")
                == steps
            )


def test_a_zip_that_was_copied_alone_plays_with_its_statistics(command, steps_seen):
    command(f"{TRAIN} -n 8")
    shutil.rmtree(RUN / "Bridge-v0")
    assert steps_seen(f"enjoy --algo dqn {BRIDGE} --no-render -n 2") == 8
    command(f"{TRAIN.replace('normalize:true', 'normalize:false')} -n 4")
    shutil.rmtree("logs/dqn/Bridge-v0_2/Bridge-v0")
    command(f"enjoy --algo dqn {BRIDGE} --no-render -n 2")


def test_resuming_refuses_to_switch_normalization_on_or_off(command):
    command(f"{TRAIN} -n 4")
    plain = TRAIN.replace("normalize:true", "normalize:false")
    assert "has VecNormalize statistics" in command(f"{plain} -i {RUN}/Bridge-v0.zip", 2)
    command(f"{plain} -n 4")
    assert "lacks its VecNormalize" in command(f"{TRAIN} -i logs/dqn/Bridge-v0_2/Bridge-v0.zip", 2)


def test_the_next_run_clears_what_a_killed_one_was_writing(command):
    (RUN / "Bridge-v0").mkdir(parents=True)
    for name in (".best_model.zip.7.partial", "Bridge-v0/.vecnormalize.pkl.7.partial"):
        (RUN / name).write_bytes(b"half")
    command(f"{TRAIN} -n 4")
    assert not list(RUN.rglob(".*"))


@pytest.fixture
def released(folder):
    return shutil.copytree(RELEASED, folder / "logs/mrm_dqn/Bridge-v0_1")


def test_a_released_run_plays_and_resumes(steps_seen, released):
    enjoy = f"enjoy --algo mrm_dqn {BRIDGE} --no-render -n 2"
    flags = ["", "--load-best", "--load-checkpoint 100"]
    assert [steps_seen(f"{enjoy} {flag}") for flag in flags] == [120, 120, 100]

    resume = f"train --algo mrm_dqn {BRIDGE} -n 8 --save-replay-buffer -i {released}"
    assert steps_seen(f"{resume}/rl_model_100_steps.zip") == 100
    assert steps_seen(f"{resume}/Bridge-v0.zip") == 120
    old, new = (
        pickle.loads((released.with_name(f"Bridge-v0_{run}") / "replay_buffer.pkl").read_bytes())
        for run in (1, 3)
    )
    assert (new.size(), new.rule, new.alpha, new.quotas) == (128, "signs", 0, old.quotas)


def test_a_released_checkpoint_without_statistics_is_refused(command, released):
    for name in ("rl_model_vecnormalize_100_steps.pkl", "Bridge-v0/vecnormalize.pkl"):
        (released / name).unlink()
    resume = f"train --algo mrm_dqn {BRIDGE} -i {released}/rl_model_100_steps.zip"
    for line in (resume, f"enjoy --algo mrm_dqn {BRIDGE} --no-render --load-last-checkpoint"):
        assert "lacks its VecNormalize statistics" in command(line, 2)
