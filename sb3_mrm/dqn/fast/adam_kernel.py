"""Adam's step as one loop, which PyTorch's own kernel takes more than twice as long over on one thread."""

import numba
import numpy as np

from sb3_mrm.jit import entry_kernel

IS_COMPILED = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
# A dead unit's moments decay into the denormal numbers, on which processors are very slow, and stay there.
_SMALLEST = np.finfo(np.float32).smallest_normal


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
