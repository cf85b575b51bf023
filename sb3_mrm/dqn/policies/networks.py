"""SB3's Q-network, with layer norm, a dueling head, noisy layers, atoms and features in bfloat16."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork as StockQNetwork
from torch import nn

from sb3_mrm.dqn.policies.atoms import expected_values
from sb3_mrm.dqn.policies.extractors import add_layer_norm, dense_parts, has_layer_norm
from sb3_mrm.dqn.policies.layers import add_noise, drawing_noise, q_layers
from sb3_mrm.dqn.policies.precision import MixedPrecision


class QNetwork(MixedPrecision, StockQNetwork):
    """:class:`~sb3_mrm.dqn.MlpPolicy` describes the arguments."""

    def __init__(
        self,
        *args: Any,
        layer_norm: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        bfloat16: bool = False,
        atom_grid: tuple[float, float, int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm, self.dueling, self.uses_bfloat16 = layer_norm, dueling, bfloat16
        self.noisy, self.atom_grid = noisy, atom_grid
        if layer_norm or dueling or atom_grid:
            widths, n_actions = [self.features_dim, *self.net_arch], int(self.action_space.n)
            n_atoms = atom_grid[2] if atom_grid else None
            self.q_net = q_layers(widths, n_actions, self.activation_fn, layer_norm, dueling, n_atoms)
        if atom_grid:  # a parameter, so that it is saved, copied and watched with the others
            self.atoms = nn.Parameter(th.linspace(*atom_grid), requires_grad=False)
        if layer_norm:
            add_layer_norm(self.features_extractor)
            if not has_layer_norm(self):
                raise ValueError("layer_norm=True needs a hidden layer to normalize: add one to net_arch")
        for layers in (self.q_net, *dense_parts(self.features_extractor)) if noisy else ():
            add_noise(layers)

    def logits(self, obs: PyTorchObs) -> th.Tensor:
        """Return ``(n, n_actions, n_atoms)``, for a network that has atoms."""
        return super().forward(obs)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return expected_values(self.logits(obs), self.atoms) if self.atom_grid else super().forward(obs)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        with drawing_noise(*[] if deterministic else [self]):
            return super()._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        options = {"layer_norm": self.layer_norm, "dueling": self.dueling, "bfloat16": self.uses_bfloat16}
        return (
            super()._get_constructor_parameters()
            | options
            | {"noisy": self.noisy, "atom_grid": self.atom_grid}
        )
