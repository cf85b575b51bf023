"""``RecurrentDDQN.train()``, with direct draws and one target pass for several batches."""

from typing import TYPE_CHECKING

import torch as th

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.training import Steps, Training, join

if TYPE_CHECKING:
    from sb3_mrm.dqn import RecurrentDDQN


class SequenceTraining(Training):
    _model: "RecurrentDDQN"

    def __init__(self, guard: Guard, model: "RecurrentDDQN") -> None:
        super().__init__(guard, model, lambda *arguments: model._loss(*arguments))

    def _steps(self, buffer: PartitionedReplayBuffer, batch_size: int, count: int) -> Steps:
        model, axes = self._model, {"observations": 1, "actions": 1, "states": 0, "burned_in": 0}
        batches = [buffer.draw_sequences(batch_size, model._vec_normalize_env) for _ in range(count)]
        inputs = {name: join([getattr(each, name) for each in batches], axis) for name, axis in axes.items()}
        with th.no_grad():
            target_qs = model._unroll(model.q_net_target, batches[0]._replace(**inputs))
        reward_scale = th.tensor(model.reward_scale)  # a number would be compiled in
        for batch, target_q in zip(batches, target_qs.chunk(count, 1), strict=True):
            yield (batch, target_q, reward_scale), batch.handles if buffer.prioritized else None
