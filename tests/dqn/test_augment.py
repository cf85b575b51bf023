"""DQN's ``augment``, and Ball Avoider's symmetries against the env itself."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_mrm import DQN, RecurrentDDQN
from sb3_mrm.dqn.closeness import ClosenessExtractor
from sb3_mrm.dqn.symmetries import mirror, mirror_acrobot, mirror_and_shuffle, reverse
from sb3_mrm.envs import BallAvoider, BallAvoiderRelative, ScaleObservation
from tests.dqn.helpers import DEVICES, assert_same_weights, build

CENTRE = np.array([400, 200, 0, 0])


def centred(row):
    return np.reshape(row, (6, 4)) + CENTRE


def relative(row):
    player, balls = np.array(row[:4]) * [400, 200, 10, 10] + CENTRE, np.reshape(row[4:], (5, 4))
    return np.vstack([player, balls * [100, 100, 10, 10] + [*player[:2], 0, 0]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("make", "pixels", "augment", "variants"),
    [
        (lambda: ScaleObservation(BallAvoider(), [1]), centred, mirror, 4),
        (lambda: ScaleObservation(BallAvoider(), [1]), centred, mirror_and_shuffle, 480),
        (BallAvoiderRelative, relative, mirror, 4),
    ],
)
def test_an_augmented_transition_is_one_that_the_env_makes(make, pixels, augment, variants, device):
    env, steps = make(), []
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    th.manual_seed(0)
    for _ in range(400):
        action = env.action_space.sample()
        following, _, ended, _, _ = env.step(action)
        steps.append((observation, [action], following, ended))
        observation = env.reset()[0] if ended else following
    *rows, endings = (th.as_tensor(np.array(column), device=device) for column in zip(*steps, strict=True))
    assert endings.any()

    for before, (action,), after, ended in zip(
        *(e.tolist() for e in (*augment(*rows), endings)), strict=True
    ):
        player, *balls = pixels(before).round().tolist()
        env.unwrapped.player, env.unwrapped.balls = tuple(player), balls
        following, _, ends, _, _ = env.step(action)
        np.testing.assert_allclose(following, after, atol=1e-5)
        assert ends == ended
    assert len(augment(*(each[[0] * 10_000] for each in rows))[0].unique(dim=0)) == variants


def test_a_reversed_transition_is_one_that_cart_pole_makes():
    env = gym.make("CartPole-v1").unwrapped

    def following(state, action):
        env.reset(seed=0)
        env.state = state.numpy()
        return th.as_tensor(env.step(action.item())[0])

    th.manual_seed(0)
    states, actions = th.randn(50, 4) / 10, th.randint(2, (50, 1))
    rows = reverse(states, actions, th.stack(list(map(following, states, actions))))
    assert 10 < (rows[1] != actions).sum() < 40
    th.testing.assert_close(rows[2], th.stack(list(map(following, *rows[:2]))))


def test_a_mirrored_transition_is_one_that_acrobot_makes():
    env = gym.make("Acrobot-v1").unwrapped

    def following(observation, action):
        env.reset(seed=0)
        env.state = th.cat([observation[1:4:2].atan2(observation[:4:2]), observation[4:]]).double().numpy()
        return th.as_tensor(env.step(action.item())[0])

    th.manual_seed(0)
    angles, actions = th.randn(50, 2), th.randint(3, (50, 1))
    before = th.cat([th.stack([angles.cos(), angles.sin()], 2).flatten(1), th.randn(50, 2)], 1)
    rows = mirror_acrobot(before, actions, th.stack(list(map(following, before, actions))))
    assert 10 < (rows[0] != before).any(1).sum() < 40
    th.testing.assert_close(rows[2], th.stack(list(map(following, *rows[:2]))))


@pytest.mark.parametrize("double_q", [False, True])
def test_the_loss_sees_the_augmented_rows(double_q):
    def change(observations, actions, next_observations):
        return -observations, 1 - actions, 2 * next_observations

    augmented, plain = (
        build(DQN, gradient_steps=0, double_q=double_q, augment=augment).learn(100)
        for augment in (change, None)
    )
    buffer = plain.replay_buffer
    buffer.observations, buffer.actions, buffer.next_observations = change(
        buffer.observations, buffer.actions, buffer.next_observations
    )
    for model in (augmented, plain):
        np.random.seed(0)
        model.train(5, 8)
    assert_same_weights(augmented.policy, plain.policy)


@pytest.mark.parametrize("augment", [mirror, "sb3_mrm.dqn.symmetries.mirror"])
def test_a_loaded_model_goes_on_augmenting(augment, tmp_path):
    build(DQN, "sb3_mrm/BallAvoiderRelative-v0", augment=augment).learn(20).save(tmp_path / "model")
    assert DQN.load(tmp_path / "model")._current_augment() is mirror


@pytest.mark.parametrize(
    ("algorithm", "augment", "message"),
    [
        (DQN, "no.such", "cannot be imported"),
        (DQN, 3, "must name a function"),
        (DQN, mirror, "needs 4 actions"),
        (RecurrentDDQN, mirror, "cannot"),
    ],
)
def test_what_cannot_augment_is_refused(algorithm, augment, message):
    with pytest.raises(ValueError, match=message):
        build(algorithm, augment=augment)
    model = build(algorithm)
    model.augment = augment
    with pytest.raises(ValueError, match=message):
        model.learn(1)


def test_mirroring_another_view_of_acrobot_is_refused():
    with pytest.raises(ValueError, match="six observations"):
        build(DQN, "sb3_mrm/AcrobotNoVel-v1", augment=mirror_acrobot)


def test_mirroring_pixel_coordinates_is_refused():
    with pytest.raises(ValueError, match="ScaleObservation"):
        build(DQN, "sb3_mrm/BallAvoider-v0", augment=mirror)


def test_closeness_features_checked_by_hand():
    extractor = ClosenessExtractor(BallAvoiderRelative().observation_space, balls=2, width=5)
    extractor.encoder = th.nn.Identity()
    # 100 pixels from the east wall and from the north one; balls 100 east and 200 south; three far ones.
    row = [0.75, -0.5, 1, 0, 1, 0, -1, 0, 0, 2, 0, 0.5, *[9] * 12]
    walls = [0.5 / distance for distance in (7, 1, 1, 3)]
    balls = np.array([1, 0, -1, 0, 1]) + 0.5 * np.array([0, 0.5, 0, 0.5, 0.5])
    np.testing.assert_allclose(extractor(th.tensor([row]))[0], [0.75, -0.5, *walls, *balls], rtol=1e-6)
    with pytest.raises(ValueError, match="relative view"):
        ClosenessExtractor(BallAvoider().observation_space)
