"""``load_replay_buffer`` into a model with another size or number of envs."""

import pickle
from itertools import permutations

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

import sb3_mrm
from sb3_mrm import PartitionedReplayBuffer
from sb3_mrm.errors import Location
from sb3_mrm.zoo.resuming import load_buffer
from tests.buffers.goal_streams import collect, counting, her, with_hindsight
from tests.buffers.streams import assert_same, snapshot
from tests.buffers.test_against_sb3 import noise_env

OURS = {"replay_buffer_class": PartitionedReplayBuffer}
TINY = {"learning_starts": 40, "batch_size": 4, "policy_kwargs": {"net_arch": [4]}}


def build(algorithm, size, n_envs=1, **settings):
    env = make_vec_env("CartPole-v1", n_envs, seed=0)
    return algorithm(next(iter(algorithm.policy_aliases)), env, buffer_size=size, seed=0, **TINY, **settings)


def rows(buffer):
    """By label, the stored transitions in an order that does not depend on the envs."""
    stored = {label: buffer.transitions(label) for label in buffer.labels}
    return {
        label: sorted(np.hstack([part for part in each[:6] if part is not None]).tolist())
        for label, each in stored.items()
    }


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, sb3_mrm.DQN])
@pytest.mark.parametrize(("size", "n_envs"), [(50_000, 2), (4000, 1), (999, 3)])
def test_a_saved_buffer_takes_the_size_and_the_envs_of_the_model(algorithm, size, n_envs, tmp_path):
    keywords = {"rule": "outcome", "alpha": 0.5, "gamma": 0.99}
    saver = build(algorithm, 4000, 2, **OURS, replay_buffer_kwargs=keywords).learn(96)
    saver.replay_buffer.set_quotas(np.arange(len(saver.replay_buffer.labels)) + 1)
    saver.save(tmp_path / "model")
    saver.save_replay_buffer(tmp_path / "buffer")

    model = algorithm.load(tmp_path / "model", make_vec_env("CartPole-v1", n_envs), buffer_size=size)
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.replay_buffer
    assert (buffer.buffer_size * n_envs, buffer.n_envs, buffer.alpha) == (size, n_envs, 0.5)
    assert buffer.quotas == pytest.approx(saver.replay_buffer.quotas)
    assert rows(buffer) == rows(saver.replay_buffer)
    for label in buffer.labels:
        np.testing.assert_allclose(buffer.priorities(label), saver.replay_buffer.priorities(label))
    model.learn(48)
    assert sum(map(len, rows(buffer).values())) == 96 + 48


def test_sequences_are_carried_over_with_their_recurrent_states(tmp_path):
    saver, model = build(sb3_mrm.RecurrentDDQN, 200).learn(60), build(sb3_mrm.RecurrentDDQN, 600, 3)
    saver.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    saved, loaded = saver.replay_buffer, model.replay_buffer
    saved.close_windows()
    assert_same(*([each.transitions(label) for label in each.labels] for each in (loaded, saved)))
    assert model.learn(60)._n_updates and loaded.buffer_size == 200


def test_a_buffer_of_the_models_size_comes_back_as_it_was(tmp_path):
    saver, model = build(DQN, 101, 2, **OURS).learn(96), build(DQN, 100, 2)
    saver.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same(snapshot(model.replay_buffer), snapshot(saver.replay_buffer))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(DQN, OURS), (sb3_mrm.DQN, OURS), (sb3_mrm.DQN, {}), (sb3_mrm.DQN, {"n_steps": 2})],
)
def test_a_smaller_buffer_keeps_the_newest_rows_and_says_so(algorithm, settings, tmp_path):
    saver, model = build(algorithm, 30, **settings).learn(40), build(algorithm, 10, **settings)
    saver.save_replay_buffer(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="holds 30 transitions, but the model's has room for 10"):
        model.load_replay_buffer(tmp_path / "buffer")
    saved, loaded = saver.replay_buffer, model.replay_buffer
    newest = [np.array(each.observations)[np.arange(each.pos - 10, each.pos)] for each in (loaded, saved)]
    assert_same(*newest)
    assert type(loaded) is type(saved) and getattr(loaded, "n_steps", 1) == settings.get("n_steps", 1)


