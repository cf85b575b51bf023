"""The buffers inside unmodified SB3 and sb3-contrib algorithms."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from pandas import read_csv
from sb3_contrib import QRDQN, TQC, CrossQ
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import functional as F

import sb3_mrm
from sb3_mrm import PartitionedReplayBuffer, PartitionStatsCallback, PrioritizedReplayBuffer
from sb3_mrm.buffers.sb3.adapter import TrackedBatch
from tests.buffers.streams import add, assert_same, fill, make, snapshot
from tests.buffers.test_against_sb3 import OBSERVATIONS, noise_env


def build(algorithm, env=None, buffer=PartitionedReplayBuffer, policy="MlpPolicy", options=None, **keywords):
    env = env or ("CartPole-v1" if issubclass(algorithm, DQN | QRDQN) else "Pendulum-v1")
    options = {"buffer_size": 150, "learning_starts": 20, "batch_size": 16, "seed": 0, **(options or {})}
    return algorithm(
        policy,
        env,
        replay_buffer_class=buffer,
        replay_buffer_kwargs=keywords,
        policy_kwargs={"net_arch": [16]} | ({"n_quantiles": 7} if issubclass(algorithm, QRDQN | TQC) else {}),
        **options,
    )


def all_priorities(model):
    return np.concatenate([model.replay_buffer.priorities(label) for label in model.replay_buffer.labels])


def step(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        th.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def target_of(model, batch, next_values):
    discounts = model.gamma if batch.discounts is None else batch.discounts
    return batch.rewards + (1 - batch.dones) * discounts * next_values


class ExplicitDQN(DQN):
    def train(self, gradient_steps, batch_size):
        self.replay_buffer.set_progress(1 - self._current_progress_remaining)
        batch = self.replay_buffer.draw(batch_size)
        with th.no_grad():
            target = target_of(self, batch, self.q_net_target(batch.next_observations).amax(1, keepdim=True))
        values = self.q_net(batch.observations).gather(1, batch.actions)
        losses = F.smooth_l1_loss(values, target, reduction="none")
        weights = batch.weights
        if self.replay_buffer.rule == "auto" and self.replay_buffer.prioritized:
            weights = weights * (values - target).detach().abs().clamp(min=1) ** self.replay_buffer.beta
        step(self.policy.optimizer, (losses * weights).mean(), self.max_grad_norm)
        if self.replay_buffer.prioritized:
            self.replay_buffer.update_priorities(batch.handles, values - target)


def act_and_tune_temperature(model, batch):
    actions, log_odds = model.actor.action_log_prob(batch.observations)
    temperature = model.log_ent_coef.detach().exp()
    excess = (log_odds[:, None] + model.target_entropy).detach()
    step(model.ent_coef_optimizer, -(model.log_ent_coef * excess).mean())
    return actions, log_odds, temperature


class ExplicitSAC(SAC):
    def train(self, gradient_steps, batch_size):
        self.replay_buffer.set_progress(1 - self._current_progress_remaining)
        batch = self.replay_buffer.draw(batch_size)
        actions, log_odds, temperature = act_and_tune_temperature(self, batch)
        with th.no_grad():
            next_actions, next_log_odds = self.actor.action_log_prob(batch.next_observations)
            next_values = th.minimum(*self.critic_target(batch.next_observations, next_actions))
            target = target_of(self, batch, next_values - temperature * next_log_odds[:, None])
        errors = [values - target for values in self.critic(batch.observations, batch.actions)]
        step(self.critic.optimizer, 0.5 * sum((error**2 * batch.weights).mean() for error in errors))
        if self.replay_buffer.prioritized:
            self.replay_buffer.update_priorities(batch.handles, (errors[0].abs() + errors[1].abs()) / 2)
        values = th.minimum(*self.critic(batch.observations, actions))
        step(self.actor.optimizer, (temperature * log_odds[:, None] - values).mean())
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)


def quantile_losses(estimates, targets):
    """Dabney et al.'s loss for each row and estimated quantile, from (..., N) and (..., M)."""
    levels = (th.arange(estimates.shape[-1]) + 0.5)[:, None] / estimates.shape[-1]
    estimates, targets = th.broadcast_tensors(estimates[..., None], targets[..., None, :])
    huber = F.huber_loss(estimates, targets, reduction="none")
    return (th.where(targets < estimates, 1 - levels, levels) * huber).mean(-1)


