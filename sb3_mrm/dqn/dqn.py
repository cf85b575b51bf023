"""Deep Q-learning with SB3's interface."""

import io
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from stable_baselines3.her import HerReplayBuffer

from sb3_mrm.buffers.sb3.fit import check_fit
from sb3_mrm.checks import find_function, real_number, whole_number
from sb3_mrm.dqn import replay
from sb3_mrm.dqn.gru_policies import MlpGruPolicy
from sb3_mrm.dqn.loop import Lesson, TrainingLoop, epsilon_schedule
from sb3_mrm.dqn.networks import Observation, glorot_init
from sb3_mrm.dqn.settings import Interval, as_interval, choice, within_limits
from sb3_mrm.dqn.symmetries import check_symmetry
from sb3_mrm.dqn.targets import LOSSES, greedy_values, td_loss, td_targets
from sb3_mrm.dqn.update import Updater
from sb3_mrm.files import reading, save_whole

FORMAT_VERSION = 1
SelfDQN = TypeVar("SelfDQN", bound="DQN")


class DQN(TrainingLoop):
    """SB3's DQN, faster, with importance weights and priorities from our buffers.

    The arguments up to ``device`` are those of ``stable_baselines3.DQN``, with the same defaults.

    :param n_steps: length of the returns; passed on to the buffer together with ``gamma``
    :param target_update_interval: env steps between target copies, or a pair such as ``(5, "episode")``
    :param double_q: let the online network choose the action that the target network values
    :param loss: ``"huber"`` or ``"mse"`` (squared error)
    :param weight_init: ``"default"`` (PyTorch's) or ``"glorot"`` (Glorot-uniform weights, zero biases)
    :param compile: run the update through ``torch.compile``, which needs a C++ compiler
    :param augment: maps a batch's observations, actions and next observations to others that the task's
        symmetries make equally true; a function, or its dotted import path
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: Interval = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: Interval = 10000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        loss: str = "huber",
        weight_init: str = "default",
        compile: bool = False,
        augment: Callable[..., Any] | str | None = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,  # type: ignore[arg-type]
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,  # type: ignore[arg-type]
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.double_q = double_q
        self.loss = loss
        self.weight_init = weight_init
        self.compile = compile
        self.augment = augment
        self.format_version = FORMAT_VERSION
        self._episodes_just_ended = 0
        if _init_setup_model:
            vars(self).update(within_limits(vars(self)))
            self._setup_model()

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return actions and the state. Unless ``deterministic``, each env tosses its own epsilon coin."""
        actions, state = self.policy.predict(observation, state, episode_start, deterministic)
        return (actions if deterministic else self._explore(actions)), state

    def save(self, path: str | pathlib.Path | io.BufferedIOBase, *args: Any, **kwargs: Any) -> None:
        """Save as SB3 does. An existing file is replaced only once the new one is complete."""
        save_whole(super().save, "zip", path, *args, **kwargs)

    @classmethod
    def load(
        cls: type[SelfDQN], path: str | pathlib.Path | io.BufferedIOBase, *args: Any, **kwargs: Any
    ) -> SelfDQN:
        """Load as SB3 does, naming a file that is cut short."""
        with reading(path):
            return super().load(path, *args, **kwargs | within_limits(kwargs))

    def save_replay_buffer(self, path: str | pathlib.Path | io.BufferedIOBase) -> None:
        """Save the buffer, replacing an existing file as :meth:`save` does."""
        save_whole(super().save_replay_buffer, "pkl", path)

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a buffer as SB3 does, keeping the current one if the saved one does not fit the model."""
        current = self.replay_buffer
        try:
            with reading(path):
                super().load_replay_buffer(path, truncate_last_traj)
            assert self.replay_buffer is not None
            check_fit(self.replay_buffer, self, replaces=current)
        except Exception:
            self.replay_buffer = current
            raise
        replay.close_windows(self.replay_buffer)

    def _check_settings(self) -> None:
        """Check and tidy the settings; ``load`` can override any of them, so the constructor is too early."""
        if self.format_version > FORMAT_VERSION:
            raise ValueError("This model was saved by a later release of sb3_mrm: upgrade to load it")
        self.format_version = FORMAT_VERSION
        if self.action_space.start != 0:  # type: ignore[attr-defined]
            raise ValueError(f"Actions must start at 0, unlike {self.action_space}: shift them in a wrapper")
        self._check_policy()
        self.loss = choice("loss", self.loss, LOSSES)
        self.weight_init = choice("weight_init", self.weight_init, ("default", "glorot"))
        self.double_q = choice("double_q", self.double_q, (False, True))
        self.compile = choice("compile", self.compile, (False, True))
        for name in ("buffer_size", "batch_size", "n_steps"):  # `custom_objects` can replace them too
            setattr(self, name, whole_number(name, getattr(self, name), 1))
        self.learning_starts = int(real_number("learning_starts", self.learning_starts, 0))
        self.gradient_steps = whole_number("gradient_steps", self.gradient_steps, -1)
        for name in ("gamma", "tau", "exploration_initial_eps", "exploration_final_eps"):
            setattr(self, name, real_number(name, getattr(self, name), 0, 1))
        for name in ("train_freq", "target_update_interval"):
            setattr(self, name, as_interval(name, getattr(self, name)))
        self._convert_train_freq()

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            known = ", ".join(self.policy_aliases)
            raise ValueError(f"{type(self).__name__} has no policy {policy_name!r}: use one of {known}")
        return self.policy_aliases[policy_name]

    def _check_policy(self) -> None:
        if issubclass(self.policy_class, MlpGruPolicy):
            raise ValueError(f"{self.policy_class.__name__} needs RecurrentDDQN, not {type(self).__name__}")

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.exploration_schedule = epsilon_schedule(self, self.exploration_initial_eps)
        self.policy = self.policy_class(  # type: ignore[assignment]
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs
        ).to(self.device)
        self._create_aliases()
        if self.weight_init == "glorot":
            glorot_init(self.q_net.modules())
            self.q_net_target.load_state_dict(self.q_net.state_dict())
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])
        if self.replay_buffer is None:
            buffer_class, kwargs = self._choose_buffer()
            if issubclass(buffer_class, HerReplayBuffer):
                assert self.env is not None, "You must pass an environment when using `HerReplayBuffer`"
                kwargs["env"] = self.env
            self.replay_buffer = buffer_class(
                self.buffer_size,
                self.observation_space,
                self.action_space,
                device=self.device,
                n_envs=self.n_envs,
                optimize_memory_usage=self.optimize_memory_usage,
                **kwargs,
            )
        self._updater = Updater(self._loss, self.compile, self.device)
        self._bind_networks()

    def _choose_buffer(self) -> tuple[type[ReplayBuffer], dict[str, Any]]:
        if self.replay_buffer_kwargs.get("sequence_length") is not None:
            raise ValueError(
                f"{type(self).__name__} learns from transitions: use RecurrentDDQN for sequences"
            )
        return replay.choose_buffer(
            self.replay_buffer_class,
            self.replay_buffer_kwargs,
            self.observation_space,
            self.n_steps,
            self.gamma,
        )

    def _bind_networks(self) -> None:
        super()._bind_networks()
        self._augment = None if self.augment is None else self._find_augment()
        # Subclasses that choose actions their own way, such as by masking, must be asked.
        self._acts_through_predict = (
            type(self).predict is not DQN.predict
            or getattr(type(self.policy), "predict", None) is not DQNPolicy.predict
            or getattr(type(self.policy), "_predict", None) is not DQNPolicy._predict
            or getattr(type(self.q_net), "_predict", None) is not QNetwork._predict
        )

    def _find_augment(self) -> Callable[..., Any]:
        function = find_function("augment", self.augment)
        check_symmetry(function, self.observation_space, self.action_space)
        return function

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        assert self._last_obs is not None
        if self.num_timesteps < learning_starts:
            actions = self._random_actions(n_envs)
        else:
            actions = self._act(self._last_obs, n_envs)
        return actions, actions

    def _act(self, observations: Observation, n_envs: int) -> np.ndarray:
        if self._acts_through_predict:
            return self.predict(observations)[0]
        if n_envs > 1:
            return self._explore(self._online.evaluate(observations).argmax(1))
        if np.random.random() < self.exploration_rate:
            return self._random_actions(1)
        return self._online.evaluate(observations).argmax(1)

    def _explore(self, actions: np.ndarray) -> np.ndarray:
        """Replace each action by a random one with probability epsilon."""
        explores = np.random.random(actions.shape) < self.exploration_rate
        return np.where(explores, self._random_actions(actions.shape), actions)

    def _random_actions(self, shape: int | tuple[int, ...]) -> np.ndarray:
        # Several times quicker than `randint` for a few numbers.
        return (np.random.random(shape) * float(self.action_space.n)).astype(np.int64)  # type: ignore[attr-defined]

    def _lessons(self, gradient_steps: int, batch_size: int) -> Iterator[Lesson]:
        buffer = self.replay_buffer
        assert buffer is not None
        for batches in replay.plan_draws(buffer, gradient_steps, batch_size):
            batch, weights, handles = replay.draw(buffer, batch_size, batches, self._vec_normalize_env)
            discounts = self.gamma if getattr(batch, "discounts", None) is None else batch.discounts
            rows = batch.observations, batch.actions.long(), batch.next_observations
            observations, actions, next_observations = self._augment(*rows) if self._augment else rows
            target_q = self._target.detached(next_observations)
            shared = (observations, actions, weights)
            if self.double_q:
                fields = (*shared, batch.rewards, batch.dones, discounts, next_observations, target_q)
                for part in replay.split(fields, batches):
                    yield Lesson((*part[:3], self._double_targets(*part[3:])), handles)
            else:
                all_targets = td_targets(batch.rewards, batch.dones, discounts, greedy_values(target_q))
                for arguments in replay.split((*shared, all_targets), batches):
                    yield Lesson(arguments, handles)

    def _double_targets(
        self,
        rewards: th.Tensor,
        dones: th.Tensor,
        discounts: Any,
        next_observations: Any,
        target_q: th.Tensor,
    ) -> th.Tensor:
        self._online.set_training_mode(False)
        online_q = self._online.detached(next_observations)
        return td_targets(rewards, dones, discounts, greedy_values(target_q, online_q))

    def _fixed_loss(self) -> str | None:
        is_ours = getattr(self._loss, "__func__", None) is DQN._loss
        return self.loss if is_ours and self._online.is_plain else None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_augment"]

    def _loss(
        self, observations: Any, actions: th.Tensor, weights: th.Tensor | None, targets: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor | None]:
        values = self._online(observations).gather(1, actions)
        td_errors = None if weights is None else targets - values.detach()
        return td_loss(values, targets, weights, self.loss), td_errors
