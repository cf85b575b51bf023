"""A study's outputs: ``runs.csv``, ``curves.png``, ``agent.gif``, ``report.html`` and terminal tables."""

from base64 import b64encode
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import jinja2
import rich.box
import rich.console
import rich.table
from rich.text import Text

from sb3_mrm.study import plots, tables
from sb3_mrm.study.folder import OUTPUTS, StudyFolder, write_atomically
from sb3_mrm.study.results import Results
from sb3_mrm.zoo.yaml_files import as_yaml


def report_command(out: Path) -> int:
    write_outputs(StudyFolder(out))
    return 0


def write_outputs(folder: StudyFolder) -> None:
    tasks = [Results(folder, plan) for plan in folder.read_plans()]
    results = tasks[0]
    plan, out = results.plan, folder.path
    write_atomically(out / "runs.csv", tables.runs_csv(tasks))
    if tasks[1:]:
        show(tables.overview(one, [*tables.RESULTS, plan.metric], one.plan.task) for one in tasks)
        print("Wrote", out / "runs.csv")
        return

    with plots.style():
        curves = plots.learning_curves(results)
        figures = {"curves": curves, "scores": plots.scores(results), "mixes": plots.batch_mixes(results)}
        images = {
            name: _data_url(plots.encode(one, "svg"), "svg+xml") for name, one in figures.items() if one
        }
        _write_or_remove(out / "curves.png", plots.encode(curves, "png") if curves else None)
    filmed = [folder.file(arm, arm.seeds[0], "gif") for arm in plan.arms if arm.name == plan.gif]
    gif = filmed[0].read_bytes() if filmed and filmed[0].exists() else None
    _write_or_remove(out / "agent.gif", gif)

    verdict, problems = tables.verdict(results), results.caveats()
    overview = tables.overview(results, [*tables.RESULTS, plan.metric, *results.own_figures()])
    partitions = [tables.partitions(one) for one in results.arms if one.partitions]
    detailed = dict.fromkeys([plan.metric, "successes", "final_return"])
    template = jinja2.Template(
        files("sb3_mrm.study").joinpath("report.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        plan=plan,
        verdict=verdict,
        problems=problems,
        overview=overview,
        training=[
            tables.overview(
                results, tables.TRAINING, "Training: the last tenth of the episodes, and the time"
            ),
            tables.overview(results, tables.THRESHOLD, "Threshold: a run that never reaches it counts whole"),
        ],
        statistics=[tables.statistics(results, metric) for metric in detailed if results.scores(metric)],
        partitions=partitions,
        unsplit=[one.arm.name for one in results.arms if one.rows and not one.partitions],
        images=images,
        gif=gif and _data_url(gif, "gif"),
        settings=[as_yaml(arm.settings) for arm in plan.arms],
        versions={library: ", ".join(sorted(found)) for library, found in results.versions.items()},
    )
    write_atomically(out / "report.html", page)

    written = [out / name for name in OUTPUTS]
    show([*partitions, overview], [*problems, *verdict])
    print("Wrote", ", ".join(str(path) for path in written if path.exists()))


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


def _data_url(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(image).decode()}"
