"""The report's figures."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from sb3_mrm.study.across import Lead, Summary
from sb3_mrm.study.bootstrap import Estimate
from sb3_mrm.study.measures import METRICS, curve_grid, learning_curve_key
from sb3_mrm.study.plan import Plan
from sb3_mrm.study.results import ArmResults, Results
from sb3_mrm.study.statistics import summarise

# Each curve's axis label, and the metric whose references are drawn across it.
CURVES = {
    "return": ("training return", "final_return"),
    "greedy": ("greedy return", "final_return"),
    "successes": ("cumulative successes", "successes"),
    "length": ("episode length", None),
    "loss": ("training loss", "loss"),
}
_TWENTY = matplotlib.colormaps["tab20"]
_COLOURS = [_TWENTY(index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_MOST_PANELS = 48
_WIDER_FONTS = ("Noto Sans CJK KR", "Noto Sans CJK JP", "NanumGothic", "Malgun Gothic", "AppleGothic")


@contextmanager
def style() -> Iterator[None]:
    """Draw and save figures inside this. Names are never read as formulas."""
    installed = set(font_manager.get_font_names())
    settings: Any = {
        "text.parse_math": False,
        "svg.fonttype": "none",  # the browser draws the text, in any script
        "svg.hashsalt": "sb3-mrm",
        "font.family": ["DejaVu Sans", *(font for font in _WIDER_FONTS if font in installed), "sans-serif"],
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|All-NaN|Mean of empty|constrained_layout not")
        yield


def encode(figure: Figure, kind: str) -> bytes:
    """The figure as ``"svg"`` or ``"png"``."""
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def panels(count: int, columns: int = 2, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(9.6 if columns > 1 else 6.4, height * rows + 0.4))
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def learning_curves(results: Results) -> Figure | None:
    """Means over the runs, with a band for their middle half and a lighter one for their whole range."""
    runs = [run for one in results.arms for run in one.curves]
    shown = [key for key in CURVES if any(np.isfinite(run[key]).any() for run in runs)]
    if "length" in shown and all(np.nanstd(run["return"] - run["length"]) < 0.5 for run in runs):
        shown.remove("length")  # it would repeat the return
    if not shown:
        return None
    figure, axes = panels(len(shown))
    legend: dict[str, Any] = {}
    for key, ax in zip(shown, axes, strict=True):
        legend |= _curve(ax, results, key)
    _add_legend(figure, legend)
    return figure


def curve_of_each_env(envs: list[Results]) -> Figure | None:
    """A panel for each env, with the curve that ``auc`` measures."""
    envs = [results for results in envs if any(one.curves for one in results.arms)]
    if not envs:
        return None
    figure, axes = panels(len(envs), columns=3 if len(envs) > 4 else 2, height=2.7)
    legend: dict[str, Any] = {}
    for results, ax in zip(envs, axes, strict=True):
        legend |= _curve(ax, results, learning_curve_key(results.plan))
        ax.set_title(results.title)
    _add_legend(figure, legend)
    return figure


def across_envs(
    plan: Plan, summaries: dict[str, Summary], levels: np.ndarray, leads: dict[tuple[str, str], Lead]
) -> Figure:
    """The IQMs, the probabilities of improvement and the performance profiles, with their intervals."""
    colours = {arm.name: _colour(position) for position, arm in enumerate(plan.arms)}
    figure = Figure(figsize=(9.6, max(4.2, 1.6 + 0.3 * (len(summaries) + len(leads)))))
    axes = figure.subplot_mosaic(
        [["iqm", "profile"], ["improvement" if leads else "iqm", "profile"]],
        width_ratios=[2, 3],
        height_ratios=[len(summaries), len(leads) or 1],
    )
    _intervals(axes["iqm"], [(arm, one.iqm, colours[arm]) for arm, one in summaries.items()])
    axes["iqm"].set_xlabel(f"IQM of the scaled {plan.metric}")
    if leads:
        rows = [(f"{arm} over {other}", one.improvement, colours[arm]) for (arm, other), one in leads.items()]
        _intervals(axes["improvement"], rows)
        axes["improvement"].axvline(0.5, color="0.3", linewidth=1, dashes=[5, 2])
        axes["improvement"].set(xlabel="probability of improvement", xlim=(0, 1))
    ax, lines = axes["profile"], []
    for arm, (share, low, high) in ((arm, one.profile) for arm, one in summaries.items()):
        ax.fill_between(levels, low, high, color=colours[arm], alpha=0.15, linewidth=0)
        lines += ax.plot(levels, share, color=colours[arm])
    ax.set(xlabel=f"scaled {plan.metric}", ylabel="share of the runs that score higher", ylim=(0, 1.02))
    ax.margins(x=0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(lines, list(summaries))
    return figure


def scores(results: Results) -> Figure | None:
    """Each run's score as a dot, above its arm's interquartile mean and interval."""
    metric = results.plan.metric
    if not (by_arm := results.scores(metric)):
        return None
    figure, (ax,) = panels(1, height=0.5 + 0.45 * len(by_arm))
    positions = {one.arm.name: one.position for one in results.arms}
    for row, (name, values) in enumerate(by_arm.items()):
        summary, colour = summarise(values), _colour(positions[name])
        ax.plot(values, np.full(len(values), row - 0.15), "o", color=colour, alpha=0.45, markersize=4)
        ax.plot(summary.interval, [row + 0.12] * 2, color=colour, linewidth=5, solid_capstyle="butt")
        ax.plot(summary.iqm, row + 0.12, "|", color="black", markersize=11)
    for name, value, dashes in _references(results, metric):
        ax.axvline(value, color="0.3", linewidth=1, dashes=dashes)
        ax.annotate(name, (value, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom")
    ax.set_yticks(range(len(by_arm)), list(by_arm))
    ax.set(ylim=(len(by_arm) - 0.5, -0.5), xlabel=METRICS[metric][0].partition(";")[0])
    return figure


def batch_mixes(results: Results) -> Figure | None:
    """Each partition's share of the rows drawn, over all of an arm's runs."""
    split = [one for one in results.arms if one.draws]
    if not split:
        return None
    figure, axes = panels(len(split))
    for one, ax in zip(split, axes, strict=True):
        _batch_mix(ax, one, results.plan.protocol.budget)
        _budget_axis(ax, results)
    return figure


def score_against(settings: dict[str, list[Any]], values: list[Any], kinds: list[str], metric: str) -> Figure:
    """A panel for each searched setting, with a mark for each trial of these ``kinds``."""
    marks = {"pruned": ("x", "0.65"), "complete": ("o", _colour(0)), "start": ("D", _colour(1))}
    shown = list(settings.items())[:_MOST_PANELS]
    figure, axes = panels(len(shown), columns=4 if len(shown) > 6 else 3, height=2.4)
    for (name, tried), ax in zip(shown, axes, strict=True):
        points = np.array([tried, values], float)
        for kind, (marker, colour) in marks.items():
            if kind in kinds:
                ax.plot(*points[:, np.array(kinds) == kind], marker, color=colour, label=kind)
        ax.set(xlabel=name, ylabel=metric)
    figure.legend(handles=axes[0].lines, loc="outside upper center", ncols=len(marks))
    return figure


def _curve(ax: Axes, results: Results, key: str) -> dict[str, Any]:
    """Draw one of ``CURVES`` for each arm, and return the lines by name."""
    grid, lines = curve_grid(results.plan), {}
    for one in results.arms:
        if one.curves:
            values, colour = np.array([run[key] for run in one.curves]), _colour(one.position)
            low, lower, upper, high = np.nanpercentile(values, [0, 25, 75, 100], axis=0)
            ax.fill_between(grid, low, high, color=colour, alpha=0.08, linewidth=0)
            ax.fill_between(grid, lower, upper, color=colour, alpha=0.2, linewidth=0)
            (lines[one.arm.name],) = ax.plot(grid, np.nanmean(values, axis=0), color=colour)
    label, metric = CURVES[key]
    for name, value, dashes in _references(results, metric):
        lines[f"{name} (reference)"] = ax.axhline(value, color="0.3", linewidth=1, dashes=dashes)
    smoothed = key in ("return", "length", "loss")
    ax.set_ylabel(label + (f", last {results.plan.window} episodes" if smoothed else ""))
    _budget_axis(ax, results)
    return lines


def _add_legend(figure: Figure, lines: dict[str, Any]) -> None:
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=min(len(lines), 4))


def _intervals(ax: Axes, rows: list[tuple[str, Estimate, Any]]) -> None:
    for row, (_, (value, low, high), colour) in enumerate(rows):
        ax.plot([low, high], [row, row], color=colour, linewidth=7, solid_capstyle="butt")
        ax.plot(value, row, "|", color="black", markersize=11)
    ax.set_yticks(range(len(rows)), [name for name, *_ in rows])
    ax.set_ylim(len(rows) - 0.5, -0.5)


def _batch_mix(ax: Axes, results: ArmResults, budget: int) -> None:
    drawn, labels = np.sum(results.draws, axis=0), list(results.partitions[0])
    shares = drawn / np.maximum(drawn.sum(axis=0), 1e-9)
    edges = np.linspace(0, budget, drawn.shape[1] + 1)
    colours = [_colour(index) for index in range(len(labels))]
    areas = ax.stackplot(edges, np.pad(shares, ((0, 0), (0, 1)), "edge"), step="post", colors=colours)
    if len(labels) <= len(_COLOURS):
        ax.legend(
            areas[::-1],
            labels[::-1],
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            fontsize=7,
            labelspacing=0.3,
        )
    ax.set(title=results.arm.name, ylabel="share of the rows drawn", ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _references(results: Results, metric: str | None) -> Iterator[tuple[str, float, list[int]]]:
    for index, (name, known) in enumerate(results.plan.references.items()):
        if metric in known:
            yield name, known[metric], [5, 2, *[1, 2] * index]


def _budget_axis(ax: Axes, results: Results) -> None:
    protocol = results.plan.protocol
    ax.set(xlabel=protocol.unit, xlim=(0, protocol.budget))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _colour(index: int) -> Any:
    return _COLOURS[index % len(_COLOURS)]
