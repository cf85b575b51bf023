"""A Q-network with a GRU, which acts and trains through the same ``forward``."""

import math
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_mrm.dqn.observations import count_rows, map_observations
from sb3_mrm.dqn.packing import Packing
from sb3_mrm.dqn.policies.layers import Dueling, hidden_layers
from sb3_mrm.dqn.policies.precision import MixedPrecision

_FRAMES_AT_ONCE = 64  # more fall out of the processor's cache, and take up to twice as long each
_QUICKEST_UPDATE_BIAS = -2.0  # such a unit keeps about an eighth of its state at each step


class Unrolled(NamedTuple):
    """The result of running the network over ``T`` steps of ``n`` sequences.

    Where a sequence is shorter than ``T``, its Q-values from there on and the other fields mean nothing.

    :param q_values: ``(T, n, n_actions)``
    :param hidden: ``(n_gru_layers, n, gru_hidden_size)``, after the last step
    :param inputs: ``(n, ...)``: the last step's features, then their differences if used, before scaling
    """

    q_values: th.Tensor
    hidden: th.Tensor
    inputs: th.Tensor


class RunningScaler(nn.Module):
    """Standardises its input by the mean and variance of all that :meth:`update` has seen."""

    running_mean: th.Tensor
    running_var: th.Tensor
    running_count: th.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # SB3 copies buffers named running_* to the target network.
        self.register_buffer("running_mean", th.zeros(size))
        self.register_buffer("running_var", th.ones(size))
        self.register_buffer("running_count", th.zeros(()))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return ((inputs - self.running_mean) * (self.running_var + 1e-10).rsqrt()).clamp(-10.0, 10.0)

    @th.no_grad()
    def update(self, rows: th.Tensor) -> None:
        """Add rows of inputs to the statistics."""
        self.running_count += len(rows)
        share = len(rows) / self.running_count
        variance, mean = th.var_mean(rows, 0, correction=0)
        self.running_var.lerp_(variance + (1 - share) * (mean - self.running_mean).square(), share)
        self.running_mean.lerp_(mean, share)


