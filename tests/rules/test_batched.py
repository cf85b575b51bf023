"""A batched rule against the same rule written for one transition."""

import pickle
from functools import partial

import numpy as np
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm import PartitionedReplayBuffer, batched
from tests.buffers.streams import assert_same, make, snapshot
from tests.buffers.test_data import Camera

NAMES = ["crash", "other", "a long name"]
TWINS = {
    "ints": (
        lambda t: (t.action + int(t.obs[0])) % 3,
        lambda t: (t.action + t.obs[:, 0].astype(int)) % 3,
        [0, 1, 2],
    ),
    "bools": (lambda t: t.terminated or t.reward > 2, lambda t: t.terminated | (t.reward > 2), [True, False]),
    "negative": (lambda t: -int(t.truncated), lambda t: -t.truncated.astype(np.int8), [0, -1]),
    "text": (
        lambda t: NAMES[int(t.next_obs[0]) % 3],
        lambda t: np.array(NAMES)[t.next_obs[:, 0].astype(int) % 3],
        NAMES,
    ),
    "infos": (lambda t: t.info["event"], lambda t: [info["event"] for info in t.info], [None, "bump"]),
    "some infos": (
        lambda t: t.info["last"] if t.terminated or t.action else 0,
        lambda t: [
            i["last"] if d or a else 0 for i, d, a in zip(t.info, t.terminated, t.action, strict=True)
        ],
        [0, 1],
    ),
}


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("name", TWINS)
def test_it_labels_as_its_plain_twin(name, n_steps):
    plain, together, labels = TWINS[name]
    settings = {"n_envs": 5, "quotas": dict.fromkeys(labels, 1), "n_steps": n_steps, "gamma": 0.5}
    buffers = [make(100, rule=rule, **settings) for rule in (plain, batched(together))]
    random, obs = np.random.default_rng(0), np.arange(5)
    for step in range(60):
        dones, next_obs = random.random(5) < 0.2, random.integers(99, size=5)
        infos = [
            {
                "TimeLimit.truncated": random.random() < 0.3,
                "event": [None, "bump"][random.random() < 0.1],
                "last": step % 2,
            }
            for _ in dones
        ]
        arguments = obs, next_obs, *random.integers(4, size=(2, 5)), dones, infos
        for buffer in buffers:
            buffer.add(*arguments)
        obs = np.where(random.random(5) < 0.1, -1, next_obs)  # Now and then a reset that nobody announces.
        buffers[1] = pickle.loads(pickle.dumps(buffers[1])) if step == 30 else buffers[1]
    assert_same(*map(snapshot, buffers))


@pytest.mark.parametrize("env", ["Pendulum-v1", Camera])
def test_it_sees_what_the_env_saw(env):
    seen = {True: [], False: []}

    def note(together, t):
        seen[together].append(t)
        return np.zeros(2, int) if together else 0

    for together in seen:
        rule = partial(batched(lambda *given: note(*given)) if together else note, together)
        envs = make_vec_env(env, 2, seed=0, env_kwargs={} if env is Camera else {"max_episode_steps": 3})
        Camera.observation_space.seed(0)
        envs = envs if env is Camera else VecNormalize(envs, clip_obs=0.1)
        buffer = {
            "replay_buffer_class": PartitionedReplayBuffer,
            "replay_buffer_kwargs": {"rule": rule, "quotas": [1]},
        }
        SAC(
            "MultiInputPolicy" if env is Camera else "MlpPolicy", envs, buffer_size=20, seed=0, **buffer
        ).learn(8)
    for index, one in enumerate(seen[False]):
        for field, column in zip(one[:6], seen[True][index // 2], strict=False):
            row = (
                {key: part[index % 2] for key, part in column.items()}
                if isinstance(column, dict)
                else column[index % 2]
            )
            assert_same(row, field)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda t: 0, "in the place of 2 labels"),
        (lambda t: t.obs > 0, "in the place of 2 labels"),
        (lambda t: t.action + 1, "unknown label"),
        (lambda t: t.nothing, "raised AttributeError"),
    ],
)
def test_a_wrong_answer_stores_nothing(rule, message):
    buffer = make(n_envs=2, rule=batched(rule), quotas=[1, 1])
    with pytest.raises(RuntimeError, match=message):
        buffer.add([0, 0], [1, 1], [0, 1], [0, 0], [0, 0], [{}, {}])
    assert buffer.size() == 0
