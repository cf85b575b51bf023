"""Episodes in and out, and demonstrations."""

import pickle
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer, batched
from sb3_mrm.buffers.data import pouring
from tests.buffers.streams import (
    ACTIONS,
    COUNTER,
    add,
    assert_references_add_up,
    assert_same,
    fill,
    labelled,
    make,
    snapshot,
    steps,
)
from tests.buffers.test_format_1 import FOLDER

WINDOWS = st.sampled_from(
    [
        {},
        {"n_steps": 2},
        {"n_steps": 4},
        {"sequence_length": 3},
        {"sequence_length": 2, "burn_in": 2, "n_steps": 3},
    ]
)
TORQUE = spaces.Box(-1, 3, (1,), np.float32)


def episode(first, length, ending="terminations"):
    """Step k goes from observation k to k + 1, with action k mod 4 and reward k."""
    counts = np.arange(first, first + length + 1)
    ends = {key: (counts[1:] == counts[-1]) & (key == ending) for key in ("terminations", "truncations")}
    observations, rewards = counts[:, None].astype(np.float32), counts[:-1].astype(np.float32)
    return {"observations": observations, "actions": counts[:-1] % 4, "rewards": rewards, **ends}


def play(buffer, seed, count):
    """Add random episodes side by side, and return them."""
    random, played = np.random.default_rng(seed), []
    firsts = 10_000 * np.arange(buffer.n_envs)
    now = firsts.copy()
    for step in range(count):
        endings = random.choice(["", "terminations", "truncations"], buffer.n_envs, p=[0.8, 0.1, 0.1])
        infos = [{"TimeLimit.truncated": each == "truncations"} for each in endings]
        buffer.add(now[:, None], now[:, None] + 1, now % 4, now, endings != "", infos)
        now += 1
        for env in np.flatnonzero((endings != "") | (step == count - 1)):
            played.append(episode(firsts[env], now[env] - firsts[env], endings[env] or "truncations"))
            firsts[env] = now[env] = now[env] + 1
    return played


def by_start(episodes):
    return sorted(episodes, key=lambda each: each["observations"][0, 0])


def rows(buffer):
    """Every stored transition, in a fixed order."""
    table = np.concatenate([np.hstack(buffer.transitions(label)[:6]) for label in buffer.labels])
    return table[np.argsort(table[:, 0])]


@settings(max_examples=60)
@given(seed=st.integers(0, 999), n_envs=st.integers(1, 3), source=WINDOWS, target=WINDOWS)
def test_episodes_come_out_as_they_went_in_and_pass_to_any_other_buffer(seed, n_envs, source, target):
    buffer = make(300, n_envs=n_envs, gamma=0.5, **source)
    played, before = play(buffer, seed, 30), snapshot(buffer)
    assert_same(by_start(buffer.episodes()), by_start(played))
    for data in (buffer, played):
        other = make(300, n_envs=2, gamma=0.5, rule="outcome", **target)
        other.extend(data)
        assert_same(by_start(other.episodes()), by_start(played))
        assert_references_add_up(other)
    assert_same(snapshot(buffer), before)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_extend_gives_the_rows_that_adding_would(n_steps):
    source, direct, poured = (
        make(900, n_envs=3),
        *(make(900, n_envs=n, n_steps=n_steps, gamma=0.5) for n in (3, 1)),
    )
    play(source, 0, 280), play(direct, 0, 280), direct.close_windows()
    poured.extend(source)
    assert_same(rows(poured), rows(direct))


RULES = st.sampled_from(
    [
        {},
        {"rule": "outcome", "alpha": 0.6},
        {"rule": lambda t: t.action == 1, "quotas": {True: 1, False: 3}, "capacities": {True: 1, False: 2}},
        {"rule": lambda t: t.info["TimeLimit.truncated"], "quotas": {True: 1, False: 1}},
        {"rule": batched(lambda t: t.next_obs[:, 0] % 3 == 0), "quotas": {True: 1, False: 1}},
    ]
)


