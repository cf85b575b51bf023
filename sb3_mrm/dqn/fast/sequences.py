"""``RecurrentDDQN.train()``, with trimmed draws, a quicker GRU, and no pass through a fresh target copy."""

from typing import TYPE_CHECKING

import torch as th
from torch import nn

from sb3_mrm.buffers import PartitionedReplayBuffer, SequenceBatch
from sb3_mrm.dqn import gru_network
from sb3_mrm.dqn.fast import gru
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.networks import runs_stock_code
from sb3_mrm.dqn.fast.training import Steps, Training

if TYPE_CHECKING:
    from sb3_mrm.dqn import RecurrentDDQN

# The stock layers that act otherwise while they train.
_MODAL_LAYERS = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.RReLU)


class SequenceTraining(Training):
    _model: "RecurrentDDQN"

    def __init__(self, guard: Guard, model: "RecurrentDDQN") -> None:
        super().__init__(guard, model, self._loss)
        networks = model.q_net, model.q_net_target
        # Compiled code needs the same arguments and shapes in every batch, and cannot see into a kernel.
        has_stock_grus = not model.compile and all(_is_stock_gru(guard, each.gru) for each in networks)
        self._unroll_gru = gru.unroll if has_stock_grus and model.device.type == "cpu" else gru_network.unroll
        self._differ_only_in_weights = (
            has_stock_grus
            and all(_is_function_of_weights(guard, each) for each in networks)
            and repr(model.q_net) == repr(model.q_net_target)
        )

    def _steps(self, buffer: PartitionedReplayBuffer, batch_size: int, count: int) -> Steps:
        model = self._model
        trim = {"trim": True} if not model.compile and model._shortcut(_draws_as_stock, buffer) else {}
        reward_scale = th.tensor(model.reward_scale)  # a number would be compiled in
        for _ in range(count):
            batch, target_q = buffer.draw_sequences(batch_size, model._vec_normalize_env, **trim), None
            if not (model.double_q and self._target_is_fresh()):
                with th.no_grad():
                    target_q = model._unroll(model.q_net_target, batch, self._unroll_gru)
            yield (batch, target_q, reward_scale), batch.handles if buffer.wants_td_errors else None

    def _loss(
        self,
        batch: SequenceBatch,
        target_q: th.Tensor | None,
        reward_scale: th.Tensor,
        unclipping: th.Tensor | float | None,
    ) -> tuple[th.Tensor, th.Tensor]:
        return self._model._loss(batch, target_q, reward_scale, unclipping, self._unroll_gru)

    def _target_is_fresh(self) -> bool:
        """Tell whether the target network would only repeat the online network's pass."""
        online, target = self._online, self._target
        return (
            self._differ_only_in_weights
            and all(map(th.equal, online.parameters, target.parameters))
            and all(map(th.equal, online.network.buffers(), target.network.buffers()))
        )


def _draws_as_stock(guard: Guard, buffer: PartitionedReplayBuffer) -> bool:
    return guard.is_stock(buffer, "draw_sequences")


def _is_stock_gru(guard: Guard, layers: nn.GRU) -> bool:
    if not (type(layers) is nn.GRU and guard.is_stock(layers, "forward")):
        return False
    options = [guard.attribute(layers, name) for name in ("bias", "dropout", "bidirectional", "batch_first")]
    dtypes = {guard.attribute(each, "dtype") for each in layers.parameters()}
    return options == [True, 0, False, False] and dtypes == {th.float32}


def _is_function_of_weights(guard: Guard, network: gru_network.GruQNetwork) -> bool:
    is_modal = any(isinstance(layer, _MODAL_LAYERS) for layer in network.modules())
    return not is_modal and runs_stock_code(guard, network)  # type: ignore[arg-type]
