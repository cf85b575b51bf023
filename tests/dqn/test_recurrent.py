import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_mrm import PartitionedReplayBuffer, PrioritizedReplayBuffer, RecurrentDDQN
from sb3_mrm.dqn import PreviousReward
from sb3_mrm.dqn.gru_network import RunningScaler
from tests.dqn.helpers import DEVICES, Counter, Noise, Watch, build, weights_of

SHAPE = {"sequence_length": 4, "burn_in": 2, "n_steps": 2, "gamma": 0.9}
PAPER = {
    "encoder_arch": [4],
    "gru_hidden_size": 4,
    "net_arch": [128, 128, 128],
    **dict.fromkeys(["previous_action", "differences", "scale_inputs", "skip_connection"], False),
    **{"layer_norm": False, "dueling": False, "longest_memory": None},
}


def frozen(env, steps=0, **kwargs):
    """A model that has acted for at most 31 steps, so that not even its input scaling has changed."""
    model = build(
        RecurrentDDQN, env, **SHAPE | {"gradient_steps": 0, "train_freq": 1, "scale_rewards": False} | kwargs
    )
    return model.learn(steps) if steps else model


def loss_of(model, batch):
    with th.no_grad():
        target_q = model._unroll(model.q_net_target, batch)
    model.q_net.train()  # cuDNN differentiates a GRU in no other mode
    return model._loss(batch, target_q, model.reward_scale, None)


def learn_from(model, batch):
    """Return the loss, gradients and priorities that one gradient step on the batch computes."""
    loss, priorities = loss_of(model, batch)
    return loss, th.autograd.grad(loss, list(model.q_net.parameters())), priorities


def step_by_step(network, observations, actions):
    """The Q-values along one episode, as when acting."""
    state, q_values = th.zeros(1, sum(network.state_sizes), device=network.device), []
    for observation, action in zip(observations, [*actions, 0], strict=True):
        unrolled = network(th.as_tensor(observation, device=network.device)[None, None], None, state)
        state = network.next_states(unrolled, th.tensor([action], device=network.device))
        q_values.append(unrolled.q_values[0, 0])
    return th.stack(q_values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"burn_in": 0, "n_steps": 1, "double_q": False, "q_lambda": 0},
        {"burn_in": 0, "n_steps": 1, "sequence_length": 20},
        {"sequence_length": 7, "q_lambda": 0.5},
        {"burn_in": 1, "sequence_length": 1, "n_steps": 3},
        {"policy_kwargs": {"n_gru_layers": 2, "encoder_arch": []}},
        {"policy_kwargs": PAPER},
    ],
)
def test_training_agrees_with_acting_and_with_a_loop_over_whole_episodes(kwargs, device):
    model = frozen(Counter(11), loss="mse", device=device, **kwargs)
    watch = Watch(lambda callback: int(callback.locals["actions"][0]))
    model.learn(22, watch)
    errors = {}
    length, n = model.sequence_length, model.n_steps
    for episode in range(2):  # a termination, then a time-out
        observations = np.array([[episode, step] for step in range(12)], np.float32)
        actions = watch.seen[11 * episode :][:11]
        online = step_by_step(model.q_net, observations, actions)
        # Stored states come from the online network, so only equal networks can be compared exactly.
        with th.no_grad():
            target = step_by_step(model.q_net_target, observations, actions)
        returns = {}
        for step in reversed(range(11)):
            end = min(step + n, 11)
            future = 0 if (episode, end) == (0, 11) else target[end].max()
            if end < 11 and end // length == step // length:  # the trace stays inside the sequence
                future = (1 - model.q_lambda) * future + model.q_lambda * returns[end]
            returns[step] = sum(0.9**k for k in range(end - step)) + 0.9 ** (end - step) * future
            errors[episode, step] = returns[step] - online[step, actions[step]]

    batch = model.replay_buffer.draw_sequences(64)
    starts = batch.observations[model.burn_in].int().tolist()
    rows = [
        th.stack([errors[episode, step] for step in range(start, min(start + model.sequence_length, 11))])
        for episode, start in starts
    ]
    loss, _, priorities = learn_from(model, batch)
    th.testing.assert_close(loss, th.cat(rows).square().mean(), rtol=1e-4, atol=1e-5)
    expected = th.stack([0.9 * row.abs().max() + 0.1 * row.abs().mean() for row in rows])
    th.testing.assert_close(priorities, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("double_q", "next_value"), [(True, 2), (False, 7)])
