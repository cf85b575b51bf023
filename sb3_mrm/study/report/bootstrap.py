"""Statistics over several tasks, with stratified bootstrap intervals (Agarwal et al., 2021).

A resample draws seeds within each task, and is kept as a weight for each seed. Two arms take the same
weights, which pairs them by seed. Every task counts the same, however many seeds it has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from sb3_mrm.study.report.statistics import FEWEST_RUNS, LEVEL

Scores = Sequence[np.ndarray]  # for each task, one arm's score at each seed
_RESAMPLES = 10_000
_MOST_WEIGHTS = 10**7


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which is NaN if a task has too few seeds. A profile's are arrays."""

    value: Any
    low: Any
    high: Any


class Bootstrap:
    """Resamples for scores of this shape. Row 0 of each statistic is that of the scores themselves.

    Plain percentile intervals are too narrow with few seeds. So a resample draws one seed fewer than there
    are, which gives a mean its unbiased variance, and the percentiles lie as far out as Student's t does.
    """

    def __init__(self, scores: Scores) -> None:
        sizes = [len(task) for task in scores]
        count = min(_RESAMPLES, _MOST_WEIGHTS // sum(sizes)) if min(sizes) >= FEWEST_RUNS else 0
        rng = np.random.default_rng(0)
        self._weights = []
        for size in sizes:
            even = np.full(size, 1 / size)
            self._weights.append(np.vstack([even, rng.multinomial(size - 1, even, count) / (size - 1)]))
        self._tail = stats.norm.cdf(stats.t.ppf(LEVEL / 2, sum(sizes) - len(sizes)))

    def mean(self, scores: Scores) -> np.ndarray:
        return self._task_means(scores).mean(axis=0)

    def iqm(self, scores: Scores) -> np.ndarray:
        """The mean of the middle half of all runs. A run on a quartile counts with the part inside."""
        pooled = np.concatenate(scores)
        order = np.argsort(pooled)
        below = np.cumsum(np.hstack(self._weights)[:, order], axis=1) / len(scores)
        inside = np.diff(below.clip(0.25, 0.75), prepend=0.25)
        return 2 * inside @ pooled[order]

    def improvement(self, scores: Scores, others: Scores) -> np.ndarray:
        """The chance that a run beats a run of the other arm on a random task. A tie counts half."""
        chances = []
        for weights, ours, theirs in zip(self._weights, scores, others, strict=True):
            order = np.argsort(theirs)
            below = np.pad(np.cumsum(weights[:, order], axis=1), ((0, 0), (1, 0)))
            beaten, or_tied = (below[:, theirs[order].searchsorted(ours, side)] for side in ("left", "right"))
            chances.append(np.sum(weights * (beaten + or_tied) / 2, axis=1))
        return np.mean(chances, axis=0)

    def profile(self, scores: Scores, levels: np.ndarray) -> np.ndarray:
        """The share of the runs that score above each level."""
        shares = (
            weights @ (task[:, None] > levels) for weights, task in zip(self._weights, scores, strict=True)
        )
        return sum(shares, np.zeros(1)) / len(scores)

    def ratios(self, scores: Scores, others: Scores) -> np.ndarray:
        """Each task's mean over the other arm's. If that is not positive: infinite where ours is, or NaN."""
        ours, theirs = self._task_means(scores), self._task_means(others)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(theirs > 0, ours / theirs, np.where(ours > 0, np.inf, np.nan))

    def geometric_mean_ratio(self, scores: Scores, others: Scores) -> np.ndarray:
        """It is 0 where the arm's mean on any task is 0 or less."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.exp(np.log(self.ratios(scores, others).clip(0)).mean(axis=0))

    def estimate(self, statistic: np.ndarray) -> Estimate:
        """A resample in which the statistic is not defined widens the interval at both ends."""
        statistic = statistic.round(12) + 0.0  # or rounding could pass for a difference
        value, resampled = statistic[0], statistic[1:]
        if not len(resampled):
            return Estimate(value, value * np.nan, value * np.nan)
        undefined = np.isnan(resampled)
        low = np.quantile(np.where(undefined, -np.inf, resampled), self._tail, axis=0, method="lower")
        high = np.quantile(np.where(undefined, np.inf, resampled), 1 - self._tail, axis=0, method="higher")
        return Estimate(value, low, high)

    def _task_means(self, scores: Scores) -> np.ndarray:
        return np.array([weights @ task for weights, task in zip(self._weights, scores, strict=True)])
