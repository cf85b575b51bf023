"""Statistics of runs' scores, on plain arrays."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

LEVEL = 0.05
FEWEST_RUNS = 3
_RESAMPLES = 2000


@dataclass(frozen=True)
class Summary:
    """One arm's scores. ``sd`` divides by n - 1, and ``interval`` is the IQM's 95% bootstrap interval."""

    runs: int
    mean: float
    maximum: float
    minimum: float
    sd: float
    cv: float
    iqm: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """An arm against the baseline.

    :param difference: of the means
    :param p_better: of Welch's one-sided t-test that the arm is better
    :param improvement: the probability that a run of the arm beats a run of the baseline, ties half
    :param outcome: 1 if the arm is clearly better, -1 if clearly worse, else 0
    """

    difference: float
    p_better: float
    improvement: float
    outcome: int


def summarise(scores: np.ndarray) -> Summary:
    def iqm(values: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(values, 0.25, axis=axis)

    mean, sd, interval = scores.mean(), np.nan, (np.nan, np.nan)
    if len(scores) > 1:
        sd = scores.std(ddof=1)
        resampled = stats.bootstrap(
            (scores,), iqm, n_resamples=_RESAMPLES, method="percentile", rng=np.random.default_rng(0)
        )
        interval = tuple(resampled.confidence_interval)
    cv = sd / abs(mean) if mean else np.nan
    return Summary(len(scores), mean, scores.max(), scores.min(), sd, cv, float(iqm(scores)), interval)


def compare(scores: Mapping[str, np.ndarray], baseline: str, sign: int = 1) -> dict[str, Comparison]:
    """Test each other arm against the baseline.

    A difference is clear when both arms have three runs or more, and the two-sided test holds at 5%
    after Holm's correction for the number of arms.

    :param sign: 1 where higher scores are better, -1 where lower ones are
    """
    if baseline not in scores:
        return {}
    base = scores[baseline]
    others = {name: values for name, values in scores.items() if name != baseline}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SciPy warns of single or equal scores, and returns NaN
        p_better = {
            name: stats.ttest_ind(sign * values, sign * base, equal_var=False, alternative="greater").pvalue
            for name, values in others.items()
        }
    for name, values in others.items():
        if np.allclose(np.append(values, base), base[0], rtol=1e-12, atol=0):
            p_better[name] = np.nan  # or rounding in the means of equal scores would pass for a difference
    two_sided = {
        name: 2 * min(p, 1 - p) if min(len(others[name]), len(base)) >= FEWEST_RUNS and np.isfinite(p) else 1
        for name, p in p_better.items()
    }
    clear = set()
    for rank, name in enumerate(sorted(two_sided, key=two_sided.__getitem__)):
        if two_sided[name] * (len(others) - rank) >= LEVEL:
            break
        clear.add(name)

    comparisons = {}
    for name, values in others.items():
        difference = values.mean() - base.mean()
        improvement = stats.mannwhitneyu(sign * values, sign * base, method="asymptotic").statistic
        outcome = int(np.sign(sign * difference)) if name in clear else 0
        comparisons[name] = Comparison(
            difference, p_better[name], improvement / len(values) / len(base), outcome
        )
    return comparisons
