"""sb3-mrm study and report, end to end."""

import errno
import json
import math
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch as th
from PIL import Image
from stable_baselines3.common.monitor import load_results

from sb3_mrm.study.folder import StudyFolder
from sb3_mrm.study.plan.study_file import read_study
from sb3_mrm.study.report.results import read_results
from tests.study.helpers import STUDY, hanging_process, records, rows, wait_for
from tests.zoo.workspace import SCRIPT

NAMES = ["<script>alert(1)</script>", "../up", "=1+1", "우선 순위 $a_{$ [/red]", "off"]


@pytest.fixture(autouse=True)
def study_file(folder):
    (folder / "study.yml").write_text(STUDY)


def test_a_study_writes_every_output_and_trains_as_the_zoo_does(command, folder):
    extras = "gif: split\nreferences: {blind: 2.5}\neval_every: 100\nhyperparams: {normalize: true}\n"
    (folder / "study.yml").write_text(STUDY + extras)
    printed = command("study study.yml --out out --first-seed 7 --jobs 2")
    assert re.search(r"fall +25.0%", printed)
    assert re.search(r"blind +ref.*2.5", printed)
    assert "split against uniform: no clear difference" in printed

    table = rows("out/runs.csv")
    assert list(table[0])[:4] == ["arm", "seed", "successes", "final_return"]
    assert [(row["arm"], row["seed"]) for row in table] == [
        (arm, seed) for arm in ("uniform", "split") for seed in "78"
    ]
    assert Image.open("out/curves.png").width > 1000
    assert Image.open("out/agent.gif").size == (96, 16)
    page = (folder / "out/report.html").read_text("utf-8")
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert page.count("<img") == 4

    # Evaluating on the way does not disturb training either.
    command(
        "train --algo dqn --env Bridge-v0 --gym-packages bridge -conf zoo.yml --seed 8 -params normalize:True"
    )
    (record,) = (one for one in records("out").values() if one["seed"] == 8 and one["partitions"])
    assert record["episodes"]["length"] == load_results("logs/dqn/Bridge-v0_1")["l"].tolist()
    assert [one["at"] for one in record["evaluations"]] == [0, 100, 200]


@pytest.mark.parametrize(("env", "algo"), [("CartPole-v1", "mrm_dqn"), ("Pendulum-v1", "sac")])
def test_an_env_alone_compares_three_buffers(command, env, algo):
    command(f"study --env {env} -n 110 --seeds 1 --eval-episodes 1 --out out")
    table = rows("out/runs.csv")
    assert [(row["arm"], row["algo"]) for row in table] == [
        (arm, algo) for arm in ("uniform", "prioritized", "partitioned")
    ]
    assert {row["successes"] for row in table} == {"0" if algo == "mrm_dqn" else ""}


def test_a_budget_in_episodes_schedules_epsilon_under_any_algorithm(command, folder):
    (folder / "catch.yml").write_text(
        "env: sb3_mrm/Catch-v0\nconf: none\nepisodes: 20\nseeds: 1\n"
        "eval_starts: {fruit: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], basket: [1, 2, 3, 4, 5, 6, 7, 8]}\n"
        "hyperparams: {exploration_fraction: 1, exploration_final_eps: 0, buffer_size: 500}\n"
        "arms:\n  stock: {algo: dqn}\n  ours: {algo: mrm_dqn}\n  three: {algo: dqn, n_envs: 3}\n"
    )
    command("study catch.yml --out out")
    assert [row["episodes"] for row in rows("out/runs.csv")] == ["20"] * 3
    for record in records("out").values():
        assert len(record["final"]["return"]) == 80
        assert sum(record["final"]["success"]) == record["final"]["return"].count(1)
        (halfway,) = (one for one in record["checkpoints"] if one["at"] == 12)
        assert 0.4 <= halfway["logged"]["rollout/exploration_rate"] <= 0.55


