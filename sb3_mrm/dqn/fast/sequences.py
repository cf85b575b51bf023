"""``RecurrentDDQN.train()``, with draws that end at the longest sequence, and a quicker GRU."""

from typing import TYPE_CHECKING

import torch as th
from torch import nn

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.dqn import gru_network
from sb3_mrm.dqn.fast import gru
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.training import Steps, Training

if TYPE_CHECKING:
    from sb3_mrm.dqn import RecurrentDDQN


class SequenceTraining(Training):
    _model: "RecurrentDDQN"

    def __init__(self, guard: Guard, model: "RecurrentDDQN") -> None:
        super().__init__(guard, model, lambda *arguments: model._loss(*arguments, self._unroll_gru))
        has_stock_grus = all(_is_stock_gru(guard, each) for each in (model.q_net, model.q_net_target))
        self._unroll_gru = gru.unroll if has_stock_grus and not model.compile else gru_network.unroll

    def _steps(self, buffer: PartitionedReplayBuffer, batch_size: int, count: int) -> Steps:
        model = self._model
        # Compiled code needs the same shapes in every batch, and an override may know no `trim`.
        trim = {"trim": True} if not model.compile and model._shortcut(_draws_as_stock, buffer) else {}
        reward_scale = th.tensor(model.reward_scale)  # a number would be compiled in
        for _ in range(count):
            batch = buffer.draw_sequences(batch_size, model._vec_normalize_env, **trim)
            with th.no_grad():
                target_q = model._unroll(model.q_net_target, batch, self._unroll_gru)
            yield (batch, target_q, reward_scale), batch.handles if buffer.prioritized else None


def _draws_as_stock(guard: Guard, buffer: PartitionedReplayBuffer) -> bool:
    return guard.is_stock(buffer, "draw_sequences")


def _is_stock_gru(guard: Guard, network: gru_network.GruQNetwork) -> bool:
    """Tell whether the network's GRU is one that :mod:`~sb3_mrm.dqn.fast.gru` can stand in for."""
    layers = network.gru
    if not (type(layers) is nn.GRU and guard.is_stock(layers, "forward")):
        return False
    options = [guard.attribute(layers, name) for name in ("bias", "dropout", "bidirectional", "batch_first")]
    kinds = {
        (guard.attribute(each, "dtype"), guard.attribute(each, "is_cpu")) for each in layers.parameters()
    }
    return options == [True, 0, False, False] and kinds == {(th.float32, True)}
