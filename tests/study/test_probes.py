"""The figures that the installed studies measure with callbacks, and the studies' files."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.logger import Logger

from sb3_mrm import DQN, PartitionedReplayBuffer
from sb3_mrm.extras import MissingExtraError, naming_extras
from sb3_mrm.study.plan.study_file import read_study
from sb3_mrm.study.probes import MixDistance, ValueBias, optimal_values
from sb3_mrm.yaml_files import read_yaml
from sb3_mrm.zoo.lookup import OUR_YAMLS
from tests.study.helpers import rows

INSTALLED = sorted(path.stem for path in (OUR_YAMLS / "studies").glob("[!_]*.yml"))


def logged(model, callback, **budget):
    model.set_logger(Logger(None, []))
    model.learn(**budget, callback=callback, log_interval=None)
    return model.logger.name_to_value


@pytest.mark.parametrize("others", [1, 3])
def test_mix_distance_of_batches_whose_mix_is_known(others):
    quotas = {
        f"{kind}_{side}": quota
        for kind, quota in {"wall": 0, "ball": 0, "other": others}.items()
        for side in ("east", "west", "south", "north")
    }
    if others == 3:
        quotas |= {"ball_east": 4}
    model = DQN(
        "MlpPolicy",
        gym.make("sb3_mrm/BallAvoider-v0", n_balls=30),
        learning_starts=1e9,
        replay_buffer_class=PartitionedReplayBuffer,
        replay_buffer_kwargs={"rule": "ball_avoider_12", "quotas": quotas, "capacities": "shared"},
        seed=0,
    )
    found = logged(model, MixDistance(first_episode=880), total_episodes=900)["study/mix_distance"]
    # 160 rows of each kind of move against 32; or 120 of each, and 160 of one collision against 64.
    squares = 8 + 4 * 4**2 if others == 1 else 7 + 4 * 2.75**2 + 1.5**2
    assert found == pytest.approx(100 * squares**0.5)


def test_optimal_values_checked_by_hand():
    stay_or_risk = {0: [(1.0, 0, 1.0, False)], 1: [(0.5, 0, 0.0, False), (0.5, 0, 6.0, True)]}
    # Risking is worth v = 0.25 v + 3, and staying once 1 + 0.5 v.
    np.testing.assert_allclose(optimal_values({0: stay_or_risk}, 0.5), [[3, 4]])


def test_value_bias_of_a_constant_network():
    model = DQN("MlpPolicy", gym.make("FrozenLake-v1", desc=["SFG"], is_slippery=False), gamma=0.5)
    model.q_net.q_net[-1].weight.data[:], model.q_net.q_net[-1].bias.data[:] = 0, 0.5
    values = logged(model, ValueBias(every=1), total_timesteps=1)
    errors = 0.5 - np.array([0.25, 0.25, 0.5, 0.25, 0.25, 0.5, 1, 0.5])  # left, down, right, up in each state
    assert (values["study/value_bias"], values["study/value_error"]) == (errors.mean(), abs(errors).mean())


def test_a_logged_figure_becomes_a_column_for_the_arms_that_have_it(command, folder):
    arms = "arms: {plain: {}, probed: {callback: [sb3_mrm.study.probes.ValueBias]}}"
    (folder / "study.yml").write_text(f"env: FrozenLake-v1\nconf: none\nsteps: 100\nseeds: 1\n{arms}")
    assert "study/value bias" in command("study study.yml --out out")
    plain, probed = rows("out/runs.csv")
    assert plain["study/value_error"] == ""
    assert float(probed["study/value_error"]) > 0


def tasks_of(name):
    return list(read_yaml(OUR_YAMLS / "studies" / f"{name}.yml")[0].get("envs", [None]))


@pytest.mark.parametrize(("name", "task"), [(name, task) for name in INSTALLED for task in tasks_of(name)])
def test_every_installed_study_builds(name, task):
    arms = ["mrm12"] if name.endswith("full") else None
    try:
        with naming_extras():
            ((plan, runs),) = read_study(name, {}, arms, "cpu", envs=task and [task])
    except MissingExtraError as error:
        if "[tasks]" not in str(error):
            raise
        pytest.skip("the dev extra has neither MiniGrid nor MuJoCo")
    different = len({run.fingerprint for run in runs.values()})
    assert different > 1 if task else different == len(plan.arms)  # a task may make two arms equal
