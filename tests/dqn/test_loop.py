"""Acting, storing, schedules and budgets."""

import inspect

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_mrm import DQN, PartitionedReplayBuffer, PrioritizedReplayBuffer
from sb3_mrm.dqn.fast import Collecting
from tests.dqn.helpers import (
    ALGORITHMS,
    AwkwardExtractor,
    Counter,
    Noise,
    Watch,
    assert_same_weights,
    build,
    weights_of,
)

GREEDY = {"learning_starts": 0, "exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}


def test_signature_and_defaults_are_sb3s():
    for method in ("__init__", "predict"):
        stock, ours = (inspect.signature(getattr(cls, method)).parameters.values() for cls in (sb3.DQN, DQN))
        assert [(p.name, p.default) for p in ours][: len(stock)] == [(p.name, p.default) for p in stock]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_greedy_run_stores_logs_and_shows_callbacks_what_sb3s_does(n_envs, normalize):
    def read(callback):
        names = ["new_obs", "rewards", "dones", "actions", "buffer_actions", "num_collected_steps"]
        infos = [{**info, "episode": "episode" in info} for info in callback.locals["infos"]]
        return [callback.locals[name] for name in names], infos, sorted(callback.locals)

    runs = []
    for algorithm in (sb3.DQN, DQN):
        env = make_vec_env("CartPole-v1", n_envs, env_kwargs={"max_episode_steps": 9})
        model = build(
            algorithm, VecNormalize(env) if normalize else env, gradient_steps=0, buffer_size=50, **GREEDY
        )
        watch = Watch(read)
        model.learn(120, watch, log_interval=None)
        stored = {
            name: value
            for name, value in vars(model.replay_buffer).items()
            if isinstance(value, (np.ndarray, int))
        }
        runs.append((watch.seen, stored, model._episode_num, dict(model.logger.name_to_value)))
    for (*stock, stock_names), (*ours, our_names) in zip(runs[0][0], runs[1][0], strict=True):
        np.testing.assert_equal(ours, stock)
        assert set(stock_names) <= set(our_names)
    np.testing.assert_equal(runs[1][1:], runs[0][1:])


@pytest.mark.parametrize("fast", [False, True])
def test_a_whole_run_in_one_env_equals_sb3s_from_the_same_seed(fast):
    settings = {
        "train_freq": 16,
        "gradient_steps": 8,
        "target_update_interval": 60,
        "learning_starts": 20,
        "exploration_fraction": 0.8,
        "learning_rate": lambda left: 1e-3 * left,
    }
    stock = build(sb3.DQN, "MountainCar-v0", **settings).learn(320)
    models = stock, build(DQN, "MountainCar-v0", fast=fast, **settings).learn(320)
    np.testing.assert_equal(*(model.replay_buffer.actions for model in models))
    assert_same_weights(*(model.policy for model in models), rtol=1e-3, atol=1e-4)


def step_function(env):
    model = build(DQN, env, "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp")
    return model._shortcut(Collecting, model, env, model.replay_buffer).step


def test_steps_are_safe_from_envs_that_reuse_their_objects():
    class Thrifty(Counter):
        def __init__(self):
            super().__init__(length=2)
            self.array = np.zeros(2, np.float32)
            self.info = {"nested": [self.array]}

        def observe(self):
            self.array[:] = super().observe()
            return self.array

        def step(self, action):
            return *super().step(action)[:4], self.info

    env = DummyVecEnv([Thrifty])
    env.reset()
    first, second, third = (step_function(env)(np.zeros(1, int)) for _ in range(3))
    assert first[0].tolist() == [[0, 1]] and first[3][0]["nested"][0].tolist() == [0, 1]
    assert second[3][0]["terminal_observation"].tolist() == [0, 2]
    assert "terminal_observation" not in third[3][0]


def test_steps_with_dict_observations_equal_sb3s():
    def make():
        return Noise(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(9)))

    ours, stock = (DummyVecEnv([make, make]) for _ in range(2))
    np.testing.assert_equal(ours.reset(), stock.reset())
    steps = [[step(np.zeros(2, int)) for _ in range(12)] for step in (step_function(ours), stock.step)]
    np.testing.assert_equal(*steps)


@pytest.mark.parametrize("n_envs", [1, 8])
def test_each_env_tosses_its_own_coin(n_envs):
    epsilon = {"exploration_initial_eps": 0.6, "exploration_final_eps": 0.6}
    model = build(DQN, make_vec_env(Counter, n_envs), learning_starts=0, gradient_steps=0, **epsilon)
    model.q_net.q_net[-1].bias.data[0] = 1e6
    watch = Watch(lambda callback: callback.locals["actions"])
    model.learn(1000 * n_envs, watch)
    predicted = model.predict(np.zeros((3000, 2), np.float32))[0]
    for actions in (np.ravel(watch.seen), predicted):
        np.testing.assert_allclose(np.bincount(actions) / len(actions), [0.6, 0.2, 0.2], atol=0.04)
    if n_envs > 1:
        assert abs(np.corrcoef(np.array(watch.seen).T[:2] == 0)[0, 1]) < 0.1


def test_a_subclass_can_choose_the_actions():
    class AlwaysTwo(DQN):
        def predict(self, observation, *args, **kwargs):
            return np.full(len(observation), 2), None

    model = build(AlwaysTwo, Counter(), learning_starts=0).learn(20)
    assert (model.replay_buffer.actions[:20] == 2).all()