@settings(max_examples=80)
@given(
    seed=st.integers(0, 999),
    n_envs=st.integers(1, 3),
    size=st.sampled_from([30, 300]),
    turn=st.sampled_from([1, 4, 256]),
    window=WINDOWS,
    rule=RULES,
)
def test_adding_blocks_at_once_equals_adding_their_steps_one_by_one(seed, n_envs, size, turn, window, rule):
    ours, stock = make(300, n_envs=n_envs), make(20 * n_envs, ReplayBuffer, n_envs=n_envs)
    played = play(ours, seed, 30)
    play(stock, seed, 30)

    def filled(is_allowed):
        with mock.patch.multiple(pouring, _BLOCK_ROWS=turn, can_add_at_once=is_allowed):
            buffer = make(size, gamma=0.5, demonstrations=played[:2], **window, **rule)
            for source in (ours, stock, played):
                buffer.extend(source)
        assert_references_add_up(buffer)
        batch = buffer.draw_sequences(32) if "sequence_length" in window else buffer.draw(32)
        return buffer.stats(), buffer.episodes(), buffer._engine.labeller.state(), batch

    assert_same(filled(pouring.can_add_at_once), filled(lambda *_: False))


@pytest.mark.parametrize("settings", [{}, {"n_steps": 3, "gamma": 0.5}, {"rule": "info:hit", "quotas": [1]}])
def test_vectors_are_added_a_block_at_a_time(settings):
    buffer = make(1000, **settings)
    with mock.patch.object(pouring, "add_at_once", wraps=pouring.add_at_once) as at_once:
        buffer.extend([episode(0, 600) | {"infos": {"hit": np.zeros(600, int)}}])
    assert at_once.call_count == (6 if "rule" in settings else 3)  # A function is asked in a dry run.


def test_a_block_of_wide_observations_leaves_few_spare_rows_behind():
    space = spaces.Box(0, 1, (50_000,))
    buffer = PartitionedReplayBuffer(20, space, ACTIONS, "cpu")
    buffer.extend([episode(0, 100) | {"observations": np.zeros((101, 50_000), np.float32)}])
    assert buffer._engine.pool.nbytes < 2 * 20 * 200_000


def test_a_key_with_no_entries_comes_from_sb3s_buffer():
    space = spaces.Dict(count=COUNTER, nothing=spaces.Box(0, 1, (0,)))
    source, buffer = (cls(9, space, ACTIONS, "cpu") for cls in (DictReplayBuffer, PartitionedReplayBuffer))
    obs = {"count": np.float32([[7]]), "nothing": np.zeros((1, 0), np.float32)}
    source.add(obs, obs, np.array([1]), np.array([2.0]), np.array([True]), [{}])
    buffer.extend(source)
    assert_same(buffer.episodes()[0]["observations"], {key: part.repeat(2, 0) for key, part in obs.items()})


