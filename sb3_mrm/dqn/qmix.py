"""DQN that acts on a random mix of two networks (Seo and Sung's weight duplication and weighted Q-mix)."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_mrm.checks import real_number
from sb3_mrm.dqn.dqn import DQN
from sb3_mrm.dqn.masking import check_legal, masks_to_predict_with, only_legal
from sb3_mrm.dqn.observations import Observation
from sb3_mrm.dqn.qmix_policies import QMixPolicy, with_second_network
from sb3_mrm.dqn.settings import Interval, as_interval, choice

_SECOND_SHARE = {"random": 0.5, "equal": 0.5, "none": 0.0}  # of the Q-values, on average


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

    policy: QMixPolicy
    _acting_networks = ("q_net", "q_net_second")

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
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return actions and the state. ``deterministic`` means equal shares and no exploration."""
        masks, has_explored = masks_to_predict_with(self, observation, action_masks), False

        def explore(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            nonlocal has_explored
            has_explored = True
            return self._mixed_actions(first, second, masks=masks)

        self.policy.explore = explore
        try:
            with only_legal(masks, self.q_net, self.q_net_second):
                actions, state = self.policy.predict(observation, state, episode_start, deterministic)
        finally:
            self.policy.explore = None
        # A user's policy may choose without the mix, and is then epsilon-greedy, as under DQN.
        actions = actions if deterministic or has_explored else self._explore(actions, masks)
        return check_legal(actions, masks), state

    def _mixed_actions(
        self,
        first: np.ndarray,
        second: np.ndarray,
        sample_all: Callable[[int], np.ndarray] | None = None,
        masks: np.ndarray | None = None,
    ) -> np.ndarray:
        """Choose each env's action from the two networks' Q-values.

        :param sample_all: a shortcut that draws every env's random action at once
        :param masks: the legal actions, if not all are; the others' values have been lowered
        """
        n_envs = len(first)
        share = np.random.random((n_envs, 1)) if self.mixing == "random" else _SECOND_SHARE[self.mixing]
        values = first + share * (second - first)
        if self.exploration == "epsilon_greedy":
            return self._explore(values.argmax(1), masks)
        drawn = sample_all(n_envs) if sample_all else self._random_actions(n_envs, masks)
        values[np.arange(n_envs), drawn] += self.exploration_rate * self.one_hot_scale
        return values.argmax(1)

    def _sync_networks(self) -> None:
        super()._sync_networks()
        if self.weight_copy == "none" or not self._is_due(self.copy_interval or self.target_update_interval):
            return
        ratio = 1.0 if self.weight_copy == "full" else np.random.random()
        if self.weight_copy == "mask":
            for first, second in zip(self.q_net.parameters(), self.q_net_second.parameters(), strict=True):
                second.data.copy_(th.where(th.rand_like(first) < ratio, first.data, second.data))
        else:
            polyak_update(self.q_net.parameters(), self.q_net_second.parameters(), ratio)
        polyak_update(self.batch_norm_stats, get_parameters_by_name(self.q_net_second, ["running_"]), 1.0)

    @property
    def mixing(self) -> str:
        return vars(self)["mixing"]  # where SB3 saves and loads it

    @mixing.setter
    def mixing(self, mixing: str) -> None:
        vars(self)["mixing"] = choice("mixing", mixing, tuple(_SECOND_SHARE))
        if hasattr(self, "policy"):
            self.policy.second_share.fill_(_SECOND_SHARE[self.mixing])

    def set_parameters(
        self, load_path_or_dict: str | dict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load as SB3 does, also from format 1, which kept the second network beside the policy."""
        given = load_path_or_dict
        parts = dict(given if isinstance(given, dict) else load_from_zip_file(given, False, device=device)[1])
        if second := parts.pop("q_net_second", None):
            moved = {f"q_net_second.{name}": tensor for name, tensor in second.items()}
            parts["policy"] = self.policy.state_dict() | parts.get("policy", {}) | moved
        super().set_parameters(parts, exact_match, device)
        self.mixing = self.mixing  # the model's setting outranks the loaded policy's

    def _check_settings(self) -> None:
        super()._check_settings()
        self.weight_copy = choice("weight_copy", self.weight_copy, ("blend", "mask", "full", "none"))
        self.exploration = choice("exploration", self.exploration, ("one_hot", "epsilon_greedy"))
        self.one_hot_scale = real_number("one_hot_scale", self.one_hot_scale, 0)
        if self.copy_interval is not None:
            self.copy_interval = as_interval("copy_interval", self.copy_interval)

    def _policy_to_build(self) -> type[DQNPolicy]:
        return with_second_network(super()._policy_to_build())

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.q_net_second = self.policy.q_net_second

    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy.q_net_second = self.q_net_second = deepcopy(self.q_net_target)  # as finally initialized
        self.mixing = self.mixing  # tells the policy

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "q_net_second"]