STORAGES = [
    {},
    {"compression": "none"},
    {"storage_dir": "one"},
    {"storage_dir": "other", "compression": "none"},
]


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (3,)), spaces.Box(0, 255, (2, 40, 40), np.uint8)])
@pytest.mark.parametrize(("saved_with", "given"), list(permutations(STORAGES, 2)))
def test_the_models_storage_settings_apply_to_a_saved_buffer(space, saved_with, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"compression": "auto", "storage_dir": None} | given
    saver, model = (
        DQN("MlpPolicy", noise_env(space), buffer_size=50, **OURS, **TINY, replay_buffer_kwargs=keywords)
        for keywords in (saved_with, given)
    )
    own = model.replay_buffer
    saver.learn(12).save_replay_buffer("buffer")
    model.load_replay_buffer("buffer")
    reopened = pickle.loads(pickle.dumps(model.replay_buffer))  # It names the folder that is really used.
    assert (reopened.storage_dir, reopened.compression) == (own.storage_dir, own.compression)
    assert_same(snapshot(reopened), snapshot(saver.replay_buffer))


class Foreign(ReplayBuffer):
    pass


class WithCosts(PartitionedReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.costs = np.zeros((self.buffer_size, self.n_envs))


class WithNotes(PartitionedReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.space, self.notes = spaces.Dict(), {"texts": [""] * self.buffer_size}


@pytest.mark.parametrize(
    ("algorithm", "settings", "size", "n_envs"),
    [
        (DQN, {"replay_buffer_class": WithCosts}, 128, 1),
        (DQN, {"replay_buffer_class": WithCosts}, 64, 2),
        (DQN, {"replay_buffer_class": WithNotes}, 128, 1),
        (sb3_mrm.DQN, {}, 64, 2),
        (sb3_mrm.DQN, {"replay_buffer_class": Foreign}, 128, 1),
    ],
)
def test_what_cannot_be_carried_over_is_refused(algorithm, settings, size, n_envs, tmp_path):
    build(algorithm, 64, **settings).learn(32).save_replay_buffer(tmp_path / "buffer")
    model = build(algorithm, size, n_envs, **settings)
    own = model.replay_buffer
    with pytest.raises(ValueError, match="n_envs 1, " if n_envs > 1 else "buffer_size 64, not 128"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is own


DEFAULT_SIZE = 1_000_000


class SmallByDefault(sb3_mrm.DQN):
    def __init__(self, *args, buffer_size=10, **kwargs):
        super().__init__(*args, buffer_size=buffer_size, **kwargs)


class PassesEverythingOn(SmallByDefault):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.filterwarnings("error:The saved buffer holds")
@pytest.mark.parametrize(
    ("algorithm", "settings", "saved_size", "default", "n_envs", "kept"),
    [
        (DQN, OURS, 2 * DEFAULT_SIZE, DEFAULT_SIZE, 1, 2 * DEFAULT_SIZE),
        (DQN, OURS, 30, DEFAULT_SIZE, 1, DEFAULT_SIZE),
        (DQN, {"replay_buffer_class": WithCosts}, 30, DEFAULT_SIZE, 1, 30),
        (SmallByDefault, OURS, 30, 10, 1, 30),
        (PassesEverythingOn, OURS, 30, 10, 4, 32),
        (SmallByDefault, {}, 30, 10, 1, 30),
        (SmallByDefault, {"replay_buffer_class": Foreign}, 30, 10, 1, 30),
        (SmallByDefault, {"replay_buffer_class": Foreign}, 5, 10, 1, 5),
    ],
)
def test_a_default_size_drops_no_rows(algorithm, settings, saved_size, default, n_envs, kept, tmp_path):
    saver = build(algorithm, saved_size, **settings).learn(32)
    saver.save_replay_buffer(tmp_path / "buffer")
    model = build(algorithm, default, n_envs, **settings)
    model.load_replay_buffer(tmp_path / "buffer")
    saved, loaded = saver.replay_buffer, model.replay_buffer
    assert loaded.buffer_size * n_envs == kept
    if isinstance(loaded, PartitionedReplayBuffer):
        assert rows(loaded) == rows(saved)
    else:
        assert_same(loaded.observations, saved.observations)


@pytest.mark.parametrize("settings", [OURS, {}])
def test_resuming_honours_a_size_that_is_also_the_default(settings, tmp_path):
    build(SmallByDefault, 30, **settings).learn(32).save_replay_buffer(tmp_path / "replay_buffer")
    model = build(SmallByDefault, 10, **settings)
    with pytest.warns(UserWarning, match="has room for 10"):
        load_buffer(model, tmp_path / "model.zip", True, Location("block"))
    assert model.replay_buffer.size() == 10


def test_resuming_shrinks_a_hindsight_buffer_and_leaves_it_its_env(tmp_path):
    env = counting()
    collect(env, 5, saved := her(env, 2 * DEFAULT_SIZE))
    (tmp_path / "replay_buffer.pkl").write_bytes(pickle.dumps(saved))
    model = with_hindsight(DQN, env, DEFAULT_SIZE)
    load_buffer(model, tmp_path / "model.zip", True, Location("block"))
    assert model.replay_buffer.buffer_size == DEFAULT_SIZE and len(model.replay_buffer.draw(9).actions) == 9
