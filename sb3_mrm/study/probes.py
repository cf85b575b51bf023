"""Callbacks that measure what the installed studies report beyond returns.

Each logs under ``study/``, and so becomes a column of ``runs.csv``.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_mrm.rules import BUILT_IN_RULES, Transition
from sb3_mrm.rules.paper import ball_avoider_12

_PAPER_BATCH = 640
_NO_COLLISION = {"collision": None, "direction": None}


class MixDistance(BaseCallback):
    """Table 9 of the MRM paper: how far Ball Avoider's batches are from the mix of ``ball_avoider_12``.

    A batch's rows are counted by the 12 classes and divided by their quotas. ``study/mix_distance`` is
    100 times the mean Euclidean distance of these ratios from all ones.

    :param first_episode: where the mean starts
    :param every: episodes between the batches that are counted, which are drawn for this alone
    """

    def __init__(self, first_episode: int = 10_000, every: int = 20) -> None:
        super().__init__()
        self.first_episode, self.every = first_episode, every
        self._episodes = 0
        self._distances: list[float] = []
        # A buffer keeps no infos, so a collision is recognized by the observation that it ended in.
        self._endings: dict[bytes, dict[str, Any]] = {}

    def _init_callback(self) -> None:
        if self.model.get_vec_normalize_env() is not None or getattr(self.model, "n_steps", 1) > 1:
            raise ValueError("MixDistance reads raw one-step transitions: leave out normalize and n_steps")

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals = locals_  # the base class copies them all

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "terminal_observation" in info:
                self._endings[info["terminal_observation"].tobytes()] = {k: info[k] for k in _NO_COLLISION}
                self._episodes += 1
                if self._episodes >= self.first_episode and self._episodes % self.every == 0:
                    self._distances.append(self._distance())
                    self.logger.record("study/mix_distance", 100 * np.mean(self._distances))
        return True

    def _distance(self) -> float:
        model: Any = self.model
        batch = model.replay_buffer.sample(_PAPER_BATCH)
        rows = batch.actions[:, 0].tolist(), batch.next_observations.cpu().numpy(), batch.dones[:, 0].tolist()
        counts: Counter[str] = Counter()
        for action, next_obs, ended in zip(*rows, strict=True):
            info = self._endings[next_obs.tobytes()] if ended else _NO_COLLISION
            counts[ball_avoider_12(Transition(None, int(action), 0.0, next_obs, ended, False, info))] += 1
        quotas = BUILT_IN_RULES["ball_avoider_12"](model.observation_space, model.action_space).quotas
        return float(np.linalg.norm([counts[label] / quota - 1 for label, quota in quotas.items()]))


class ValueBias(BaseCallback):
    """Compares a DQN's values with the exact ones, on an env with a table ``P`` such as FrozenLake.

    ``study/value_bias`` is the mean of the learned minus the optimal Q-values over all actions in the
    states where an episode goes on, and ``study/value_error`` is their mean distance.

    :param every: calls between measurements
    """

    def __init__(self, every: int = 50) -> None:
        super().__init__()
        self.every = every

    def _init_callback(self) -> None:
        table = self.training_env.get_attr("P", 0)[0]
        self._exact = optimal_values(table, self.model.gamma)  # type: ignore[attr-defined]
        outcomes = (outcome for state in table.values() for action in state.values() for outcome in action)
        self._states = sorted({following for _, following, _, ended in outcomes if not ended})

    def _on_step(self) -> bool:
        if self.n_calls % self.every == 0:
            model: Any = self.model
            with th.no_grad():
                learned = model.q_net(th.tensor(self._states, device=model.device)).cpu().numpy()
            errors = learned - self._exact[self._states]
            self.logger.record("study/value_bias", errors.mean())
            self.logger.record("study/value_error", abs(errors).mean())
        return True


def optimal_values(table: dict[int, dict[int, list[Any]]], gamma: float) -> np.ndarray:
    """Q-values by value iteration. An outcome is a probability, a state, a reward and whether it ends."""
    rewards = np.zeros((len(table), len(table[0])))
    goes_on = np.zeros((*rewards.shape, len(table)))
    for state, action in np.ndindex(*rewards.shape):
        for probability, following, reward, ended in table[state][action]:
            rewards[state, action] += probability * reward
            goes_on[state, action, following] += probability * (not ended)
    values = rewards
    while abs((updated := rewards + gamma * goes_on @ values.max(1)) - values).max() > 1e-10:
        values = updated
    return updated
