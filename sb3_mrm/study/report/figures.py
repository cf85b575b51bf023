"""Lays panels out as the report's figures, and draws a single one for ``plot_study``."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_mrm.errors import Location
from sb3_mrm.study.measures import learning_curve_key
from sb3_mrm.study.report import plots
from sb3_mrm.study.report.across import Across
from sb3_mrm.study.report.results import Results, read_results

_OF_AN_ARM = {"mix": plots.mix, "errors": plots.errors}
_ACROSS_ENVS = {"iqm": plots.iqms, "improvement": plots.improvements, "profile": plots.profiles}
_WIDER_FONTS = ("Noto Sans CJK KR", "Noto Sans CJK JP", "NanumGothic", "Malgun Gothic", "AppleGothic")
_WITHOUT_DATE: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextmanager
def style() -> Iterator[None]:
    """Draw and save figures inside this. Names are never read as formulas."""
    installed = set(font_manager.get_font_names())
    settings: Any = {
        "text.parse_math": False,
        "svg.fonttype": "none",  # the browser draws the text, in any script
        "svg.hashsalt": "sb3-mrm",
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        "font.family": ["DejaVu Sans", *(font for font in _WIDER_FONTS if font in installed), "sans-serif"],
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Degrees of freedom|constrained_layout not")
        yield


def encode(figure: Figure, kind: str) -> bytes:
    """The figure as ``"svg"``, ``"png"`` or ``"pdf"``."""
    figure.savefig(file := io.BytesIO(), format=kind, dpi=130, metadata=_WITHOUT_DATE.get(kind))
    figure.set_layout_engine(None)  # which is half of the work, and need not be done again
    return file.getvalue()


def grid(count: int, columns: int = 2, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(9.6 if columns > 1 else 6.4, height * rows + 0.4))
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def of_one_env(results: Results) -> dict[str, Figure]:
    """By name, the figures that there is something to draw in."""
    figures, runs = {}, [run for one in results.arms for run in one.curves]
    shown = [key for key in plots.CURVES if any(np.isfinite(run[key]).any() for run in runs)]
    if "length" in shown and all(np.nanstd(run["return"] - run["length"]) < 0.5 for run in runs):
        shown.remove("length")  # it would repeat the return
    if shown:
        figures["curves"] = _curves([(results, key, "") for key in shown], 2, 3.1)
    if arms := len(results.scores(results.plan.metric)):
        figures["scores"], (ax,) = grid(1, height=0.5 + 0.45 * arms)
        plots.scores(ax, results)
    if split := [one for one in results.arms if one.draws]:
        has_errors = any(np.isfinite(one.td_errors).any() for one in split)
        figures["mix"], axes = grid(len(split) * (1 + has_errors))
        for one in split:
            legend = plots.mix(ax := axes.pop(0), results, one)
            if has_errors:
                plots.errors(ax := axes.pop(0), results, one)
            if len(legend) <= len(plots.COLOURS):
                beside: Any = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "labelspacing": 0.3}
                ax.legend(legend.values(), legend.keys(), reverse=True, fontsize=7, **beside)
    return figures


def of_all_envs(envs: list[Results], across: Across | None) -> dict[str, Figure]:
    """A panel for each env with the curve that ``auc`` measures, and the comparison across tasks."""
    figures = {}
    if finished := [results for results in envs if any(one.curves for one in results.arms)]:
        panels = [(results, learning_curve_key(results.plan), results.title) for results in finished]
        figures["curves"] = _curves(panels, 3 if len(panels) > 4 else 2, 2.7)
    if across and across.tasks:
        arms, leads = len(across.arms), len(across.leads)
        figures["across-envs"] = figure = Figure(figsize=(9.6, max(4.2, 1.6 + 0.3 * (arms + leads))))
        layout: Any = [["iqm", "profile"], ["improvement" if leads else "iqm", "profile"]]
        for panel, ax in figure.subplot_mosaic(
            layout, width_ratios=[2, 3], height_ratios=[arms, leads or 1]
        ).items():
            _add_legend(ax, _ACROSS_ENVS[panel](ax, across))
    return figures


def draw_panel(out: Path, panel: str, task: str | None, arm: str | None, ax: Axes | None) -> Axes:
    from matplotlib import pyplot

    envs = read_results(out)
    panel = Location("panel").choose(panel, [*plots.CURVES, "scores", *_OF_AN_ARM, *_ACROSS_ENVS], "panel")
    if (arm and panel not in _OF_AN_ARM) or (task and panel in _ACROSS_ENVS):
        raise Location("panel").error(f"{panel!r} shows every {'arm' if arm else 'task'}; name none.")
    draw: Any
    subjects: tuple[Any, ...]
    if panel in _ACROSS_ENVS:
        if not (envs[0].plan.task and (across := Across(envs)).tasks):
            raise Location("panel").error(f"{panel!r} needs a study with 'envs', and a run of each arm.")
        draw, subjects = _ACROSS_ENVS[panel], (across,)
    else:
        results = _chosen("task", task, {results.title: results for results in envs})
        draw, subjects = (plots.scores, (results,)) if panel == "scores" else (plots.curve, (results, panel))
        if panel in _OF_AN_ARM:
            split = {one.arm.name: one for one in results.arms if one.draws}
            draw, subjects = _OF_AN_ARM[panel], (results, _chosen("arm", arm, split))
    with matplotlib.rc_context({"text.parse_math": False}):
        ax = ax or pyplot.subplots(layout="constrained")[1]
        _add_legend(ax, draw(ax, *subjects))
    return ax


def _chosen(kind: str, name: str | None, options: dict[str, Any]) -> Any:
    if name is None and len(options) != 1:
        raise Location(kind).error(f"name one that has this panel: {', '.join(options) or 'there is none'}.")
    return options[Location(kind).choose(name or next(iter(options)), options, kind)]


def _curves(panels: list[tuple[Results, str, str]], columns: int, height: float) -> Figure:
    """For each env, curve and title."""
    figure, axes = grid(len(panels), columns, height)
    legend: plots.Legend = {}
    for (results, key, title), ax in zip(panels, axes, strict=True):
        legend |= plots.curve(ax, results, key)
        ax.set_title(title)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=min(len(legend), 4))
    return figure


def _add_legend(ax: Axes, legend: plots.Legend) -> None:
    if legend:
        ax.legend(legend.values(), legend.keys())
