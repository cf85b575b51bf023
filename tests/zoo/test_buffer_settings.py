"""Demonstrations, hindsight replay and storage settings, from a YAML through train, -i and enjoy."""

import pickle
import shutil

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from sb3_mrm import PartitionedHerReplayBuffer
from tests.zoo.workspace import ZOO_YAML

BRIDGE = "--env Bridge-v0 --gym-packages bridge"
HINDSIGHT = """\
Bits-v0:
  n_timesteps: 60
  buffer_size: 1e3
  learning_starts: 40
  batch_size: 8
  policy_kwargs: {net_arch: [8]}
  replay_buffer_class: PartitionedHerReplayBuffer
  replay_buffer_kwargs: {n_sampled_goal: 2, goal_selection_strategy: final, alpha: 0.6}
"""


def saved_buffer(folder, run):
    (path,) = folder.glob(f"logs/*/*_{run}/replay_buffer.pkl")
    return pickle.loads(path.read_bytes())


def stored(buffer):
    return sum(stats["stored"] for label, stats in buffer.stats().items() if label != "demonstrations")


def resume(algo, env="Bridge-v0"):
    return f"--save-replay-buffer -i logs/{algo}/{env}_1/{env}.zip"


@pytest.mark.parametrize("algo", ["dqn", "mrm_dqn", "recurrent_ddqn"])
def test_resuming_carries_the_buffer_over_to_another_size_and_other_envs(command, folder, algo):
    train = f"train --algo {algo} {BRIDGE} -conf zoo.yml -n 72 --seed 0"
    command(f"{train} --save-replay-buffer")
    command(f"{train} {resume(algo)} -params n_envs:3 buffer_size:3e3")
    first, second = saved_buffer(folder, 1), saved_buffer(folder, 2)
    assert (second.n_envs, second.buffer_size) == (3, 1000)
    assert stored(second) >= stored(first) + 50


def test_resuming_resizes_sb3s_buffer_but_refuses_it_other_envs(command, folder):
    train = f"train --algo dqn {BRIDGE} -conf zoo.yml -n 40 -params replay_buffer_class:null"
    command(f"{train} --save-replay-buffer")
    command(f"{train} buffer_size:5e3 {resume('dqn')}")
    assert (saved_buffer(folder, 2).buffer_size, saved_buffer(folder, 2).size()) == (5000, 80)
    assert "n_envs 1, but the model has 2" in command(f"{train} n_envs:2 {resume('dqn')}", 2)


@pytest.mark.parametrize("algo", ["dqn", "mrm_dqn"])
def test_demonstrations_are_needed_only_for_the_first_run(command, folder, algo):
    for seed, name in enumerate(["expert.pkl", "other.pkl"]):
        command(f"train --algo dqn {BRIDGE} -conf zoo.yml -n 20 --seed {seed} -f old --save-replay-buffer")
        shutil.move(folder / f"old/dqn/Bridge-v0_{seed + 1}/replay_buffer.pkl", folder / name)
    block = ZOO_YAML.replace("other: 3}", "other: 3, demonstrations: 1}\n    demonstrations: expert.pkl")
    (folder / "zoo.yml").write_text(block)
    train = f"train --algo {algo} {BRIDGE} -conf zoo.yml -n 80"
    command(f"{train} --save-replay-buffer")
    shown = saved_buffer(folder, 1).stats()["demonstrations"]
    assert (shown["stored"], shown["quota"]) == (20, pytest.approx(0.2)) and shown["sampled"] > 0

    (folder / "zoo.yml").write_text(block.replace("demonstrations: 1", "demonstrations: 4"))
    command(f"{train} {resume(algo)} -params n_envs:2")
    shown = saved_buffer(folder, 2).stats()["demonstrations"]
    assert (shown["stored"], shown["quota"], stored(saved_buffer(folder, 2))) == (20, 0.5, 160)

    (folder / "other.pkl").replace(folder / "expert.pkl")
    assert "other demonstrations" in command(f"{train} {resume(algo)}", 2)
    (folder / "expert.pkl").unlink()
    command(f"{train} {resume(algo)}")
    assert saved_buffer(folder, 3).stats()["demonstrations"]["stored"] == 20
    assert "Episode Reward" in command(f"enjoy --algo {algo} {BRIDGE} --no-render -n 30")
    assert "There is no file or dataset's folder 'expert.pkl'" in command(train, 1)
    assert "expected a saved buffer's path" in command(
        f"{train} -params 'replay_buffer_kwargs:{{demonstrations: true}}'", 2
    )


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("algo", ["dqn", "mrm_dqn", "tqc"])
def test_hindsight_replay_trains_resumes_and_plays(command, folder, monkeypatch, algo):
    entry_point = "stable_baselines3.common.envs:BitFlippingEnv"
    spec = EnvSpec("Bits-v0", entry_point, kwargs={"n_bits": 4, "continuous": algo == "tqc"})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    (folder / "zoo.yml").write_text(HINDSIGHT)
    train = f"train --algo {algo} --env Bits-v0 -conf zoo.yml --seed 0"
    command(f"{train} --save-replay-buffer")
    command(f"{train} {resume(algo, 'Bits-v0')} -n 24 -params n_envs:2 buffer_size:500")
    buffer = saved_buffer(folder, 2)
    assert type(buffer) is PartitionedHerReplayBuffer and buffer.stats()[0]["prioritized"]
    assert (buffer.n_envs, buffer.buffer_size, buffer.n_sampled_goal, stored(buffer)) == (2, 250, 2, 84)
    assert "Success rate" in command(f"enjoy --algo {algo} --env Bits-v0 --no-render -n 30")

    (folder / "zoo.yml").write_text(HINDSIGHT.replace("2, goal_selection_strategy: final", "8"))
    command(f"{train} {resume(algo, 'Bits-v0')} -n 4")
    buffer = saved_buffer(folder, 3)
    assert (buffer.n_sampled_goal, buffer.goal_selection_strategy.name) == (8, "FUTURE")


def test_storage_settings_apply_to_a_new_buffer_and_to_a_resumed_one(command, folder):
    train = f"train --algo dqn {BRIDGE} -conf zoo.yml -n 60"
    (folder / "zoo.yml").write_text(f"{ZOO_YAML}    storage_dir: first\n    compression: none\n")
    command(f"{train} --save-replay-buffer")
    (folder / "zoo.yml").write_text(f"{ZOO_YAML}    storage_dir: second\n    compression: Auto\n")
    command(f"{train} {resume('dqn')}")
    buffers = [saved_buffer(folder, run) for run in (1, 2)]
    found = [(each.storage_dir, each.compression, stored(each)) for each in buffers]
    assert found == [(str(folder / "first"), "none", 60), (str(folder / "second"), "auto", 120)]

    shutil.rmtree(folder / "second", ignore_errors=True)
    command(f"enjoy --algo dqn {BRIDGE} --no-render -n 3")
    assert not (folder / "second").exists()
