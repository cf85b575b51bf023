"""sb3-mrm tune, end to end."""

import pickle
import random
import re
import signal
import subprocess

import optuna
import pytest
import yaml
from PIL import Image

from sb3_mrm.study.tune import objective
from sb3_mrm.zoo.search import open_journal
from tests.study.helpers import TUNE, hanging_process, rows
from tests.test_files import fill_the_disk
from tests.zoo.workspace import SCRIPT, ZOO_YAML


def trials(out):
    storage = open_journal(out / "search.journal")
    return [
        optuna.load_study(study_name=name, storage=storage).trials
        for name in optuna.get_all_study_names(storage)
    ]


def trained_buffer(command, folder):
    command("train --algo dqn --env Bridge-v0 --gym-packages bridge -conf out/best.yml --save-replay-buffer")
    return pickle.loads((folder / "logs/dqn/Bridge-v0_1/replay_buffer.pkl").read_bytes())


def test_on_pure_noise_a_search_finds_a_winner_but_claims_no_gain(command, folder, monkeypatch):
    # Training never starts, so the quotas change nothing, and the trials' scores are drawn by lot.
    (folder / "zoo.yml").write_text(ZOO_YAML.replace("learning_starts: 50", "learning_starts: 500"))
    lot = random.Random(0)
    monkeypatch.setattr(objective, "_score", lambda *_: lot.gauss(0, 100))
    printed = command(f"{TUNE} --trials 12 --seeds 2 --search capacities bias_correction --metric auc")
    assert "tuned against start: no clear difference" in printed
    assert "tuned against uniform: no clear difference" in printed

    tried = rows("out/trials.csv")
    assert [row["trial"] for row in tried] == [str(number) for number in range(12)]
    assert (tried[0]["quota fall"], tried[0]["capacity fall"], tried[0]["bias_correction"]) == (
        "0.25",
        "",
        "0",
    )
    assert {(row["state"], row["runs"]) for row in tried} == {("complete", "2"), ("pruned", "1")}
    assert Image.open("out/quotas.png").width > 1000
    compared = rows("out/runs.csv")
    assert [row["arm"] for row in compared] == ["uniform"] * 6 + ["start"] * 6 + ["tuned"] * 6
    assert min(int(row["seed"]) for row in compared) > 1

    best = max((row for row in tried if row["state"] == "complete"), key=lambda row: float(row["auc"]))
    buffer = trained_buffer(command, folder)
    assert best is not tried[0]
    assert buffer.quotas["fall"] == pytest.approx(float(best["quota fall"]), abs=1e-3)
    assert buffer.capacities["fall"] == pytest.approx(float(best["capacity fall"]), abs=1e-3)
    assert buffer.bias_correction == float(best["bias_correction"])


def test_the_start_can_win_and_a_lambda_rule_survives_in_best_yml(command, folder):
    block = yaml.safe_load((folder / "zoo.yml").read_text())
    block["Bridge-v0"]["replay_buffer_kwargs"] = "dict(rule=lambda t: int(t.terminated), quotas=[1, 1])"
    (folder / "zoo.yml").write_text(yaml.safe_dump(block))
    assert "keeps its quotas" in command(f"{TUNE} --trials 1 --seeds 1 --final-seeds 1 --quotas 0:4 1:1")
    assert trained_buffer(command, folder).quotas == {0: 0.8, 1: 0.2}


def test_labels_that_are_not_text_can_be_searched(command, folder):
    command(f"{TUNE} --trials 2 --seeds 1 --final-seeds 1 -n 60 --rule bridge.ended --quotas true:1 false:3")
    assert [row["state"] for row in rows("out/trials.csv")] == ["complete"] * 2

    (folder / "zoo.yml").write_text(
        "default: {replay_buffer_class: PartitionedReplayBuffer, buffer_size: 9,\n"
        "  replay_buffer_kwargs: 'dict(rule=lambda t: (0, 1), quotas={(0, 1): 1, (1, 0): 1})'}"
    )
    assert "text or numbers" in command(f"{TUNE} --trials 2 -n 60", 2)


def test_a_killed_search_continues_and_other_settings_start_afresh(command, folder):
    line = f"{TUNE} --trials 3 --seeds 2 --final-seeds 1"
    (folder / "hang-1").touch()
    with subprocess.Popen([SCRIPT, *line.split()]) as tune:
        hanging_process(folder)
        tune.send_signal(signal.SIGKILL)
    command(f"{line} --jobs 2")
    (found,) = trials(folder / "out")
    assert [trial.state.name for trial in found] == ["FAIL", "COMPLETE", "COMPLETE", "COMPLETE"]
    assert rows("out/trials.csv")[0]["quota fall"] == "0.25"

    command(f"{line} --rule outcome --trials 2")
    assert [len(search) for search in trials(folder / "out")] == [4, 2]
    assert "quota terminal" in rows("out/trials.csv")[0]


def test_a_search_too_short_to_learn_stops(command):
    assert "before learning_starts" in command(f"{TUNE} --trials 5 -n 40", 1)


def test_a_users_own_best_yml_is_kept(command, folder):
    (folder / "out").mkdir()
    (folder / "out/best.yml").write_text("mine")
    assert "no study wrote the best.yml" in command(f"{TUNE} --trials 1", 2)


def test_a_disk_that_fills_as_a_trial_ends_is_named(command, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(objective, "_score", lambda *_: 1.0)
        patched.setattr(optuna.Trial, "report", lambda *_: fill_the_disk(patched))
        assert "make room" in command(f"{TUNE} --trials 1 --seeds 1 --final-seeds 1", 1)
    command(f"{TUNE} --trials 1 --seeds 1 --final-seeds 1")


def test_a_broken_rule_stops_the_search(command, folder):
    printed = command(f"{TUNE} --trials 5 --rule bridge.broken --quotas a:1 b:1", 1)
    assert re.search("search stops: RuntimeError.*no such plank", printed)
    assert not (folder / "out/best.yml").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rule outcom", "--rule.*'outcome'"),
        ("--rule uniform", "one partition"),
        ("--quotas fall:x", "--quotas.*expected a number"),
        ("--quotas 1 3", "--quotas.*each label once"),
        ("--quotas fall:1 fall:2 other:3", "--quotas.*each label once"),
        ("--quotas fall=1", "--quotas.*as in crash:1"),
        ("--final-seeds 10000", "at most 6,666"),
        ("--heartbeat 5", "--storage"),
    ],
)
def test_a_mistake_fails_before_any_training(command, folder, flags, message):
    assert re.search(message, command(f"{TUNE} --trials 2 {flags}", 2))
    assert not (folder / "out").exists()
