"""Shared and compressed frames: always the bytes that were added, and few of them."""

import copy
import itertools
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import lz4.block
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_mrm import PartitionedReplayBuffer
from sb3_mrm.buffers.storage.base import STEP_IDS
from sb3_mrm.buffers.storage.compression import KEY, decompress
from sb3_mrm.buffers.storage.plain import PlainStorage
from sb3_mrm.buffers.storage.pool import ObservationPool, acquire, release
from sb3_mrm.jit import entry_kernel
from tests.buffers import test_state_machine
from tests.buffers.pictures import (
    FRAME_BYTES,
    SIDE,
    assert_frames_add_up,
    assert_holds,
    in_miniature,
    noise,
    play,
    scene,
    stacked,
)
from tests.buffers.streams import ACTIONS, COUNTER, assert_references_add_up, assert_same, snapshot

# A stack's shape, its dtype, and the axis along which it is stacked.
LAYOUTS = [
    ((3, 8, 8), np.uint8, 0),
    ((4, 16, 13), np.uint8, 0),
    ((8, 8, 4), np.uint8, 2),
    ((8, 8, 12), np.uint8, 2),
    ((6, 6, 3), np.float32, 2),
    ((3, 6, 6, 3), np.uint8, 0),
    ((8, 24), np.int16, 1),
]
MOVES = ["shift"] * 6 + ["stand still", "false stack", "zero padded", "repeated", "jump"]