class GruQNetwork(MixedPrecision):
    """Features, optional differences and scaling, dense layers, a GRU, and dense layers to the Q-values.

    A state is one row per sequence: the GRU's hidden state, the previous action as a one-hot vector and,
    with ``differences``, the previous features. An episode starts from zeros.

    :class:`MlpGruPolicy` describes the arguments.
    """

    features_extractor: BaseFeaturesExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        normalize_images: bool,
        encoder_arch: list[int],
        gru_hidden_size: int,
        n_gru_layers: int,
        previous_action: bool,
        differences: bool,
        scale_inputs: bool,
        skip_connection: bool,
        layer_norm: bool,
        dueling: bool,
        longest_memory: int | None,
        bfloat16: bool,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
        )
        self.n_actions = int(action_space.n)
        self.previous_action, self.differences = previous_action, differences
        self.skip_connection, self.uses_bfloat16 = skip_connection, bfloat16
        self.state_sizes = [n_gru_layers * gru_hidden_size, self.n_actions, features_dim * differences]

        n_inputs = features_dim * (1 + differences)
        self.scaler = RunningScaler(n_inputs) if scale_inputs else None
        n_inputs += self.n_actions * previous_action
        self.encoder = hidden_layers([n_inputs, *encoder_arch], activation_fn, layer_norm)
        n_encoded = [n_inputs, *encoder_arch][-1]
        self.gru = nn.GRU(n_encoded, gru_hidden_size, n_gru_layers)
        if longest_memory is not None:
            _spread_time_scales(self.gru, longest_memory)
        n_outputs = gru_hidden_size + n_encoded * skip_connection
        self.head = hidden_layers([n_outputs, *net_arch], activation_fn, layer_norm)
        n_hidden = [n_outputs, *net_arch][-1]
        per_action = nn.Linear(n_hidden, self.n_actions)
        self.head.append(Dueling(nn.Linear(n_hidden, 1), per_action) if dueling else per_action)

    def forward(
        self,
        observations: PyTorchObs,
        actions: th.Tensor | None,
        states: th.Tensor,
        lengths: th.Tensor | None = None,
        learning_steps: int | None = None,
    ) -> Unrolled:
        """Run over ``T`` steps.

        :param observations: ``(T, n, ...)``
        :param actions: ``(T - 1, n)``: those taken between the observations; None if ``T`` is 1
        :param states: ``(n, state_size)``: the state before the first observation
        :param lengths: ``(n,)``: the steps that exist, if some are padding
        :param learning_steps: the first steps, if the others need no gradients
        """
        n = len(states)
        packing = Packing(count_rows(observations), n, lengths)
        hidden, last_actions, last_features = states[None].split_with_sizes(self.state_sizes, -1)
        rows = map_observations(packing.pack, observations)
        inputs = features = self._features(rows, sum(packing.rows_per_step[:learning_steps]), n)
        if self.differences:
            by_step = packing.unpack(features)
            # No previous action means no previous observation, and so a difference of zero.
            last_features = th.where(last_actions.any(-1, keepdim=True), last_features, by_step[:1])
            inputs = th.cat([features, features - packing.pack(th.cat([last_features, by_step[:-1]]))], -1)
        encoded = inputs if self.scaler is None else self.scaler(inputs)
        if self.previous_action:
            if actions is not None:
                last_actions = th.cat([last_actions, self._one_hot(actions)])
            encoded = th.cat([encoded, packing.pack(last_actions)], -1)
        encoded = self.encoder(encoded)
        hidden = hidden.reshape(n, self.gru.num_layers, -1).transpose(0, 1).contiguous()
        # A PackedSequence would skip the padding, but its backward pass on a CPU is quadratic in the length.
        outputs, hidden = self._recur(packing.unpack(encoded), hidden, learning_steps)
        outputs = packing.pack(outputs)
        q_values = self.head(th.cat([outputs, encoded], -1) if self.skip_connection else outputs)
        return Unrolled(packing.unpack(q_values), hidden, packing.last_step(inputs))

    def next_states(self, unrolled: Unrolled, actions: th.Tensor) -> th.Tensor:
        """Return the states after taking ``actions``, of shape ``(n,)``, at the last step."""
        last_features = unrolled.inputs[:, : self.state_sizes[-1]]
        return th.cat([*unrolled.hidden.unbind(), self._one_hot(actions), last_features], -1)

    def _recur(
        self, steps: th.Tensor, hidden: th.Tensor, learning_steps: int | None
    ) -> tuple[th.Tensor, th.Tensor]:
        if learning_steps is None or len(steps) <= learning_steps + 1:  # one more is not worth a pass
            return self.gru(steps, hidden)
        learned, hidden = self.gru(steps[:learning_steps], hidden)
        with th.no_grad():
            rest, hidden = self.gru(steps[learning_steps:], hidden)
        return th.cat([learned, rest]), hidden

    def _features(self, rows: PyTorchObs, learned_rows: int, n: int) -> th.Tensor:
        # One more step is not worth a pass of its own, in which batch norm might get a single row.
        if count_rows(rows) <= learned_rows + n or isinstance(self.features_extractor, FlattenExtractor):
            return self._extract(rows)
        learned = self._extract(map_observations(lambda part: part[:learned_rows], rows))
        with th.no_grad():
            rest = self._extract(map_observations(lambda part: part[learned_rows:], rows))
        return th.cat([learned, rest])

    def _extract(self, rows: Any) -> th.Tensor:
        extractor = self.features_extractor
        if type(extractor) is not NatureCNN or not rows.is_cpu:
            return self.extract_features(rows, extractor)
        # A CPU convolves far faster with the channels last in memory.
        parts = (part.contiguous(memory_format=th.channels_last) for part in rows.split(_FRAMES_AT_ONCE))
        return th.cat([self.extract_features(part, extractor) for part in parts])

    def _one_hot(self, actions: th.Tensor) -> th.Tensor:
        return nn.functional.one_hot(actions, self.n_actions).float()


@th.no_grad()
def _spread_time_scales(gru: nn.GRU, longest_memory: int) -> None:
    """Let the units start out remembering for anything from one step to ``longest_memory``.

    With a bias ``b`` in its update gate, a unit forgets over about ``1 + exp(b)`` steps. PyTorch's biases are
    near 0, which halves both the state and its gradient at each step.
    """
    size = gru.hidden_size
    for _, _, input_bias, hidden_bias in gru.all_weights:
        input_bias[size : 2 * size] = 0
        hidden_bias[size : 2 * size] = th.linspace(_QUICKEST_UPDATE_BIAS, math.log(longest_memory - 1), size)
