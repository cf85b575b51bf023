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

    An observation with more than four entries is first standardized and projected on four fixed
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
        self.moments = np.zeros((3, width))  # Count, mean and summed squared deviation of each entry.

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        _label_by_signs(arrivals.features(self.entries), self.moments, self.directions, positions)

    def state(self) -> dict[str, Any]:
        return {"entries": self.entries, "directions": self.directions, "moments": self.moments.T}

    def with_state(self, state: dict[str, Any]) -> Labeller:
        labeller: Any = super().with_state(state)
        labeller.moments = labeller.moments.T.copy()
        return labeller


@entry_kernel
def _label_by_signs(
    features: np.ndarray, moments: np.ndarray, directions: np.ndarray, positions: np.ndarray
) -> None:
    width, signs = directions.shape
    counts, means, squares = (
        pointer_to(moments, 0),
        pointer_to(moments, width),
        pointer_to(moments, 2 * width),
    )
    for row in range(len(features)):
        scores = pointer_to(features, row * width)
        for entry in range(width):  # With no branch, this loop is vectorized.
            count, mean = counts[entry], means[entry]
            is_finite = abs(scores[entry]) < 1e100  # NaN or infinity would spoil the mean for good.
            value = scores[entry] if is_finite else mean
            before = value - mean
            mean += before / (count + 1)
            count += 1.0 if is_finite else 0.0
            square = squares[entry] + before * (value - mean)
            counts[entry], means[entry], squares[entry] = count, mean, square
            score = (value - mean) * math.sqrt(count / square)
            scores[entry] = score if square > 0 else 0.0
    for row in range(len(features)):
        # Four sums side by side, which need not wait for each other. Any that are too many are masked.
        scores, first, second, third, fourth = pointer_to(features, row * width), 0.0, 0.0, 0.0, 0.0
        for entry in range(width):
            first += scores[entry] * directions[entry, 0]
            second += scores[entry] * directions[entry, min(1, signs - 1)]
            third += scores[entry] * directions[entry, min(2, signs - 1)]
            fourth += scores[entry] * directions[entry, signs - 1]
        positions[row] = ((first > 0) + 2 * (second > 0) + 4 * (third > 0) + 8 * (fourth > 0)) & (
            (1 << signs) - 1
        )
