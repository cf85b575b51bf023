"""A loop of the user's own on Gymnasium's vector envs."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from sb3_mrm import PartitionedReplayBuffer
from tests.buffers.streams import COUNTER, assert_references_add_up, assert_same, make, snapshot

PUSH = spaces.Box(0, 10, (1,))


class Walk(gym.Env):
    """Keeps its own record of its steps, in the form that SB3 would hand them to a buffer."""

    action_space = PUSH

    def __init__(self, at, is_dict):
        self.observation_space = spaces.Dict({"at": COUNTER}) if is_dict else COUNTER
        self.at, self.is_dict, self.steps = at, is_dict, []

    def observe(self):
        return {"at": np.float32([self.at])} if self.is_dict else np.float32([self.at])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at += 1
        return self.observe(), {"label": "just reset"}

    def step(self, action):
        self.at += 1
        terminated, truncated, reward, label = (self.np_random.random(4) < [0.15, 0.15, 0.5, 0.5]).tolist()
        info = {"label": label, "nested": {"action": action}} | ({"rare": 1} if reward else {})
        self.steps.append(
            (self.at - 1, float(reward), self.at, terminated, truncated and not terminated, info)
        )
        return self.observe(), float(reward), terminated, truncated, info


def run(mode, gives_truncations, is_dict=False, **keywords):
    envs = SyncVectorEnv([lambda at=at: Walk(at, is_dict) for at in (0, 1000)], autoreset_mode=mode)
    buffer = PartitionedReplayBuffer(999, envs.single_observation_space, PUSH, n_envs=2, gamma=1, **keywords)
    obs, _ = envs.reset(seed=0)
    for step in range(60):
        actions = np.float32([[step % 10], [3]])
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        given = pickle.dumps(next_obs)
        extra = {"truncations": truncations} if gives_truncations else {}
        buffer.add(obs, next_obs, actions, rewards, terminations, infos, **extra)
        assert pickle.dumps(next_obs) == given
        obs = next_obs
        if mode is AutoresetMode.DISABLED and (ended := terminations | truncations).any():
            obs, _ = envs.reset(options={"reset_mask": ended})
        if "quotas" not in keywords:
            buffer = pickle.loads(pickle.dumps(buffer))
    buffer.close_windows()
    assert_references_add_up(buffer)
    return buffer, [env.steps for env in envs.envs]


FORMS = [*((mode, True) for mode in AutoresetMode), (AutoresetMode.SAME_STEP, False)]


@pytest.mark.parametrize(("mode", "gives_truncations"), FORMS)
@pytest.mark.parametrize(("n_steps", "is_dict", "handles_timeouts"), [(1, False, False), (3, True, True)])
def test_the_buffer_holds_the_steps_that_the_envs_took(
    mode, gives_truncations, n_steps, is_dict, handles_timeouts
):
    buffer, histories = run(
        mode,
        gives_truncations,
        is_dict,
        rule="uniform",
        n_steps=n_steps,
        handle_timeout_termination=handles_timeouts,
    )
    expected = []
    for steps in histories:
        for start, (obs, *_) in enumerate(steps):
            total = 0
            for _, reward, next_obs, terminated, truncated, _ in steps[start : start + n_steps]:
                total += reward
                last = (next_obs, terminated)
                if terminated or truncated:
                    break
            expected.append([obs, total, *last])
    held = buffer.transitions("all")
    first, last = (each["at"] if is_dict else each for each in (held.observations, held.next_observations))
    assert sorted(np.hstack([first, held.rewards, last, held.dones]).tolist()) == expected


@pytest.mark.parametrize(("mode", "gives_truncations"), FORMS)
def test_a_rule_sees_one_envs_step(mode, gives_truncations):
    seen = []
    _, histories = run(mode, gives_truncations, rule=lambda t: seen.append(t) or 0, quotas=[1])
    seen.sort(key=lambda t: t.obs.item())
    for t, (*step, info) in zip(seen, histories[0] + histories[1], strict=True):
        assert [t.obs.item(), t.reward, t.next_obs.item(), t.terminated, t.truncated] == step
        assert (t.info["label"], t.info.get("rare")) == (info["label"], info.get("rare"))
        assert t.action == t.info["nested"]["action"] == info["nested"]["action"]


def test_one_plain_envs_step_goes_in_as_it_is():
    plain, batched = (make(rule="info:kind", quotas={"a": 1, "b": 1}) for _ in range(2))
    plain.add(
        np.float32([0]), np.float32([1]), 2, 0.5, True, {"kind": "b", "x": np.ones(3)}, truncations=False
    )
    batched.add([[0]], [[1]], [2], [0.5], [True], [{"kind": "b"}])
    assert_same(snapshot(plain), snapshot(batched))
