import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from rl_zoo3.callbacks import ParallelTrainCallback
from stable_baselines3 import SAC

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer
from tests.buffers.streams import ACTIONS, assert_references_add_up, assert_same, fill, make, steps
from tests.buffers.test_stock_algorithms import all_priorities, build

WIDE = spaces.Box(-np.inf, np.inf, (8192,))  # So that a saved buffer's arrays are not copies.


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def wide_buffer():
    return PartitionedReplayBuffer(
        50, WIDE, ACTIONS, "cpu", rule=lambda t: t.action % 2, quotas=[1, 1], alpha=0.5
    )


def add_steps(buffer, first, count):
    for step in range(first, first + count):
        obs = np.full((1, 8192), step, np.float32)
        buffer.add(obs, obs + 1, [step % 4], [step], [False], [{}])


def assert_whole(batch):
    step = np.asarray(batch.rewards)
    assert (np.asarray(batch.observations) == step).all()
    assert (np.asarray(batch.next_observations) == step + 1).all()
    assert (np.asarray(batch.actions) == step % 4).all()


def test_rows_stay_whole_while_threads_add_draw_and_save(threads):
    add_steps(buffer := wide_buffer(), 0, 60)

    def draw():
        for _ in range(200):
            assert_whole(batch := buffer.draw(8))
            buffer.update_priorities(batch.handles, batch.rewards)

    def save():
        for duplicate in [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each, 5))] * 5:
            assert_whole(duplicate(buffer).transitions(0))

    adding = [threads.submit(add_steps, buffer, first, 500) for first in (1000, 2000)]
    for job in (*adding, threads.submit(draw), threads.submit(save)):
        job.result()
    assert sum(stats["arrivals"] for stats in buffer.stats().values()) == 1060
    assert_references_add_up(buffer)


@pytest.mark.parametrize("pickler", [pickle.Pickler, pickle._Pickler])
def test_an_add_waits_for_a_save_to_end_even_if_it_fails(pickler, threads):
    add_steps(buffer := wide_buffer(), 0, 60)
    jobs = []

    class Slow(io.BytesIO):
        def write(self, data):
            if memoryview(data).nbytes >= 2**18:  # A span of the observations.
                jobs.append(threads.submit(add_steps, buffer, 100, 60))
                assert not wait(jobs, 0.05).done
            return super().write(data)

    pickler(file := Slow(), 5).dump(buffer)
    jobs[0].result()
    assert pickle.loads(file.getvalue()).rewards.max() == 59
    file.close()
    with pytest.raises(ValueError, match="closed"):
        pickle.dump(buffer, SimpleNamespace(write=lambda _: file.write(b"")), 5)
    threads.submit(add_steps, buffer, 0, 1).result()


def test_copies_do_not_repeat_each_other_and_leave_the_original_alone():
    original, untouched = (fill(make(), range(100)) for _ in range(2))
    assert len({tuple(steps(copy.deepcopy(original).draw(16))) for _ in range(5)}) == 5
    assert_same(original.draw(16), untouched.draw(16))


@pytest.mark.parametrize("buffer", [PartitionedReplayBuffer, PrioritizedReplayBuffer])
def test_the_zoos_parallel_training_draws_from_the_models_own_buffer(buffer):
    class InStep(ParallelTrainCallback):  # So that the result does not depend on timing.
        def train(self):
            super().train()
            self.process.join()

    model = build(SAC, buffer=buffer).learn(40, InStep(gradient_steps=1))
    assert sum(stats["sampled"] for stats in model.replay_buffer.stats().values()) == 21 * 16
    assert len(set(all_priorities(model))) > 5
    assert model.replay_buffer.beta > 0.95
