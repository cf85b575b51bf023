"""The default rule, which reads observations only and so leaves each expected target alone."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_mrm.jit import entry_kernel
from sb3_mrm.rules.labeller import Arrivals, Labeller

_SIGNS = 4
_MOST_ENTRIES_READ = 256  # Per Dict key, so that an image costs no more than a vector.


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
        positions[: arrivals.count] = arrivals.observations()[0].ravel() % self._partitions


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
        self._sums = np.zeros(_SIGNS)

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        parts = []
        for part, entries in zip(arrivals.observations(), self.entries, strict=True):
            part = part.reshape(arrivals.count, -1)
            parts.append(part if part.shape[1] == len(entries) else part.take(entries, axis=1))
        features = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        _label_by_signs(features.astype(np.float64), self.moments, self.directions, self._sums, positions)

    def state(self) -> dict[str, Any]:
        return {"entries": self.entries, "directions": self.directions, "moments": self.moments}


@entry_kernel
def _label_by_signs(
    features: np.ndarray, moments: np.ndarray, directions: np.ndarray, sums: np.ndarray, positions: np.ndarray
) -> None:
    signs = directions.shape[1]
    for row in range(len(features)):
        for sign in range(signs):
            sums[sign] = 0.0
        for entry in range(features.shape[1]):
            value = features[row, entry]
            if not abs(value) < 1e100:  # NaN or infinity would spoil the mean for good.
                continue
            before = value - moments[entry, 1]
            moments[entry, 0] += 1
            moments[entry, 1] += before / moments[entry, 0]
            deviation = value - moments[entry, 1]
            moments[entry, 2] += before * deviation
            if moments[entry, 2] > 0:
                score = deviation * math.sqrt(moments[entry, 0] / moments[entry, 2])
                for sign in range(signs):
                    sums[sign] += score * directions[entry, sign]
        positions[row] = 0
        for sign in range(signs):
            positions[row] += (sums[sign] > 0) << sign