class ExplicitQRDQN(QRDQN):
    def train(self, gradient_steps, batch_size):
        self.replay_buffer.set_progress(1 - self._current_progress_remaining)
        batch, rows = self.replay_buffer.draw(batch_size), th.arange(batch_size)
        with th.no_grad():
            following = self.quantile_net_target(batch.next_observations)
            targets = target_of(self, batch, following[rows, :, following.mean(1).argmax(1)])
        estimates = self.quantile_net(batch.observations)[rows, :, batch.actions[:, 0]]
        losses = quantile_losses(estimates, targets).sum(1, keepdim=True)
        step(self.policy.optimizer, (losses * batch.weights).mean())
        self.replay_buffer.update_priorities(batch.handles, targets.mean(1) - estimates.mean(1))


class ExplicitTQC(TQC):
    def train(self, gradient_steps, batch_size):
        self.replay_buffer.set_progress(1 - self._current_progress_remaining)
        batch = self.replay_buffer.draw(batch_size)
        actions, log_odds, temperature = act_and_tune_temperature(self, batch)
        with th.no_grad():
            next_actions, next_log_odds = self.actor.action_log_prob(batch.next_observations)
            pooled = self.critic_target(batch.next_observations, next_actions).flatten(1).sort().values
            targets = target_of(self, batch, pooled[:, :-4] - temperature * next_log_odds[:, None])[:, None]
        estimates = self.critic(batch.observations, batch.actions)
        losses = quantile_losses(estimates, targets).mean(2)
        step(self.critic.optimizer, (losses * batch.weights).mean())
        errors = (targets.mean(2) - estimates.mean(2)).abs().mean(1)
        self.replay_buffer.update_priorities(batch.handles, errors)
        values = self.critic(batch.observations, actions).mean(2).mean(1, keepdim=True)
        step(self.actor.optimizer, (temperature * log_odds[:, None] - values).mean())
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)


@pytest.mark.parametrize(
    ("stock", "explicit", "steps"),
    [(DQN, ExplicitDQN, 600), (SAC, ExplicitSAC, 90), (QRDQN, ExplicitQRDQN, 200), (TQC, ExplicitTQC, 60)],
)
@pytest.mark.parametrize(
    "keywords",
    [
        {"buffer": PrioritizedReplayBuffer},
        {"alpha": 0.7, "bias_correction": 0.5, "n_steps": 3, "gamma": 0.99},
        {"alpha": 0, "bias_correction": 1},
        {},
    ],
)
def test_stock_training_equals_an_explicit_loop(stock, explicit, steps, keywords):
    ours, oracle = (build(algorithm, **keywords).learn(steps) for algorithm in (stock, explicit))
    th.testing.assert_close(ours.policy.state_dict(), oracle.policy.state_dict(), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(all_priorities(ours), all_priorities(oracle), rtol=1e-5)
    assert ours.replay_buffer.draw(16).weights.std() > 0


def test_the_default_leaves_the_quantiles_of_a_bet_where_they_are():
    """It pays 1, but loses 50 one time in five. The tenth percentile is a loss, and the median is not."""
    buffer = make(500, beta=1)
    for row in range(500):
        add(buffer, 0, reward=1 if row % 5 else -50, done=True)
    levels, quantiles = th.tensor([[0.1], [0.3], [0.5], [0.9]]), th.zeros(4, requires_grad=True)
    optimizer = th.optim.Adam([quantiles])
    for rate in np.geomspace(2, 0.05, 200):
        optimizer.param_groups[0]["lr"] = rate
        step(optimizer, quantile_huber_loss(quantiles.expand(256, 4), buffer.sample(256).rewards, levels))
    assert buffer.stats()[0]["prioritized"]
    # Within 1 of an outcome the Huber loss is quadratic, and the pulls of the two outcomes balance here.
    balanced = [-50 + 0.08 / 0.18, 1 - 0.14 / 0.24, 1 - 0.1 / 0.4, 1 - 0.02 / 0.72]
    assert quantiles.tolist() == pytest.approx(balanced, abs=0.15)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ])
def test_unweighted_partitions_work_everywhere(algorithm):
    model = build(algorithm, rule="signs").learn(40)
    assert (
        sum(stats["sampled"] for stats in model.replay_buffer.stats().values()) == 16 * model._n_updates > 0
    )


@pytest.mark.parametrize("algorithm", [TD3, DDPG, CrossQ])
def test_priorities_reach_the_other_critic_algorithms(algorithm):
    assert len(set(all_priorities(build(algorithm, buffer=PrioritizedReplayBuffer).learn(40)))) > 20


