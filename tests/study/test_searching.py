"""What ``tune`` searches, how it prunes, and the buffers of the default arms."""

import gymnasium as gym
import optuna
import pytest
import yaml
from gymnasium.envs.registration import EnvSpec
from optuna.trial import TrialState
from stable_baselines3 import DQN

from sb3_mrm.errors import Location
from sb3_mrm.study.plan.buffer_arms import RuleFlags
from sb3_mrm.study.plan.study_file import read_study
from sb3_mrm.study.run.local import LocalEngine
from sb3_mrm.study.tune import objective, tuning
from sb3_mrm.study.tune.trials import Search
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.manager import ModelBuilder
from sb3_mrm.zoo.search import open_database, requeue
from sb3_mrm.zoo.search_space import Space
from tests.study.helpers import TUNE, rows

HINDSIGHT = """\
default:
  n_timesteps: 20
  buffer_size: 100
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: "dict(n_sampled_goal=2, goal_selection_strategy='final')"
"""


@pytest.fixture
def bits(folder, monkeypatch):
    entry_point = "stable_baselines3.common.envs:BitFlippingEnv"
    monkeypatch.setitem(gym.registry, "Bits-v0", EnvSpec("Bits-v0", entry_point, kwargs={"n_bits": 3}))
    (folder / "her.yml").write_text(HINDSIGHT)


@pytest.fixture
def no_runs(monkeypatch):
    """Scores trials by a function of their block, and skips the comparison."""

    def score_by(function):
        monkeypatch.setattr(objective, "_score", lambda engine, run, *_: function(run.block))
        monkeypatch.setattr(tuning, "run_missing", lambda *_: 0)

    return score_by


def search(scores, storage=None, trials=1):
    searcher = Search(storage or optuna.storages.InMemoryStorage(), "one", scores, 3, 1, 0)
    searcher.run(trials, {}, engine := LocalEngine(1))
    engine.close()
    return [(trial.state.name, trial.last_step) for trial in searcher.study.trials]


def test_a_trial_is_pruned_after_any_seed_at_which_it_is_below_the_median():
    means = [[1, 1, 1], [2, 2, 2], [0, 0, 0], [4, 4, 4], [9, 1.4, 9], [1.4, 9, 9], [1.5, 1.5, 0]]

    def scores(trial, on_progress):
        trial.set_user_attr("summary", "")
        yield from means[trial.number]

    assert search(scores, trials=7)[3:] == [("COMPLETE", 3), ("PRUNED", 2), ("PRUNED", 1), ("COMPLETE", 3)]


@pytest.mark.parametrize("lost_after", [1, 3])
def test_a_search_goes_on_after_missing_its_own_heartbeats(tmp_path, lost_after):
    storage = open_database(f"sqlite:///{tmp_path}/search.db")

    def scores(trial, on_progress):
        trial.set_user_attr("summary", "")
        for seed in (1, 2, 3):
            yield 1.0
            if (trial.number, seed) == (1, lost_after):  # as whoever finds it stale does
                requeue(trial.study, trial.study.tell(1, state=TrialState.FAIL))

    assert [state for state, _ in search(scores, storage, 3)] == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_so_does_the_zoos(command, folder, monkeypatch):
    def learn(model, *_, **__):
        study = optuna.load_study(study_name="one", storage="sqlite:///search.db")
        if len(study.trials) == 2:
            study.tell(1, state=TrialState.FAIL)

    monkeypatch.setattr(DQN, "learn", learn)
    line = "train --algo dqn --env Bridge-v0 --gym-packages bridge -conf zoo.yml -optimize --no-optim-plots"
    command(f"{line} --n-trials 3 --storage sqlite:///search.db --study-name one")
    trials = optuna.load_study(study_name="one", storage="sqlite:///search.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_ranges_and_lists_follow_the_settings_types():
    block = Block(
        "dqn", "CartPole-v1", {"replay_buffer_class": "get_class_by_name('sb3_mrm.PartitionedReplayBuffer')"}
    )
    terms = ["learning_rate:1e-4..1e-2", "Gamma:0..1", "batch_size:8..16", "alpha:0,0.6"]
    trial = optuna.create_study().ask()
    found = Space((), terms).block_of(trial, block)
    kinds = optuna.distributions
    assert [trial.distributions[term] for term in terms[:3]] == [
        kinds.FloatDistribution(1e-4, 1e-2, log=True),
        kinds.FloatDistribution(0, 1),
        kinds.IntDistribution(8, 16),
    ]
    assert found.values["batch_size"] == trial.params[terms[2]]
    assert found.buffer_kwargs == {"alpha": float(trial.params[terms[3]])}


def test_settings_are_searched_with_the_quotas_on_several_envs(command, folder):
    (folder / "tasks.yml").write_text(
        "gym_packages: bridge\nconf: none\nalgo: dqn\nsteps: 30\neval_episodes: 1\n"
        "hyperparams: {learning_starts: 20, buffer_size: 99, policy_kwargs: 'dict(activation_fn=nn.Tanh)'}\n"
        "envs: {Bridge-v0: {score_range: [-10, -9]}, CartPole-v1: {score_range: [0, 1000]}}"
    )
    flags = "--rule outcome --search hyperparams batch_size:4,6 --trials 2 --seeds 1 --final-seeds 1"
    assert "tuned against start, in scaled final_return on 2 envs" in command(
        f"tune --study tasks.yml {flags} --out out"
    )
    start, other = rows("out/trials.csv")
    assert 5 < float(start["scaled final_return"]) < 8  # the mean of 10 to 15, and of next to nothing
    assert (start["batch_size"], other["batch_size"] in "46", "learning_rate" in other) == ("", True, True)
    assert list(yaml.safe_load((folder / "out/best.yml").read_text())) == ["Bridge-v0", "CartPole-v1"]


def test_the_winners_settings_reach_best_yml_with_hindsight(command, folder, bits, no_runs):
    no_runs(lambda block: block.buffer_kwargs.get("quotas", {}).get("terminal", 0))
    command("tune --env Bits-v0 -conf her.yml --rule outcome --search hyperparams --trials 2 --out out")
    block = Block("mrm_dqn", "Bits-v0").override(
        yaml.safe_load((folder / "out/best.yml").read_text())["Bits-v0"], Location("")
    )
    model, (_, winner) = ModelBuilder(block, 0, "cpu").build(), rows("out/trials.csv")
    assert model.replay_buffer.n_sampled_goal == int(winner["n_sampled_goal"])
    assert model.replay_buffer.quotas["terminal"] == pytest.approx(float(winner["quota terminal"]), abs=1e-3)
    assert model.batch_size == int(winner["batch_size"])


def test_every_default_arm_keeps_hindsight(bits):
    ((_, runs),) = read_study(None, {"env": "Bits-v0", "conf": "her.yml"}, None, "cpu")
    buffers = [ModelBuilder(run.block, 0, "cpu").build().replay_buffer for run in runs.values()]
    assert [(one.n_sampled_goal, one.goal_selection_strategy.name) for one in buffers] == [(2, "FINAL")] * 3
    assert [len(getattr(one, "labels", "")) > 1 for one in buffers] == [False, False, True]
    assert (type(buffers[0]).__name__, buffers[1].alpha) == ("HerReplayBuffer", 0.6)


def test_every_default_arm_keeps_the_demonstrations_and_new_ones_mean_new_runs(command, folder, no_runs):
    def demonstrate(steps):
        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=99, learning_starts=99, train_freq=1)
        model.learn(steps).save_replay_buffer("shown")

    (folder / "shown.yml").write_text(
        "default: {n_timesteps: 9, buffer_size: 99, replay_buffer_class: PartitionedReplayBuffer,\n"
        "  replay_buffer_kwargs: {demonstrations: shown, rule: outcome,\n"
        "    quotas: {terminal: 1, rare_reward: 1, other: 6, demonstrations: 2}}}"
    )
    fingerprints = set()
    for steps in (5, 7):
        demonstrate(steps)
        ((_, runs),) = read_study(None, {"env": "CartPole-v1", "conf": "shown.yml"}, None, "cpu")
        fingerprints |= {run.fingerprint for run in runs.values()}
    shown = [run(lambda done: None)["partitions"]["demonstrations"] for run in runs.values()]
    assert [(one["stored"], one["quota"]) for one in shown] == [(7, 0.2)] * 3
    assert len(fingerprints) == 6

    no_runs(lambda block: 0)
    command("tune --env CartPole-v1 -conf shown.yml --search capacities --trials 2 --out out")
    start, other = rows("out/trials.csv")
    assert (start["quota other"], start["quota demonstrations"]) == ("0.6", "0.2")
    assert other["quota demonstrations"] != "0.2" and "capacity demonstrations" not in other


