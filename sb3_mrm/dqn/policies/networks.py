"""SB3's Q-network, with layer norm, a dueling head and features computed in bfloat16."""

from typing import Any

from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.dqn.policies import QNetwork as StockQNetwork
from torch import nn

from sb3_mrm.dqn.policies.extractors import add_layer_norm, has_layer_norm
from sb3_mrm.dqn.policies.layers import Dueling, with_layer_norm
from sb3_mrm.dqn.policies.precision import MixedPrecision


class QNetwork(MixedPrecision, StockQNetwork):
    """:class:`~sb3_mrm.dqn.MlpPolicy` describes the arguments."""

    def __init__(
        self,
        *args: Any,
        layer_norm: bool = False,
        dueling: bool = False,
        bfloat16: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm, self.dueling, self.bfloat16 = layer_norm, dueling, bfloat16
        widths, n_actions = [self.features_dim, *self.net_arch], int(self.action_space.n)
        if dueling:  # each stream has the last hidden layer to itself
            shared, own = widths[:-1] or widths, widths[-2:]
            streams = Dueling(self._dense(own, 1), self._dense(own, n_actions))
            self.q_net = self._hidden(shared).append(streams)
        elif layer_norm:
            self.q_net = self._dense(widths, n_actions)
        if layer_norm:
            add_layer_norm(self.features_extractor)
            if not has_layer_norm(self):
                raise ValueError("layer_norm=True needs a hidden layer to normalise: add one to net_arch")

    def _hidden(self, widths: list[int]) -> nn.Sequential:
        layers = create_mlp(widths[0], 0, widths[1:], self.activation_fn)
        return with_layer_norm(layers) if self.layer_norm else nn.Sequential(*layers)

    def _dense(self, widths: list[int], n_outputs: int) -> nn.Sequential:
        return self._hidden(widths).append(nn.Linear(widths[-1], n_outputs))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        options = {"layer_norm": self.layer_norm, "dueling": self.dueling, "bfloat16": self.bfloat16}
        return super()._get_constructor_parameters() | options
