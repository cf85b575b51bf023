"""Calling a Q-network without PyTorch's module machinery, which costs more than a small one's arithmetic."""

from collections.abc import Iterator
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

from sb3_mrm.dqn.fast.fixed_networks import is_fixed, takes_any_layout
from sb3_mrm.dqn.fast.graphs import Graphs
from sb3_mrm.dqn.fast.guard import Guard, placement
from sb3_mrm.dqn.observations import Observation, count_rows, map_observations
from sb3_mrm.dqn.policies.layers import NoisyLinear, noisy_layers

# Multiplications per call up to which NumPy's lower overhead wins, and its BLAS starts no threads.
_NUMPY_LIMIT = 200_000
_LARGE_SIDE = 32
_ZERO = np.zeros((), np.float32)


class QFunction:
    """Computes a stock ReLU perceptron from its parameters, and calls any other network as a module.

    :param network: has no hooks. Its parameters are shared, and their values may change at any time.
    :param as_logits: give a categorical network's logits in the place of its Q-values
    """

    def __init__(self, guard: Guard, network: QNetwork, as_logits: bool = False) -> None:
        self.network = network
        self._forward = guard.attribute(network, "logits") if as_logits else network
        self.parameters: list[th.Tensor] = list(network.parameters())
        self.is_perceptron = _is_perceptron(guard, network)
        self._is_fixed = is_fixed(guard, network)
        self._takes_any_layout = self._is_fixed and takes_any_layout(network)
        self._keys = list(getattr(network.features_extractor, "extractors", ())) if self.is_perceptron else []
        self._layers = _in_pairs(self.parameters)
        self._numpy_rows = _NUMPY_LIMIT // sum(map(th.numel, self.parameters)) if self.is_perceptron else 0
        self._graphs = Graphs()
        self._placement: tuple[object, ...] = ()
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []

    def __call__(self, observations: PyTorchObs) -> th.Tensor:
        if not self.is_perceptron:
            is_free = self._takes_any_layout and self.parameters[0].is_cpu
            return self._forward(map_observations(_channels_last, observations) if is_free else observations)
        if isinstance(observations, dict):
            values = th.cat([observations[key].float().flatten(1) for key in self._keys], 1)
        else:
            is_ready = observations.ndim == 2 and observations.dtype is th.float32
            values = observations if is_ready else observations.float().flatten(1)
        for weight, bias in self._layers[:-1]:
            values = nn.functional.linear(values, weight, bias).relu_()
        return nn.functional.linear(values, *self._layers[-1])

    @property
    def is_recordable(self) -> bool:
        """Whether its passes are replayed. On a GPU that is only a perceptron's, over a Box."""
        if self.parameters[0].is_cpu:
            return self._is_fixed
        return self.is_perceptron and self.parameters[0].is_cuda and not self._keys

    def detached(self, observations: PyTorchObs) -> th.Tensor:
        """Return the Q-values without gradients."""
        with th.no_grad():
            if not self.is_recordable:
                return self(observations)
            return self._graphs.call(self, [observations], self.parameters).clone()

    @contextmanager
    def fresh_parameters(self) -> Iterator[list[th.Tensor]]:
        """Compute a perceptron from aliases of its parameters, which no earlier result is linked to."""
        aliases = [each.detach().requires_grad_(each.requires_grad) for each in self.parameters]
        self._layers = _in_pairs(aliases)
        try:
            yield aliases
        finally:
            self._layers = _in_pairs(self.parameters)

    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and batch normalization, if the network can have any."""
        if not self._is_fixed and self.network.training != mode:
            self.network.set_training_mode(mode)

    def evaluate(self, observations: Observation) -> np.ndarray:
        """Return the Q-values of a batch of observations, in evaluation mode."""
        if count_rows(observations) > self._numpy_rows or not self.parameters[0].is_cpu:
            self.set_training_mode(False)
            tensors = obs_as_tensor(map_observations(np.array, observations), self.parameters[0].device)
            return self.detached(tensors).cpu().numpy()
        if isinstance(observations, dict):
            parts = [observations[key].reshape(len(observations[key]), -1) for key in self._keys]
            observations = np.concatenate(parts, axis=1, dtype=np.float32)
        if (current := placement(self.parameters)) != self._placement:  # the arrays are views
            self._arrays = [(w.detach().numpy().T, b.detach().numpy()[None]) for w, b in self._layers]
            self._placement = current
        values = observations
        if values.ndim != 2 or values.dtype is not _ZERO.dtype:
            values = np.asarray(values, np.float32).reshape(len(values), -1)
        for index, (weight, bias) in enumerate(self._arrays):
            if index:
                np.maximum(values, _ZERO, out=values)
            values = values.dot(weight)
            values += bias
        return values


def _channels_last(part: th.Tensor) -> th.Tensor:
    """Lay large images out as oneDNN's convolutions are quickest on. Their shape stays."""
    is_large = part.ndim == 4 and min(part.shape[2:]) >= _LARGE_SIDE
    return part.contiguous(memory_format=th.channels_last) if is_large else part


def _in_pairs(parameters: list[th.Tensor]) -> list[tuple[th.Tensor, th.Tensor]]:
    return list(zip(parameters[::2], parameters[1::2], strict=False))


def runs_stock_code(guard: Guard, network: QNetwork) -> bool:
    """Tell whether a pass through the network calls none of a user's code."""
    has_stock_layers = all(guard.is_stock(module, "forward") for module in network.modules())
    return has_stock_layers and guard.is_stock(network, "extract_features")


def watched_noisy_layers(guard: Guard, *networks: nn.Module) -> list[NoisyLinear]:
    """Return the networks' noisy layers, under a guard that notices when a network's noise is switched."""
    return noisy_layers(
        *(each for each in networks if hasattr(each, "noisy") and guard.attribute(each, "noisy"))
    )


def _is_perceptron(guard: Guard, network: QNetwork) -> bool:
    if type(network) is not QNetwork:
        return False
    space = network.observation_space
    parts: list[spaces.Space] = [space]
    extractor: list[type] = [FlattenExtractor]
    if isinstance(space, spaces.Dict):
        parts, extractor = list(space.values()), [CombinedExtractor, nn.ModuleDict]
    stock: list[type] = [QNetwork, *extractor, *[nn.Flatten] * len(parts), nn.Sequential]
    stock += [nn.Linear, nn.ReLU] * len(network.net_arch) + [nn.Linear]
    return (
        all(isinstance(part, spaces.Box) and not is_image_space(part) for part in parts)
        and [type(module) for module in network.modules()] == stock
        and len(network.q_net) == len(list(network.parameters())) - 1 == 2 * len(network.net_arch) + 1
        and runs_stock_code(guard, network)
    )
