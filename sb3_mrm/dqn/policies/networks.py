"""SB3's Q-network, with layer norm, a dueling head and features computed in bfloat16."""

from typing import Any

from stable_baselines3.dqn.policies import QNetwork as StockQNetwork

from sb3_mrm.dqn.policies.extractors import add_layer_norm, has_layer_norm
from sb3_mrm.dqn.policies.layers import q_layers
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
        self.layer_norm, self.dueling, self.uses_bfloat16 = layer_norm, dueling, bfloat16
        if layer_norm or dueling:
            widths, n_actions = [self.features_dim, *self.net_arch], int(self.action_space.n)
            self.q_net = q_layers(widths, n_actions, self.activation_fn, layer_norm, dueling)
        if layer_norm:
            add_layer_norm(self.features_extractor)
            if not has_layer_norm(self):
                raise ValueError("layer_norm=True needs a hidden layer to normalise: add one to net_arch")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        options = {"layer_norm": self.layer_norm, "dueling": self.dueling, "bfloat16": self.uses_bfloat16}
        return super()._get_constructor_parameters() | options
