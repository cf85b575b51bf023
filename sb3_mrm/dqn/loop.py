"""The training loop that all our algorithms share."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3 import DQN as StockDQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.buffers.sb3.fit import follow_model
from sb3_mrm.checks import whole_number
from sb3_mrm.dqn import replay
from sb3_mrm.dqn.networks import QFunction, blend
from sb3_mrm.dqn.settings import Interval
from sb3_mrm.dqn.stepping import step_function
from sb3_mrm.dqn.update import Updater, check_loss

SelfLoop = TypeVar("SelfLoop", bound="TrainingLoop")


def epsilon_schedule(model: Any, start: float) -> LinearSchedule:
    """The model's epsilon by progress, from ``start``."""
    # The schedule divides by the fraction when it is read before the first step.
    return LinearSchedule(start, model.exploration_final_eps, model.exploration_fraction or 1e-30)


class Lesson(NamedTuple):
    """What one gradient step learns from: the arguments of ``_loss``, and its rows' handles."""

    arguments: tuple[Any, ...]
    handles: Any


class TrainingLoop(StockDQN):
    """Act, store, draw, step and update priorities, with a budget in steps or in episodes.

    A variant says how it acts (``_sample_action``), what it learns from (``_lessons``), how it computes
    the loss (``_loss``) and how it copies networks (``_sync_networks``).
    """

    _updater: Updater
    _total_episodes: int | None = None

    def learn(
        self: SelfLoop,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        total_episodes: int | None = None,
    ) -> SelfLoop:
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
        total_timesteps, callback = self._setup_learn(
            sys.maxsize // 2 if total_timesteps is None else total_timesteps,
            callback,
            reset_num_timesteps,
            tb_log_name or type(self).__name__,
            progress_bar,
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None and self.replay_buffer is not None

        while self.num_timesteps < total_timesteps and not self._out_of_episodes():
            rollout = self.collect_rollouts(
                self.env,
                callback=callback,
                train_freq=self.train_freq,  # type: ignore[arg-type]
                replay_buffer=self.replay_buffer,
                learning_starts=self.learning_starts,
                log_interval=log_interval,
            )
            if not rollout.continue_training:
                break
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
            if self.num_timesteps > self.learning_starts and gradient_steps > 0:
                self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)

        callback.on_training_end()
        return self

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
        step = step_function(env)
        by_episode = train_freq.unit is TrainFrequencyUnit.EPISODE
        num_collected_steps = num_collected_episodes = 0
        continue_training = True
        has_callback = type(callback) is not ConvertCallback or callback.callback is not None
        callback.on_rollout_start()
        while (num_collected_episodes if by_episode else num_collected_steps) < train_freq.frequency:
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = step(actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if has_callback:
                callback.update_locals(locals())
                # Even the step that a callback stops at is stored, so that training can resume from it.
                continue_training = bool(callback.on_step())

            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
            self._episodes_just_ended = dones.tolist().count(True)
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

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take ``gradient_steps`` gradient steps."""
        buffer, optimizer = self.replay_buffer, self.policy.optimizer
        self._update_learning_rate(optimizer)
        if isinstance(buffer, PartitionedReplayBuffer):
            follow_model(buffer, self)
            buffer.set_progress(1 - self._current_progress_remaining)
        prioritized, fixed_loss = replay.is_prioritized(buffer), self._fixed_loss()
        total_loss: Any = 0.0
        for lesson in self._lessons(gradient_steps, batch_size):
            self._online.set_training_mode(True)
            loss, td_errors = self._updater.step(
                lesson.arguments, self._online, optimizer, self.max_grad_norm, fixed_loss
            )
            total_loss += loss.item() if loss.is_cpu else loss  # reading it would wait for the device
            if prioritized:
                buffer.update_priorities(lesson.handles, td_errors)  # type: ignore[union-attr]
        self._online.set_training_mode(False)
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", check_loss(float(total_loss)) / max(gradient_steps, 1))

    @abstractmethod
    def _lessons(self, gradient_steps: int, batch_size: int) -> Iterator[Lesson]:
        """Yield one lesson for each gradient step, each after the previous step was taken."""

    @abstractmethod
    def _loss(self, *arguments: Any) -> tuple[th.Tensor, th.Tensor | None]:
        """Return a lesson's loss and, if the buffer has priorities, one TD error for each of its rows."""

    def _fixed_loss(self) -> str | None:
        """Name the loss if it is known to launch the same kernels on every batch, so a GPU can replay it."""
        return None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None:
            self._on_env_reset()
        self._bind_networks()
        total_timesteps, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if total_timesteps > 0:
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        return total_timesteps, callback

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if progress_bar and self._total_episodes is not None:
            callback = CallbackList([super()._init_callback(callback), _EpisodeBar(self._total_episodes)])
            progress_bar = False
        return super()._init_callback(callback, progress_bar)

    def _bind_networks(self) -> None:
        """Look at the networks afresh, since users may change their structure between calls to learn()."""
        self._online, self._target = QFunction(self.q_net), QFunction(self.q_net_target)

    def _on_env_reset(self) -> None:
        replay.close_windows(self.replay_buffer)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._vec_normalize_env is not None or True in dones.tolist():
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        else:  # nothing to unnormalise or replace, so nothing to copy
            replay.add_mid_episode(
                replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos
            )
            self._last_original_obs, self._last_obs = self._last_obs, new_obs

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
            blend(self._online.parameters, self._target.parameters, self.tau)
            blend(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_online", "_target", "_updater", "batch_norm_stats", "batch_norm_stats_target"]
        return [*super()._excluded_save_params(), *rebuilt]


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
