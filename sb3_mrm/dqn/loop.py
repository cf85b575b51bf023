"""Collecting steps: SB3's loop, with budgets and intervals that may also be counted in episodes."""

import sys
from collections.abc import Callable
from typing import Self

import numpy as np
from stable_baselines3 import DQN as StockDQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import LinearSchedule, polyak_update, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_mrm.buffers.sb3.fit import check_masks
from sb3_mrm.checks import whole_number
from sb3_mrm.dqn import fast, replay
from sb3_mrm.dqn.fast import Acting, Collecting
from sb3_mrm.dqn.fast.guard import FastPath
from sb3_mrm.dqn.settings import Interval
from sb3_mrm.masks import current_masks, has_masks, keep_final_masks, random_action, with_next_masks


def epsilon_schedule(model: StockDQN, start: float) -> LinearSchedule:
    """The model's epsilon by progress, from ``start``."""
    # The schedule divides by the fraction when it is read before the first step.
    return LinearSchedule(start, model.exploration_final_eps, model.exploration_fraction or 1e-30)


class TrainingLoop(StockDQN):
    """Acts, stores and copies the target network, between SB3's calls of ``train``."""

    fast: bool
    uses_action_masks = False  # whether its env has `action_masks()`, or had when it was saved
    _last_masks: np.ndarray | None = None  # those of `_last_obs`
    _fast_path: FastPath
    _acting_networks: tuple[str, ...] = ("q_net",)  # those whose Q-values alone decide an action
    _total_episodes: int | None = None
    _episodes_just_ended = 0

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        total_episodes: int | None = None,
    ) -> Self:
        """Train the model. The other arguments are SB3's.

        :param total_timesteps: the budget in env steps
        :param tb_log_name: the name of the TensorBoard run; by default the name of the class
        :param total_episodes: the budget in episodes. If given, training progress (and so epsilon, the
            learning rate and beta) is counted in episodes, and ``total_timesteps`` is an optional cap.
        """
        if total_episodes is not None:
            total_episodes = whole_number("total_episodes", total_episodes, 1)
            total_episodes += 0 if reset_num_timesteps else self._episode_num
        elif total_timesteps is None:
            raise ValueError("learn() needs a budget: give total_timesteps or total_episodes")
        self._total_episodes = total_episodes
        steps = sys.maxsize // 2 if total_timesteps is None else total_timesteps
        name = tb_log_name or type(self).__name__
        try:
            return super().learn(steps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        finally:
            self._fast_path.release(self.replay_buffer)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Act and store for ``train_freq`` steps or episodes. Callbacks see SB3's local variables."""
        if self._out_of_episodes():
            return RolloutReturn(0, 0, continue_training=False)
        if self.policy.training:
            self.policy.set_training_mode(False)
        num_collected_steps = num_collected_episodes = 0
        has_callback = type(callback) is not ConvertCallback or callback.callback is not None
        continue_training = True
        callback.on_rollout_start()
        if self.uses_action_masks and (has_callback or self._last_masks is None):  # it may have changed them
            self._last_masks = current_masks(env)
        acting, collecting = self._rollout_shortcuts(env, replay_buffer)
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            agent = acting or self
            actions, buffer_actions = agent._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = (collecting or env).step(actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if has_callback:
                callback.update_locals(locals())
                # Even the step that a callback stops at is stored, so that training can resume from it.
                continue_training = bool(callback.on_step())
                acting, collecting = self._rollout_shortcuts(env, replay_buffer)

            self._update_info_buffer(infos, dones)
            if self.uses_action_masks:
                self._last_masks = current_masks(env)
                infos = with_next_masks(infos, dones, self._last_masks)
            storer = collecting or self
            storer._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
            self._episodes_just_ended = 0
            for idx, done in enumerate(dones.tolist()):  # noqa: B007 (callbacks may read both)
                self._episodes_just_ended += bool(done)
            self._episode_num += self._episodes_just_ended
            num_collected_episodes += self._episodes_just_ended
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            if not continue_training:
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
            if self._episodes_just_ended:
                if log_interval is not None and self._is_due((log_interval, "episode")):
                    self.dump_logs()
                if self._out_of_episodes():
                    break
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, True)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.uses_action_masks:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self.num_timesteps < learning_starts:
            actions = self._random_actions(n_envs, self._last_masks)
        else:
            actions, _ = self.predict(self._last_obs, deterministic=False, action_masks=self._last_masks)  # type: ignore[arg-type, call-arg]
        return actions, actions

    def _random_actions(self, count: int, masks: np.ndarray | None) -> np.ndarray:
        rows = [None] * count if masks is None else masks
        return np.array([random_action(self.action_space, mask) for mask in rows])

    def _shortcut[Shortcut](
        self, build: Callable[..., Shortcut | None], *subjects: object
    ) -> Shortcut | None:
        """Return one of the shortcuts in ``fast`` if it applies now. It only repeats plain code, faster."""
        return self._fast_path.find(build, *subjects) if self.fast else None

    def _rollout_shortcuts(
        self, env: VecEnv, buffer: ReplayBuffer
    ) -> tuple[Acting | None, Collecting | None]:
        acting = self._shortcut(Acting.of, self)
        return acting, self._shortcut(Collecting, self, env, buffer) if acting else None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._prepare_masks()
        if reset_num_timesteps or self._last_obs is None:
            self._on_env_reset()
        total_timesteps, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if total_timesteps > 0:
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        return total_timesteps, callback

    def _prepare_masks(self) -> None:
        """Check that the env, which may be a new one, and the buffer agree with the model about masks."""
        self._last_masks = None
        if self.env is None:  # SB3 will say so
            return
        if has_masks(self.env) != self.uses_action_masks:
            raise ValueError(
                "The model learns with action masks, but this env has no action_masks(): add the method, or "
                "load the model with uses_action_masks=False"
                if self.uses_action_masks
                else "This env has action masks, but the model was set up without: use load(path, env), or "
                "give the env to the constructor"
            )
        check_masks(self.replay_buffer, self)
        if self.uses_action_masks:
            keep_final_masks(self.env)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if progress_bar and self._total_episodes is not None:
            callback = CallbackList([super()._init_callback(callback), _EpisodeBar(self._total_episodes)])
            progress_bar = False
        return super()._init_callback(callback, progress_bar)

    def _on_env_reset(self) -> None:
        replay.close_windows(self.replay_buffer)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        by_episode = self._total_episodes
        done = self._episode_num / by_episode if by_episode else num_timesteps / total_timesteps
        self._current_progress_remaining = max(1.0 - done, 0.0)

    def _out_of_episodes(self) -> bool:
        return self._total_episodes is not None and self._episode_num >= self._total_episodes

    def _on_step(self) -> None:
        self._n_calls += 1
        self._sync_networks()
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _is_due(self, interval: Interval) -> bool:
        """Tell whether the latest step completed an interval."""
        count, unit = interval if isinstance(interval, (tuple, list)) else (interval, "step")
        if unit == "episode":
            return self._episode_num % count < self._episodes_just_ended
        return self._n_calls % max(count // self.n_envs, 1) == 0

    def _sync_networks(self) -> None:
        if self._is_due(self.target_update_interval):
            if shortcut := self._shortcut(fast.copy_to_target, self):
                shortcut(self.tau)
            else:
                polyak_update(self.q_net.parameters(), self.q_net_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)


class _EpisodeBar(ProgressBarCallback):
    """SB3's progress bar, counting episodes."""

    def __init__(self, total_episodes: int) -> None:
        super().__init__()
        self.total_episodes = total_episodes

    def _on_training_start(self) -> None:
        from tqdm.rich import tqdm  # optional; the parent has checked for it

        self.pbar = tqdm(total=self.total_episodes - self.model._episode_num)

    def _on_step(self) -> bool:
        self.pbar.update(int(self.locals["dones"].sum()))
        return True