class LeavesPyTorch(DQN):
    def train(self, gradient_steps, batch_size):
        self.replay_buffer.sample(batch_size).rewards.numpy()


class OwnLoss(DQN):
    def train(self, gradient_steps, batch_size):
        batch = self.replay_buffer.sample(batch_size)
        ((self.q_net(batch.observations).gather(1, batch.actions) - batch.rewards) ** 2).mean().backward()


@pytest.mark.parametrize("algorithm", [OwnLoss, LeavesPyTorch])
@pytest.mark.parametrize("keywords", [{"alpha": 0.6}, {"bias_correction": 1}, {"scheme": "auto"}])
def test_algorithms_that_cannot_take_weights_fail_in_their_first_updates(algorithm, keywords):
    with pytest.raises(RuntimeError, match="without scheme, alpha and bias_correction"):
        build(algorithm, **keywords).learn(40)


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3, DDPG, CrossQ, QRDQN, TQC, OwnLoss, LeavesPyTorch])
def test_the_default_works_everywhere_and_says_whether_it_gets_errors(algorithm):
    buffer = build(algorithm).learn(60).replay_buffer
    gets_errors = algorithm not in (OwnLoss, LeavesPyTorch)
    assert {stats["prioritized"] for stats in buffer.stats().values()} == {gets_errors}
    assert np.allclose(buffer.draw(64).weights, 1) != gets_errors


@pytest.mark.parametrize("algorithm", [DQN, SAC, QRDQN, TQC, OwnLoss, LeavesPyTorch])
def test_tracking_errors_for_statistics_changes_nothing_that_is_learned(algorithm, monkeypatch):
    plain, reports = build(algorithm, scheme="auto", alpha=0).learn(48), []
    watched = build(algorithm, scheme="auto", alpha=0)
    watched.replay_buffer.track_td_errors = True
    monkeypatch.setattr(watched.replay_buffer, "update_priorities", lambda _, errors: reports.append(errors))
    assert_same(watched.learn(48).policy.state_dict(), plain.policy.state_dict())
    assert len(reports) == (0 if algorithm in (OwnLoss, LeavesPyTorch) else watched._n_updates)


@pytest.mark.parametrize("algorithm", [OwnLoss, LeavesPyTorch])
@pytest.mark.parametrize("is_saved", [False, True])
def test_an_algorithm_that_takes_no_weights_is_never_given_rows_by_stored_priorities(algorithm, is_saved):
    def second_model(**keywords):
        model, buffer = build(algorithm), build(DQN, **keywords).learn(40).replay_buffer
        model.replay_buffer = pickle.loads(pickle.dumps(buffer)) if is_saved else buffer
        return model

    with pytest.raises(RuntimeError, match="without scheme, alpha and bias_correction"):
        second_model(alpha=0.6).learn(60)
    with pytest.warns(UserWarning, match="drops its priorities"):
        model = second_model().learn(60)
    np.testing.assert_allclose(all_priorities(model), 3)
    assert not model.replay_buffer.stats()[0]["prioritized"]


@pytest.mark.parametrize("algorithm", [DQN, sb3_mrm.DQN])
@pytest.mark.parametrize("change", [lambda r: th.as_tensor(np.sign(r.numpy())), lambda r: r.flip(0)])
def test_the_default_does_without_priorities_under_a_sample_that_loses_the_weights(algorithm, change):
    class Own(PartitionedReplayBuffer):
        def sample(self, batch_size, env=None):
            samples = super().sample(batch_size, env)
            return samples._replace(rewards=change(samples.rewards))

    model = build(algorithm, buffer=Own).learn(60)
    assert model._n_updates == 10 and not model.replay_buffer.stats()[0]["prioritized"]
    with pytest.raises(RuntimeError, match="order"):
        build(algorithm, buffer=Own, alpha=0.6).learn(60)


def test_looking_at_batches_changes_no_priority_and_raises_nothing():
    def look(*_):
        before = all_priorities(model)
        for _ in range(8):
            batch = model.replay_buffer.sample(16) if len(before) else None
        if batch:
            values = model.q_net(batch.observations).gather(1, batch.actions)
            F.smooth_l1_loss(values, batch.rewards + 1).item()
            (values - batch.rewards).abs().mean().item()
            rewards = batch.rewards
            assert th.cat([rewards, model.replay_buffer.sample(2).rewards]).sum() == 18
            assert repr(rewards[0]) == "tensor([1.])" and f"{rewards.mean():.1f}" == "1.0"
            assert type(copy.deepcopy(rewards)) is type(pickle.loads(pickle.dumps(rewards))) is th.Tensor
        assert_same(all_priorities(model), before)
        return True

    model = build(DQN, buffer=PrioritizedReplayBuffer)
    model.learn(40, ConvertCallback(look))
    assert len(set(all_priorities(model))) > 5


