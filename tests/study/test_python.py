"""Studies from Python, and what they keep for a paper: models, logs, figures and tables."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.wrappers import FlattenObservation
from matplotlib.figure import Figure
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sb3_mrm
from sb3_mrm.errors import SettingsError
from sb3_mrm.study import load_study, plot_study, run_study
from sb3_mrm.study.plan.study_file import read_study
from sb3_mrm.study.report.formats import Table
from sb3_mrm.study.report.statistics import mean_and_interval
from tests.study.helpers import records
from tests.study.test_tasks import store

BRIDGE = {"env": "Bridge-v0", "gym_packages": "bridge", "algo": "dqn", "conf": "zoo.yml", "eval_episodes": 2}
NOTEBOOK = """\
import gymnasium as gym, numpy as np
from sb3_mrm.study import run_study

print("the script starts")
PAY = 1.0

class Corridor(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), PAY, False, False, {}

gym.register("Corridor-v0", "__main__:Corridor", max_episode_steps=3)
rule = {"rule": lambda t: "end" if t.truncated else "other", "quotas": {"end": 1, "other": 1}}
arm = {"replay_buffer_class": "PartitionedReplayBuffer", "replay_buffer_kwargs": rule, "buffer_size": 99}
study = {"env": "Corridor-v0", "conf": "none", "steps": 9, "seeds": 1, "arms": {"mine": arm}}
for PAY in (1.0, 2.0, 1.0):
    print("got", run_study(study, "out").final_return.item())
