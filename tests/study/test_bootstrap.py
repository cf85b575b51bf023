"""Statistics across tasks, against numbers worked out by hand and against brute force."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from sb3_mrm.study.report import bootstrap as module
from sb3_mrm.study.report.across import steps_fraction
from sb3_mrm.study.report.bootstrap import Bootstrap


def tasks(*scores):
    return [np.array(task, float) for task in scores]


def test_every_task_counts_the_same_however_many_seeds_it_has():
    ours, theirs = tasks([0, 1, 2, 7], [3, 9]), tasks([1, 1, 0, 2], [1, 2])
    bootstrap = Bootstrap(ours)
    assert bootstrap.mean(ours) == pytest.approx([(2.5 + 6) / 2])
    assert bootstrap.iqm(ours) == pytest.approx([np.mean([2, 3, 3, 7])])  # of 0 1 2 3 3 7 9 9
    assert bootstrap.improvement(ours, theirs) == pytest.approx([((0.5 + 2 + 3.5 + 4) / 16 + 1) / 2])
    assert bootstrap.profile(ours, np.array([-1, 2, 3, 9]))[0] == pytest.approx([1, 5 / 8, 3 / 8, 0])
    assert bootstrap.geometric_mean_ratio(ours, theirs) == pytest.approx([math.sqrt(2.5 * 4)])
    assert np.isnan(bootstrap.estimate(bootstrap.mean(ours))[1:]).all()  # two seeds give no interval


def test_resamples_are_those_of_a_plain_paired_bootstrap():
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(1, 9, (2, 2, 3)).astype(float)
    exact = []
    for drawn in itertools.product(itertools.product(range(3), repeat=2), repeat=2):
        x, y = (np.take_along_axis(arm, np.array(drawn), 1) for arm in (ours, theirs))
        wins = np.mean((np.sign(x[:, :, None] - y[:, None, :]) + 1) / 2)
        iqms = stats.trim_mean(x, 0.25, None) - stats.trim_mean(y, 0.25, None)
        exact.append([x.mean() - y.mean(), iqms, wins, stats.gmean(x.mean(1) / y.mean(1)), np.mean(x > 4)])

    bootstrap = Bootstrap(ours)
    found = [
        bootstrap.mean(ours) - bootstrap.mean(theirs),
        bootstrap.iqm(ours) - bootstrap.iqm(theirs),
        bootstrap.improvement(ours, theirs),
        bootstrap.geometric_mean_ratio(ours, theirs),
        bootstrap.profile(ours, np.array([4]))[:, 0],
    ]
    for resampled, expected in zip(found, np.transpose(exact), strict=True):
        resampled, expected = resampled[1:].round(9), expected.round(9)
        assert set(resampled) == set(expected)
        assert stats.ks_2samp(resampled, expected, method="asymp").statistic < 0.02


@pytest.mark.parametrize("sizes", [[10], [5, 5, 10, 10]])
def test_intervals_cover_the_truth_at_their_stated_rate(sizes, monkeypatch):
    monkeypatch.setattr(module, "_RESAMPLES", 1000)
    rng, covered = np.random.default_rng(0), []
    bootstrap = Bootstrap([np.zeros(size) for size in sizes])
    for _ in range(400):
        theirs = [rng.normal(1, 0.2, size) for size in sizes]
        ours = [task + rng.normal(0.5, 0.2, len(task)) for task in theirs]
        difference = bootstrap.estimate(bootstrap.mean(ours) - bootstrap.mean(theirs))
        ratio = bootstrap.estimate(bootstrap.geometric_mean_ratio(ours, theirs))
        covered.append([difference.low < 0.5 < difference.high, ratio.low < 1.5 < ratio.high])
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.025)


def test_ratios_near_random_play():
    def ratio(ours, theirs):
        bootstrap = Bootstrap(tasks(ours))
        return bootstrap.estimate(bootstrap.geometric_mean_ratio(tasks(ours), tasks(theirs)))

    assert ratio([2, 2, 2], [1, 1, -1]) == (6, 2, math.inf)
    assert ratio([2, 2, -1], [1, 1, -1])[1:] == (-math.inf, math.inf)
    assert ratio([-1, -1, -1], [1, 1, 1]) == (0, 0, 0)


def test_steps_to_the_baselines_final_score():
    grid = np.arange(11.0)
    baseline = np.array([np.nan, 0, 1, 2, 3, 4, 5, 6, 7, 6, 8])  # ends at (6 + 8) / 2, first met at step 8
    assert steps_fraction(grid, 2 * grid, baseline) == 4 / 8
    assert steps_fraction(grid, baseline, baseline) == 1
    assert steps_fraction(grid, grid / 2, baseline) == math.inf
    assert math.isnan(steps_fraction(grid, grid, np.full(11, 0.1)))
    assert math.isnan(steps_fraction(grid, grid, np.full(11, np.nan)))