def test_ctrl_c_in_a_block_keeps_the_steps_before_it_and_leaks_nothing():
    buffer = make(100_000, n_steps=3, gamma=0.5)
    queues = buffer._engine.queues
    buffer.extend([episode(0, 1000)])
    with (
        mock.patch.object(queues, "make_room", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        buffer.extend([episode(1001, 90_000)])
    assert_references_add_up(buffer)
    first, piece = buffer.episodes()
    assert_same([first, piece], [episode(0, 1000), episode(1001, len(piece["rewards"]), "truncations")])


def test_episodes_come_in_time_order():
    buffer = make(1000)
    assert buffer.episodes() == []
    played = play(buffer, 0, 200)
    assert_same(buffer.episodes(), played)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_step_that_outlived_its_neighbours_is_a_truncated_piece(n_steps):
    rule = {"rule": lambda t: t.obs[0] in (5, 6, 20), "quotas": {True: 1, False: 1}}
    buffer = make(10, n_steps=n_steps, gamma=0.5, **rule)
    for step in range(50):
        buffer.add([step], [step + 1], [step % 4], [step], [False], [{}])
    latest = episode(44 - n_steps, 6 + n_steps, "truncations")
    assert_same(buffer.episodes(), [episode(5, 2, "truncations"), episode(20, 1, "truncations"), latest])


def test_a_smaller_buffer_keeps_the_latest_steps_of_every_env():
    source, smaller = make(4000, n_envs=2), make(2048)
    for step in range(2000):
        now = np.array([step, 10_000 + step])
        source.add(now, now + 1, [0, 0], [0, 0], [False, False], [{}, {}])
    smaller.extend(source)
    assert [each["observations"][-1, 0] for each in by_start(smaller.episodes())] == [2000, 12_000]
    assert [len(each["rewards"]) for each in smaller.episodes()] == pytest.approx([1024, 1024], abs=256)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_labels_from_infos_carry_over_to_the_same_rule_and_are_refused_to_another(n_steps):
    window = {"n_steps": n_steps, "gamma": 0.5}
    source = fill(
        labelled(100, {"other": 1, "bump": 1}, **window), ["other"] * 5 + ["bump"] + ["other"] * 4 + ["bump"]
    )
    larger = labelled(200, {"bump": 3, "other": 1}, n_envs=4, **window)
    larger.extend(source)
    source.close_windows()
    for label in source.labels:
        assert_same(larger.transitions(label)[:6], source.transitions(label)[:6])
    other = make(rule=lambda t: t.info.get("label") == "bump", quotas={True: 1, False: 1}, **window)
    with pytest.raises(ValueError, match="reads infos"):
        other.extend(source)
    with pytest.raises(RuntimeError, match="give each episode its 'infos'"):
        other.extend(source.episodes())
    assert other.size() == 0
    other.extend([episode(0, 3) | {"infos": {"label": ["reset", "other", "other", "bump"]}}])
    assert steps(other.transitions(True)) == [0, 1, 2][-n_steps:]


def test_a_rule_cannot_take_a_lost_info_for_one_without_the_key():
    rule = {"rule": lambda t: "bump" in t.info, "quotas": {True: 1, False: 1}}
    source, merged = make(**rule), make(**rule)
    add(source, 0), add(source, 1, bump=1, done=True)
    with pytest.raises(RuntimeError, match="no info"):
        merged.extend(source.episodes())
    merged.extend(source)
    assert steps(merged.transitions(True)) == [1]


def test_what_cannot_be_carried_over_is_refused():
    with pytest.raises(ValueError, match="keeps states"):
        make(sequence_length=2, state_size=3, gamma=1).extend([episode(0, 5)])
    with pytest.raises(ValueError, match=r"0\.1 saved"):
        pickle.loads((FOLDER / "prioritized.pkl").read_bytes()).episodes()
    assert (
        sum(len(each["rewards"]) for each in pickle.loads((FOLDER / "auto.pkl").read_bytes()).episodes())
        == 24
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((3, 1))}, "need 4 observations"),
        ({"observations": np.zeros((4, 2))}, r"shape \(4, 2\)"),
        ({"actions": [0, 1, 4]}, "outside Discrete"),
        ({"actions": [0, 1, 0.5]}, "cannot hold"),
        ({"rewards": [0, np.nan, 0]}, "finite"),
        ({"rewards": []}, "no steps"),
        ({"terminations": [1, 0, 0]}, "Split it"),
        ({"truncations": None}, "no 'truncations'"),
        ({"infos": [{}]}, "infos need"),
        ({"infos": {"seed": np.array(3)}}, "infos need"),
        ({"infos": [{}, None, {}]}, "list of dicts"),
    ],
)
def test_a_bad_episode_is_named_and_nothing_is_stored(change, message):
    buffer = make()
    with pytest.raises(ValueError, match=f"Episode 1 .*{message}"):
        buffer.extend([episode(0, 3), episode(9, 3) | change])
    assert buffer.episodes() == []


def test_iterating_refuses_to_go_on_after_an_add():
    buffer = make()
    play(buffer, 0, 40)
    with pytest.raises(RuntimeError, match="Steps were added"):
        for _ in buffer.iter_episodes():
            add(buffer, 999)


class Recorded(gym.Wrapper):
    def reset(self, **keywords):
        obs, info = self.env.reset(**keywords)
        self.seen = [*getattr(self, "seen", []), {"observations": [obs], "actions": []}]
        return obs, info

    def step(self, action):
        result = self.env.step(action)
        self.seen[-1]["observations"].append(result[0]), self.seen[-1]["actions"].append(action)
        return result


class Camera(gym.Env):
    observation_space = spaces.Dict(
        {"image": spaces.Box(0, 255, (36, 40, 3), np.uint8), "mode": spaces.Discrete(3)}
    )
    action_space = TORQUE

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, _action):
        return self.observation_space.sample(), 1.0, False, False, {}


def test_episodes_are_in_the_envs_units_both_ways():
    env = Recorded(gym.wrappers.TimeLimit(Camera(), 4))
    settings = {"buffer_size": 50, "replay_buffer_class": PartitionedReplayBuffer}
    buffer = SAC("MultiInputPolicy", env, **settings).learn(8).replay_buffer
    episodes = pickle.loads(pickle.dumps(buffer)).episodes()
    for ours, seen in zip(episodes, env.seen[:2], strict=True):
        for key, values in ours["observations"].items():
            assert_same(values, np.stack([each[key] for each in seen["observations"]]))
        np.testing.assert_allclose(ours["actions"], seen["actions"], atol=1e-6)
        assert ours["truncations"].tolist() == [False] * 3 + [True] and not ours["terminations"].any()
    kwargs = {"demonstrations": episodes}
    shown = SAC("MultiInputPolicy", env, replay_buffer_kwargs=kwargs, **settings).replay_buffer
    rows = shown.transitions("demonstrations")
    assert_same(rows.observations["image"], buffer.observations["image"][:8, 0])
    np.testing.assert_allclose(rows.actions, buffer.actions[:8, 0], atol=1e-6)