def tracked(batch):
    return TrackedBatch(make(rule="uniform", bias_correction=1), batch, 0).track(batch.rewards)


@pytest.mark.parametrize("shape", [(4, 1), (4,)])
def test_weights_are_not_broadcast(shape):
    batch = fill(make(), range(4)).draw(4)._replace(weights=th.tensor([[1.0], [0], [0], [0]]))
    values = th.tensor([3.0, 5, 7, 9], requires_grad=True)
    F.mse_loss(values.reshape(shape), tracked(batch).reshape(shape)).backward()
    assert values.grad.tolist() == [2 * 3 / 4, 0, 0, 0]


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [th.float32, th.float64])
def test_only_the_td_loss_is_weighted_with_the_target_on_either_side(loss, reduction, dtype):
    batch = fill(make(), range(3)).draw(3)._replace(weights=th.tensor([[2.0], [0], [0.5]]))
    values = th.tensor([[3.0], [-5], [0.25]], dtype=dtype, requires_grad=True)
    (plain,) = th.autograd.grad(loss(batch.rewards.to(dtype), values, reduction=reduction).sum(), values)
    target = tracked(batch).to(dtype)
    (3 * loss(target, values, reduction=reduction).sum() + values.sum()).backward()
    th.testing.assert_close(values.grad, 3 * plain * batch.weights + 1)


@pytest.mark.parametrize("algorithm", [DQN, sb3_mrm.DQN])
def test_a_model_that_is_trained_without_learn_gets_unbiased_weights(algorithm):
    model = build(algorithm)
    model.replay_buffer = build(DQN).learn(20).replay_buffer
    model.set_logger(configure(None, []))
    model.train(gradient_steps=1, batch_size=4)
    assert model.replay_buffer.beta == 1


def test_the_models_seed_reproduces_a_run():
    first, again, other = (build(DQN, alpha=0.5, options={"seed": seed}).learn(100) for seed in (1, 1, 2))
    assert_same(first.policy.state_dict(), again.policy.state_dict())
    assert_same(first.replay_buffer.draw(16), again.replay_buffer.draw(16))
    assert first.replay_buffer.stats() != other.replay_buffer.stats()


@pytest.mark.parametrize("name", ["discrete", "multi_discrete", "multi_binary", "dict"])
def test_every_observation_space_trains_with_everything_on(name):
    env, policy = (
        noise_env(OBSERVATIONS[name] if name != "discrete" else gym.spaces.Discrete(5), n_envs=2),
        "MlpPolicy",
    )
    if name == "dict":
        vector_only = gym.spaces.Dict({key: OBSERVATIONS[name][key] for key in ("state", "vector")})
        env, policy = (
            VecNormalize(noise_env(vector_only, n_envs=2), norm_obs_keys=["vector"]),
            "MultiInputPolicy",
        )
    model = build(DQN, env, policy=policy, alpha=0.6, n_steps=9, gamma=0.99, options={"learning_starts": 0})
    assert len(set(all_priorities(model.learn(80)))) > 5


def test_timeouts_bootstrap_from_the_true_last_observation():
    env = make_vec_env("MountainCar-v0", env_kwargs={"max_episode_steps": 3})
    model = build(DQN, env, rule="uniform", options={"optimize_memory_usage": True}).learn(12)
    stored = model.replay_buffer.transitions("all")
    assert not stored.dones.any()
    assert (stored.observations[::3, 1] == 0).all() and (stored.next_observations[:, 1] != 0).all()


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("how", ["learn again", "optimize_memory_usage", "save and load"])
def test_no_window_spans_two_calls_of_learn(how, tmp_path):
    options = {"optimize_memory_usage": how == "optimize_memory_usage"}
    model = build(DQN, "MountainCar-v0", rule="uniform", n_steps=3, gamma=0.5, options=options).learn(4)
    if how == "save and load":
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = DQN.load(tmp_path / "model", gym.make("MountainCar-v0"))
        model.load_replay_buffer(tmp_path / "buffer")
    stored = model.learn(4).replay_buffer.transitions("all")
    assert stored.discounts[:, 0].tolist() == [1 / 8, 1 / 8, 1 / 4, 1 / 2, 1 / 8, 1 / 8]
    assert not stored.dones.any()


