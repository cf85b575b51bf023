"""The partitions of the default rule. They read observations only and so leave each expected target alone."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_mrm.jit import entry_kernel, pointer_to
from sb3_mrm.rules.labeller import Arrivals, Labeller

_SIGNS = 4
_MOST_ENTRIES_READ = 256  # Per Dict key, so that an image costs no more than a vector.
_THE_STATE = [np.zeros(1, np.int64)]


def _entry_counts(space: spaces.Space) -> list[int]:
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return [math.prod(part.shape or ()) for part in parts]


def partition_count(space: spaces.Space) -> int:
    if isinstance(space, spaces.Discrete):
        return min(int(space.n), 2**_SIGNS)
    return 2 ** min(sum(_entry_counts(space)), _SIGNS)


def make_labeller(space: spaces.Space) -> Labeller:
    return StateLabeller(space) if isinstance(space, spaces.Discrete) else SignLabeller(space)


class StateLabeller(Labeller):
    """Deals the states of a Discrete space out to the partitions, since their order means nothing."""

    def __init__(self, space: spaces.Discrete) -> None:
        self._partitions = partition_count(space)

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        positions[: arrivals.count] = arrivals.features(_THE_STATE)[:, 0] % self._partitions


class SignLabeller(Labeller):
    """The sign pattern of the observation about its running mean.

    An observation with more than four entries is first standardised and projected on four fixed
    random directions.
    """

    def __init__(self, space: spaces.Space) -> None:
        generator = np.random.default_rng(0)
        counts = _entry_counts(space)
        self.entries = [
            np.sort(generator.choice(count, min(count, _MOST_ENTRIES_READ), replace=False))
            for count in counts
        ]
        width = sum(map(len, self.entries))
        self.directions = np.eye(width) if width <= _SIGNS else generator.normal(size=(width, _SIGNS))
        self.moments = np.zeros((width, 3))  # Count, mean and summed squared deviation of each entry.

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        _label_by_signs(arrivals.features(self.entries), self.moments, self.directions, positions)

    def state(self) -> dict[str, Any]:
        return {"entries": self.entries, "directions": self.directions, "moments": self.moments}


@entry_kernel
def _label_by_signs(
    features: np.ndarray, moments: np.ndarray, directions: np.ndarray, positions: np.ndarray
) -> None:
    width, signs = directions.shape
    flat = pointer_to(moments, 0)  # With a known stride and no branch, the loop below is vectorised.
    for row in range(len(features)):
        scores = features[row]
        for entry in range(width):
            count, mean, squares = flat[3 * entry], flat[3 * entry + 1], flat[3 * entry + 2]
            is_finite = abs(scores[entry]) < 1e100  # NaN or infinity would spoil the mean for good.
            value = scores[entry] if is_finite else mean
            before = value - mean
            mean += before / (count + 1)
            count += is_finite
            squares += before * (value - mean)
            flat[3 * entry], flat[3 * entry + 1], flat[3 * entry + 2] = count, mean, squares
            score = (value - mean) * math.sqrt(count / squares)
            scores[entry] = score if squares > 0 else 0.0
        positions[row] = 0
        for sign in range(signs):
            total = 0.0
            for entry in range(width):
                total += scores[entry] * directions[entry, sign]
            positions[row] += (total > 0) << sign
