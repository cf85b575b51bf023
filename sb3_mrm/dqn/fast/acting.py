"""Choosing actions without ``predict``'s checks and conversions."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.networks import QFunction, watched_noisy_layers
from sb3_mrm.dqn.masking import ILLEGAL, only_legal
from sb3_mrm.dqn.policies.layers import DrawingNoise

if TYPE_CHECKING:
    from sb3_mrm.dqn import DQN


class Acting:
    """Stands in for the model in ``collect_rollouts``. It holds no buffer, so it can outlast ``learn``."""

    def __init__(self, guard: Guard, model: "DQN") -> None:
        self._model: Any = model
        self._networks = [QFunction(guard, getattr(model, name)) for name in model._acting_networks]
        self._noisy_layers = watched_noisy_layers(guard, *(each.network for each in self._networks))
        self._sample_all = None
        if len(self._networks) == 2:
            space = guard.item(vars(model), "action_space")  # an equal space has another generator
            if type(space) is spaces.Discrete and space.dtype == np.int64 and guard.is_stock(space, "sample"):
                self._sample_all = lambda count: space.np_random.integers(space.n, size=count)

    @classmethod
    def of(cls, guard: Guard, model: "DQN") -> "Acting | None":
        policy = guard.attribute(model, "policy")
        networks = [guard.attribute(model, name) for name in model._acting_networks]
        applies = (
            guard.is_stock(model, "predict", "_explore", "_sample_action", "_store_transition", "_on_step")
            and guard.is_stock(policy, "predict", "_predict", "obs_to_tensor", "set_training_mode")
            and networks == [guard.item(policy._modules, name) for name in model._acting_networks]
            and all(guard.is_stock(each, "_predict") and guard.is_unhooked(each) for each in networks)
        )
        return cls(guard, model) if applies else None

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._model.num_timesteps < learning_starts:
            return self._model._sample_action(learning_starts, action_noise, n_envs)
        if self._noisy_layers:
            with DrawingNoise(self._noisy_layers):
                actions = self._actions(n_envs)
        else:
            actions = self._actions(n_envs)
        return actions, actions

    def _actions(self, n_envs: int) -> np.ndarray:
        model, networks = self._model, self._networks
        if model.uses_action_masks:
            return self._legal_actions(model._last_masks)
        if not networks:  # RecurrentDDQN: `predict` would repeat the pass that advances the state
            return model._advance(model._explore)
        if len(networks) == 2:
            values = [each.evaluate(model._last_obs) for each in networks]
            return model._mixed_actions(*values, self._sample_all if n_envs > 1 else None)
        if n_envs > 1 or self._noisy_layers:  # noise is drawn even for an action that epsilon then replaces
            return model._explore(networks[0].evaluate(model._last_obs).argmax(1))
        if np.random.random() < model.exploration_rate:
            return np.array([model.action_space.sample()])
        return networks[0].evaluate(model._last_obs).argmax(1)

    def _legal_actions(self, masks: np.ndarray) -> np.ndarray:
        model = self._model
        if not self._networks:
            with only_legal(masks, model.q_net.head):
                return model._advance(partial(model._explore, masks=masks))
        values = [np.where(masks, each.evaluate(model._last_obs), ILLEGAL) for each in self._networks]
        if len(values) == 2:
            return model._mixed_actions(*values, masks=masks)
        return model._explore(values[0].argmax(1), masks)