def test_acting_switches_dropout_and_batch_norm_off():
    model = build(
        DQN, policy_kwargs={"features_extractor_class": AwkwardExtractor}, target_update_interval=40
    )
    watch = Watch(lambda callback: callback.model.q_net.features_extractor.layers.training)
    model.learn(36, watch)
    assert not any(watch.seen[9:]) and not model.q_net_target.training
    model.gradient_steps = 0
    model.learn(4, reset_num_timesteps=False)
    assert model.batch_norm_stats[0].abs().sum() > 0
    th.testing.assert_close(model.batch_norm_stats_target, model.batch_norm_stats)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_episode_budget_drives_every_schedule(algorithm):
    class Lengthening(Counter):
        def reset(self, **kwargs):
            self.length += 1
            return super().reset(**kwargs)

    model = build(
        algorithm,
        Lengthening(0),
        learning_rate=lambda remaining: 1e-3 * remaining,
        learning_starts=0,
        train_freq=(1, "episode"),
        exploration_fraction=0.5,
        exploration_initial_eps=0.9,
        exploration_final_eps=0.1,
        replay_buffer_class=PrioritizedReplayBuffer,
    )
    watch = Watch(
        lambda c: (
            model.exploration_rate,
            model.policy.optimizer.param_groups[0]["lr"],
            model.replay_buffer.beta,
        )
    )
    model.learn(callback=watch, total_episodes=8)
    assert (model._episode_num, model.num_timesteps) == (8, 36)
    episodes = np.repeat(np.arange(8), np.arange(1, 9))
    expected = [np.maximum(0.9 - 0.2 * episodes, 0.1), 1e-3 * (1 - episodes / 8), 0.4 + 0.6 * episodes / 8]
    np.testing.assert_allclose(np.transpose(watch.seen), expected, rtol=1e-3)


def test_budgets():
    model = build(DQN, Counter(), train_freq=64)
    assert model.learn(total_episodes=3, progress_bar=True).num_timesteps == 15
    assert model.learn(total_episodes=2, reset_num_timesteps=False).num_timesteps == 25
    assert model.learn(64, total_episodes=1000).num_timesteps == 64
    assert model.learn(128)._current_progress_remaining == 0
    with pytest.raises(ValueError, match="total_timesteps or total_episodes"):
        model.learn()


@pytest.mark.parametrize(
    ("interval", "n_envs", "copies"),
    [(7, 1, [7, 14, 21]), ([2, "episode"], 1, [10, 20]), (16, 2, [8, 16]), ((4, "episode"), 3, [10, 15, 20])],
)
def test_target_copies(interval, n_envs, copies):
    model = build(
        DQN,
        make_vec_env(Counter, n_envs),
        target_update_interval=interval,
        tau=0.25,
        gradient_steps=0,
        train_freq=1,
    )
    model.q_net.q_net[0].bias.data[0], model.q_net_target.q_net[0].bias.data[0] = 0.0, 1.0
    watch = Watch(lambda _: model.q_net_target.q_net[0].bias[0].item())
    model.learn(22 * n_envs, watch)
    assert watch.seen == [0.75 ** sum(step >= copy for copy in copies) for step in range(22)]


def test_glorot_initialisation():
    model = build(DQN, weight_init="glorot", policy_kwargs={"net_arch": [200, 100]})
    layer = model.q_net.q_net[2]
    assert layer.weight.abs().max().item() == pytest.approx((6 / 300) ** 0.5, rel=0.01)
    assert not layer.bias.any()
    assert_same_weights(model.q_net, model.q_net_target)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_seed_fixes_the_run(algorithm):
    first, second, other = (weights_of(build(algorithm, seed=seed).learn(60).q_net) for seed in (1, 1, 2))
    assert th.equal(first, second) and not th.equal(first, other)


@pytest.mark.parametrize("buffer_class", [NStepReplayBuffer, PartitionedReplayBuffer])
@pytest.mark.parametrize("through_disk", [False, True])
def test_no_return_spans_a_reset(buffer_class, through_disk, tmp_path):
    class Still(Counter):
        """Gives the buffer no sign of a reset, and pays a hundred times more after one."""

        def observe(self):
            return np.zeros(2, np.float32)

        def step(self, action):
            return self.observe(), 100.0**self.episode, False, False, {}

    model = build(DQN, Still(), replay_buffer_class=buffer_class, n_steps=3, gamma=1.0).learn(8)
    if through_disk:
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = DQN.load(tmp_path / "model", model.env)
        model.load_replay_buffer(tmp_path / "buffer")
    batch = model.learn(8, reset_num_timesteps=not through_disk).replay_buffer.sample(500)
    assert {1, 2, 3, 300} <= set(batch.rewards.flatten().tolist()) <= {1, 2, 3, 100, 200, 300}
    assert not batch.dones.any()


def test_training_resumes_where_a_callback_stopped_it():
    model = build(DQN, Counter(100)).learn(50, Watch(stop_at=3)).learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.observations[:7, 0, 1].tolist() == list(range(7))
    assert model.replay_buffer.next_observations[:7, 0, 1].tolist() == list(range(1, 8))