def test_a_rule_sees_images_in_the_envs_layout_without_a_model():
    model = SAC("MultiInputPolicy", Camera(), buffer_size=9, replay_buffer_class=PartitionedReplayBuffer)
    source = model.learn(3).replay_buffer
    rule = {"rule": lambda t: t.obs["image"].shape == (36, 40, 3), "quotas": {True: 1, False: 1}}
    for data in (source, source.episodes()):
        buffer = PartitionedReplayBuffer(9, source.observation_space, TORQUE, **rule)
        buffer.extend(data)
        assert buffer.stats()[True]["stored"] == 3


def test_only_images_are_transposed():
    buffer = PartitionedReplayBuffer(9, spaces.Box(0, 1, (2, 3, 4)), ACTIONS)
    with pytest.raises(ValueError, match="have shape"):
        buffer.extend(episode(0, 1) | {"observations": np.zeros((2, 3, 4, 2))})


@pytest.mark.parametrize("way", ["loaded", "assigned"])
def test_actions_are_converted_between_a_gymnasium_loop_and_a_model(way, tmp_path):
    ours = {"replay_buffer_class": PartitionedReplayBuffer, "buffer_size": 99, "learning_starts": 99}
    window = {"rule": "uniform", "n_steps": 2, "gamma": 0.99}
    model = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_kwargs=window, **ours)
    buffer = PartitionedReplayBuffer(99, model.observation_space, model.action_space, **window)
    for step, torque in enumerate([2, -1, 0.5]):
        buffer.add([[step] * 3], [[step + 1] * 3], [[torque]], [0], [False], {})
    if way == "loaded":
        (tmp_path / "saved.pkl").write_bytes(pickle.dumps(buffer))
        model.load_replay_buffer(tmp_path / "saved.pkl")
        assert model.replay_buffer.transitions("all").actions.ravel().tolist() == [1, -0.5]
    else:
        model.replay_buffer = buffer
    buffer = model.learn(3).replay_buffer
    scaled = buffer.transitions("all").actions.ravel()
    assert scaled[:3].tolist() == [1, -0.5, 0.25]
    buffer.add([[7] * 3], [[8] * 3], [[2]], [0], [True], {})
    buffer.add([[9] * 3], [[10] * 3], [[2]], [0], [True], [{}])
    actions = buffer.transitions("all").actions.ravel()
    np.testing.assert_allclose(actions[[0, 1, 2, 3, 4, 6, 7]], [*2 * scaled, 2, 2], atol=1e-6)


def test_whole_number_box_actions_are_never_scaled():
    shown = episode(0, 2) | {"actions": np.array([[3], [9]])}
    buffer = PartitionedReplayBuffer(9, COUNTER, spaces.Box(0, 9, (1,), np.int64), demonstrations=[shown])
    assert_same(buffer.episodes(), [shown])


def test_a_gymnasium_loop_gets_the_demonstrations_actions_as_the_env_takes_them():
    shown = episode(0, 3) | {"actions": [[-1.0], [0], [3]]}
    buffer = PartitionedReplayBuffer(9, COUNTER, TORQUE, "cpu", demonstrations=[shown])
    assert buffer.transitions("demonstrations").actions.ravel().tolist() == [-1, -0.5, 1]
    buffer.add([[9]], [[10]], [[2]], [0], [False], {}, truncations=[False])
    assert buffer.transitions("demonstrations").actions.ravel().tolist() == [-1, 0, 3]
    assert [each["actions"].ravel().tolist() for each in buffer.episodes()] == [[-1, 0, 3], [2]]