def test_changed_settings_or_code_never_meet_old_results(command, folder):
    command("study study.yml --out out")
    first = records("out")
    (folder / "study.yml").write_text(STUDY + "success_return: 1\n")
    assert "6 runs of 200 steps, 2 to do" in command("study study.yml --out out --seeds 3")
    assert first.items() < records("out").items()

    (folder / "study.yml").write_text(STUDY + "    gamma: 0.5\n")
    printed = command("study study.yml --out out")
    assert "2 to do" in printed
    assert "3 runs with other settings" in printed
    with (folder / "bridge.py").open("a") as file:
        file.write("fell = lambda t: 'other'\n")
    assert "2 runs of 200 steps, 2 to do" in command("study study.yml --out out --arms split")
    assert len(rows("out/runs.csv")) == 2


@pytest.mark.parametrize("conf", ["blocks/code.py", "python_blocks"])
def test_the_code_behind_a_python_block_is_in_the_fingerprint(folder, conf):
    (folder / "blocks").mkdir()
    block = "dict(n_timesteps=9, buffer_size=9, policy_kwargs=dict(activation_fn=lambda: layers.ReLU()))"
    path, layers = folder / (conf.removesuffix(".py") + ".py"), folder / "layers.py"
    path.write_text(f"import layers\nhyperparams = {{'default': {block}}}\n")
    layers.write_text("from torch.nn import ReLU\n")
    found = set()
    for edited in (folder / "notes.py", path, layers):
        with edited.open("a") as file:
            file.write("changed = True\n")
        found.add(read_study("study.yml", {"conf": conf}, ["uniform"], "cpu")[0][0].arms[0].fingerprint)
    assert len(found) == 3


def test_a_report_counts_runs_without_is_success_and_names_mixed_versions(command, folder):
    shutil.copytree(Path(__file__).with_name("format_1"), "old")
    plan = folder / "old/study.json"
    plan.write_text(plan.read_text().replace('"use_is_success": false', '"use_is_success": true'))
    path = min(folder.glob("old/runs/*.json"))
    record = json.loads(path.read_text())
    record["episodes"]["success"][0] = True  # the env sets it only on success
    record["final"]["return"][0] = math.nan
    record["versions"]["sb3-mrm"] = "0.0.1"
    path.write_text(json.dumps(record))
    printed = command("report old")
    assert sorted(row["successes"] for row in rows("old/runs.csv")) == list("0001")
    assert "made with sb3-mrm 0.0.1 and" in printed
    assert "1 runs have no final_return" in printed


def test_an_arm_may_be_named_like_a_number_or_a_switch(folder):
    (folder / "study.yml").write_text(STUDY.partition("arms")[0] + "baseline: off\nArms: {0.50: , off: }")
    ((plan, _),) = read_study("study.yml", {}, None, "cpu")
    assert ([arm.name for arm in plan.arms], plan.baseline) == (["0.50", "off"], "off")


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits "ignore"


def test_after_kill_9_and_ctrl_c_the_study_ends_as_an_unbroken_one(command, folder):
    command("study study.yml --out unbroken --seeds 3 --jobs 2")
    for seed, stop in [(1, signal.SIGKILL), (2, signal.SIGINT)]:
        (folder / f"hang-{seed}").touch()
        arguments = [SCRIPT, "study", "study.yml", "--out", "out", "--seeds", "3"]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as study:
            worker = psutil.Process(hanging_process(folder))
            study.send_signal(stop)
            complaints = study.communicate(timeout=60)[1]
        wait_for(lambda worker=worker: not worker.is_running() or worker.status() == "zombie")
        assert len(records("out")) == 2 * seed
    assert (study.returncode, "Traceback" in complaints) == (130, False)
    assert "2 runs have not finished" in command("report out")
    assert "2 to do" in command("study study.yml --out out --seeds 3")
    assert records("out") == records("unbroken")


