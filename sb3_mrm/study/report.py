"""A study's outputs: ``runs.csv``, the figures, ``agent.gif``, ``report.html`` and terminal tables."""

from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import rich.box
import rich.console
import rich.table
from matplotlib.figure import Figure
from rich.text import Text

from sb3_mrm.study import across_tables, plots, tables
from sb3_mrm.study.across import Across
from sb3_mrm.study.folder import OUTPUTS, StudyFolder, write_atomically
from sb3_mrm.study.results import Results, read_results
from sb3_mrm.yaml_files import as_yaml


@dataclass
class _AcrossEnvs:
    """What the report says of all tasks together: nothing, in a study without ``envs``."""

    verdict: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    shown: list[tables.Table] = field(default_factory=list)
    figure: Figure | None = None


def report_command(out: Path) -> int:
    write_outputs(StudyFolder(out))
    return 0


def write_outputs(folder: StudyFolder) -> None:
    envs, out = read_results(folder), folder.path
    plan = envs[0].plan
    several = len(envs) > 1 or bool(plan.task)
    write_atomically(out / "runs.csv", tables.runs_csv(envs))

    with plots.style():
        sections = [_section(results, several) for results in envs]
        across = _across_envs(envs) if plan.task else _AcrossEnvs()
        curves = plots.curve_of_each_env(envs) if several else plots.learning_curves(envs[0])
        for name, figure in {"curves.png": curves, "across-envs.png": across.figure}.items():
            _write_or_remove(out / name, plots.encode(figure, "png") if figure else None)
        images = {"curves": _svg_url(curves if several else None), "across": _svg_url(across.figure)}
    filmed = [one.arm for results in envs for one in results.arms if one.arm.name == results.plan.gif]
    path = folder.file(filmed[0], filmed[0].seeds[0], "gif") if filmed else None
    gif = path.read_bytes() if path and path.exists() else None
    _write_or_remove(out / "agent.gif", gif)

    problems = [
        f"{results.title}: {line}" if several else line for results in envs for line in results.caveats()
    ]
    problems += across.problems
    template = jinja2.Template(
        files("sb3_mrm.study").joinpath("report.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        name=plan.name,
        several=several,
        problems=problems,
        across=across,
        images=images,
        sections=sections,
        gif=gif and _data_url(gif, "gif"),
    )
    write_atomically(out / "report.html", page)

    if several:
        for section in sections:
            show([section["overview"]], [*section["verdict"], ""])
        show(across.shown, [*problems, *across.verdict])
    else:
        (section,) = sections
        show([*section["partitions"], section["overview"]], [*problems, *section["verdict"]])
    print("Wrote", ", ".join(str(out / name) for name in OUTPUTS if (out / name).exists()))


def _section(results: Results, several: bool) -> dict[str, Any]:
    """The report's part for one env."""
    plan = results.plan
    title = f"{results.title}, mean ± SD over the runs" if several else "Mean ± SD over the runs"
    detailed = dict.fromkeys([plan.metric, "successes", "final_return"])
    return {
        "title": results.title,
        "plan": plan,
        "verdict": tables.verdict(results),
        "overview": tables.overview(results, [*tables.RESULTS, plan.metric, *results.own_figures()], title),
        "training": [
            tables.overview(
                results, tables.TRAINING, "Training: the last tenth of the episodes, and the time"
            ),
            tables.overview(results, tables.THRESHOLD, "Threshold: a run that never reaches it counts whole"),
        ],
        "statistics": [tables.statistics(results, metric) for metric in detailed if results.scores(metric)],
        "partitions": [tables.partitions(one) for one in results.arms if one.partitions],
        "unsplit": [one.arm.name for one in results.arms if one.rows and not one.partitions],
        "curves": _svg_url(plots.learning_curves(results)),
        "scores": _svg_url(plots.scores(results)),
        "mixes": _svg_url(plots.batch_mixes(results)),
        "settings": [as_yaml(arm.settings) for arm in plan.arms],
        "versions": {library: ", ".join(sorted(found)) for library, found in results.versions.items()},
    }


def _across_envs(tasks: list[Results]) -> _AcrossEnvs:
    across = Across(tasks)
    if not across.tasks:
        return _AcrossEnvs(across_tables.verdict(across, {}), across.caveats)
    (summaries, levels), leads = across.summaries(), across.leads()
    shown = [across_tables.scaled_scores(across, summaries)]
    if across.others:
        shown += [across_tables.ratios(across), across_tables.catch_up(across)]
    if leads:
        shown.append(across_tables.leads(leads))
    figure = plots.across_envs(across.plan, summaries, levels, leads)
    return _AcrossEnvs(across_tables.verdict(across, leads), across.caveats, shown, figure)


def show(shown: Iterable[tables.Table], lines: Iterable[str] = ()) -> None:
    """Print tables, then lines. Nothing in them is read as markup."""
    console = rich.console.Console()
    if not console.is_terminal:
        console.width = 200
    for title, header, rows in shown:
        columns = (
            rich.table.Column(Text(name), justify="right" if index else "left", overflow="fold")
            for index, name in enumerate(header)
        )
        table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(Text(title, "bold"), table, "")
    console.print(Text("\n".join(lines)), soft_wrap=True)


def _write_or_remove(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)  # it would show other settings
    else:
        write_atomically(path, content)


def _svg_url(figure: Figure | None) -> str | None:
    return _data_url(plots.encode(figure, "svg"), "svg+xml") if figure else None


def _data_url(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(image).decode()}"
