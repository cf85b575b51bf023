"""Parts that any Q-network can be built from."""

from collections.abc import Iterable

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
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


def hidden_layers(widths: list[int], activation_fn: type[nn.Module], layer_norm: bool) -> nn.Sequential:
    """Dense layers from the first width through the others, each with its activation."""
    layers = create_mlp(widths[0], 0, widths[1:], activation_fn)
    return with_layer_norm(layers) if layer_norm else nn.Sequential(*layers)


def q_layers(
    widths: list[int], n_actions: int, activation_fn: type[nn.Module], layer_norm: bool, dueling: bool
) -> nn.Sequential:
    """Hidden layers and then the Q-values. Each dueling stream has the last hidden layer to itself."""

    def stream(widths: list[int], n_outputs: int) -> nn.Sequential:
        return hidden_layers(widths, activation_fn, layer_norm).append(nn.Linear(widths[-1], n_outputs))

    if not dueling:
        return stream(widths, n_actions)
    shared = hidden_layers(widths[:-1] or widths, activation_fn, layer_norm)
    return shared.append(Dueling(stream(widths[-2:], 1), stream(widths[-2:], n_actions)))