@pytest.mark.parametrize("rule", ["auto", "cart_pole"])
def test_a_model_loads_with_a_buffer_of_one(rule, tmp_path):
    build(DQN, rule=rule).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", gym.make("CartPole-v1"), buffer_size=1).learn(40)
    assert model.replay_buffer.size() == 1


@pytest.mark.parametrize("labels", [(0, 7), (False, True), (None, 0.5)])
def test_labels_survive_the_json_in_a_saved_model(labels, tmp_path):
    class Labels(gym.Wrapper):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"kind": labels[action]}

    build(DQN, rule="info:kind", quotas=dict.fromkeys(labels, 1)).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", Labels(gym.make("CartPole-v1"))).learn(40)
    assert model.replay_buffer.labels == labels
    assert all(model.replay_buffer.transitions(label).actions.mean() == at for at, label in enumerate(labels))


def test_the_callback_logs_each_partition(capsys):
    long_name = "a label far longer than the console table can show "
    labels = [long_name + "1", long_name + "2", "ended"]
    rule = lambda t: labels[2 if t.terminated else t.action]  # noqa: E731
    model = build(DQN, rule=rule, quotas=dict.fromkeys(labels, 1), options={"verbose": 1})
    model.learn(100, PartitionStatsCallback(), log_interval=1)
    stats, logged = snapshot(model.replay_buffer)[1]["ended"], model.logger.name_to_value
    assert logged["replay_fill/ended"] == stats["stored"] / 150 > 0
    assert all(logged[f"replay_{key}/ended"] == stats[key] for key in ("arrivals", "sampled_share", "age"))
    assert "replay_sampled_share/" in capsys.readouterr().out
    with pytest.raises(TypeError, match="replay_buffer_class"):
        build(DQN, buffer=None).learn(1, PartitionStatsCallback())


def test_a_rule_sees_the_action_that_the_env_got():
    class TellsAction(gym.Wrapper):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"action": action}

    seen = []
    build(SAC, TellsAction(gym.make("Pendulum-v1")), rule=lambda t: seen.append(t) or 0, quotas=[1]).learn(10)
    np.testing.assert_allclose([t.action for t in seen], [t.info["action"] for t in seen], atol=1e-6)


@pytest.mark.parametrize(("algorithm", "looks"), [(DQN, 9), (sb3_mrm.DQN, 4)])
def test_a_train_method_may_look_at_more_batches(algorithm, looks):
    class Curious(algorithm):
        def train(self, **keywords):
            super().train(**keywords)
            assert all(self.replay_buffer.sample(4).rewards.sum() == 4 for _ in range(looks))

    build(Curious, alpha=0.6).learn(40)


def test_odd_labels_keep_sb3s_csv_log_readable(tmp_path):
    model = build(DQN, rule=lambda t: (t.action, '"'), quotas={(0, '"'): 1, (1, '"'): 1})
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(100, PartitionStatsCallback(), log_interval=1)
    log = read_csv(tmp_path / "progress.csv")
    assert (log.filter(like="replay_arrivals").sum(axis=1) == log["time/total_timesteps"] - 1).all()


@pytest.mark.filterwarnings("ignore:.*n_steps")
def test_a_models_n_steps_that_the_buffer_would_override_is_refused():
    class Own(PartitionedReplayBuffer):
        def sample(self, *args, **kwargs):
            return super().sample(*args, **kwargs)

    buffer = {"replay_buffer_class": Own, "replay_buffer_kwargs": {"gamma": 0.99}}
    with pytest.raises(RuntimeError, match="n_steps 1, but the model has 2"):
        DQN("MlpPolicy", "CartPole-v1", learning_starts=0, **buffer, n_steps=2).learn(8)


def test_the_models_gamma_counts_whenever_it_is_set():
    model = build(DQN, "MountainCar-v0", rule="uniform", n_steps=2, gamma=0.5)
    with pytest.warns(UserWarning, match="gamma=0.99 replaces gamma=0.5"):
        model.learn(40)
    for gamma in (0.25, 0.0):
        model.gamma = gamma
        model.train(1, 8)
        batch = model.replay_buffer.draw(8)
        assert (batch.rewards == -1 - gamma).all() and (batch.discounts == gamma**2).all()


def test_a_loaded_buffer_of_other_actions_is_refused(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=0, buffer_size=9)
    model.replay_buffer = PartitionedReplayBuffer(9, model.observation_space, spaces.Discrete(5))
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(RuntimeError, match=r"action_space Discrete\(5\), but the model has Discrete\(2\)"):
        model.learn(8)
