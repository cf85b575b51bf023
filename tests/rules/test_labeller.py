"""What a rule of the user's own sees."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, sync_envs_normalization

import sb3_mrm
from sb3_mrm import PartitionedReplayBuffer
from tests.buffers.streams import add, make

PICTURE = np.arange(6 * 5 * 3, dtype=np.uint8).reshape(6, 5, 3)


def first_steps(buffer, label):
    observations = buffer.transitions(label).observations
    return (observations[0] if buffer.sequence_length else observations)[:, 0].tolist()


@pytest.mark.parametrize(
    ("rule", "bump", "usual", "labels"),
    [
        ("info:bump", True, False, (True, False)),
        ("info:bump", 1, 0, (1, 0)),
        ("info:bump", "bump", "smooth", ("bump", "smooth")),
        (lambda t: "hit" if t.info["bump"] > 0 else "other", 0.5, 0.0, ("hit", "other")),
        (lambda t: "dead" if t.info.get("bump") == 0 else "alive", 0, 3, ("dead", "alive")),
        (lambda t: [*t][-1]["bump"], "wall", None, ("wall", None)),
    ],
)
@pytest.mark.parametrize(
    ("windows", "expected"), [({"n_steps": 3}, [0, 3, 4, 5]), ({"sequence_length": 4}, [0, 4])], ids=str
)
def test_every_window_that_holds_a_bump_is_a_bump(rule, bump, usual, labels, windows, expected):
    buffer = make(rule=rule, quotas=dict.fromkeys(labels, 1), gamma=0.9, **windows)
    for step in range(14):
        add(buffer, step, bump=bump if step in (0, 5) else usual)
        buffer = pickle.loads(pickle.dumps(buffer))
    assert first_steps(buffer, labels[0]) == expected


def test_other_never_wins_and_a_window_sees_no_info_of_another_episode_or_env():
    buffer = make(rule="info:kind", quotas={"other": 1, "bump": 1}, n_steps=3, gamma=1, n_envs=2)
    infos = [{}, {"kind": "other"}]  # The caller may reuse them.
    for step, at in enumerate([*range(6), *range(50, 54)]):
        infos[0]["kind"] = "bump" if step < 5 else "other"
        buffer.add([[at], [100 + step]], [[at + 1], [101 + step]], [0, 0], [0, 0], [0, 0], infos)
    assert first_steps(buffer, "bump") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "rule",
    [
        lambda t: t.info["won"] if t.terminated else "other",
        lambda t: t.info.get("won", False) if t.terminated else "other",
        lambda t: t.info["won"] if t.reward else "other",
    ],
)
def test_a_rule_on_how_an_episode_ended_reads_the_last_info(rule):
    buffer = make(rule=rule, quotas={True: 1, False: 1, "other": 1}, n_steps=3, gamma=1)
    for step in range(100):
        ends = step % 5 == 4
        add(buffer, step, reward=ends, done=ends, **{"won": True} if ends else {})
    assert [stats["stored"] for stats in buffer.stats().values()] == [60, 0, 40]


class Crashes(gym.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return (
            np.float32([1000 if self.steps == 5 else self.np_random.random()]),
            0,
            self.steps == 5,
            False,
            {},
        )


def model_with(rule, env, policy="MlpPolicy", algorithm=DQN, **keywords):
    keywords |= {"rule": rule, "quotas": [1, 1]}
    buffer = {"replay_buffer_class": PartitionedReplayBuffer, "replay_buffer_kwargs": keywords}
    return algorithm(
        policy, env, buffer_size=999, learning_starts=999, policy_kwargs={"net_arch": []}, **buffer
    )


@pytest.mark.parametrize("algorithm", [DQN, sb3_mrm.DQN])
@pytest.mark.parametrize("n_steps", [1, 2])
def test_a_rule_sees_the_last_observation_unclipped(n_steps, algorithm):
    def normalized():
        return VecNormalize(VecFrameStack(make_vec_env(Crashes, 2), 2))

    model = model_with(
        lambda t: t.next_obs[-1] == 1000, normalized(), "MlpPolicy", algorithm, n_steps=n_steps, gamma=0.99
    )
    model.learn(50)
    model.set_env(normalized())
    assert model.learn(50).replay_buffer.stats()[1]["stored"] == 20 * n_steps
    sync_envs_normalization(model.env, normalized())


@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.parametrize("picture", [PICTURE, PICTURE.transpose(2, 0, 1)], ids=["last", "first"])
@pytest.mark.parametrize("algorithm", [DQN, sb3_mrm.DQN])
def test_a_rule_sees_an_image_in_the_envs_layout(algorithm, picture, is_dict, tmp_path):
    space = spaces.Box(0, 255, picture.shape, np.uint8)

    def make_env():
        if not is_dict:
            return gym.wrappers.TransformObservation(Crashes(), lambda _: picture, space)
        both = spaces.Dict({"picture": space, "x": Crashes.observation_space})
        return gym.wrappers.TransformObservation(Crashes(), lambda x: {"picture": picture, "x": x}, both)

    def is_as_the_env_gave(t):
        return all(np.array_equal(obs["picture"] if is_dict else obs, picture) for obs in (t.obs, t.next_obs))

    class Blind(algorithm.policy_aliases["MlpPolicy"]):  # The picture is too small for SB3's convolutions.
        def make_features_extractor(self):
            return FlattenExtractor(space)

    model = model_with(is_as_the_env_gave, make_env(), Blind, algorithm).learn(8)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(8).replay_buffer.stats()[1]["stored"] == 16