@given(
    layout=st.sampled_from(LAYOUTS),
    compression=st.sampled_from(["auto", "auto", "none"]),
    on_disk=st.booleans(),
    phases=st.lists(st.tuples(st.sampled_from(["noise", "flat", "sprite"]), st.integers(1, 40)), max_size=5),
    seed=st.integers(0, 2**32),
)
@settings(max_examples=40, deadline=None)
def test_a_pool_against_a_dict_of_rows(layout, compression, on_disk, phases, seed):
    (shape, dtype, axis), random = layout, np.random.default_rng(seed)
    depth = 3 if shape[axis] in (3, 24) else 4
    frame_shape = (*shape[:axis], shape[axis] // depth, *shape[axis + 1 :])
    background = random.integers(0, 100, frame_shape).astype(dtype)
    space = spaces.Dict({"a": COUNTER, "image": spaces.Box(0, 255, shape, dtype), "z": COUNTER})

    def new_frame(look):
        frame = random.integers(0, 255, frame_shape).astype(dtype) if look == "noise" else background.copy()
        frame.flat[: frame.size if look == "flat" else 2] = random.integers(3)
        return frame

    def moved(frames, look):
        move, frame = random.choice(MOVES), new_frame(look)
        if move == "false stack":  # All but one byte of an earlier frame.
            frames = [each.copy() for each in frames]
            frames[1].flat[random.integers(frame.size)] += 1
        return {
            "stand still": frames,
            "zero padded": [frame * 0] * (depth - 1) + [frame],
            "repeated": [frame] * depth,
            "jump": [new_frame(look) for _ in frames],
        }.get(move, [*frames[1:], frame])

    def row_of(frames):
        parts = np.float32([random.integers(9) == 0]), np.concatenate(frames, axis), np.float32([7])
        return np.concatenate([part.ravel().view(np.uint8) for part in parts])

    with in_miniature(), tempfile.TemporaryDirectory() as folder:
        build = lambda: ObservationPool(space, 20, compression, folder if on_disk else None)  # noqa: E731
        pool, held = build(), {}
        streams = [[-1, [new_frame("sprite")] * depth] for _ in range(2)]
        for look in (look for look, steps in phases for _ in range(steps)):
            chosen = streams[random.integers(2) :]
            pool.make_room(2 * len(chosen))
            new_ids = [(acquire.py_func(pool.arrays), acquire.py_func(pool.arrays)) for _ in chosen]
            ids = np.array([(s[0], *pair, False) for s, pair in zip(chosen, new_ids, strict=True)], STEP_IDS)
            for _attempt in range(random.choice([1, 1, 1, 3])):  # A step that fails is written over.
                before = [moved(frames, look) if random.random() < 0.1 else frames for _, frames in chosen]
                after = [moved(frames, look) for frames in before]
                obs, next_obs = (np.stack(list(map(row_of, each))) for each in (before, after))
                pool.storage.write(ids, obs, next_obs)
            for env, (previous, obs_id, next_obs_id, repeats) in enumerate(ids.tolist()):
                assert repeats == (previous >= 0 and (held[previous] == obs[env]).all())
                held[obs_id], held[next_obs_id], chosen[env][:] = (
                    obs[env],
                    next_obs[env],
                    (next_obs_id, after[env]),
                )
                if repeats:
                    del held[obs_id]
                    release.py_func(pool.arrays, obs_id)
            spare = [row_id for row_id in held if row_id not in (streams[0][0], streams[1][0])]
            for row_id in random.permutation(spare)[: len(spare) // random.choice([20, 20, 20, 2])]:
                del held[row_id]
                release.py_func(pool.arrays, row_id)
            if random.random() < 0.03:
                state, pool = pickle.loads(pickle.dumps(pool.state(), 5)), build()
                pool.restore(state, np.array(list(held), np.int32))

            wanted = np.array(list(held) * 2, np.int32)
            expected, offset = np.stack([held[row_id] for row_id in wanted]), int(random.choice([0, 4, 9]))
            size = pool.row_bytes - offset - int(random.choice([0, 4]))
            assert (pool.read(wanted, len(wanted), offset, size) == expected[:, offset : offset + size]).all()
        assert_frames_add_up(pool.storage)


class PicturesAgainstLists(test_state_machine.BufferAgainstLists):
    """Observation ``n`` also holds the frames ``n`` to ``n + 3``, every third of which is noise."""

    FRAMES = np.random.default_rng(0).integers(0, 256, (999, 8, 8), np.uint8)
    FRAMES[np.arange(999) % 3 > 0, 1:] = 9
    SPACE = spaces.Dict({"counter": COUNTER, "pixels": spaces.Box(0, 255, (8, 8, 4), np.uint8)})
    on_disk = itertools.cycle([False, True])

    def __init__(self):
        super().__init__()
        folder = tempfile.gettempdir() if next(self.on_disk) else None

        def build(size, _space, *others, **keywords):
            return PartitionedReplayBuffer(size, self.SPACE, *others, **keywords, storage_dir=folder)

        self.swap = mock.patch.object(test_state_machine, "PartitionedReplayBuffer", build)
        self.swap.start()
        self.miniature = in_miniature()
        self.miniature.__enter__()

    def teardown(self):
        self.swap.stop()
        self.miniature.__exit__(None, None, None)
        super().teardown()

    def pixels(self, numbers):
        return np.moveaxis(self.FRAMES[(numbers[..., None] + np.arange(4)) % 999], -3, -1)

    def encode(self, numbers):
        return {"counter": np.float32(numbers)[:, None], "pixels": self.pixels(np.array(numbers))}

    def decode(self, observations):
        numbers = np.asarray(observations["counter"])[..., 0].astype(int)
        assert (np.asarray(observations["pixels"]) == self.pixels(numbers)).all()
        return numbers


TestPicturesAgainstLists = PicturesAgainstLists.TestCase
TestPicturesAgainstLists.settings = settings(max_examples=20, stateful_step_count=20, deadline=None)


@entry_kernel
def decode(block, out, keys):
    return decompress(np.intp(block.ctypes.data), len(block), np.intp(out.ctypes.data), len(out), keys[0])


PIECES = st.tuples(st.binary(min_size=1, max_size=40), st.sampled_from([1, 1, 2, 9, 300]))


@given(st.lists(PIECES, min_size=1, max_size=9), st.randoms(use_true_random=False), st.integers(0, 12))
@settings(max_examples=200, deadline=None)
def test_decoding_undoes_lz4_and_stays_in_bounds_on_any_block(pieces, random, level):
    frame, key = (b"".join(part * count for part, count in random.choices(pieces, k=9)) for _ in range(2))
    key = np.frombuffer(key[-60_000 : random.choice([0, None, None])], np.uint8)
    keys = np.array([(key.ctypes.data, len(key), 0, 0)], KEY)
    block = lz4.block.compress(frame, "high_compression", compression=level, store_size=False, dict=key)
    block, padded = np.frombuffer(block, np.uint8).copy(), np.full(len(frame) + 128, 77, np.uint8)
    assert decode(block, padded[64:-64], keys) and padded[64:-64].tobytes() == frame
    assert not decode(block[:-1], padded[64:-64], keys) and not decode(block, padded[64:-65], keys)
    block[random.randrange(len(block))] = random.randrange(256)
    decode(block, padded[64:-64], keys)
    assert (padded[:64] == 77).all() and (padded[-64:] == 77).all()


class Static(gym.Env):
    """Noise, which only sharing can make smaller. Episodes last 50 steps."""

    action_space = ACTIONS

    def __init__(self, shape, is_dict=False):
        self.frames, self.is_dict = spaces.Box(0, 255, shape, np.uint8), is_dict
        self.observation_space = spaces.Dict(pixels=self.frames, speed=COUNTER) if is_dict else self.frames

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        frame = self.np_random.integers(0, 256, self.frames.shape, np.uint8)
        obs = {"pixels": frame, "speed": np.float32([self.steps])} if self.is_dict else frame
        return obs, 0.0, self.steps > 50, False, {}


def by_sb3(shape, order=None, is_dict=False):
    return VecFrameStack(DummyVecEnv([lambda: Static(shape, is_dict)] * 2), 4, order)


def by_gymnasium(shape, is_dict=False):
    return DummyVecEnv([lambda: gym.wrappers.FrameStackObservation(Static(shape, is_dict), 4)] * 2)


@pytest.mark.parametrize(
    ("make_env", "channels"),
    [
        (lambda: by_sb3((SIDE, SIDE, 1)), 1),
        (lambda: by_sb3((1, SIDE, SIDE)), 1),
        (lambda: by_sb3((SIDE, SIDE)), 1),
        (lambda: by_sb3((SIDE, SIDE), "first"), 1),
        (lambda: by_sb3((SIDE, SIDE, 3)), 3),
        (lambda: by_sb3((3 * SIDE, 10 * SIDE, 1)), 30),
        (lambda: by_sb3((SIDE, SIDE, 1), is_dict=True), 1),
        (lambda: VecTransposeImage(by_sb3((SIDE, SIDE, 1))), 1),
        (lambda: VecTransposeImage(by_sb3((SIDE, SIDE, 3), is_dict=True)), 3),
        (lambda: by_gymnasium((SIDE, SIDE)), 1),
        (lambda: by_gymnasium((SIDE, SIDE, 3)), 3),
        (lambda: by_gymnasium((SIDE, SIDE), is_dict=True), 1),
    ],
)
def test_each_frame_is_kept_once_however_it_was_stacked(make_env, channels):
    env = make_env()
    env.seed(0)
    obs, is_dict = env.reset(), isinstance(env.observation_space, spaces.Dict)
    ours = stacked(120, env.observation_space, n_envs=2, compression="none")
    theirs = (DictReplayBuffer if is_dict else ReplayBuffer)(120, env.observation_space, ACTIONS, "cpu", 2)
    for _ in range(60):
        new_obs, rewards, dones, infos = env.step(np.zeros(2, int))
        next_obs = new_obs
        if dones.all():
            last = [info["terminal_observation"] for info in infos]
            next_obs = (
                {key: np.stack([each[key] for each in last]) for key in obs} if is_dict else np.stack(last)
            )
        for buffer in (ours, theirs):
            buffer.add(obs, next_obs, np.zeros(2, int), rewards, dones, infos)
        obs = new_obs
    batch = ours.transitions("all")
    for held, expected in ((batch[0], theirs.observations), (batch[2], theirs.next_observations)):
        for key, part in expected.items() if is_dict else [(..., expected)]:
            np.testing.assert_array_equal(held[key], part.reshape(120, *part.shape[2:]))
    frames = 120 + 4 * 2  # Each episode adds its first frame, and one of zeros.
    assert ours._engine.pool.nbytes < frames * (channels * FRAME_BYTES + 150)


def test_frames_are_compressed_where_it_pays_and_stay_so_when_saved():
    def bytes_per_row(frame, **keywords):
        buffer = play(stacked(1000, **keywords), range(1000), frame)
        assert assert_holds(buffer, frame) == list(range(1000))
        assert len(pickle.dumps(buffer)) < 1.1 * buffer._engine.pool.nbytes + 100_000
        return buffer._engine.pool.nbytes / 1000

    assert bytes_per_row(scene) < FRAME_BYTES / 12
    assert FRAME_BYTES < bytes_per_row(scene, compression="none") < 1.03 * FRAME_BYTES
    with mock.patch("lz4.block.compress", wraps=lz4.block.compress) as compress:
        assert bytes_per_row(noise) < 1.03 * FRAME_BYTES
    assert compress.call_count < 100


@pytest.mark.parametrize("shape", [(8,), (10_000,), (10, 10, 10), (7, 7, 3)])
def test_vectors_and_small_grids_are_stored_as_they_are(shape):
    assert type(stacked(9, spaces.Box(0, 1, shape, np.uint8))._engine.pool.storage) is PlainStorage


def test_memory_stays_flat_as_looks_change_and_rare_transitions_outlive_their_neighbours(monkeypatch):
    def frame(number):
        return noise(number) if number < 1000 else scene(number, look=number // 1000)

    monkeypatch.setattr("sb3_mrm.buffers.storage.frames._PAGE_BYTES", (1, 1))
    buffer, sizes = stacked(1000, rule="info:rare", quotas=[19, 1], capacities=[19, 1]), []
    for start in range(0, 14_000, 1000):
        play(buffer, range(start, start + 1000), frame, lambda step: {"rare": int(step % 100 == 0)})
        sizes.append(buffer._engine.pool.nbytes)
    assert assert_holds(buffer, frame)[:3] == [9000, 9100, 9200]
    assert_frames_add_up(buffer._engine.pool.storage)
    assert max(sizes[7:]) < sizes[0] / 3 and max(sizes[11:]) < 1.15 * max(sizes[7:11])


@pytest.mark.parametrize("on_disk", [False, True])
def test_ctrl_c_at_any_line_leaves_the_buffer_whole(on_disk, tmp_path):
    def frame(number):
        return noise(number) if number % 3 == 0 else scene(number)

    def trace(frame, event, _argument):
        nonlocal lines_left
        if not frame.f_code.co_filename.startswith(storage_folder):
            return None
        lines_left -= event == "line"
        if lines_left == 0:
            raise KeyboardInterrupt
        return trace

    storage_folder, earlier_trace = (
        str(Path(sys.modules[PlainStorage.__module__].__file__).parent),
        sys.gettrace(),
    )
    with mock.patch.multiple("sb3_mrm.buffers.storage.frames", _PAGE_BYTES=(1, 1), _TIDY_EVERY=3):
        play(stacked(9), range(2))  # Compiles.
        buffer = stacked(
            30, rule="info:rare", quotas=[1, 1], capacities=[1, 1], storage_dir=tmp_path if on_disk else None
        )
        for step, lines_left in enumerate(list(range(1, 200)) * 4):  # noqa: B007
            arguments = buffer, [step], frame, lambda step: {"rare": int(step % 9 == 0)}
            sys.settrace(trace)
            try:
                play(*arguments)
            except KeyboardInterrupt:
                play(*arguments)
            finally:
                sys.settrace(earlier_trace)
            if step % 10 == 0:
                assert step in assert_holds(buffer, frame)
                assert_frames_add_up(buffer._engine.pool.storage)
    assert_references_add_up(buffer)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_copies_carry_on_alone(protocol):
    original = play(stacked(300), range(400), noise)
    twins = copy.deepcopy(original), pickle.loads(pickle.dumps(original, protocol))
    play(original, range(1000, 1300))
    for twin in twins:
        play(twin, range(400, 600), noise)
        assert assert_holds(twin, noise) == list(range(300, 600))
        assert_frames_add_up(twin._engine.pool.storage)


def test_stacks_that_were_saved_as_plain_rows_come_out_whole_and_small():
    with mock.patch("sb3_mrm.buffers.storage.pool.is_image", lambda _: False):
        saved = pickle.dumps(play(stacked(300), range(700)))
    loaded = pickle.loads(saved)
    assert loaded._engine.pool.nbytes < len(saved) / 20
    assert assert_holds(play(loaded, range(700, 800))) == list(range(500, 800))
    assert_references_add_up(loaded)
    assert_frames_add_up(loaded._engine.pool.storage)


def test_a_loaded_buffer_takes_on_other_storage_settings(tmp_path):
    buffer = play(stacked(300), range(700))
    for compression, folder in [("none", None), ("none", "a"), ("auto", "b"), ("auto", "c"), ("auto", None)]:
        buffer._rebuild(compression=compression, storage_dir=folder and tmp_path / folder)
        storage = buffer._engine.pool.storage
        assert assert_holds(buffer) == list(range(400, 700))
        assert_frames_add_up(storage)
        assert bool(storage.file_bytes) == bool(folder) and (tmp_path / (folder or "")).exists()
        frames = (storage.file_bytes or storage.nbytes(0)) / FRAME_BYTES
        assert 300 < frames < 320 if compression == "none" else frames < 30


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_saved_frames_open_in_every_later_release(kind, tmp_path, monkeypatch):
    """Never regenerate the files. The one on disk names a relative folder."""
    monkeypatch.chdir(tmp_path)
    loaded = pickle.loads((Path(__file__).with_name("format_2") / f"frames_{kind}.pkl").read_bytes())
    assert_same(snapshot(loaded)[0][0][0][:5], snapshot(play(stacked(40), range(60)))[0][0][0][:5])
    assert assert_holds(play(loaded, range(60, 70))) == list(range(30, 70))


@pytest.mark.parametrize(
    "damage",
    [
        lambda pool: pool["rows"][0].fill(10**6),
        lambda pool: pool["frames"][0]["page"].fill(9),
        lambda pool: pool["frames"][0]["offset"].fill(-1),
        lambda pool: pool["frames"][0]["key"].fill(99),
        lambda pool: pool["pages"]["arrays"].clear(),
    ],
)
def test_damaged_frames_never_reach_a_kernel(damage):
    state = play(stacked(9), range(20))._to_state()
    damage(state["engine"]["pool"])
    with pytest.raises(ValueError, match="damaged"):
        object.__new__(PartitionedReplayBuffer)._from_state(state)


def test_pong_under_stock_dqn_takes_a_few_hundred_bytes_a_transition():
    gym.register_envs(pytest.importorskip("ale_py"))
    pytest.importorskip("cv2")
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env

    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    model = DQN("CnnPolicy", env, learning_starts=996, replay_buffer_class=PartitionedReplayBuffer, seed=0)
    assert model.learn(1000).replay_buffer._engine.pool.nbytes < 300 * 1000
