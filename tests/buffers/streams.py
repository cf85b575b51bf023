"""Small buffers whose observations say where they came from."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_mrm import PartitionedReplayBuffer

COUNTER = spaces.Box(-np.inf, np.inf, (1,), np.float32)
ACTIONS = spaces.Discrete(4)


def make(size=100, cls=PartitionedReplayBuffer, **keywords):
    np.random.seed(0)
    return cls(size, COUNTER, ACTIONS, device="cpu", **keywords)


def labelled(size, quotas, **keywords):
    return make(size, rule="info:label", quotas=quotas, **keywords)


def add(buffer, step, reward=0.0, done=False, timeout=False, next_obs=None, **info):
    """One env goes from observation ``step`` to ``step + 1``."""
    buffer.add(
        np.array([[step]], np.float32),
        np.array([[step + 1 if next_obs is None else next_obs]], np.float32),
        np.array([0]),
        np.array([reward], np.float32),
        np.array([done or timeout]),
        [{"TimeLimit.truncated": timeout, **info}],
    )


def fill(buffer, labels):
    for step, label in enumerate(labels):
        add(buffer, step, label=label)
    return buffer


def steps(batch):
    return np.asarray(batch.observations)[:, 0].astype(int).tolist()


def assert_same(ours, theirs):
    """Equal values, dtypes and shapes, through any nesting of tuples and dicts."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, tuple | list):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        mine, other = (x.numpy(force=True) if isinstance(x, th.Tensor) else x for x in (ours, theirs))
        np.testing.assert_array_equal(mine, other, strict=True)


def snapshot(buffer, without=()):
    stats = {
        label: {key: value for key, value in row.items() if key not in without}
        for label, row in buffer.stats().items()
    }
    return [(buffer.transitions(label), buffer.priorities(label)) for label in buffer.labels], stats


def assert_references_add_up(buffer):
    """Each pool row is either free or counted once for everything that points to it."""
    engine = buffer._engine
    pool, layout = engine.pool.arrays, engine.layout
    records = np.concatenate(engine.queues.state()["records"])
    spare = [engine._windows.arrays.step_ids[name] for name in ("obs", "next_obs")]
    held = np.concatenate([records[:, 3 : 3 + layout.held_ids].ravel(), engine._windows.held_ids(), *spare])
    used, free = pool.counts
    np.testing.assert_array_equal(np.bincount(held, minlength=used), pool.references[:used])
    np.testing.assert_array_equal(np.sort(pool.free_ids[:free]), np.flatnonzero(pool.references[:used] == 0))
