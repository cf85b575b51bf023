"""The tables and the verdict, as plain text that the terminal and the report both show."""

import math
from collections.abc import Iterable

import numpy as np

from sb3_mrm.study.measures import METRICS
from sb3_mrm.study.report.formats import Table
from sb3_mrm.study.report.results import ArmResults, Results
from sb3_mrm.study.report.statistics import FEWEST_RUNS, compare, summarise

RESULTS = ("successes", "final_return", "final_success_rate", "auc")
TRAINING = ("training_return", "training_success_rate", "loss", "seconds")
THRESHOLD = ("reached_threshold", "steps_to_threshold", "episodes_to_threshold")
FINDINGS = {1: "better", -1: "worse", 0: "no clear difference"}


def figure(value: float | None) -> str:
    """A number to three or four digits."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 100 else f"{value:.3g}"


def mean_and_sd(values: np.ndarray) -> str:
    return figure(values.mean()) + (f" ± {figure(values.std(ddof=1))}" if len(values) > 1 else "")


def overview(results: Results, metrics: Iterable[str], title: str) -> Table:
    """Each arm's mean and SD, and the references."""
    scores = {metric: by_arm for metric in metrics if (by_arm := results.scores(metric))}

    def cell(metric: str, name: str) -> str:
        if (values := scores[metric].get(name)) is None:
            return "-"
        if metric == "reached_threshold":
            return f"{values.sum():.0f} of {len(values)}"
        return mean_and_sd(values)

    rows = [
        [one.arm.name, str(len(one.rows)), *(cell(metric, one.arm.name) for metric in scores)]
        for one in results.arms
    ]
    for name, known in results.plan.references.items():
        if known.keys() & scores:
            rows.append([name, "ref.", *(figure(known.get(metric)) for metric in scores)])
    return Table(title, ["arm", "runs", *(name.replace("_", " ") for name in scores)], rows)


def statistics(results: Results, metric: str) -> Table:
    meaning, sign = METRICS[metric]
    scores = results.scores(metric)
    comparisons = compare(results.scores_by_seed(metric), results.plan.baseline, sign)
    rows = []
    for name, values in scores.items():
        one, against = summarise(values), comparisons.get(name)
        plain = map(figure, (one.mean, one.maximum, one.minimum, one.sd, one.cv, one.iqm))
        tests = [""] * 3
        if against:
            tests = [_span(against.interval), figure(against.p_better), figure(against.improvement)]
        rows.append([name, str(one.runs), *plain, _span(one.interval), *tests])
    header = ["arm", "runs", "mean", "maximum", "minimum", "SD", "CV", "IQM", "95% interval of the IQM"]
    header += ["95% interval of the difference", "p, one-sided t-test", "probability of improvement"]
    return Table(f"{results.title}: {meaning[0].lower()}{meaning[1:]} ({metric})", header, rows)


def _span(interval: tuple[float, float]) -> str:
    return "-" if math.isnan(interval[0]) else " to ".join(map(figure, interval))


def partitions(results: ArmResults) -> Table:
    """The buffer's partitions at the end of training."""
    shares = {"quota": "quota", "sampled_share": "sampled"}
    counts = ("stored", "capacity", "arrivals", "age")
    rows = []
    for label in results.partitions[0]:
        whole = (figure(np.round(results.partition_mean(label, key))) for key in counts)
        rows.append([label, *(f"{results.partition_mean(label, key):.1%}" for key in shares), *whole])
    rule = f" by the rule {results.rule}" if results.rule else ""
    title = f"Partitions of {results.arm.name}{rule}, mean over the runs"
    return Table(title, ["partition", *shares.values(), *counts], rows)


def verdict(results: Results) -> list[str]:
    """A sentence for each arm against the baseline, and for each pair of rivals."""
    plan, sentences = results.plan, []
    scores, by_seed = results.scores(plan.metric), results.scores_by_seed(plan.metric)
    pairs = plan.pairs(scores)
    against = {other: compare(by_seed, other, METRICS[plan.metric][1]) for other in {b for _, b in pairs}}
    for name, other in pairs:
        ours, theirs = scores[name], scores[other]
        detail = f"{figure(ours.mean())} against {figure(theirs.mean())}"
        if min(len(ours), len(theirs)) < FEWEST_RUNS:
            detail += f"; a test needs {FEWEST_RUNS} runs of each"
        finding = FINDINGS[against[other][name].outcome]
        sentences.append(f"{name} against {other}: {finding} in {plan.metric} ({detail}).")
    return sentences or [f"No verdict: it needs {plan.metric} from {plan.baseline} and from another arm."]
