"""Parts that any Q-network can be built from."""

from collections.abc import Iterable

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn import functional as F

_FIRST_NOISE = 0.5


class Dueling(nn.Module):
    """Adds a state's value to each action's advantage over the mean (Wang et al., 2016)."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: th.Tensor) -> th.Tensor:
        advantages = self.advantage(features)
        return self.value(features) + advantages - advantages.mean(1, keepdim=True)


class NoisyLinear(nn.Module):
    """A dense layer whose weights have factorized Gaussian noise of a learned size (Fortunato et al., 2018).

    It has noise only inside :func:`drawing_noise`, and there each row gets a draw of its own.
    """

    noisy, draws_noise = True, False

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        size = _FIRST_NOISE / plain.in_features**0.5
        self.weight_sigma = nn.Parameter(th.full_like(plain.weight, size))
        self.bias_sigma = nn.Parameter(th.full_like(plain.bias, size))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        means = F.linear(inputs, self.weight, self.bias)
        if not self.draws_noise:
            return means
        n_inputs, n_outputs = inputs.shape[-1], means.shape[-1]
        normal = th.randn(*inputs.shape[:-1], n_inputs + n_outputs, dtype=means.dtype, device=means.device)
        of_inputs, of_outputs = normal.abs().sqrt().copysign(normal).split([n_inputs, n_outputs], -1)
        return means.addcmul(of_outputs, F.linear(of_inputs * inputs, self.weight_sigma, self.bias_sigma))


def add_noise(layers: nn.Module) -> None:
    """Replace each dense layer among these by a noisy one."""
    for parent in list(layers.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, NoisyLinear(layer))


def noisy_layers(*modules: nn.Module) -> list[NoisyLinear]:
    """Return those among these networks or layers."""
    noisy = (module for module in modules if getattr(module, "noisy", False))
    return [each for module in noisy for each in module.modules() if isinstance(each, NoisyLinear)]


class DrawingNoise:
    """A context in which these layers draw their noise."""

    def __init__(self, layers: Iterable[NoisyLinear]) -> None:
        # Their attributes, since a module's own `__setattr__` takes longer than a small layer's pass.
        self._silent = [vars(each) for each in layers if not each.draws_noise]  # so that uses can nest

    def __enter__(self) -> None:
        for attributes in self._silent:
            attributes["draws_noise"] = True

    def __exit__(self, *exception: object) -> None:
        for attributes in self._silent:
            attributes["draws_noise"] = False


def drawing_noise(*modules: nn.Module) -> DrawingNoise:
    """Let the noisy layers among these networks or layers, if there are any, draw their noise."""
    return DrawingNoise(noisy_layers(*modules))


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
    widths: list[int],
    n_actions: int,
    activation_fn: type[nn.Module],
    layer_norm: bool,
    dueling: bool,
    n_atoms: int | None = None,
) -> nn.Sequential:
    """Hidden layers and then the Q-values, or each action's logits for the atoms.

    Each dueling stream has the last hidden layer to itself.
    """

    def stream(widths: list[int], n_outputs: int) -> nn.Sequential:
        layers = hidden_layers(widths, activation_fn, layer_norm)
        layers.append(nn.Linear(widths[-1], n_outputs * (n_atoms or 1)))
        return layers.append(nn.Unflatten(1, (n_outputs, n_atoms))) if n_atoms else layers

    if not dueling:
        return stream(widths, n_actions)
    shared = hidden_layers(widths[:-1] or widths, activation_fn, layer_norm)
    return shared.append(Dueling(stream(widths[-2:], 1), stream(widths[-2:], n_actions)))