def test_a_failed_run_stops_no_other_and_is_tried_again(command, folder):
    broken = "  broken:\n    replay_buffer_kwargs: {rule: bridge.broken, quotas: [1, 1]}\n"
    (folder / "study.yml").write_text(STUDY + broken)
    (folder / "crash-1").touch()
    printed = command("study study.yml --out out --seeds 3 --jobs 2", 1)
    assert re.search("broken, seed 0 FAILED: RuntimeError.*no such plank", printed)
    assert "split, seed 1 FAILED: Its process died" in printed
    assert "no such plank" in (folder / "out/report.html").read_text("utf-8")
    assert [row["seed"] for row in rows("out/runs.csv")] == list("0202")

    (folder / "crash-1").unlink()
    assert "Failed" not in command("study study.yml --out out --seeds 3 --arms uniform split")


def test_a_full_disk_leaves_the_earlier_results(command, folder, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def contents():
        return {path: path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()}

    command("study study.yml --out out")
    before = contents()
    monkeypatch.setattr(os, "fsync", no_space)
    assert "No space left" in command("study study.yml --out out --seeds 3", 1)
    assert "No space left" in command("report out", 1)
    assert contents() == before


def test_names_stay_text(command, folder):
    with (folder / "bridge.py").open("a") as file:
        file.write("odd = lambda t: '<b>=끝' if t.terminated else '$x^{$'\n")
    (folder / "odd.py").write_text((folder / "bridge.py").read_text("utf-8"), "utf-8")
    rule = "{rule: odd.odd, quotas: {'<b>=끝': 1, '$x^{$': 1}}"
    arms = "".join(
        f"  {name if name == 'off' else repr(name)}: {{replay_buffer_kwargs: {rule}}}\n" for name in NAMES
    )
    (folder / "study.yml").write_text(STUDY.partition("  uniform")[0] + arms + "name: <i>title", "utf-8")
    printed = command("study study.yml --out deep/out --seeds 1")

    assert all(name in printed for name in NAMES)
    assert [row["arm"] for row in rows("deep/out/runs.csv")] == [name.replace("=", "'=") for name in NAMES]
    page = (folder / "deep/out/report.html").read_text("utf-8")
    assert not re.search("<(script|b|i)>", page)
    assert all(text in page for text in ("&lt;script&gt;", "우선 순위", "&lt;b&gt;=끝"))
    assert os.listdir("deep") == ["out"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "sedes:", r"study.yml, line 5 \(sedes\): unknown key 'sedes'.*'seeds'"),
        ("Bridge-v0", "Bridg-v0", "line 1.*'Bridge-v0'"),
        ("algo: dqn", "algo: qmix", "line 3.*'qmix_dqn'"),
        ("split:", "split: {batchsize: 4}", r"line 9 \(arms > split > batchsize\).*'batch_size'"),
        ("split:", "split: {replay_buffer_kwargs: {rule: outcomes}}", "line 9.*'outcome'"),
        ("split:", "split: {replay_buffer_kwargs: {rule: bridge.nothing, quotas: [1]}}", "line 9.*nothing"),
        ("split:", "split: {policy_kwargs: {net_ark: [4]}}", "line 9.*'net_arch'"),
        ("split:", "split: {algo: sac}", "line 9.*Box"),
        ("split:", "split: {n_timesteps: 5}", "one budget"),
        ("split:", "split: {steps: 5}", "line 9.*whole study"),
        ("split:", "uniform:", "line 9.*twice"),
        ("split:", "split: [1]", "line 9.*key: value"),
        ("seeds: 2", "baseline: unifrom", "unknown arm.*'uniform'"),
        ("seeds: 2", "metric: success", "'successes'"),
        ("seeds: 2", "steps: 10\nepisodes: 10", "not both"),
        ("seeds: 2", "steps: 10,000", "line 5.*must be a number"),
        ("seeds: 2", "seeds: 1e9", "from 1 to 10,000"),
        ("seeds: 2", "steps: 1e9\neval_every: 1", "10,000 evaluations"),
        ("  split:", "".join(f"  a{n}:\n" for n in range(100)), "1 to 100 arms"),
        ("conf: zoo.yml", "conf: none", "give a budget"),
        ("conf: zoo.yml", "conf: zo.yml", "zo.yml: cannot read"),
    ],
)
def test_a_mistake_fails_before_any_training(command, folder, old, new, message):
    (folder / "study.yml").write_text(STUDY.replace(old, new))
    assert re.search(message, command("study study.yml --out out", 2))
    assert not (folder / "out").exists()


