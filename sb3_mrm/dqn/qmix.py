"""DQN that acts on a random mix of two networks (Seo and Sung's weight duplication and weighted Q-mix)."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_mrm.checks import real_number
from sb3_mrm.dqn.dqn import DQN
from sb3_mrm.dqn.networks import Observation, QFunction, blend
from sb3_mrm.dqn.settings import Interval, as_interval, choice


class QMixDQN(DQN):
    """DQN with a second, untrained network that receives part of the first's weights and shares in acting.

    Learning is that of :class:`DQN`, whose arguments it takes. It is unrelated to multi-agent QMIX.

    :param weight_copy: what a copy does, with a new ratio r drawn from 0 to 1 each time: ``"blend"`` sets
        ``second = r * first + (1 - r) * second``, ``"mask"`` copies each weight with probability r,
        ``"full"`` copies everything and ``"none"`` leaves the second network as it started
    :param copy_interval: env steps between copies, or a pair such as ``(5, "episode")``; by default
        ``target_update_interval``
    :param mixing: the two networks' shares of the Q-values: ``"random"`` for each env and step,
        ``"equal"``, or ``"none"`` to act on the first network alone
    :param exploration: ``"one_hot"`` adds ``epsilon * one_hot_scale`` to the value of a random action;
        ``"epsilon_greedy"`` explores as DQN does
    :param one_hot_scale: the size of that term at an epsilon of 1, in the units of the task's values
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        *args: Any,
        weight_copy: str = "blend",
        copy_interval: Interval | None = None,
        mixing: str = "random",
        exploration: str = "one_hot",
        one_hot_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.weight_copy = weight_copy
        self.copy_interval = copy_interval
        self.mixing = mixing
        self.exploration = exploration
        self.one_hot_scale = one_hot_scale
        super().__init__(policy, env, *args, **kwargs)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return actions and the state. ``deterministic`` means equal shares and no exploration."""
        tensors, vectorized = self.policy.obs_to_tensor(observation)
        if isinstance(tensors, dict):
            observation = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
        else:
            observation = tensors.cpu().numpy()
        actions = self._mixed_actions(observation, deterministic)
        return (actions if vectorized else actions.squeeze(0)), state

    def _check_settings(self) -> None:
        super()._check_settings()
        self.weight_copy = choice("weight_copy", self.weight_copy, ("blend", "mask", "full", "none"))
        self.mixing = choice("mixing", self.mixing, ("random", "equal", "none"))
        self.exploration = choice("exploration", self.exploration, ("one_hot", "epsilon_greedy"))
        self.one_hot_scale = real_number("one_hot_scale", self.one_hot_scale, 0)
        if self.copy_interval is not None:
            self.copy_interval = as_interval("copy_interval", self.copy_interval)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.q_net_second.load_state_dict(self.q_net.state_dict())

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.q_net_second = deepcopy(self.q_net_target)

    def _bind_networks(self) -> None:
        super()._bind_networks()
        self._second = QFunction(self.q_net_second)
        self._second_stats = get_parameters_by_name(self.q_net_second, ["running_"])
        self._acts_through_predict = type(self).predict is not QMixDQN.predict

    def _act(self, observations: Observation, n_envs: int) -> np.ndarray:
        if self._acts_through_predict:
            return self.predict(observations)[0]
        return self._mixed_actions(observations, deterministic=False)

    def _mixed_actions(self, observations: Observation, deterministic: bool) -> np.ndarray:
        values = self._online.evaluate(observations)
        n_envs = len(values)
        if self.mixing != "none":
            share = 0.5 if deterministic or self.mixing == "equal" else np.random.random((n_envs, 1))
            values = values + share * (self._second.evaluate(observations) - values)
        if deterministic:
            return values.argmax(1)
        if self.exploration == "epsilon_greedy":
            return self._explore(values.argmax(1))
        values[np.arange(n_envs), self._random_actions(n_envs)] += self.exploration_rate * self.one_hot_scale
        return values.argmax(1)

    def _sync_networks(self) -> None:
        super()._sync_networks()
        if self.weight_copy == "none" or not self._is_due(self.copy_interval or self.target_update_interval):
            return
        ratio = 1.0 if self.weight_copy == "full" else np.random.random()
        if self.weight_copy == "mask":
            with th.no_grad():
                for first, second in zip(self._online.parameters, self._second.parameters, strict=True):
                    second.copy_(th.where(th.rand_like(first) < ratio, first, second))
        else:
            blend(self._online.parameters, self._second.parameters, ratio)
        blend(self.batch_norm_stats, self._second_stats, 1.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_second", "_second_stats"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "q_net_second"], variables
