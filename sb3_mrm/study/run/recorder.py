"""The callback that watches a run. It works when an episode ends, and next to nothing in between."""

import numbers
import time
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_mrm.study.measures import OWN_PREFIX
from sb3_mrm.study.plan import Protocol
from sb3_mrm.study.run.evaluation import Evaluator, episode_result

CHECKPOINTS = 100
_NEVER = 2**63
_TRACKED_UPDATES = 25  # after each checkpoint, since reporting errors slows a buffer that has no priorities
_PROGRESS_SECONDS = 0.5
_LOSS_KEYS = ("train/loss", "train/critic_loss", "train/value_loss")


class BudgetSpentError(Exception):
    """Stops an algorithm that does not heed its callback, as ARS does not."""


class Recorder(BaseCallback):
    """Notes each episode, the partitions at each hundredth of the budget, and the greedy evaluations.

    :param protocol: the budget and when to evaluate
    :param evaluator: plays the greedy episodes
    :param on_progress: is told the part of the budget that is spent, and may raise to stop the run
    :param stop: end training at the budget, which ``learn`` has not been told
    """

    def __init__(
        self, protocol: Protocol, evaluator: Evaluator, on_progress: Callable[[float], None], stop: bool
    ) -> None:
        super().__init__()
        self.protocol, self.evaluator, self.on_progress, self.stop = protocol, evaluator, on_progress, stop
        self.episodes: dict[str, list[Any]] = {
            key: [] for key in ("return", "length", "success", "step", "loss")
        }
        self.checkpoints: list[dict[str, Any]] = []
        self.evaluations: list[dict[str, Any]] = []
        self.evaluation_seconds = 0.0
        self.spent = 0
        self._next_progress = 0.0
        self._by_steps = protocol.unit == "steps"
        self._checkpoint_gap = -(-protocol.budget // CHECKPOINTS)
        self._next_checkpoint = self._checkpoint_gap
        self._next_evaluation = 0 if protocol.eval_every else _NEVER
        self._next_event = self._updates_at_checkpoint = 0

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals = locals_  # the base class copies them all

    def _on_training_start(self) -> None:
        self._is_split = bool(partition_stats(self.model))
        self._note_due()

    def _on_step(self) -> bool:
        if self.stop and self.spent >= self.protocol.budget:
            raise BudgetSpentError
        # ARS hands its callbacks no infos.
        for info in self.locals.get("infos") or self.training_env.unwrapped.buf_infos:  # type: ignore[attr-defined]
            if "episode" in info:
                self._note_episode(info)
        if self._by_steps:
            self.spent = self.num_timesteps
        if self.spent >= self._next_event:
            self._note_due()
        if (now := time.monotonic()) > self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            self.on_progress(min(self.spent / self.protocol.budget, 1))
        return not self.stop or self.spent < self.protocol.budget

    def _on_training_end(self) -> None:
        if self.checkpoints:
            own = {key: value for key, value in self._logged_numbers().items() if key.startswith(OWN_PREFIX)}
            self.checkpoints[-1]["logged"] |= own

    def _logged_numbers(self) -> dict[str, float]:
        logged = self.logger.name_to_value.items()
        return {key: float(value) for key, value in logged if isinstance(value, numbers.Real)}

    def _note_episode(self, info: dict[str, Any]) -> None:
        # Several envs, or a rollout of several steps, can run past the budget.
        if self.spent >= self.protocol.budget:
            return
        logged = self.logger.name_to_value
        loss = next((float(logged[key]) for key in _LOSS_KEYS if key in logged), None)
        for column, value in zip(
            self.episodes.values(), (*episode_result(info), self.num_timesteps, loss), strict=True
        ):
            column.append(value)
        if not self._by_steps:
            self.spent += 1

    def _note_due(self) -> None:
        budget = self.protocol.budget
        at = min(self.spent, budget)
        moment = {"at": at, "step": self.num_timesteps, "episode": len(self.episodes["step"])}

        def following(gap: int) -> int:
            return min((at // gap + 1) * gap, budget) if at < budget else _NEVER

        if at >= self._next_checkpoint:
            partitions = partition_stats(self.model).values()
            figures = {key: [stats[key] for stats in partitions] for key in ("sampled", "td_error")}
            self.checkpoints.append(moment | figures | {"logged": self._logged_numbers()})
            self._next_checkpoint = following(self._checkpoint_gap)
            self._updates_at_checkpoint = self.model._n_updates
        if at >= self._next_evaluation:
            started = time.perf_counter()
            self.evaluations.append(moment | self.evaluator.during_training())
            self.evaluation_seconds += time.perf_counter() - started
            self._next_evaluation = following(self.protocol.eval_every)
        if self._is_split:
            tracks = self.model._n_updates < self._updates_at_checkpoint + _TRACKED_UPDATES
            self.model.replay_buffer.track_td_errors = tracks  # type: ignore[attr-defined]
        self._next_event = min(
            self._next_checkpoint, self._next_evaluation, following(self._checkpoint_gap // 10 + 1)
        )


def partition_stats(model: Any) -> dict[str, dict[str, Any]]:
    """Each partition's figures, or nothing if the model's buffer is not split."""
    buffer: Any = getattr(model, "replay_buffer", None)
    if len(getattr(buffer, "labels", ())) < 2:
        return {}
    return {str(label): stats for label, stats in buffer.stats().items()}