def shown_share(buffer):
    return np.mean(buffer.draw(40, batches=20).partitions == buffer.labels.index("demonstrations"))


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"rule": "signs", "bias_correction": 1, "capacities": [1, 2]},
        {"rule": lambda t: t.action == 0, "quotas": {True: 1, False: 1}, "n_steps": 3, "gamma": 0.5},
        {"cls": PrioritizedReplayBuffer},
    ],
)
def test_demonstrations_keep_their_share_and_are_never_evicted(keywords):
    shown = [episode(-50, 2), episode(-9, 1, "truncations")]
    buffer = make(60, n_envs=3, demonstrations=shown, **keywords)
    assert shown_share(buffer) == 1 and buffer.size() == 0
    play(buffer, 0, 100)
    assert shown_share(buffer) == buffer.quotas["demonstrations"] == 0.5
    batch = buffer.draw(40)
    assert set(steps(batch)[20:]) == {-50, -49, -9} and (batch.weights[20:] == 1).all()
    assert sum(row["stored"] for row in buffer.stats().values()) == 63 and np.min(buffer.rewards) >= 0
    for share in (0.25, 1, 0):
        buffer.set_quotas({"demonstrations": share})
        play(buffer, 1, 100)
        buffer = pickle.loads(pickle.dumps(buffer))
        assert shown_share(buffer) == share and sum(buffer.quotas.values()) == pytest.approx(1)
    assert_same(buffer.episodes()[:2], shown)
    assert_references_add_up(buffer)
    buffer.reset()
    assert_same(buffer.episodes(), shown)


def test_quotas_may_name_the_demonstrations_the_rest_or_both():
    buffer = labelled(9, {"a": 1, "demonstrations": 1, "b": 2}, demonstrations=[episode(0, 2)])
    assert buffer.quotas == pytest.approx({"a": 0.25, "b": 0.5, "demonstrations": 0.25})
    buffer.set_quotas({"a": 2, "b": 1})
    assert buffer.quotas == pytest.approx({"a": 0.5, "b": 0.25, "demonstrations": 0.25})
    buffer.set_quotas([1, 0, 3])
    assert buffer.quotas == pytest.approx({"a": 0.25, "b": 0, "demonstrations": 0.75})
    with pytest.raises(ValueError, match="given alone"):
        buffer.set_quotas({"demonstrations": 2})
    assert make(quotas={"demonstrations": 0.2}, demonstrations=[episode(0, 2)]).quotas[0] == 0.4


def test_demonstrations_get_priorities_of_their_own():
    buffer = fill(make(cls=PrioritizedReplayBuffer, alpha=1, demonstrations=[episode(-9, 2)]), range(9))
    buffer.update_priorities(buffer.transitions("demonstrations").handles, [1, 300])
    assert steps(buffer.draw(100)).count(-8) in (49, 50)


def test_merging_keeps_each_demonstration_once():
    first, second = (make(demonstrations=[episode(0, 2), episode(start, 3)]) for start in (10, 20))
    first.extend(fill(second, range(1)))
    assert steps(first.transitions("demonstrations")) == [0, 1, 10, 11, 12, 20, 21, 22]
    plain = make()
    plain.extend(first)
    assert plain.size() == 9


def test_merging_knows_a_demonstration_whose_actions_were_rounded():
    both = COUNTER, spaces.Box(-0.3, 1.7, (1,), np.float32)
    shown = episode(0, 50) | {"actions": np.random.default_rng(0).random((50, 1))}
    first = PartitionedReplayBuffer(9, *both, demonstrations=[shown])
    second = PartitionedReplayBuffer(9, *both, demonstrations=[shown, shown | {"actions": np.zeros((50, 1))}])
    second.add([[9]], [[10]], [[1]], [0], [False], {})
    first.extend(second)
    assert first.stats()["demonstrations"]["stored"] == 100


def test_the_end_of_a_piece_never_becomes_a_termination():
    source = make()
    add(source, 0, timeout=True), add(source, 5)
    buffer = make(demonstrations=source, handle_timeout_termination=False)
    assert buffer.transitions("demonstrations").dones.ravel().tolist() == [1, 0]