def test_mistakes_on_the_command_line(command, folder):
    assert "'split'" in command("study study.yml --arms spilt --out out", 2)
    assert "unknown study" in command("study dmeo --out out", 2)
    assert "without a file" in command("study study.yml --rule outcome --out out", 2)
    (folder / "own.yml").write_text(STUDY.partition("  uniform")[0] + "  one: {algo: mrm_dqn}")
    assert "every arm sets its own" in command("study own.yml --algo dqn --out out", 2)
    assert "name an env" in command("study --out out", 2)
    assert "not a study's folder" in command("report .", 2)
    (folder / "agent.gif").write_text("mine")
    assert "another --out" in command("study study.yml --out .", 2)
    with StudyFolder(folder / "out").claimed():
        assert "another command" in command("study study.yml --out out", 2)


def test_a_rule_from_the_command_line_and_settings_that_had_no_effect(command, folder):
    line = "study --env Bridge-v0 --gym-packages bridge -conf zoo.yml --seeds 1 --arms partitioned --out out"
    (folder / "zoo.yml").write_text((folder / "zoo.yml").read_text().replace("size: 8", "size: 48"))
    printed = command(f"{line} --rule bridge.ended --quotas true:20 false:1 maybe:1 -n 80")
    assert "by the rule bridge.ended" in printed
    assert "the rule never returned maybe." in printed
    assert "True held too few rows" in printed
    assert "ended before their first gradient step" in command(f"{line} -n 40")


def test_a_damaged_plan_and_a_killed_write_are_cleared_up(command, folder):
    (folder / "study.yml").write_text(STUDY.replace("uniform", "off").replace("split", "on") + "gif: off")
    command("study study.yml --out out --seeds 1")
    assert json.loads((folder / "out/study.json").read_text())["plans"][0]["gif"] == "off"
    (folder / "out/study.json").write_text('{"format": 1, "pl')
    (partial := folder / "out/runs/.run.json.123.partial").touch()
    assert "0 to do" in command("study study.yml --out out --seeds 1")
    assert not partial.exists()


@pytest.mark.skipif(th.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_device_is_not_replaced(command):
    assert "finds no cuda" in command("study study.yml --out out --seeds 1 --device cuda", 1)


def test_the_report_on_a_folder_of_format_1_doubts_its_wrapped_runs(folder):
    shutil.copytree(Path(__file__).with_name("format_1"), "old")
    stored = json.loads((plan := folder / "old/study.json").read_text())
    assert "mismeasured" not in str(read_results(plan.parent)[0].caveats())
    stored["plan"]["arms"][0]["settings"]["env_wrapper"] = ["AtariWrapper"]
    plan.write_text(json.dumps(stored))
    assert "mismeasured" in str(read_results(plan.parent)[0].caveats())


def test_a_folder_of_format_1_opens(command, folder):
    stored = Path(__file__).with_name("format_1")
    shutil.copytree(stored, "old")
    assert "recovering_from_left" in command("report old")
    for then, now in zip(rows(stored / "runs.csv"), rows("old/runs.csv"), strict=True):
        assert then.items() <= now.items()

    assert "4 runs of 150 steps, 0 to do" in command("study old/study.yml --out old")

    plan = folder / "old/study.json"
    plan.write_text(plan.read_text().replace('"format": 2', '"format": 99'))
    assert "later release" in command("study study.yml --out old", 2)
