"""What SB3's users expect of any algorithm: spaces, buffers, saving, loading and clear errors."""

import json
import zipfile

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm import DQN, PartitionedReplayBuffer, PrioritizedReplayBuffer, QMixDQN, RecurrentDDQN
from sb3_mrm.dqn import MlpGruPolicy, MlpPolicy
from tests.dqn.helpers import (
    ALGORITHMS,
    DEVICES,
    AwkwardExtractor,
    Counter,
    Noise,
    assert_same_weights,
    build,
    weights_of,
)

IMAGE, VECTOR = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Box(-1, 1, (2, 3), np.float64)
MIXED = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), vector=VECTOR, choice=spaces.Discrete(3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("policy", "space", "kwargs"),
    [
        ("Mlp", VECTOR, {"replay_buffer_class": PrioritizedReplayBuffer}),
        ("Mlp", VECTOR, {"replay_buffer_class": PartitionedReplayBuffer, "double_q": False}),
        ("Mlp", spaces.Discrete(4), {}),
        ("Mlp", spaces.MultiDiscrete([2, 3]), {}),
        ("Mlp", spaces.MultiBinary(3), {}),
        ("Mlp", spaces.Box(-1, 1, (3,)), {"policy_kwargs": {"features_extractor_class": AwkwardExtractor}}),
        ("Cnn", IMAGE, {}),
        ("MultiInput", MIXED, {"double_q": True}),
        ("MultiInput", MIXED, {"n_steps": 2}),
    ],
)
def test_learns_and_predicts_on_every_space(algorithm, policy, space, kwargs, device):
    env = make_vec_env(lambda: Noise(space), 2)
    if policy == "MultiInput":
        env = VecNormalize(env, norm_obs_keys=["vector"])
    model = build(
        algorithm, env, policy, device=device, batch_size=2, train_freq=8, gradient_steps=2, **kwargs
    )
    before = weights_of(model.q_net)
    after = weights_of(model.learn(16).q_net)
    assert after.isfinite().all() and not th.equal(before, after)
    for deterministic in (False, True):
        action = model.predict(space.sample(), deterministic=deterministic)[0]
        assert isinstance(action, np.ndarray) and action.shape == () and action in model.action_space
    assert evaluate_policy(model, model.env, 2) == (5, 0)


@pytest.mark.parametrize("algorithm", [DQN, QMixDQN])
def test_works_with_her(algorithm):
    env = BitFlippingEnv(3, max_steps=3)
    model = build(algorithm, env, "MultiInput", replay_buffer_class=sb3.HerReplayBuffer, gradient_steps=2)
    before = weights_of(model.q_net)
    assert not th.equal(weights_of(model.learn(24).q_net), before)
    assert type(model.replay_buffer) is sb3.HerReplayBuffer