def test_demonstrations_come_from_saved_buffers_ours_or_sb3s(tmp_path):
    for buffer in (make(100, n_envs=2), ReplayBuffer(100, COUNTER, ACTIONS, "cpu", n_envs=2)):
        played = play(buffer, 0, 20)
        (tmp_path / "saved.pkl").write_bytes(pickle.dumps(buffer))
        for source in (buffer, tmp_path / "saved.pkl", str(tmp_path / "saved")):
            assert_same(by_start(make(demonstrations=source).episodes()), by_start(played))
    for source in (tmp_path / "typo.pkl", "CartPole-v1.pkl", tmp_path):
        with pytest.raises(FileNotFoundError, match=r"There is no file.*Give a list"):
            make(demonstrations=source)
    np.savez(tmp_path / "arrays.npz", rewards=[1])
    with pytest.raises(ValueError, match=r"arrays\.npz is no saved buffer"):
        make(demonstrations=tmp_path / "arrays.npz")
    with pytest.raises(ValueError, match="no episode"):
        make(demonstrations=[])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_episodes_go_to_minari_and_come_back(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    settings = {"replay_buffer_class": PartitionedReplayBuffer, "learning_starts": 999}
    episodes = (
        DQN("MlpPolicy", make_vec_env("CartPole-v1", 2), **settings).learn(100).replay_buffer.episodes()
    )
    buffers = [minari.data_collector.EpisodeBuffer(**each) for each in episodes]
    dataset = minari.create_dataset_from_buffers("cartpole/random-v0", buffers, env="CartPole-v1")
    for source in (dataset, "cartpole/random-v0", tmp_path / "cartpole/random-v0"):
        model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"demonstrations": source}, **settings)
        model.save(tmp_path / "model")
        assert_same(DQN.load(tmp_path / "model").replay_buffer.episodes(), episodes)
    with pytest.raises(FileNotFoundError, match="minari download cartpole/expert-v0"):
        make(demonstrations="cartpole/expert-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rule_reads_the_text_in_a_minari_datasets_infos(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    infos = {"hit": {"what": ["reset", "air", "wall", "air"]}}
    buffers = [minari.data_collector.EpisodeBuffer(**episode(0, 3), infos=infos)]
    minari.create_dataset_from_buffers("bumps-v0", buffers, observation_space=COUNTER, action_space=ACTIONS)
    buffer = make(rule=lambda t: t.info["hit"]["what"] == "wall", quotas={True: 1, False: 1})
    buffer.extend("bumps-v0")
    assert steps(buffer.transitions(True)) == [1]


def test_a_model_plays_without_its_demonstrations_but_does_not_train(tmp_path):
    settings, path = {"replay_buffer_class": PartitionedReplayBuffer}, tmp_path / "shown.pkl"
    DQN("MlpPolicy", "CartPole-v1", **settings).learn(20).save_replay_buffer(path)
    DQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"demonstrations": path}, **settings).save(
        tmp_path / "model"
    )
    moved = path.rename(tmp_path / "moved.pkl")
    model = DQN.load(tmp_path / "model", gym.make("CartPole-v1"))
    assert model.predict(np.zeros(4))[0] in (0, 1)
    with pytest.raises(FileNotFoundError, match=r"shown\.pkl"):
        model.learn(5)
    copied = pickle.loads(pickle.dumps(model.replay_buffer))
    with pytest.raises(FileNotFoundError, match=r"shown\.pkl"):
        copied.extend(moved)
    moved.rename(path)
    copied.extend(path)
    assert shown_share(copied) == 0.5 and copied.stats()["demonstrations"]["stored"] == 20
    assert model.learn(5).replay_buffer.stats()["demonstrations"]["stored"] == 20


@pytest.mark.parametrize("window", [{}, {"n_steps": 3}, {"sequence_length": 2, "burn_in": 1}])
@pytest.mark.parametrize("n_envs", [2, 5])
def test_a_larger_buffer_keeps_labels_priorities_and_statistics(window, n_envs):
    buffer = make(40, n_envs=2, gamma=0.5, demonstrations=[episode(-9, 3)], **window)
    play(buffer, 0, 73), buffer.close_windows()
    rows = buffer.draw_sequences(9) if buffer.sequence_length else buffer.draw(9)
    buffer.update_priorities(rows.handles, np.arange(9))
    before = snapshot(buffer, without=["capacity"])
    buffer._rebuild(buffer_size=100, n_envs=n_envs)
    assert_same(snapshot(buffer, without=["capacity"]), before)
    play(buffer, 1, 90)
    assert (
        buffer.size() * n_envs == 100 and max(row["age"] for row in list(buffer.stats().values())[:2]) < 100
    )
    assert_references_add_up(buffer)


def test_a_smaller_buffer_evicts_as_adding_would():
    for keywords, kept in [({}, range(40, 50)), ({"rule": "outcome"}, [3, *range(41, 50)])]:
        buffer = make(30 if not keywords else 100, **keywords)
        for step in range(50):
            add(buffer, step, done=step == 3)
        buffer._rebuild(buffer_size=10)
        assert sorted(np.array(buffer.observations).ravel()) == list(kept)
        assert_references_add_up(buffer)
