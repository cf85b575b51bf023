"""Statistics and measures, against numbers worked out by hand."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from sb3_mrm.study.measures import curves, draws, measure
from sb3_mrm.study.plan import Arm, Plan, Protocol
from sb3_mrm.study.report.statistics import compare, summarise

ARM = Arm("one", "dqn", "Env-v0", {}, [0], "0", threshold=5, success_return=6)
PLAN = Plan("study", Protocol(20), [ARM], "one", window=2)
RECORD = {
    "steps": 20,
    "seconds": 1.5,
    "episodes": {
        "return": [8, 0, 4, 6],
        "length": [2, 4, 4, 10],
        "step": [2, 6, 10, 20],
        "success": [None] * 4,
        "loss": [None, 3, 2, 1],
    },
    "final": {"return": [7, 2], "success": [None, None]},
    "evaluations": [],
    "partitions": {"a": {}, "b": {}},
    "checkpoints": [
        {"at": 10, "sampled": [10, 30], "logged": {}},
        {"at": 20, "sampled": [40, 40], "logged": {}},
    ],
}


def unpaired(**scores):
    """Each run gets a seed that no other has."""
    seeds = itertools.count()
    return {name: {next(seeds): float(value) for value in values} for name, values in scores.items()}


def outcomes(sign=1, **scores):
    compared = compare(unpaired(**scores), "base", sign)
    return {name: comparison.outcome for name, comparison in compared.items()}


def test_summary():
    summary = summarise(np.array([2.0, 4, 4, 4, 5, 5, 7, 9]))
    assert (summary.mean, summary.maximum, summary.minimum, summary.iqm) == (5, 9, 2, 4.5)
    assert (summary.sd, summary.cv) == pytest.approx((math.sqrt(32 / 7), math.sqrt(32 / 7) / 5))
    assert 2 < summary.interval[0] < 4.5 < summary.interval[1] < 9


def test_comparison():
    # Against a constant, Welch's test has 2 degrees of freedom, where P(T > t) = 1/2 - t / (2 sqrt(2 + t²)).
    (comparison,) = compare(unpaired(base=[1, 1, 1], arm=[1, 2, 3]), "base").values()
    assert comparison.p_better == pytest.approx(0.5 - math.sqrt(3) / (2 * math.sqrt(5)))
    assert (comparison.improvement, comparison.outcome) == (pytest.approx(7.5 / 9), 0)


def test_arms_with_the_same_seeds_are_paired():
    # The differences are 9, 10 and 11, and t with 2 degrees of freedom passes 4.3027 in 2.5% of the cases.
    scores = {"base": {0: 0, 1: 100, 2: 200}, "arm": {2: 211, 0: 9, 1: 110}}
    comparison = compare(scores, "base")["arm"]
    assert comparison.interval == pytest.approx(10 + np.array([-1, 1]) * 4.3027 / math.sqrt(3), abs=1e-3)
    assert (comparison.outcome, comparison.p_better > 0.4) == (1, True)
    assert outcomes(base=[0, 100, 200], arm=[9, 110, 211]) == {"arm": 0}
    assert compare(scores | {"arm": scores["base"]}, "base")["arm"].outcome == 0


def test_a_verdict_needs_three_runs_and_follows_the_metrics_direction():
    assert outcomes(base=[1, 2, 3], up=[11, 12, 13], down=[-9, -8, -7]) == {"up": 1, "down": -1}
    assert outcomes(-1, base=[1, 2, 3], up=[11, 12, 13]) == {"up": -1}
    assert outcomes(base=[1, 1, 1], same=[1, 1, 1], few=[100, 100.1]) == {"same": 0, "few": 0}


def test_equal_scores_never_differ_by_rounding():
    assert {outcomes(base=[0.1] * runs, arm=[0.1] * (runs - 1))["arm"] for runs in range(4, 20)} == {0}


def test_noise_in_many_arms_rarely_gets_a_verdict():
    rng = np.random.default_rng(0)
    studies = [outcomes(**{name: rng.normal(size=5) for name in ["base", *"abcdef"]}) for _ in range(150)]
    assert np.mean([any(found.values()) for found in studies]) < 0.08


def test_measures_from_training_episodes():
    assert measure(RECORD, PLAN, ARM) == {
        "successes": 2,
        "final_return": 4.5,
        "final_success_rate": 0.5,
        "training_return": 6,
        "training_success_rate": 1,
        "auc": (8 * 2 + 4 * 4 + 6 * 10) / 20,
        "steps_to_threshold": 20,  # the lucky first episode does not count
        "episodes_to_threshold": 4,
        "reached_threshold": 1,
        "loss": 1,
        "steps": 20,
        "episodes": 4,
        "seconds": 1.5,
    }


def test_measures_from_greedy_evaluations():
    points = [(0, 0, 0), (10, 3, 6), (20, 4, 4)]
    record = RECORD | {
        "evaluations": [{"at": at, "step": at, "episode": n, "return": [r]} for at, n, r in points]
    }
    found = measure(record, PLAN, ARM)
    assert (found["auc"], found["steps_to_threshold"], found["episodes_to_threshold"]) == (4, 10, 3)
    never = measure(record, PLAN, replace(ARM, threshold=7))
    assert (never["reached_threshold"], never["steps_to_threshold"]) == (0, 20)


def test_is_success_decides_unless_the_study_sets_a_return():
    record = RECORD | {"episodes": RECORD["episodes"] | {"success": [False, True, None, False]}}
    assert measure(record, PLAN, ARM)["successes"] == 1
    assert measure(record, replace(PLAN, use_is_success=False), ARM)["successes"] == 2
    assert math.isnan(measure(RECORD, PLAN, replace(ARM, success_return=None))["successes"])


def test_curves_and_batch_mix():
    found = curves(RECORD, PLAN, ARM)
    np.testing.assert_equal(found["return"][[1, 2, 5, 6, 10, 20]], [np.nan, 8, 8, 4, 2, 5])
    np.testing.assert_equal(found["loss"][[2, 6, 10]], [np.nan, 3, 2.5])
    np.testing.assert_equal(found["successes"][[0, 2, 19, 20]], [0, 1, 1, 2])
    np.testing.assert_equal(draws(RECORD, PLAN, 2), [[10, 30], [30, 10]])