def test_memory_saving_buffer():
    kwargs = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = build(DQN, buffer_size=10, **kwargs).learn(40)
    assert model._n_updates == 8 and not hasattr(model.replay_buffer, "next_observations")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_loaded_model_continues_exactly(algorithm, device, tmp_path):
    model = build(
        algorithm,
        Counter(7),
        device=device,
        learning_rate=lambda remaining: 1e-3 * remaining,
        target_update_interval=(2, "episode"),
        train_freq=(1, "episode"),
        exploration_fraction=0.9,
        loss="mse",
        replay_buffer_class=PrioritizedReplayBuffer,
    ).learn(total_episodes=32)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    env = Counter(7)
    loaded = algorithm.load(tmp_path / "model", env, device, force_reset=False)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.env.reset()
    env.episode = 32
    for each in (model, loaded):
        each.set_random_seed(3)
        each.env._reset_seeds()
        each.learn(total_episodes=4, reset_num_timesteps=False)
    assert (loaded.num_timesteps, loaded.exploration_rate) == (model.num_timesteps, model.exploration_rate)
    for name in set(model.get_parameters()) - {"policy.optimizer"}:
        assert_same_weights(getattr(loaded, name), getattr(model, name), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_saved_model_is_plain_and_loads_without_an_env(algorithm, tmp_path):
    model = build(algorithm).learn(40)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = algorithm.load(tmp_path / "model", buffer_size=1)
    observations = np.random.default_rng(0).normal(size=(50, 4))
    for first, second in [(model, loaded), (model.policy, type(model.policy).load(tmp_path / "policy"))]:
        np.testing.assert_equal(*(each.predict(observations, deterministic=True) for each in (first, second)))
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    assert not [name for name, value in data.items() if "sb3_mrm" in str(value) and name != "policy_class"]
    with pytest.raises(ValueError, match="later release"):
        algorithm.load(tmp_path / "model", custom_objects={"format_version": data["format_version"] + 1})


@pytest.mark.parametrize(("saver", "loader"), [(sb3.DQN, DQN), (DQN, sb3.DQN)])
def test_models_move_between_sb3_and_ours(saver, loader, tmp_path):
    model = build(saver, n_steps=2).learn(40)
    model.save(tmp_path / "model")
    loaded = loader.load(tmp_path / "model", model.env)
    assert_same_weights(loaded.policy, model.policy)
    loaded.learn(8, reset_num_timesteps=False)
    assert loaded.replay_buffer.n_steps == 2
    assert next(iter(loaded.policy.optimizer.state.values()))["step"] == model._n_updates + 2


def test_n_steps_and_gamma_reach_the_buffer(tmp_path):
    kwargs = {"rule": "uniform"}
    model = build(
        DQN, replay_buffer_class=PartitionedReplayBuffer, replay_buffer_kwargs=kwargs, n_steps=3, gamma=0.5
    )
    assert (model.replay_buffer.n_steps, model.replay_buffer.gamma, kwargs) == (3, 0.5, {"rule": "uniform"})
    model.save(tmp_path / "model")
    assert DQN.load(tmp_path / "model", gamma=0.7).replay_buffer.gamma == 0.7
    model = build(DQN, replay_buffer_class=PartitionedReplayBuffer, replay_buffer_kwargs={"n_steps": 4})
    assert model.replay_buffer.n_steps == 4


@pytest.mark.parametrize(
    ("saver", "saved", "cause"),
    [
        (RecurrentDDQN, {"n_steps": 1}, "sequence_length"),
        (DQN, {"n_steps": 2}, "n_steps"),
        (DQN, {"env": Counter()}, "observation_space"),
        (DQN, {"env": Noise(spaces.Box(0, 255, (4,), np.uint8))}, "observation_space"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused(saver, saved, cause, tmp_path):
    build(saver, **saved).save_replay_buffer(tmp_path / "buffer")
    model = build(DQN)
    buffer = model.replay_buffer
    with pytest.raises(ValueError, match=cause):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is buffer


def test_a_buffer_with_other_bounds_loads(tmp_path):
    build(DQN, Noise(spaces.Box(-1, 1, (4,)))).learn(12).save_replay_buffer(tmp_path / "buffer")
    model = build(DQN, Noise(spaces.Box(-2, 2, (4,))))
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 12


def test_a_saved_model_opens_whatever_it_has_but_takes_no_bad_override(tmp_path):
    model = build(DQN)
    model.max_grad_norm = 0
    model.save(tmp_path / "model")
    assert DQN.load(tmp_path / "model", buffer_size=1).max_grad_norm == 0
    with pytest.raises(ValueError, match="max_grad_norm"):
        DQN.load(tmp_path / "model", max_grad_norm=-1)


def test_sb3s_buffer_cannot_silently_replace_ours(tmp_path):
    build(DQN).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match=r"extend\(\)"):
        build(DQN, replay_buffer_class=PartitionedReplayBuffer).load_replay_buffer(tmp_path / "buffer")


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.95])
def test_a_file_that_is_cut_short_is_named(share, tmp_path):
    model = build(DQN, replay_buffer_class=PartitionedReplayBuffer).learn(20)
    buffer = model.replay_buffer
    for save, load in [(model.save, DQN.load), (model.save_replay_buffer, model.load_replay_buffer)]:
        save(path := tmp_path / "saved.file")
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        with pytest.raises(ValueError, match=r"saved\.file is cut short"):
            load(path)
    assert model.replay_buffer is buffer


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_nan_observation_stops_training_before_it_reaches_the_weights(algorithm):
    class Faulty(Counter):
        def observe(self):
            return super().observe() * (np.nan if self.episode == 3 else 1)

    model = build(algorithm, Faulty())
    with pytest.raises(ValueError, match="an observation or a reward is NaN"):
        model.learn(200)
    assert weights_of(model.q_net).isfinite().all()


def test_settings_that_sb3_takes_and_other_letter_cases_work():
    model = build(DQN, exploration_fraction=0, loss="MSE", train_freq=(1, "Episode")).learn(30)
    assert (model.exploration_rate, model.loss) == (0.05, "mse")


def test_a_loaded_buffer_discounts_as_the_model_does(tmp_path):
    saver = build(DQN, replay_buffer_class=PartitionedReplayBuffer, gamma=0.5).learn(20)
    saver.save_replay_buffer(tmp_path / "buffer")
    model = build(DQN, gamma=0.25)
    model.load_replay_buffer(tmp_path / "buffer")
    assert (model.learn(12).replay_buffer.draw(8).discounts == 0.25).all()


class ForeignBuffer(ReplayBuffer):
    pass


OURS = {"replay_buffer_class": PartitionedReplayBuffer}


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "cause"),
    [
        (DQN, {"loss": "l2"}, "'huber', 'mse'"),
        (DQN, {"weight_init": "xavier"}, "glorot"),
        (DQN, {"compile": True, "fast": False}, "fast=False"),
        (DQN, {"double_q": "false"}, "double_q"),
        (DQN, {"batch_size": 0}, "batch_size"),
        (DQN, {"batch_size": 10**9}, "batch_size"),
        (DQN, {"buffer_size": 10**11}, "buffer_size"),
        (DQN, {"max_grad_norm": 0}, "max_grad_norm"),
        (DQN, {"exploration_fraction": -1}, "exploration_fraction"),
        (DQN, {"gamma": 1.5}, "gamma"),
        (DQN, {"target_update_interval": (5, "epoch")}, "'step', 'episode'"),
        (DQN, {"target_update_interval": 0}, "target_update_interval"),
        (DQN, {"n_steps": 3, "replay_buffer_class": ForeignBuffer}, "no n-step"),
        (DQN, {**OURS, "replay_buffer_kwargs": {"gamma": 0.5}}, "gamma=0.5"),
        (DQN, {**OURS, "replay_buffer_kwargs": {"n_steps": 2}, "n_steps": 3}, "n_steps=2"),
        (DQN, {**OURS, "replay_buffer_kwargs": {"sequence_length": 4}}, "RecurrentDDQN"),
        (QMixDQN, {"weight_copy": "some"}, "blend"),
        (QMixDQN, {"one_hot_scale": -1}, "one_hot_scale"),
        (RecurrentDDQN, {"replay_buffer_class": ReplayBuffer}, "no sequences"),
        (RecurrentDDQN, {"burn_in": 99}, "burn_in"),
        (RecurrentDDQN, {"sequence_length": None}, "sequence_length"),
        (RecurrentDDQN, {"env": Noise(MIXED)}, "MultiInputGruPolicy"),
    ],
)
def test_bad_settings_are_refused(algorithm, kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        build(algorithm, **kwargs)


def test_policies_of_the_other_kind_are_refused():
    with pytest.raises(ValueError, match="use one of MlpGruPolicy"):
        RecurrentDDQN("MlpPolicy", "CartPole-v1")
    with pytest.raises(ValueError, match="needs RecurrentDDQN"):
        DQN(MlpGruPolicy, "CartPole-v1")
    with pytest.raises(ValueError, match="MlpGruPolicy"):
        RecurrentDDQN(MlpPolicy, "CartPole-v1")


def test_numbers_as_yaml_gives_them():
    model = build(
        DQN, buffer_size=1e2, target_update_interval="1e1", train_freq=[1, "episode"], learning_starts="1e1"
    )
    assert (model.learn(30.0).replay_buffer.buffer_size, model.target_update_interval) == (100, 10)