"""


def test_a_script_without_a_guard_in_a_clone_without_links_and_with_a_long_tmpdir(folder):
    package = Path(sb3_mrm.__file__).parent
    (folder / "sb3_mrm").mkdir()
    shutil.copy(package / "__init__.py", folder / "sb3_mrm")
    (folder / "sb3_mrm/envs").write_text("../envs")  # what git makes of a link on Windows
    (temporary := folder / ("t" * 110)).mkdir()
    (script := temporary / "script.py").write_text(NOTEBOOK)
    environment = os.environ | {"TMPDIR": str(temporary)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert re.findall("got (.*)", done.stdout) == ["3.0", "6.0", "3.0"], done.stdout + done.stderr
    assert re.findall(r"(\d) to do", done.stdout) == ["1", "1", "0"]
    assert done.stdout.count("the script starts") == 1


def test_functions_in_a_mapping_are_told_apart_by_their_code(folder):
    def fingerprint(rule):
        arms = {"one": {"replay_buffer_kwargs": {"rule": rule, "quotas": {True: 1, False: 1}}}}
        return read_study(BRIDGE | {"arms": arms}, {}, None, "cpu")[0][0].arms[0].fingerprint

    rules = [lambda t: t.reward > 0, lambda t: t.reward > 0, lambda t: t.reward > 1]
    first, same, other = map(fingerprint, rules)
    assert first == same != other


def test_a_study_keeps_models_that_enjoy_plays_and_tensorboard_logs(command, folder):
    wrapping = {"env_wrapper": [FlattenObservation], "frame_stack": None}
    arms = {"../a $b^{$": {"normalize": True, "env_kwargs": {"pay": 7}} | wrapping}
    study = BRIDGE | {"seeds": 1, "eval_every": 100, "arms": arms}
    first = run_study(study, "out")
    pd.testing.assert_frame_equal(first, pd.read_csv("out/runs.csv"), check_dtype=False)

    kept = run_study(study | {"keep_models": True, "tensorboard": True}, folder / "out")
    columns = first.columns.drop("seconds")
    pd.testing.assert_frame_equal(kept[columns], first[columns])
    (record,) = records("out").values()
    flags = f"--algo dqn --env Bridge-v0 --gym-packages bridge --no-render -n 100 -f out/{kept.model.item()}"
    played = {float(one) for one in re.findall(r"Episode Reward: (.*)", command(f"enjoy {flags}"))}
    assert played >= {max(record["final"]["return"])} and all(one % 7 == 0 for one in played)

    (log,) = folder.glob("out/tensorboard/*/seed-0")
    events = EventAccumulator(str(log)).Reload()
    curve = [(one["step"], np.mean(one["return"])) for one in record["evaluations"]]
    assert [(one.step, one.value) for one in events.Scalars("eval/mean_reward")] == curve
    assert {"train/loss", "rollout/ep_rew_mean", "replay_td_error/fall"} < set(events.Tags()["scalars"])

    ax = Figure().add_subplot()
    assert plot_study("out", "errors", ax=ax) is ax
    assert [line.get_ydata()[-1] for line in ax.lines] == record["checkpoints"][-1]["td_error"]
    plot_study("out", "mix", ax=ax.figure.add_subplot()).figure.savefig(
        io.BytesIO()
    )  # the name is no formula


def test_a_worker_that_dies_shows_where(folder):
    (folder / "fatal.py").write_text("import os\n\ndef give_up(t):\n    os.abort()\n")
    arms = {"one": {"replay_buffer_kwargs": {"rule": "fatal.give_up", "quotas": [1, 1]}}}
    with pytest.raises(RuntimeError, match="load_study"):
        run_study(BRIDGE | {"seeds": 1, "arms": arms}, "out")
    text = next(folder.glob("out/runs/*.error.txt")).read_text()
    assert "SIGABRT" in text and "line 4 in give_up" in text and "memory" not in text
    assert load_study("out").empty


def test_mistakes_in_a_call(folder):
    with pytest.raises(SettingsError, match=r"the study \(sedes\).*'seeds'"):
        run_study(BRIDGE | {"sedes": 2}, "out")
    with pytest.raises(ValueError, match="jobs must be"):
        run_study(BRIDGE, "out", jobs=0)
    with pytest.raises(SettingsError, match="not a study's folder"):
        load_study("out")


def test_bands_are_the_t_intervals_of_the_runs_that_have_a_value():
    mean, half = mean_and_interval(np.array([[1, 1, np.nan], [2, np.nan, np.nan], [6, 3, np.nan]]))
    np.testing.assert_equal(mean, [3, 2, np.nan])
    np.testing.assert_allclose(3 + half[0], stats.ttest_1samp([1, 2, 6], 0).confidence_interval().high)
    assert np.isnan(half[1:]).all()


def test_figures_and_tables_of_several_envs(command, folder):
    scores = {"base": [20, 30, 40], "_new": [30, 50, 70]}
    store(folder / "out", {"a": scores, "b": scores}, random_return=10, good_return=110)
    ax = plot_study("out", "greedy", task="b", ax=Figure().add_subplot())
    assert [text.get_text() for text in ax.get_legend().texts] == ["base", "_new"]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(30 + 43.027 / 3**0.5, 1e-4)
    assert plot_study("out", "iqm", ax=Figure().add_subplot()).lines[1].get_xdata() == pytest.approx([0.2])
    with pytest.raises(SettingsError, match="a, b"):
        plot_study("out", "scores")

    command("report out --pdf")
    names = {
        "curves",
        "across-envs",
        *(f"{task}-{name}" for task in ("1-a", "2-b") for name in ("curves", "scores")),
    }
    assert {path.stem for path in folder.glob("out/figures/*.pdf")} >= names
    assert r"| \_new | 3 |" in (folder / "out/tables.md").read_text("utf-8")
    assert r"50 $\pm$ 20" in (folder / "out/tables.tex").read_text("utf-8")


def test_text_stays_text_in_markdown_and_latex():
    table = Table("100% of #1", ["arm", "score"], [["[a](b)|\n<i>$x_1^2$ & \\input{~}", "-3 ± 1e-05"]])
    assert (
        table.as_markdown().splitlines()[-1] == r"| \[a\](b)\| \<i\>\$x\_1^2\$ \& \\input{\~} | -3 ± 1e-05 |"
    )
    assert "a-{}-{}-b,{},c" in Table("a---b,,c", ["arm"], []).as_latex()
    assert r"\caption{100\% of \#1}" in table.as_latex()
    assert (
        r"{[}a{]}(b)$|$ $<$i$>$\$x\_1\textasciicircum{}2\$ \& \textbackslash{}input\{\textasciitilde{}\}"
        r" & $-$3 $\pm$ 1e-05 \\"
    ) in table.as_latex()
