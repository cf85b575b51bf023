"""Code written for SB3's buffers, run on ours."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.streams import add, assert_same, fill, labelled, make, snapshot
from tests.buffers.test_against_sb3 import ACTIONS, DISCRETE, OBSERVATIONS, VECTOR, noise_env, pair, play
from tests.buffers.test_stock_algorithms import all_priorities, build

NAMES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def arrays(buffer):
    return [copy.deepcopy(getattr(buffer, name)) for name in NAMES], buffer.pos, buffer.full, buffer.size()


def filled_pair(steps=30, **keywords):
    env = noise_env(VECTOR, ACTIONS["box"], n_envs=2)
    play(env, buffers := pair(env, 24, **keywords), steps)
    return buffers


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(space, DISCRETE) for space in OBSERVATIONS.values()] + [(VECTOR, space) for space in ACTIONS.values()],
)
def test_the_arrays_and_samples_are_sb3s_before_and_after_wrapping(observation_space, action_space, n_envs):
    env = noise_env(observation_space, action_space, n_envs)
    ours, theirs = pair(env, 50)
    assert_same(arrays(ours), arrays(theirs))
    for steps in (7, 60, 9):
        play(env, [ours, theirs], steps)
        assert_same(arrays(ours), arrays(theirs))
        samples = []
        for buffer in (ours, theirs):
            np.random.seed(steps)
            samples.append(buffer._get_samples(np.array([6, 0, 3, 3])))
        assert type(samples[0]) is type(samples[1])
        assert_same(*samples)
    ours.reset()
    theirs = pair(env, 50)[1]
    play(env, [ours, theirs], 5)
    assert_same(arrays(ours), arrays(theirs))


def test_any_number_of_partitions_reads_as_sb3s_until_a_row_is_evicted():
    env = noise_env(VECTOR, n_envs=3)
    ours, theirs = PartitionedReplayBuffer(2400, VECTOR, DISCRETE, n_envs=3), pair(env, 2400)[1]
    play(env, [ours, theirs], 800)
    assert_same(arrays(ours), arrays(theirs))
    assert_same(ours.observations[[799, 300, 5, 520]], theirs.observations[[799, 300, 5, 520]])


@pytest.mark.parametrize("capacities", [None, [1, 1, 1]])
def test_what_eviction_leaves_is_in_time_order_and_ends_before_pos(capacities):
    labels = np.random.default_rng(0).choice(3, 2500, p=[0.05, 0.15, 0.8])
    buffer = fill(labelled(900, [1, 1, 1], capacities=capacities), labels)
    kept = np.sort(np.concatenate([buffer.transitions(label).observations[:, 0] for label in range(3)]))
    rows = np.arange(buffer.pos - buffer.size(), buffer.pos)
    assert buffer.full == (capacities is None)
    assert_same(buffer.observations[rows, 0, 0], kept)
    assert [buffer.observations[row].item() for row in rows[::37]] == kept[::37].tolist()


def test_n_step_rows_are_those_of_sb3s_n_step_buffer():
    env = noise_env(VECTOR)
    ours, theirs = pair(env, 20, NStepReplayBuffer, n_steps=3, gamma=0.5)
    play(env, [ours, theirs], 15)
    rows = np.arange(ours.pos)
    expected = theirs._get_samples(rows)
    np.testing.assert_allclose(ours.rewards[rows], expected.rewards, atol=1e-6)
    assert_same(ours.next_observations[rows, 0], expected.next_observations)
    assert_same(ours._get_samples(rows).discounts, expected.discounts)


MASK = np.arange(24).reshape(12, 2) % 5 == 0
INDICES = [
    *(
        3,
        -1,
        np.int64(2),
        (3, 1),
        (3, 1, 0),
        slice(None),
        slice(9, 2, -3),
        slice(5, 5),
        (slice(4), 0),
        ...,
        (),
    ),
    *((..., 1), None, [], [4, 4, -2], ([1, 7], [1, 0]), ([[1], [2]], [0, 1]), ([5, 2], slice(None), [0, 1])),
    *(MASK, MASK[:, 0], (MASK, 1), (2, slice(None), [0, 1])),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_any_index_reads_and_writes_as_in_numpy(index):
    ours, theirs = filled_pair()
    assert_same(np.array(ours.actions[index]), np.array(theirs.actions[index]))
    for buffer in (ours, theirs):
        buffer.actions[index] += 1
    assert_same(arrays(ours), arrays(theirs))


@pytest.mark.parametrize("index", [12, -13, [0, 12], 1.5, (0, 2), np.ones(3, bool)], ids=str)
def test_a_wrong_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        filled_pair()[0].rewards[index]


@pytest.mark.parametrize(
    "use",
    [
        lambda b: (b.observations.shape, b.observations.nbytes, len(b.dones), str(b.actions.dtype)),
        lambda b: (b.rewards.max(), b.observations.mean(axis=0), b.rewards.reshape(-1).tolist()),
        lambda b: (b.dones * (1 - b.timeouts), -b.rewards, b.actions <= 0.5, np.abs(b.rewards)),
        lambda b: (np.concatenate([b.observations, b.next_observations]), np.where(b.dones)),
        lambda b: (b.to_torch(b.observations[:5]), np.array(b.swap_and_flatten(b.rewards))),
        lambda b: (np.array(list(b.rewards)), pickle.loads(pickle.dumps(b.rewards))),
    ],
)
def test_the_arrays_compute_as_arrays(use):
    assert_same(*map(use, filled_pair()))


def test_indexing_a_row_copies_that_row_alone():
    frames = spaces.Box(0, 255, (64, 64), np.uint8)
    play(noise_env(frames), [buffer := PartitionedReplayBuffer(10**7, frames, DISCRETE)], 500)
    buffer.observations[0]  # Compiles.
    tracemalloc.start()
    try:
        assert buffer.observations[400].shape == (1, 64, 64)
        assert buffer.observations.nbytes == 10**7 * 64 * 64
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "write",
    [
        "b.rewards[3] = 0",
        "b.rewards[b.pos - 1][1] += 5",
        "b.rewards *= 2",
        "b.rewards = np.ones((12, 2), np.float32)",
        "b.rewards[b.dones == 1] = -9",
        "part = b.rewards[2:5]; part -= 1; part[0] = part[1]",
        "np.clip(b.rewards, -0.1, 0.1, out=b.rewards)",
        "b.dones[4] = 1",
        "b.timeouts[:] = 0",
        "b.dones[:6] = b.timeouts[:6] = 0",
        "b.dones[7] = b.timeouts[7] = True",
        "b.pos, b.full = b.pos, True",
        "mine = b.rewards[[1, 2]]; mine[0] = 7; mine = b.rewards[1:3].copy(); mine[0] = 7",
    ],
)
def test_a_write_does_what_it_does_in_sb3(write):
    samples = []
    for buffer in (buffers := filled_pair()):
        exec(write, {"b": buffer, "np": np})
        np.random.seed(0)
        samples.append(buffer._get_samples(np.arange(12).repeat(9)))
    assert_same(*map(arrays, buffers))
    assert_same(*samples)


@pytest.mark.parametrize(
    ("write", "keywords", "message"),
    [
        ("b.observations[0] = 0", {}, r"share them.*add\(\)"),
        ("b.next_observations[0, 0] += 1", {}, r"share them.*add\(\)"),
        ("b.observations = np.zeros((9, 1, 1))", {}, "share them"),
        ("b.pos = 0", {}, r"reset\(\)"),
        ("b.full = True", {}, r"add\(\) or extend\(\)"),
        ("b.rewards[:] = 1", {}, "holds nothing yet"),
        ("b.rewards[0] = np.nan", {}, "finite"),
        ("b.dones[0] = 0.5", {}, "0 or 1"),
        ("b.rewards[:2][0][0] = 1", {}, "in one step"),
        ("b.rewards.fill(1)", {}, "read-only"),
        ("np.asarray(b.rewards)[0] = 1", {}, "read-only"),
        ("b.timeouts[0] = 1", {"handle_timeout_termination": False}, "handle_timeout_termination"),
        ("b.dones[0] = 1", {"n_steps": 2, "gamma": 1}, r"close_windows\(\)"),
    ],
)
def test_a_write_that_cannot_take_effect_is_refused(write, keywords, message):
    buffer = fill(make(9, **keywords), range(4))
    before = snapshot(buffer)
    with pytest.raises(ValueError, match=message):
        exec(write, {"b": buffer, "np": np})
    assert_same(snapshot(buffer), before)


@pytest.mark.parametrize("name", ["float16", "dict"])
def test_calling_a_new_buffer_full_gives_sb3s_rows_of_zeros(name):
    env = noise_env(OBSERVATIONS[name], n_envs=2)
    for buffer in (buffers := pair(env, 10)):
        buffer.full = True
    play(env, buffers, 2)
    assert_same(*map(arrays, buffers))


@pytest.mark.parametrize("normalizes", [False, True])
def test_overrides_of_sb3s_helpers_are_called(normalizes):
    class Helpers:
        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy).double()

        def _normalize_obs(self, obs, env=None):
            return ReplayBuffer._normalize_obs(obs, env)[:, :2]

        def _normalize_reward(self, reward, env=None):
            return np.sign(reward[:, [0]])

    env = VecNormalize(noise_env(VECTOR))
    buffers = [
        type("Own", (Helpers, cls), {})(9, VECTOR, DISCRETE)
        for cls in (PartitionedReplayBuffer, ReplayBuffer)
    ]
    play(env, buffers, 9)
    assert_same(*(buffer._get_samples(np.arange(9), env if normalizes else None) for buffer in buffers))
    assert set(buffers[0].sample(32).rewards.flatten().tolist()) == {-1, 1}


def test_rows_that_do_not_exist_are_refused():
    with pytest.raises(IndexError, match="holds nothing"):
        fill(make(9), range(4))._get_samples(np.array([4]))
    with pytest.raises(AttributeError, match=r"transitions\(\)"):
        _ = make(sequence_length=2, gamma=1).rewards
    with pytest.raises(ValueError, match="share them"):
        PartitionedReplayBuffer(4, OBSERVATIONS["dict"], DISCRETE).observations["vector"] = 1


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_second_learn_under_optimize_memory_usage_feigns_no_termination(n_steps):
    options = {"optimize_memory_usage": True}
    model = build(DQN, "MountainCar-v0", options=options, n_steps=n_steps, gamma=0.99).learn(8).learn(8)
    assert not model.replay_buffer.dones.any()


def test_extend_takes_sb3s_form():
    source = filled_pair(steps=9)[1]
    infos = [[{"TimeLimit.truncated": flag[None]} for flag in row] for row in source.timeouts]
    ours, _ = filled_pair(steps=0)
    ours.extend(*(getattr(source, name)[:9] for name in NAMES[:-1]), infos[:9])
    assert_same(arrays(ours), arrays(source))


class Doubles(PartitionedReplayBuffer):
    def _get_samples(self, batch_inds, *, env):
        self.seen = batch_inds
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=2 * samples.rewards)


@pytest.mark.parametrize("keywords", [{}, {"alpha": 0.6, "n_steps": 3, "gamma": 0.9}])
def test_an_overriding_get_samples_is_given_the_rows_that_were_drawn(keywords):
    env = VecNormalize(noise_env(VECTOR, n_envs=3), norm_obs=False)
    plain, own = (
        cls(600, VECTOR, DISCRETE, "cpu", 3, **keywords) for cls in (PartitionedReplayBuffer, Doubles)
    )
    own._engine.carry_on_from(plain._engine)
    for steps in (1, 300):
        play(env, [plain, own], steps)
        expected, samples = plain.sample(32, env), own.sample(32, env)
        assert_same(samples, expected._replace(rewards=2 * expected.rewards))
    matches = own.observations[own.seen] == samples.observations.numpy()[:, None]
    assert matches.all(axis=2).any(axis=1).all()


class ReadsTheArrays(PartitionedReplayBuffer):
    _get_samples = ReplayBuffer._get_samples


@pytest.mark.parametrize("cls", [Doubles, ReadsTheArrays])
def test_priorities_move_through_an_overriding_get_samples(cls):
    assert len(set(all_priorities(build(DQN, buffer=cls, alpha=0.6).learn(60)))) > 10


def test_a_get_samples_that_reads_the_arrays_keeps_the_quotas_or_is_refused():
    buffer = fill(labelled(40, [1, 3], cls=ReadsTheArrays), [step % 9 == 0 for step in range(200)])
    assert (buffer.sample(8).observations % 9 == 0).sum() == 6
    buffer = fill(make(9, ReadsTheArrays, rule="uniform", n_steps=2, gamma=1), range(4))
    with pytest.raises(RuntimeError, match=r"super\(\)"):
        buffer.sample(2)

    class ReadsDicts(PartitionedReplayBuffer):
        _get_samples = DictReplayBuffer._get_samples

    space = OBSERVATIONS["dict"]
    uniform, split = (ReadsDicts(20, space, DISCRETE, n_envs=2, rule=rule) for rule in ("uniform", "outcome"))
    play(noise_env(space, n_envs=2), [uniform, split], 5)
    assert uniform.sample(4).observations["image"].shape == (4, 3, 5, 7)
    with pytest.raises(RuntimeError, match="picks rows or envs"):
        split.sample(4)


def test_the_default_buffer_does_without_priorities_under_a_get_samples_that_picks_envs():
    model = build(DQN, make_vec_env("CartPole-v1", 2), ReadsTheArrays).learn(80)
    assert model._n_updates > 0 and not model.replay_buffer.stats()[0]["prioritized"]


def test_a_get_samples_that_returns_other_rows_gets_no_priorities_of_the_drawn_ones():
    class Reverses(PrioritizedReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(batch_inds[::-1], env)

    with pytest.raises(RuntimeError, match="picks rows"):
        build(DQN, buffer=Reverses).learn(40)


def test_a_get_samples_replaced_on_the_instance_is_called():
    add(buffer := make(rule="uniform"), 0)
    buffer._get_samples = lambda batch_inds, env: ReplayBuffer._get_samples(buffer, batch_inds)._replace(
        dones=7
    )
    assert buffer.sample(2).dones == 7


@pytest.mark.parametrize(
    "neutral",
    [
        {"alpha": 0},
        {"beta": 0},
        {"priority_offset": 0},
        {"recency": 0},
        {"bias_correction": 0},
        {"n_steps": 1},
        {"gamma": 0},
        {"quotas": [0, 1]},
    ],
    ids=str,
)
@pytest.mark.parametrize("sequences", [{}, {"sequence_length": 1, "burn_in": 0, "state_size": 0}])
def test_a_program_runs_on_when_a_setting_is_swept_to_its_neutral_value(neutral, sequences):
    settings = {"quotas": [1, 1], "alpha": 0.5, "bias_correction": 0.5, "n_steps": 3, "gamma": 0.9}
    buffer = fill(labelled(9, **settings | sequences | neutral), [0, 1] * 4)
    buffer.set_progress(0.5)
    batch = buffer.draw_sequences(4) if sequences else buffer.draw(4)
    buffer.update_priorities(batch.handles, (batch.rewards * batch.discounts + 3).flatten())
    assert (buffer.priorities(1) != 1).any() == (neutral != {"alpha": 0})
    assert make(cls=PrioritizedReplayBuffer, alpha=0).update_priorities([], []) is None
