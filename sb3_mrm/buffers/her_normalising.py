"""``VecNormalize.normalize_obs`` in one pass. SB3's takes longer than the rest of a large draw."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.jit import entry_kernel

_STOCK = {name: getattr(VecNormalize, name) for name in ("normalize_obs", "_normalize_obs")}


def normalise(observations: dict[str, np.ndarray], env: Any) -> dict[str, np.ndarray]:
    """Keys that ``env`` leaves alone may come back as the same arrays."""
    if env is None:
        return observations
    is_stock = all(getattr(getattr(env, name, None), "__func__", None) is own for name, own in _STOCK.items())
    if not (is_stock and env.norm_obs and isinstance(env.clip_obs, int | float)):
        return env.normalize_obs(observations)
    normalised = dict(observations)
    for key in env.norm_obs_keys:
        values, statistics = observations[key], env.obs_rms[key]
        rows = np.asarray(values, np.float64).reshape(len(values), -1)
        means, deviations = np.empty((2, 1, *values.shape[1:]))  # Filling them checks the shapes.
        means[...], deviations[...] = statistics.mean, np.sqrt(statistics.var + env.epsilon)
        out = np.empty(rows.shape, np.float32)
        _standardise(rows, means.ravel(), deviations.ravel(), float(env.clip_obs), out)
        normalised[key] = out.reshape(values.shape)
    return normalised


@entry_kernel
def _standardise(
    rows: np.ndarray, means: np.ndarray, deviations: np.ndarray, limit: float, out: np.ndarray
) -> None:
    for row in range(len(rows)):
        for entry in range(len(means)):
            value = (rows[row, entry] - means[entry]) / deviations[entry]
            out[row, entry] = -limit if value < -limit else limit if value > limit else value
