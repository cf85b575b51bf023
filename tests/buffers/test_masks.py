"""Action masks in a buffer alone. The mask of observation ``k`` is ``k + 1024`` in binary."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_mrm import PartitionedReplayBuffer
from sb3_mrm.buffers import Batch
from sb3_mrm.buffers.masks import packed_masks
from tests.buffers.streams import COUNTER, add, assert_same

ELEVEN = spaces.Discrete(11)
WINDOWS = [{}, {"n_steps": 3}, {"sequence_length": 3, "burn_in": 2, "n_steps": 2}]


def mask_of(observations):
    return (np.asarray(observations).astype(int) + 1024) >> np.arange(11) & 1 == 1


def make(size=100, **keywords):
    keywords = {"rule": "uniform", "gamma": 0.9, "action_masks": True} | keywords
    return PartitionedReplayBuffer(size, COUNTER, ELEVEN, "cpu", **keywords)


def filled(**keywords):
    buffer = make(**keywords)
    for step in range(40):
        add(buffer, step, timeout=step % 7 == 6, action_mask=mask_of(step + 1))
    return buffer


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_row_has_the_mask_of_its_next_observation(n_steps):
    buffer = pickle.loads(pickle.dumps(filled(size=25, n_steps=n_steps)))
    for batch in (buffer.draw(64), buffer.sample(64), buffer.transitions(buffer.labels[0])):
        assert_same(batch.next_action_masks, mask_of(batch.next_observations))


@pytest.mark.parametrize("trim", [True, False])
def test_a_sequence_has_the_masks_that_it_bootstraps_from(trim):
    buffer = filled(**WINDOWS[2])
    for _ in range(20):
        batch = buffer.draw_sequences(2, trim=trim)
        assert batch.next_action_masks.shape == (len(batch.actions), 2, 11)
        at = batch.next_steps + 2, th.arange(2)
        assert_same(batch.next_action_masks[at[0] - 1, at[1]], mask_of(batch.observations[at]))
        assert batch.next_action_masks.any(-1).all()


def test_a_batch_unpacks_as_ever_and_its_copies_keep_the_masks():
    batch = filled().draw(4)
    assert isinstance(batch, Batch) and len(batch) == len(Batch._fields) == 9
    for twin in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)), batch._replace(rewards=None)):
        assert_same(twin.next_action_masks, batch.next_action_masks)
    assert batch._replace(actions=None, next_action_masks=7).next_action_masks == 7


@pytest.mark.parametrize("source", WINDOWS)
@pytest.mark.parametrize("target", WINDOWS)
def test_extend_carries_masks_between_any_windows(source, target):
    (buffer := make(**target)).extend(filled(**source))
    assert sum(len(each["rewards"]) for each in buffer.episodes()) == 40
    for episode in buffer.episodes():
        assert_same(episode["next_action_masks"], mask_of(episode["observations"][1:]))


def test_an_episode_may_have_its_masks_in_minaris_infos():
    episode = filled().episodes()[0]
    masks = episode.pop("next_action_masks")
    (buffer := make()).extend([episode | {"infos": {"action_mask": mask_of(episode["observations"])}}])
    assert_same(buffer.episodes()[0]["next_action_masks"], masks)


def test_data_without_good_masks_is_refused_whole():
    buffer, (good, bad, *_) = make(), filled().episodes()
    for source, message in [
        (filled(action_masks=False), "that one has none"),
        (ReplayBuffer(9, COUNTER, ELEVEN), "that one has none"),
        ([good, bad | {"next_action_masks": None}], "It has no action masks"),
        ([good, bad | {"next_action_masks": np.ones((8, 11))}], r"shape \(7, 11\)"),
        ([good, bad | {"next_action_masks": np.zeros((7, 11))}], "allows no action"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.extend(source)
    with pytest.raises(ValueError, match=r"needs info\['action_mask'\]"):
        add(buffer, 0)
    assert buffer.episodes() == []
    with pytest.raises(ValueError, match="needs Discrete actions"):
        PartitionedReplayBuffer(9, COUNTER, spaces.MultiBinary(2), action_masks=True)


def test_the_one_bad_mask_of_a_step_is_named():
    infos = [{"action_mask": [1, 0, 1]}] * 7 + [{"action_mask": [1, 0]}]
    with pytest.raises(ValueError, match=r"shape \(3,\), not \[1, 0\]"):
        packed_masks(infos, np.zeros(8, bool), 3)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_own_masks_in_a_loop_of_ones_own(mode):
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    envs = gym.make_vec(taxi, 2, "sync", {"autoreset_mode": mode}, max_episode_steps=6)
    given = envs.single_observation_space, envs.single_action_space, "cpu", 2
    buffer = PartitionedReplayBuffer(200, *given, rule="uniform", action_masks=True)
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(30):
        next_obs, rewards, terminations, truncations, infos = envs.step(actions := envs.action_space.sample())
        buffer.add(obs, next_obs, actions, rewards, terminations, infos, truncations=truncations)
        obs = next_obs
    batch = buffer.transitions(buffer.labels[0])
    wanted = [envs.envs[0].unwrapped.action_mask(state) for state in batch.next_observations.ravel()]
    assert_same(batch.next_action_masks, np.array(wanted, bool))