def test_the_online_network_chooses_the_action_to_bootstrap_from(double_q, next_value):
    model = frozen(Counter(100), 20, loss="mse", double_q=double_q, policy_kwargs={"dueling": False})
    for network, values in [(model.q_net, [0, 1e-4, 0]), (model.q_net_target, [7, 2, 5])]:
        network.head[-1].weight.data[:] = 0
        network.head[-1].bias.data[:] = th.tensor(values)
    loss = learn_from(model, model.replay_buffer.draw_sequences(8))[0]
    assert loss.item() == pytest.approx((1.9 + 0.81 * next_value) ** 2, rel=1e-3)


def test_padding_changes_nothing():
    model = frozen(Counter(6), 24)
    batch = model.replay_buffer.draw_sequences(32)
    steps = th.arange(len(batch.observations))[:, None] - 2
    padding = ((steps < 0) & ~batch.burned_in) | (steps > batch.next_steps.amax(0))
    assert padding[0].any() and padding[-1].any() and not batch.mask.all()
    spoiled = batch._replace(
        observations=batch.observations.masked_fill(padding[..., None], 1e6),
        actions=batch.actions.masked_fill(padding[:-1, :, None], 2),
        rewards=batch.rewards.masked_fill(~batch.mask, 1e6),
    )
    th.testing.assert_close(learn_from(model, spoiled), learn_from(model, batch), rtol=0, atol=0)


def test_the_previous_episode_changes_nothing():
    class Scrambled(Counter):
        def observe(self):
            return super().observe() + (self.episode == 0) * 50

    results = []
    for env in (Counter(6), Scrambled(6)):
        model = frozen(env, 12, learning_starts=100)
        batch = model.replay_buffer.draw_sequences(32)
        keep = batch.observations[2, :, 0] == 1
        assert keep.any() and not batch.burned_in[keep].all()
        results.append(learn_from(model, batch._replace(weights=keep[:, None].float()))[:2])
    th.testing.assert_close(*results)


def test_the_burn_in_refreshes_a_stale_state_without_gradients():
    model = frozen(Counter(100), 30)
    batch = model.replay_buffer.draw_sequences(16)
    batch.observations.requires_grad_()
    loss = loss_of(model, batch)[0]
    reached = th.autograd.grad(loss, batch.observations)[0].abs().sum((1, 2)) > 0
    assert reached.tolist() == [False] * 2 + [True] * 4 + [False] * 2
    shifted = batch.observations.detach().clone()
    shifted[0] += 1
    assert learn_from(model, batch._replace(observations=shifted))[0] != loss


def test_the_state_advances_on_random_actions():
    model = frozen(Counter(100))
    model.exploration_rate, state, greedy_differs = 1.0, None, False
    for observation in np.random.default_rng(0).normal(size=(12, 2)):
        action, next_state = model.predict(observation, state)
        forced = model.policy.predict(observation, state, explore=lambda _, action=action: action[None])
        np.testing.assert_equal(next_state, forced[1])
        greedy, greedy_state = model.predict(observation, state, deterministic=True)
        hidden = model.q_net.state_sizes[0]
        np.testing.assert_equal(next_state[0][..., :hidden], greedy_state[0][..., :hidden])
        assert next_state[0][0, 0, hidden + action] == 1
        state, greedy_differs = next_state, greedy_differs or greedy != action
    assert greedy_differs


def test_predict_follows_the_rollouts_and_forgets_each_env_at_its_own_start():
    lengths = iter([3, 5])
    epsilon = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = frozen(make_vec_env(lambda: Counter(next(lengths)), 2), **epsilon)
    watch = Watch(
        lambda c: copy.deepcopy((model._last_obs, model._next_states, c.locals["actions"], c.locals["dones"]))
    )
    model.learn(24, watch)
    state, starts = None, None
    for observations, next_states, actions, dones in watch.seen:
        given = copy.deepcopy(state)
        predicted, new_state = model.predict(observations, state, starts, deterministic=True)
        np.testing.assert_equal((predicted, new_state[0][0], state), (actions, next_states, given))
        state, starts = new_state, dones
    with pytest.raises(ValueError, match="state must be None or"):
        model.predict(observations[0], state)


