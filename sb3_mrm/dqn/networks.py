"""Calling, copying and initialising Q-networks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_mrm.dqn.cuda_graphs import CudaGraphs

Observation = np.ndarray | dict[str, np.ndarray]

# Multiplications per call up to which NumPy's lower overhead wins, and its BLAS starts no threads.
_NUMPY_LIMIT = 200_000
_ZERO = np.zeros((), np.float32)


class QFunction:
    """Calls a Q-network, skipping PyTorch's module machinery if it is a stock ReLU perceptron.

    Any other network (a custom extractor or activation, a subclass, hooks) is called as a module.

    :param network: the network, whose parameters are shared and may change at any time
    """

    def __init__(self, network: QNetwork) -> None:
        self.network = network
        self.parameters: list[th.Tensor] = list(network.parameters())
        self.device = network.device
        self.is_plain = _is_plain(network)
        self._keys = list(getattr(network.features_extractor, "extractors", ())) if self.is_plain else []
        self._layers = _in_pairs(self.parameters)
        on_numpy = self.is_plain and self.device.type == "cpu"
        self._numpy_rows = _NUMPY_LIMIT // sum(map(th.numel, self.parameters)) if on_numpy else 0
        self._graphs = CudaGraphs() if self.is_plain and self.device.type == "cuda" else None
        self._addresses: list[int] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []

    def __call__(self, observations: PyTorchObs) -> th.Tensor:
        if not self.is_plain:
            return self.network(observations)
        if isinstance(observations, dict):
            values = th.cat([observations[key].float().flatten(1) for key in self._keys], 1)
        else:
            values = observations.float().flatten(1)
        for weight, bias in self._layers[:-1]:
            values = nn.functional.linear(values, weight, bias).relu_()
        return nn.functional.linear(values, *self._layers[-1])

    def detached(self, observations: PyTorchObs) -> th.Tensor:
        """Return the Q-values without gradients."""
        with th.no_grad():
            if self._graphs is None:
                return self(observations)
            return self._graphs.call(self, [observations], self.parameters).clone()

    @contextmanager
    def fresh_parameters(self) -> Iterator[list[th.Tensor]]:
        """Compute a plain network from aliases of its parameters, which no earlier result is linked to."""
        aliases = [each.detach().requires_grad_(each.requires_grad) for each in self.parameters]
        self._layers = _in_pairs(aliases)
        try:
            yield aliases
        finally:
            self._layers = _in_pairs(self.parameters)

    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and batch normalisation, if the network can have any."""
        if not self.is_plain and self.network.training != mode:
            self.network.set_training_mode(mode)

    def evaluate(self, observations: Observation) -> np.ndarray:
        """Return the Q-values of a batch of observations, in evaluation mode."""
        if self._numpy_rows and isinstance(observations, dict):
            parts = [observations[key].reshape(len(observations[key]), -1) for key in self._keys]
            observations = np.concatenate(parts, axis=1, dtype=np.float32)
        if not self._numpy_rows or len(observations) > self._numpy_rows:
            self.set_training_mode(False)
            return self.detached(obs_as_tensor(observations, self.device)).cpu().numpy()
        addresses = list(map(th.Tensor.data_ptr, self.parameters))
        if addresses != self._addresses:  # the arrays are views, so only new storage outdates them
            self._addresses = addresses
            self._arrays = [(w.detach().numpy().T, b.detach().numpy()[None]) for w, b in self._layers]
        values = np.asarray(observations, np.float32).reshape(len(observations), -1)
        for index, (weight, bias) in enumerate(self._arrays):
            if index:
                np.maximum(values, _ZERO, out=values)
            values = values.dot(weight)
            values += bias
        return values


def _in_pairs(parameters: list[th.Tensor]) -> list[tuple[th.Tensor, th.Tensor]]:
    return list(zip(parameters[::2], parameters[1::2], strict=False))


def _is_plain(network: QNetwork) -> bool:
    if type(network) is not QNetwork:
        return False
    space = network.observation_space
    parts: list[spaces.Space] = [space]
    extractor: list[type] = [FlattenExtractor]
    if isinstance(space, spaces.Dict) and network.device.type == "cpu":  # CUDA graphs take no dicts
        parts, extractor = list(space.values()), [CombinedExtractor, nn.ModuleDict]
    if not all(isinstance(part, spaces.Box) and not is_image_space(part) for part in parts):
        return False
    modules = list(network.modules())
    stock: list[type] = [QNetwork, *extractor, *[nn.Flatten] * len(parts), nn.Sequential]
    stock += [nn.Linear, nn.ReLU] * len(network.net_arch) + [nn.Linear]
    return (
        [type(module) for module in modules] == stock
        and all(module.bias is not None for module in modules if isinstance(module, nn.Linear))
        and not any(
            m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or "forward" in vars(m)
            for m in modules
        )
    )


@th.no_grad()
def blend(source: list[th.Tensor], destination: list[th.Tensor], ratio: float) -> None:
    """Set ``destination`` to ``ratio * source + (1 - ratio) * destination``."""
    if destination and ratio == 1:
        th._foreach_copy_(destination, source)
    elif destination:
        th._foreach_lerp_(destination, source, ratio)


def glorot_init(modules: Iterable[nn.Module]) -> None:
    """Give trainable dense and convolutional layers Glorot-uniform weights and zero biases, as Keras does."""
    for module in modules:
        if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)) and module.weight.requires_grad:
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
