"""Parts that any Q-network can be built from."""

from collections.abc import Iterable

import torch as th
from torch import nn


class Dueling(nn.Module):
    """Adds a state's value to each action's advantage over the mean (Wang et al., 2016)."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: th.Tensor) -> th.Tensor:
        advantages = self.advantage(features)
        return self.value(features) + advantages - advantages.mean(-1, keepdim=True)


def with_layer_norm(layers: Iterable[nn.Module]) -> nn.Sequential:
    """Follow each dense layer and convolution by layer norm over all of its outputs."""
    result = nn.Sequential()
    for layer in layers:
        result.append(layer)
        if isinstance(layer, nn.Linear):
            result.append(nn.LayerNorm(layer.out_features))
        elif isinstance(layer, nn.Conv2d):
            result.append(nn.GroupNorm(1, layer.out_channels))  # one gain and one bias for each channel
    return result
