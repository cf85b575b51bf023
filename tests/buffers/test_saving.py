import copy
import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from sb3_mrm.files import DamagedFileError
from tests.buffers.streams import ACTIONS, add, assert_same, fill, make, snapshot

CONTINUE_ELSEWHERE = """
import pickle, sys
from stable_baselines3 import DQN
model = DQN("MlpPolicy", "CartPole-v1", buffer_size=50, device="cpu")
model.load_replay_buffer(sys.argv[1])
batch = model.replay_buffer.draw(32)
model.replay_buffer.add(*[column[:1] for column in (batch[0], batch[2], batch[1], batch[4])], [True], [{}])
sys.stdout.buffer.write(pickle.dumps((batch, model.replay_buffer.stats())))
"""


def test_a_wrapped_buffer_with_a_lambda_rule_carries_on_in_a_new_process(tmp_path):
    keywords = {
        "rule": lambda t: int(t.obs[2] > 0),
        "quotas": [1, 2],
        "alpha": 0.6,
        "n_steps": 2,
        "gamma": 0.99,
    }
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=50,
        replay_buffer_class=PartitionedReplayBuffer,
        replay_buffer_kwargs=keywords,
        seed=0,
    ).learn(180)
    buffer = model.replay_buffer
    buffer.device = "cuda:3"  # As if saved on another machine.
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    buffer.device = "cpu"
    output = subprocess.check_output([sys.executable, "-c", CONTINUE_ELSEWHERE, tmp_path / "buffer.pkl"])
    batch = buffer.draw(32)
    buffer.add(*[column[:1] for column in (batch[0], batch[2], batch[1], batch[4])], [True], [{}])
    assert_same(pickle.loads(output), (batch, buffer.stats()))


@pytest.mark.parametrize("rule", ["auto", "outcome"])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_is_independent_and_keeps_what_the_rule_has_learned(rule, duplicate):
    original = fill(make(50, rule=rule), range(80))
    twin = duplicate(original)
    for buffer in (original, twin):
        for step in range(30, 50):
            add(buffer, step, reward=step % 7 == 0)
    assert_same(snapshot(twin), snapshot(original))


def test_only_filled_rows_are_saved():
    assert len(pickle.dumps(fill(make(10**7, PrioritizedReplayBuffer), range(100)))) < 20_000


class Tagged(PrioritizedReplayBuffer):
    pass


def test_a_subclass_keeps_its_class_and_attributes():
    buffer = make(5, Tagged)
    buffer.tag = "mine"
    loaded = copy.deepcopy(buffer)
    assert (type(loaded), loaded.tag, loaded.alpha) == (Tagged, "mine", 0.6)


class Phased(PartitionedReplayBuffer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, rule=self.phase, quotas=[1, 1], **keywords)

    def phase(self, _transition):
        return int(self.size() >= 3)


def test_a_rule_may_refer_to_its_own_buffer():
    loaded = pickle.loads(pickle.dumps(fill(make(9, Phased), range(2))))
    assert [stats["stored"] for stats in fill(loaded, range(3)).stats().values()] == [3, 2]


def test_copying_and_resetting_leave_numpys_global_stream_alone():
    buffer = make()
    np.random.seed(1)
    copy.deepcopy(buffer).reset()
    assert np.random.random() == np.random.RandomState(1).random()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["engine"]["pool"]["chunks"].clear(), "damaged"),
        (lambda state: state["engine"]["queues"]["records"][0][:, 3].fill(-5), "damaged"),
        (lambda state: state["engine"]["queues"]["records"][0][:, 1].fill(99), "damaged"),
        (lambda state: state["engine"]["queues"]["count"].fill(10**6), "damaged"),
        (lambda state: state["engine"]["queues"]["leaves"][0].fill(np.nan), "damaged"),
        (lambda state: state["engine"]["windows"]["ids"].fill(-(10**9)), "damaged"),
        (lambda state: state["engine"]["queues"]["quotas"].fill(np.nan), "damaged"),
        (lambda state: state["engine"]["labeller"].update(directions=np.ones((1, 40))), "damaged"),
        (lambda state: state["engine"]["windows"]["cursors"][:, 1].fill(0), "damaged"),
    ],
)
def test_a_damaged_state_never_reaches_a_kernel(damage, message):
    state = fill(make(9, PrioritizedReplayBuffer), range(20))._to_state()
    damage(state)
    with pytest.raises(ValueError, match=message):
        object.__new__(PrioritizedReplayBuffer)._from_state(state)


def of_pictures(count):
    buffer = PrioritizedReplayBuffer(count, spaces.Box(0, 255, (64, 64), np.uint8), ACTIONS)
    pictures = np.random.default_rng(0).integers(1, 256, (count + 1, 1, 64, 64), np.uint8)
    for step in range(count):
        buffer.add(pictures[step], pictures[step + 1], [0], [step], [False], [{}])
    return buffer


def test_sb3s_own_loading_refuses_a_file_with_a_block_zeroed(tmp_path):
    model, path = DQN("MlpPolicy", "CartPole-v1", buffer_size=1), tmp_path / "buffer.pkl"
    model.replay_buffer = buffer = of_pictures(400)
    model.save_replay_buffer(path)
    whole, refusals = path.read_bytes(), []
    for start in np.linspace(4096, len(whole) - 8192, 29, dtype=int):
        path.write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
        with pytest.raises((DamagedFileError, pickle.UnpicklingError)) as refusal:
            model.load_replay_buffer(path)
        refusals.append(refusal.type)
    assert model.replay_buffer is buffer
    assert refusals.count(pickle.UnpicklingError) <= 1  # Where pickle's own few bytes between blocks are hit.


def test_the_checksum_covers_settings_and_attributes_too():
    buffer = fill(make(9, Tagged), range(20))
    buffer.tag = "mine"
    saved = pickle.dumps(buffer, 5)
    for start in range(saved.index(b"arguments"), saved.index(b"mine") + 4):
        with pytest.raises(DamagedFileError, match="checksum"):
            pickle.loads(saved[:start] + bytes([saved[start] ^ 1]) + saved[start + 1 :])


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        object.__new__(PartitionedReplayBuffer).__setstate__(make().__getstate__() | {"format_version": 99})


def test_saving_copies_no_observations(tmp_path):
    buffer = of_pictures(2000)
    tracemalloc.start()
    try:
        with (tmp_path / "buffer.pkl").open("wb") as file:
            pickle.dump(buffer, file, 5)
        assert tracemalloc.get_traced_memory()[1] < 2000 * 64 * 64 / 10
    finally:
        tracemalloc.stop()


def test_the_package_works_with_no_writable_cache_folder():
    # The one locator left applies only inside IPython, so Numba finds no folder.
    environment = {**os.environ, "NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    script = (
        "import numpy as np; from sb3_mrm.rules.signs import _label_by_signs as label;"
        "out = np.zeros(2, int); label(np.array([[0.], [1.]]), np.zeros((1, 3)), np.eye(1), out); print(out)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "[0 1]"
    )
