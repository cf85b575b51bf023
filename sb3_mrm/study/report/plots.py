"""The panels of a study's figures. Each draws on the axes that it is given, and returns its legend."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from sb3_mrm.study.measures import METRICS, curve_grid
from sb3_mrm.study.report.across import Across
from sb3_mrm.study.report.results import ArmResults, Results
from sb3_mrm.study.report.statistics import mean_and_interval, summarise

Legend = dict[str, Any]  # by name, the line or area that stands for it

# Each curve's axis label, and the metric whose references are drawn across it.
CURVES = {
    "return": ("training return, last {} episodes", "final_return"),
    "greedy": ("greedy return", "final_return"),
    "successes": ("cumulative successes", "successes"),
    "length": ("episode length, last {} episodes", None),
    "loss": ("training loss, last {} episodes", "loss"),
}
_TWENTY = matplotlib.colormaps["tab20"]
COLOURS = [_TWENTY(index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_GUIDE: Any = {"color": "0.3", "linewidth": 1}


def curve(ax: Axes, results: Results, key: str) -> Legend:
    """One of ``CURVES`` for each arm."""
    label, metric = CURVES[key]
    legend = {
        one.arm.name: _mean_line(ax, results, [run[key] for run in one.curves], one.position)
        for one in results.arms
        if one.curves
    }
    for name, value, dashes in _references(results, metric):
        legend[f"{name} (reference)"] = ax.axhline(value, dashes=dashes, **_GUIDE)
    _over_the_budget(ax, results, ylabel=label.format(results.plan.window))
    return legend


def scores(ax: Axes, results: Results) -> Legend:
    """Each run's score as a dot, above its arm's interquartile mean and interval."""
    metric = results.plan.metric
    rows: list[Any] = []
    for one in results.arms:
        if (values := results.scores(metric).get(one.arm.name)) is not None:
            heights, summary = np.full(len(values), len(rows) - 0.27), summarise(values)
            ax.plot(values, heights, "o", color=_colour(one.position), alpha=0.45, markersize=4)
            rows.append((one.arm.name, (summary.iqm, *summary.interval), one.position))
    for name, value, dashes in _references(results, metric):
        ax.axvline(value, dashes=dashes, **_GUIDE)
        ax.annotate(name, (value, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom")
    return _intervals(ax, rows, METRICS[metric][0].partition(";")[0])


def mix(ax: Axes, results: Results, one: ArmResults) -> Legend:
    """Each partition's share of the rows drawn, over all of an arm's runs."""
    drawn, labels = np.sum(one.draws, axis=0), one.partitions[0]
    shares = drawn / np.maximum(drawn.sum(axis=0), 1e-9)
    edges = np.linspace(0, results.plan.protocol.budget, drawn.shape[1] + 1)
    areas = ax.stackplot(edges, np.pad(shares, ((0, 0), (0, 1)), "edge"), step="post", colors=COLOURS)
    ax.set_title(one.arm.name, parse_math=False)
    _over_the_budget(ax, results, ylabel="share of the rows drawn", ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return dict(zip(labels, areas, strict=True))


def errors(ax: Axes, results: Results, one: ArmResults) -> Legend:
    """Each partition's TD error, in the colours of ``mix``."""
    legend = {
        label: _mean_line(ax, results, [run[index] for run in one.td_errors], index)
        for index, label in enumerate(one.partitions[0])
    }
    ax.set_title(one.arm.name, parse_math=False)
    _over_the_budget(ax, results, ylabel="mean absolute TD error", ylim=(0, None))
    return legend


def iqms(ax: Axes, across: Across) -> Legend:
    rows = [(arm, one.iqm, across.position(arm)) for arm, one in across.summaries.items()]
    return _intervals(ax, rows, f"IQM of the scaled {across.plan.metric}")


def improvements(ax: Axes, across: Across) -> Legend:
    ax.axvline(0.5, dashes=[5, 2], **_GUIDE)
    ax.set_xlim(0, 1)
    rows = [
        (" over ".join(pair), one.improvement, across.position(pair[0])) for pair, one in across.leads.items()
    ]
    return _intervals(ax, rows, "probability of improvement")


def profiles(ax: Axes, across: Across) -> Legend:
    ax.set(
        xlabel=f"scaled {across.plan.metric}", ylabel="share of the runs that score higher", ylim=(0, 1.02)
    )
    ax.margins(x=0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return {
        arm: _line_in_band(ax, across.levels, one.profile, across.position(arm))
        for arm, one in across.summaries.items()
    }


def _mean_line(ax: Axes, results: Results, runs: list[np.ndarray], position: int) -> Any:
    mean, half = mean_and_interval(np.array(runs))
    return _line_in_band(ax, curve_grid(results.plan), (mean, mean - half, mean + half), position)


def _line_in_band(ax: Axes, at: np.ndarray, estimate: tuple[Any, Any, Any], position: int) -> Any:
    value, low, high = estimate
    ax.fill_between(at, low, high, color=_colour(position), alpha=0.18, linewidth=0)
    return ax.plot(at, value, color=_colour(position))[0]


def _intervals(ax: Axes, rows: list[Any], label: str) -> Legend:
    """A bar for each name, estimate and position."""
    for row, (_, (value, low, high), position) in enumerate(rows):
        ax.plot([low, high], [row, row], color=_colour(position), linewidth=6, solid_capstyle="butt")
        ax.plot(value, row, "|", color="black", markersize=11)
    ax.set_yticks(range(len(rows)), [name for name, *_ in rows], parse_math=False)
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=label)
    return {}


def _references(results: Results, metric: str | None) -> Iterator[tuple[str, float, list[int]]]:
    for index, (name, known) in enumerate(results.plan.references.items()):
        if metric in known:
            yield name, known[metric], [5, 2, *[1, 2] * index]


def _over_the_budget(ax: Axes, results: Results, **settings: Any) -> None:
    protocol = results.plan.protocol
    ax.set(xlabel=protocol.unit, xlim=(0, protocol.budget), **settings)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _colour(position: int) -> Any:
    return COLOURS[position % len(COLOURS)]
