"""What counts as an episode, under wrappers that end one early and under algorithms of other kinds."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from sb3_mrm.study.plan.study_file import read_study
from sb3_mrm.study.run.engines import StoppedError

LIVES = "stable_baselines3.common.atari_wrappers.EpisodicLifeEnv"
SMALL = {"buffer_size": 500, "learning_starts": 1000, "policy_kwargs": {"net_arch": [4]}}


class Game(gym.Env):
    """Pays 1 a step, and has three lives of ``life`` steps, which the seed sets unless it is given."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, life=None):
        self.life = life
        self.ale = SimpleNamespace(lives=lambda: 3 - self.steps // self.span)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.span = 0, self.life or int(self.np_random.integers(3, 12))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.ale.lives() == 0, False, {}


@pytest.fixture(autouse=True)
def game(monkeypatch):
    monkeypatch.setitem(gym.registry, "Game-v0", EnvSpec("Game-v0", Game))


def record_of(settings, on_progress=lambda done: None, **keys):
    study = {"env": "Game-v0", "conf": "none", "arms": {"one": settings}} | keys
    ((_, runs),) = read_study(study, {}, None, "cpu")
    return runs["one"](on_progress)


def test_evaluations_play_whole_games_whatever_came_before():
    keys = {"steps": 20, "eval_every": 10, "eval_episodes": 6, "curve_episodes": 6}
    plain, with_lives = record_of(SMALL, **keys), record_of(SMALL | {"env_wrapper": LIVES}, **keys)
    assert len(set(plain["final"]["return"])) > 1
    assert with_lives["final"] == plain["final"]
    assert [one["return"] for one in with_lives["evaluations"]] == [plain["evaluations"][0]["return"]] * 3


@pytest.mark.parametrize("algo", ["dqn", "mrm_dqn"])
def test_a_budget_in_episodes_counts_games_and_not_lives(algo):
    schedule = {"exploration_fraction": 1, "exploration_final_eps": 0}
    game = {"algo": algo, "env_wrapper": [LIVES], "env_kwargs": {"life": 5}, "learning_starts": 1000}
    record = record_of(game | schedule | {"buffer_size": 500}, episodes=4, eval_episodes=1)
    assert record["episodes"]["return"] == [15] * 4
    assert record["steps"] == 4 * 13  # twice a game, the wrapper takes a step of its own
    assert record["checkpoints"][2]["logged"]["rollout/exploration_rate"] == pytest.approx(0.5)


@pytest.mark.parametrize("budget", [{"steps": 150}, {"episodes": 3}])
def test_a_wrapper_may_end_the_episodes(budget):
    wrappers = [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 50}}]
    record = record_of(
        SMALL | {"env_wrapper": wrappers, "env_kwargs": {"life": 99}, "train_freq": 1}, **budget
    )
    assert record["final"]["return"] == [50] * 20
    assert (record["episodes"]["return"], record["steps"]) == ([50] * 3, 150)


@pytest.mark.parametrize(
    ("wrapper", "is_reused"),
    [
        (LIVES, False),
        ({"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 50}}, False),
        ({"gymnasium.wrappers.FrameStackObservation": {"stack_size": 2}}, True),
        ("gymnasium.wrappers.FlattenObservation", True),
    ],
)
def test_runs_that_the_first_release_may_have_mismeasured_are_not_reused(folder, wrapper, is_reused):
    wrappers = [wrapper, "gymnasium.wrappers.FlattenObservation"]
    study = {"env": "Game-v0", "conf": "none", "steps": 9, "arms": {"one": SMALL | {"env_wrapper": wrappers}}}
    ((_, runs),) = read_study(study, {}, None, "cpu")
    released = replace(runs["one"], sources={})  # it knew no source but the user's modules
    assert (runs["one"].fingerprint == released.fingerprint) == is_reused


def test_an_episode_that_is_cut_has_the_envs_own_rewards_too():
    wrappers = [{"gymnasium.wrappers.ClipReward": {"max_reward": 0.5}}]
    record = record_of(SMALL | {"env_wrapper": wrappers}, steps=5, eval_max_steps=7, eval_episodes=2)
    assert record["final"]["return"] == [7, 7]


@pytest.mark.parametrize(("budget", "episodes"), [({"steps": 30}, 5), ({"episodes": 7}, 7)])
def test_ars_has_its_episodes_and_its_budget(budget, episodes):
    record = record_of({"algo": "ars", "n_delta": 2, "env_kwargs": {"life": 2}}, eval_episodes=1, **budget)
    assert record["episodes"]["return"] == [6] * episodes
    assert record["updates"] > 0


def test_a_run_stops_when_its_progress_is_refused():
    def refuse(done):
        raise StoppedError

    with pytest.raises(StoppedError):
        record_of(SMALL, refuse, steps=10**9)


@pytest.mark.parametrize("algo", ["dqn", "mrm_dqn"])
def test_errors_are_recorded_without_priorities(algo):
    # With no discount and no learning, an error is the reward less a new network's value at zero.
    buffer = {"replay_buffer_class": "PartitionedReplayBuffer", "replay_buffer_kwargs": {"rule": "outcome"}}
    frozen = {"algo": algo, "learning_starts": 50, "learning_rate": 1e-12, "gamma": 0, "train_freq": 20}
    record = record_of(SMALL | buffer | frozen, steps=2000, eval_episodes=1)
    first, *_, last = (one["td_error"] for one in record["checkpoints"])
    assert set(first) == {None}
    assert dict(zip(record["partitions"], last, strict=True))["other"] == pytest.approx(1, abs=0.9)