@pytest.mark.parametrize(
    "flags", [RuleFlags("signs"), RuleFlags(None, ["terminal:1", "rare_reward:1", "other:2"])]
)
def test_another_rule_or_mix_leaves_the_demonstrations_their_share_in_every_arm(folder, flags):
    DQN("MlpPolicy", "CartPole-v1", buffer_size=9, learning_starts=99).learn(4).save_replay_buffer("shown")
    buffer = {"demonstrations": "shown", "rule": "outcome", "quotas": {"demonstrations": 0.2}}
    block = {"buffer_size": 99, "replay_buffer_class": "PartitionedReplayBuffer"}
    study = {"env": "CartPole-v1", "steps": 9, "hyperparams": block | {"replay_buffer_kwargs": buffer}}
    ((_, runs),) = read_study(study, {}, None, "cpu", flags)
    stats = [ModelBuilder(run.block, 0, "cpu").build().replay_buffer.stats() for run in runs.values()]
    assert [one["demonstrations"]["quota"] for one in stats] == pytest.approx([0.2] * 3)
    assert not flags.quotas or stats[2]["other"]["quota"] == pytest.approx(0.4)


def test_every_default_arm_keeps_the_storage_settings(folder):
    buffer = {"storage_dir": "rows", "compression": "auto"}
    block = {"buffer_size": 99, "replay_buffer_class": "PartitionedReplayBuffer"}
    study = {"env": "CartPole-v1", "steps": 9, "hyperparams": block | {"replay_buffer_kwargs": buffer}}
    ((_, runs),) = read_study(study, {}, None, "cpu")
    assert [buffer.items() <= run.block.buffer_kwargs.items() for run in runs.values()] == [True] * 3


def test_tqc_takes_every_default_arm(folder):
    flags = {"env": "Pendulum-v1", "algo": "tqc", "steps": 102, "eval_episodes": 1, "eval_max_steps": 1}
    ((_, runs),) = read_study(None, flags, None, "cpu")
    assert [run(lambda done: None)["updates"] for run in runs.values()] == [2] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search learning_rate", "KEY:LOW..HIGH"),
        ("--search gamma:1..0", "KEY:LOW..HIGH"),
        ("--search gama:0..1", "'gamma'"),
        ("--search batch_size:a,b", "expected a number"),
    ],
)
def test_a_mistake_fails_before_any_training(command, folder, flags, message):
    assert message in command(f"{TUNE} --trials 2 {flags}", 2)
    assert not (folder / "out").exists()


def test_envs_need_a_scale(command):
    assert "Pendulum-v1 a 'threshold'" in command("tune --envs Pendulum-v1 --trials 1 --out out", 2)