def test_sequences_can_be_partitioned_and_prioritised():
    kwargs = {
        "rule": lambda t: "end" if t.terminated else "other",
        "quotas": {"end": 3, "other": 1},
        "alpha": 1,
    }
    model = build(
        RecurrentDDQN,
        Counter(9),
        replay_buffer_class=PartitionedReplayBuffer,
        replay_buffer_kwargs=kwargs,
        **SHAPE,
    )
    buffer = model.learn(160).replay_buffer
    assert (buffer.draw_sequences(8).partitions == 0).sum() == 6
    assert len(set(buffer.priorities("end"))) > 3


def test_weights_scale_each_sequences_loss():
    model = frozen(Counter(100), 30, replay_buffer_class=PrioritizedReplayBuffer)
    batch = model.replay_buffer.draw_sequences(2)
    first, second, both = (
        learn_from(model, batch._replace(weights=th.tensor(weights)[:, None]))[0].item()
        for weights in ([1.0, 0.0], [0.0, 1.0], [2.0, 3.0])
    )
    assert first != second and both == pytest.approx(2 * first + 3 * second)


def test_the_papers_network():
    network = build(RecurrentDDQN, Counter(), policy_kwargs=PAPER).q_net
    shapes = [tuple(layer.weight.shape) for layer in network.modules() if isinstance(layer, nn.Linear)]
    assert shapes == [(4, 2), (128, 4), (128, 128), (128, 128), (3, 128)]
    assert len(weights_of(network)) == sum(rows * (columns + 1) for rows, columns in shapes) + 2 * 12 * 5


def test_the_scaler_keeps_the_statistics_of_everything_seen():
    scaler, rows = RunningScaler(2), th.randn(50, 2, generator=th.Generator().manual_seed(0)) * 1e-3 + 0.1
    for part in rows.split([1, 30, 19]):
        scaler.update(part)
    th.testing.assert_close(
        scaler(rows), (rows - rows.mean(0)) / rows.std(0, correction=0), atol=1e-3, rtol=0
    )
    model = frozen(Counter(4), 64, target_update_interval=64)
    for network in (model.q_net, model.q_net_target):  # episode, step, and their differences
        assert network.scaler.running_mean.tolist() == [7.5, 1.5, 0, 0.75]


def test_rewards_are_divided_by_the_spread_of_the_returns_or_the_largest_reward():
    assert frozen(Counter(1), 5, scale_rewards=True).reward_scale == 1
    model = frozen(Counter(10), 30, scale_rewards=True, gamma=1.0)
    assert model.reward_scale == pytest.approx(np.std(range(1, 11)), rel=1e-3)
    batch = model.replay_buffer.draw_sequences(8)
    scaled, divided = learn_from(model, batch), batch._replace(rewards=batch.rewards / model.reward_scale)
    model.scale_rewards = False
    th.testing.assert_close(scaled, learn_from(model, divided))


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped|render modes)")
@pytest.mark.parametrize(
    "space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.Dict(a=spaces.Discrete(2))]
)
def test_previous_reward(space):
    env = PreviousReward(Noise(space))
    observations = [env.reset()[0], env.step(0)[0], env.reset()[0]]
    assert all(observation in env.observation_space for observation in observations)
    rewards = [each["previous_reward"][0] if isinstance(each, dict) else each[-1] for each in observations]
    assert rewards == [0, 1, 0]
    check_env(PreviousReward(gym.make("CartPole-v1")), skip_render_check=True)


def test_many_frames_at_once_give_each_sequences_own_values():
    network = build(RecurrentDDQN, Noise(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "Cnn").q_net
    frames, actions = th.randint(256, (5, 30, 1, 36, 36), dtype=th.uint8), th.randint(3, (4, 30))
    states = th.zeros(30, sum(network.state_sizes))
    alone = [network(frames[:, [n]], actions[:, [n]], states[[n]]).q_values for n in range(30)]
    th.testing.assert_close(network(frames, actions, states).q_values, th.cat(alone, 1))
