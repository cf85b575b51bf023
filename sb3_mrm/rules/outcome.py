"""A rule for any env that separates terminations and rare rewards from the rest."""

from typing import Any

import numpy as np

from sb3_mrm.rules.labeller import Arrivals, Labeller

QUOTAS = {"terminal": 1, "rare_reward": 1, "other": 6}
_TERMINAL, _RARE_REWARD, _OTHER = range(3)
_OUTLIER_DEVIATIONS = 3
_USUAL_SHARE = 0.9
_MOST_VALUES_COUNTED = 64


class OutcomeLabeller(Labeller):
    """A reward is rare when it is an outlier, or differs from a value that nine steps in ten have.

    The second test finds a small bonus that a large one would hide. Both leave terminal steps out.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.mean = 0.0
        self.squared_deviation = 0.0
        self.counts: dict[float, int] = {}
        self.top_count = 0

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        for row, (reward, terminated) in enumerate(arrivals.outcomes()):
            positions[row] = _TERMINAL if terminated else _RARE_REWARD if self._is_rare(reward) else _OTHER

    def _is_rare(self, reward: float) -> bool:
        self.steps += 1
        before = reward - self.mean
        self.mean += before / self.steps
        deviation = reward - self.mean
        self.squared_deviation += before * deviation

        count = self.counts.get(reward, 0) + 1
        if count > 1 or len(self.counts) < _MOST_VALUES_COUNTED:
            self.counts[reward] = count
        if count >= self.top_count:
            self.top_count = count
        elif self.top_count >= _USUAL_SHARE * self.steps:
            return True
        return deviation**2 * self.steps > _OUTLIER_DEVIATIONS**2 * self.squared_deviation

    def state(self) -> dict[str, Any]:
        return dict(vars(self))
