"""Numba loops for operations that PyTorch takes several times as long over on one thread."""

from collections.abc import Iterable

import numba
import numpy as np
import torch as th

from sb3_mrm.jit import entry_kernel

_FEWEST_WEIGHTS = 30_000  # with fewer, a short run would not win back the time that Numba takes to start
# A dead unit's moments decay into the denormal numbers, on which processors are very slow, and stay there.
_SMALLEST = np.finfo(np.float32).smallest_normal


def are_worthwhile(weights: Iterable[th.Tensor]) -> bool:
    """Tell whether Numba's kernels are the quicker ones for a network with these weights."""
    is_compiled = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
    return is_compiled and th.get_num_threads() == 1 and sum(map(th.numel, weights)) >= _FEWEST_WEIGHTS


def memory_of(tensor: th.Tensor) -> np.ndarray:
    """Return a flat view from the tensor's first entry to its last, as they lie."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span if tensor.numel() else 0], [1]).numpy()


def offsets_of(tensor: th.Tensor, axes: slice) -> np.ndarray:
    """Return where in :func:`memory_of` the entries along these axes lie, in row-major order."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(tensor.shape[axes], tensor.stride()[axes], strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride)
    return offsets.ravel()


@entry_kernel
def adam_step(
    weights: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    gradients: np.ndarray,
    step: float,
    settings: tuple[float, float, float, float, float, float],
) -> None:
    """Update flat float32 arrays. The decays are AdamW's, of the weights, and Adam's, in the gradients."""
    rate, beta1, beta2, eps, decoupled_decay, coupled_decay = settings
    single = np.float32
    step_size, correction = single(rate / (1 - beta1**step)), single((1 - beta2**step) ** -0.5)
    for i in range(len(weights)):
        gradient = gradients[i] + single(coupled_decay) * weights[i]
        mean = means[i] + single(1 - beta1) * (gradient - means[i])
        variance = single(beta2) * variances[i] + single(1 - beta2) * gradient * gradient
        means[i] = single(0) if abs(mean) < _SMALLEST else mean
        variances[i] = single(0) if variance < _SMALLEST else variance
        change = step_size * mean / (np.sqrt(variance) * correction + single(eps))
        weights[i] = weights[i] * single(1 - rate * decoupled_decay) - change


@entry_kernel
def zero_up_to(values: np.ndarray, keys: np.ndarray, threshold: float) -> None:
    """Set each float32 value to 0 whose key is at most the threshold."""
    for i in range(len(values)):
        values[i] = np.float32(0) if keys[i] <= np.float32(threshold) else values[i]


@entry_kernel
def gather_rows(result: np.ndarray, source: np.ndarray, stride: int, offsets: np.ndarray) -> None:
    """Fill each float32 row from the same offsets, counted from ``stride`` further on for each row."""
    for row in range(len(result)):
        part = source[row * stride :]
        for i in range(len(offsets)):
            result[row, i] = part[offsets[i]]


@entry_kernel
def interleave_four(result: np.ndarray, images: np.ndarray) -> None:
    """Turn bytes of shape ``(n, 4, pixels)`` into those of shape ``(n, 4 * pixels)``, channels last."""
    for row in range(len(images)):
        for pixel in range(images.shape[2]):
            for channel in range(4):
                result[row, 4 * pixel + channel] = images[row, channel, pixel]


@entry_kernel
def divide_bytes(result: np.ndarray, pixels: np.ndarray, divisor: float) -> None:
    for i in range(len(result)):
        result[i] = np.float32(pixels[i]) / np.float32(divisor)
