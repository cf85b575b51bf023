"""train, enjoy and record-video, and the stock Zoo's commands."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from stable_baselines3 import DQN

from sb3_mrm.zoo.blocks import OUR_YAMLS
from tests.zoo.workspace import SCRIPT

BRIDGE = "--env Bridge-v0 --gym-packages bridge"
TRAIN = f"train --algo dqn {BRIDGE} -conf zoo.yml --seed 0"
RUN = "logs/dqn/Bridge-v0_{}"


def python(arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def saved_buffer(folder, number):
    return pickle.loads((folder / RUN.format(number) / "replay_buffer.pkl").read_bytes())


def test_the_stock_zoo_trains_and_enjoys_with_dqn_yml(folder):
    common = ["--algo", "dqn", "--env", "sb3_mrm/BallAvoider-v0", "--gym-packages", "sb3_mrm", "-f", "logs"]
    python(["-m", "rl_zoo3.train", *common, "-conf", str(OUR_YAMLS / "dqn.yml"), "-n", "1200"])
    assert "Episode Reward" in python(["-m", "rl_zoo3.enjoy", *common, "--no-render", "-n", "600"])
    (model,) = folder.glob("logs/dqn/*/sb3_mrm*.zip")
    assert len(DQN.load(model).replay_buffer.labels) > 1


def test_one_line_in_custom_envs_gives_the_stock_zoo_our_algorithms(folder):
    (folder / "custom_envs.py").write_text("import sb3_mrm.zoo; sb3_mrm.zoo.register()\n")
    printed = python(["-m", "rl_zoo3.train", "--algo", "qmix_dqn", "--env", "sb3_mrm/Catch-v0", "-n", "50"])
    assert "qmix_dqn.yml" in printed
    assert list(folder.glob("logs/qmix_dqn/*/*.zip"))


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", SCRIPT, "--help"], capture_output=True, text=True
    )
    assert "record-video" in done.stdout
    assert not any(f" {heavy}\n" in done.stderr for heavy in ("torch", "scipy", "matplotlib", "optuna"))


@pytest.mark.parametrize("algo", ["mrm_dqn", "recurrent_ddqn"])
def test_train_enjoy_and_record_a_users_env(command, folder, algo):
    with (folder / "zoo.yml").open("a") as file:
        file.write("  env_kwargs: {pay: 0, noise: 0.001}\n")
    printed = command(f"train --algo {algo} {BRIDGE} -conf zoo.yml --eval-freq 100")
    assert "fall" in printed  # the partitions are logged
    (evaluations,) = folder.glob("logs/*/*/evaluations.npz")
    returns = np.abs(np.load(evaluations)["results"])
    assert 0 < returns.max() < 0.1  # the YAML's env_kwargs reach the evaluation env

    assert "Episode Reward" in command(f"enjoy --algo {algo} {BRIDGE} --no-render -n 30")
    command(f"record-video --algo {algo} {BRIDGE} -n 10 -o videos")
    assert [path.suffix for path in (folder / "videos").iterdir()] == [".mp4"]


def test_resuming_takes_the_checkpoints_buffer_and_the_new_quotas(command, folder):
    command(f"{TRAIN} --save-replay-buffer --save-freq 100")
    (folder / "zoo.yml").write_text((folder / "zoo.yml").read_text().replace("other: 3", "other: 1"))
    command(f"{TRAIN} --save-replay-buffer -i {RUN.format(1)}/rl_model_100_steps.zip")
    buffer = saved_buffer(folder, 2)
    assert buffer.quotas == {"fall": 0.5, "other": 0.5}
    assert sum(one["stored"] for one in buffer.stats().values()) == 99 + 200

    other_rule = "-params \"replay_buffer_kwargs:dict(rule='outcome')\""
    for change in (other_rule, "-params n_steps:2"):
        assert "saved buffer has" in command(f"{TRAIN} -i {RUN.format(1)}/Bridge-v0.zip {change}", 2)


def test_a_model_with_the_buffer_switched_off_can_be_enjoyed(command):
    command(f"{TRAIN} -params replay_buffer_class:None")
    assert "Episode Reward" in command(f"enjoy --algo dqn {BRIDGE} --no-render -n 30")


def test_optimize_searches_quotas_and_trial_0_can_be_trained(command, folder, monkeypatch):
    models = []

    def learn(model, *_, **__):
        models.append(model)

    with monkeypatch.context() as patched:
        patched.setattr(DQN, "learn", learn)
        search = "--storage search.log --study-name one"
        command(f"{TRAIN} -params n_steps:3 -optimize --n-trials 3 --no-optim-plots {search}")
    assert len({model.replay_buffer.quotas["fall"] for model in models}) == 3
    assert all(model.replay_buffer.gamma == model.gamma != 0.99 for model in models)
    assert all(model.replay_buffer.n_steps == 3 for model in models)

    command(f"{TRAIN} -params n_steps:3 learning_starts:1e3 {search} --trial-id 0 --save-replay-buffer")
    assert saved_buffer(folder, 2).quotas == models[0].replay_buffer.quotas
    assert saved_buffer(folder, 2).gamma == models[0].gamma


def test_a_broken_rule_stops_a_search_instead_of_being_pruned(command):
    rule = "-params \"replay_buffer_kwargs:dict(rule='bridge.broken', quotas=[1, 1])\""
    with pytest.raises(RuntimeError, match="no such plank"):
        command(f"{TRAIN} {rule} -optimize --n-trials 2")


def test_ctrl_c_saves_the_model_and_says_that_it_is_unfinished(command, folder, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(DQN, "train", interrupt)
    assert "52 of 200 steps" in command(TRAIN, 130)
    assert (folder / RUN.format(1) / "Bridge-v0.zip").exists()


@pytest.mark.parametrize(
    ("line", "nearest"),
    [
        ("train --algo mrm-dqn", "'mrm_dqn'"),
        ("train --algo dqn --env sb3_mrm/BallAvoidr-v0", "'sb3_mrm/BallAvoider-v0'"),
        ("train --algo dqn -params gama:0.9", "'gamma'"),
        ("train --algo dqn -params \"replay_buffer_kwargs:dict(rule='outcom')\"", "'outcome'"),
        ("train --algo dqn -conf nothing.yml", "cannot read"),
        ("train --gym-packages bridge.py", "without '.py'"),
        ("enjoy --algo dqn", "--folder"),
    ],
)
def test_bad_input_fails_and_leaves_no_run_behind(command, folder, line, nearest):
    assert nearest in command(line, 2)
    assert not list(folder.glob("logs/*/*"))
