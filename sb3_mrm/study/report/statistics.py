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

    :param interval: the 95% interval of the difference in the means, by the test that decides ``outcome``
    :param p_better: of Welch's one-sided t-test that the arm is better
    :param improvement: the probability that a run of the arm beats a run of the baseline, ties half
    :param outcome: 1 if the arm is clearly better, -1 if clearly worse, else 0
    """

    interval: tuple[float, float]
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


def mean_and_interval(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean over the runs that have a value, and half the width of its 95% t-interval."""
    known = np.ma.masked_invalid(runs)
    count = np.ma.masked_less(known.count(axis=0), FEWEST_RUNS)
    half = stats.t.isf(LEVEL / 2, count - 1) * known.std(axis=0, ddof=1) / np.sqrt(count)
    return known.mean(axis=0).filled(np.nan), half.filled(np.nan)


def compare(scores: Mapping[str, Mapping[int, float]], baseline: str, sign: int = 1) -> dict[str, Comparison]:
    """Test each other arm against the baseline: in pairs if both have the same seeds, else as Welch does.

    A difference is clear when both arms have three runs or more, and the two-sided test holds at 5%
    after Holm's correction for the number of arms.

    :param scores: each arm's, by seed
    :param sign: 1 where higher scores are better, -1 where lower ones are
    """
    if baseline not in scores:
        return {}
    others = {name: np.array([runs[seed] for seed in sorted(runs)]) for name, runs in scores.items()}
    base = others.pop(baseline)
    two_sided, intervals, p_better = {}, {}, {}
    for name, values in others.items():
        p, intervals[name] = _t_test(values, base, paired=scores[name].keys() == scores[baseline].keys())
        two_sided[name] = p if min(len(values), len(base)) >= FEWEST_RUNS and np.isfinite(p) else 1
        p_better[name], _ = _t_test(sign * values, sign * base, paired=False, alternative="greater")
    clear = set()
    for rank, name in enumerate(sorted(two_sided, key=two_sided.__getitem__)):
        if two_sided[name] * (len(others) - rank) >= LEVEL:
            break
        clear.add(name)

    comparisons = {}
    for name, values in others.items():
        improvement = stats.mannwhitneyu(sign * values, sign * base, method="asymptotic").statistic
        outcome = int(np.sign(sign * (values.mean() - base.mean()))) if name in clear else 0
        comparisons[name] = Comparison(
            intervals[name], p_better[name], improvement / len(values) / len(base), outcome
        )
    return comparisons


def _t_test(
    values: np.ndarray, base: np.ndarray, paired: bool, alternative: str = "two-sided"
) -> tuple[float, tuple[float, float]]:
    """The p-value and the 95% interval of the difference, or NaN where there is nothing to test."""
    # Rounding in the means of equal scores would pass for a difference.
    left, right = (values, base) if paired else (np.append(values, base), base[0])
    if min(len(values), len(base)) < 2 or np.allclose(left, right, rtol=1e-12, atol=0):
        return np.nan, (np.nan, np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SciPy warns of scores that do not vary
        if paired:
            test = stats.ttest_rel(values, base, alternative=alternative)
        else:
            test = stats.ttest_ind(values, base, equal_var=False, alternative=alternative)
        return test.pvalue, tuple(test.confidence_interval(1 - LEVEL))
