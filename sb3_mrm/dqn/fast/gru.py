"""``nn.GRU`` on a CPU, with one matrix product and one kernel for each step in each direction.

PyTorch runs and records a dozen small operations for each step, which cost far more than their
arithmetic. In its notation, with ``h`` the previous state and ``x`` and ``g`` the projections of the
input and of ``h``::

    r = sigmoid(x_r + g_r);  z = sigmoid(x_z + g_z);  n = tanh(x_n + r * g_n);  h' = n + z * (h - n)
"""

from itertools import accumulate
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_mrm.dqn.packing import Packing
from sb3_mrm.jit import entry_kernel, kernel

_ONE, _TWO = np.float32(1), np.float32(2)  # Python's numbers would make the kernels compute in doubles.
_SATURATION = np.float32(18)  # Beyond it, a float32 cannot tell a gate from its limit.
_HALVINGS = 5
_TAYLOR = tuple(np.float32(1 / order) for order in range(8, 1, -1))


def unroll(gru: nn.GRU, rows: th.Tensor, hidden: th.Tensor, packing: Packing) -> tuple[th.Tensor, th.Tensor]:
    """The equal of ``gru_network.unroll``."""
    counts, last_states = [count for count in packing.rows_per_step if count], []
    for first_states, (input_weight, weight, input_bias, bias) in zip(hidden, gru.all_weights, strict=True):
        projected = nn.functional.linear(rows, input_weight, input_bias)
        rows = _Layer.apply(projected, packing.longest_first(first_states), weight, bias, counts)
        last_states.append(packing.last_step(rows))
    return rows, th.stack(last_states)


class _Layer(th.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        projected: th.Tensor,
        first_states: th.Tensor,
        weight: th.Tensor,
        bias: th.Tensor,
        counts: list[int],
    ) -> th.Tensor:
        gates = th.empty_like(projected)  # g, and then r, z and g_n
        previous, candidates, outputs = (projected.new_empty(len(projected), weight.shape[1]) for _ in "hnh")
        previous[: counts[0]] = first_states[: counts[0]]
        arrays = [each.detach().numpy() for each in (projected, bias, gates, previous, candidates, outputs)]
        transposed, start = weight.T.contiguous(), 0
        steps = zip(previous.split(counts), gates.split(counts), counts, [*counts[1:], 0], strict=True)
        for states, products, count, next_count in steps:
            th.mm(states, transposed, out=products)
            _step(*arrays, start, count, next_count)
            start += count
        context.save_for_backward(weight, gates, previous, candidates)
        context.counts = counts
        return outputs

    @staticmethod
    def backward(context: Any, d_outputs: th.Tensor) -> tuple[th.Tensor | None, ...]:
        weight, gates, previous, candidates = context.saved_tensors
        counts = context.counts
        d_projected, d_products = th.empty_like(gates), th.empty_like(gates)
        d_states = previous.new_zeros(counts[0], previous.shape[1])  # what later steps pass back
        tensors = d_outputs.contiguous(), gates, previous, candidates, d_states, d_projected, d_products
        arrays = [each.numpy() for each in tensors]
        running = {count: d_states[:count] for count in set(counts)}
        steps = zip(d_products.split(counts), accumulate([0, *counts]), counts, strict=False)
        for d_step, start, count in reversed(list(steps)):
            _step_back(*arrays, start, count)
            running[count].addmm_(d_step, weight)
        return d_projected, None, d_products.T @ previous, d_products.sum(0), None  # stored states are data


def _expm1(x: np.float32) -> np.float32:
    """The C library's cannot be vectorised. This doubles up from a Taylor series near 0, and keeps a NaN."""
    x = _SATURATION if x > _SATURATION else x
    x = -_SATURATION if x < -_SATURATION else x
    x *= np.float32(0.5**_HALVINGS)
    series = _ONE
    for factor in _TAYLOR:
        series = _ONE + x * factor * series
    result = x * series
    for _ in range(_HALVINGS):
        result *= result + _TWO
    return result


_expm1 = kernel(_expm1, fastmath={"contract"})


@entry_kernel
def _step(
    projected: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    previous: np.ndarray,
    candidates: np.ndarray,
    outputs: np.ndarray,
    start: int,
    count: int,
    next_count: int,
) -> None:
    """Compute the ``count`` rows from ``start``, and hand their states on to the next step's rows."""
    size = previous.shape[1]
    for row in range(start, start + count):
        x, g, h, n, output = projected[row], gates[row], previous[row], candidates[row], outputs[row]
        for unit in range(2 * size):
            g[unit] = _ONE / (_TWO + _expm1(-(x[unit] + g[unit] + bias[unit])))
        z, x_n, g_n, bias_n = g[size:], x[2 * size :], g[2 * size :], bias[2 * size :]
        for unit in range(size):
            g_n[unit] += bias_n[unit]
        for unit in range(size):
            grown = _expm1(_TWO * (x_n[unit] + g[unit] * g_n[unit]))
            n[unit] = grown / (grown + _TWO)
        for unit in range(size):
            output[unit] = n[unit] + z[unit] * (h[unit] - n[unit])
        if row - start < next_count:
            next_h = previous[row + count]
            for unit in range(size):
                next_h[unit] = output[unit]


@entry_kernel
def _step_back(
    d_outputs: np.ndarray,
    gates: np.ndarray,
    previous: np.ndarray,
    candidates: np.ndarray,
    d_states: np.ndarray,
    d_projected: np.ndarray,
    d_products: np.ndarray,
    start: int,
    count: int,
) -> None:
    """Differentiate :func:`_step`. ``d_states`` is for ``h'``, and becomes the direct part for ``h``."""
    size = previous.shape[1]
    for row in range(start, start + count):
        h, n, d_output, d_h = previous[row], candidates[row], d_outputs[row], d_states[row - start]
        r, z, g_n = gates[row], gates[row, size:], gates[row, 2 * size :]
        d_x, d_z, d_n = d_projected[row], d_projected[row, size:], d_projected[row, 2 * size :]
        d_g, d_g_n = d_products[row], d_products[row, 2 * size :]
        # Loops over few arrays each, or the compiler would not vectorise them.
        for unit in range(size):
            d_h[unit] += d_output[unit]
        for unit in range(size):
            d_n[unit] = d_h[unit] * (_ONE - z[unit]) * (_ONE - n[unit] * n[unit])
        for unit in range(size):
            d_z[unit] = d_h[unit] * (h[unit] - n[unit]) * z[unit] * (_ONE - z[unit])
        for unit in range(size):
            d_x[unit] = d_n[unit] * g_n[unit] * r[unit] * (_ONE - r[unit])
        for unit in range(2 * size):
            d_g[unit] = d_x[unit]
        for unit in range(size):
            d_g_n[unit] = d_n[unit] * r[unit]
        for unit in range(size):
            d_h[unit] *= z[unit]
