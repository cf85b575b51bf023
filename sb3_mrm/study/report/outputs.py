"""Writes a study's outputs: ``runs.csv``, figures, tables, ``report.html`` and the terminal's summary."""

import re
from base64 import b64encode
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sb3_mrm.study.folder import OUTPUTS, as_file_name, write_atomically
from sb3_mrm.study.report import across_tables, figures, tables
from sb3_mrm.study.report.across import Across
from sb3_mrm.study.report.formats import as_csv, show
from sb3_mrm.study.report.results import Results, read_results, run_rows
from sb3_mrm.yaml_files import as_yaml

_OUR_FIGURES = re.compile(r"(\d+-.*-)?(curves|scores|mix|across-envs)\.(svg|pdf)")


def write_outputs(out: Path, pdf: bool = False) -> None:
    envs = read_results(out)
    plan, several = envs[0].plan, len(envs) > 1 or bool(envs[0].plan.task)
    across, sections = Across(envs) if plan.task else None, [_section(results, several) for results in envs]
    content = {"runs.csv": as_csv(run_rows(envs), "arm", "seed").encode()}

    def publish(drawn: dict[str, Figure], prefix: str = "") -> dict[str, str]:
        """Add the figures' files to the content, and return the page's images."""
        for name, figure in drawn.items():
            for kind in ("svg", "pdf") if pdf else ("svg",):
                content[f"figures/{prefix}{name}.{kind}"] = figures.encode(figure, kind)
            if f"{prefix}{name}.png" in OUTPUTS:
                content[f"{name}.png"] = figures.encode(figure, "png")
        return {name: _data_url(content[f"figures/{prefix}{name}.svg"], "svg+xml") for name in drawn}

    with figures.style():
        images = publish(figures.of_all_envs(envs, across)) if several else {}
        for number, (results, section) in enumerate(zip(envs, sections, strict=True), 1):
            prefix = f"{number}-{as_file_name(results.title)}-" if several else ""
            section["images"] = publish(figures.of_one_env(results), prefix)
    for arm in (arm for results in envs for arm in results.plan.arms if arm.name == results.plan.gif):
        if (path := envs[0].folder.file(arm, arm.seeds[0], "gif")).exists():
            content["agent.gif"] = path.read_bytes()

    problems = [f"{one.title}: {line}" if several else line for one in envs for line in one.caveats()]
    problems += across.caveats if across else []
    shown, verdict = (across_tables.every(across), across_tables.verdict(across)) if across else ([], [])
    every = [
        *shown,
        *(table for section in sections for table in (section["overview"], *section["statistics"])),
    ]
    content["tables.md"] = "\n".join(table.as_markdown() for table in every).encode()
    content["tables.tex"] = "\n".join(table.as_latex() for table in every).encode()
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    content["report.html"] = template.render(
        name=plan.name,
        several=several,
        problems=problems,
        across=shown,
        verdict=verdict,
        images=images,
        sections=sections,
        gif="agent.gif" in content and _data_url(content["agent.gif"], "gif"),
    ).encode()
    _replace_outputs(out, content)

    if several:
        for section in sections:
            show([section["overview"]], [*section["verdict"], ""])
        show(shown, [*problems, *verdict])
    else:
        (section,) = sections
        show([*section["partitions"], section["overview"]], [*problems, *section["verdict"]])
    print("Wrote", ", ".join(str(out / name) for name in (*OUTPUTS, "figures") if (out / name).exists()))


def _section(results: Results, several: bool) -> dict[str, Any]:
    """The report's part for one env."""
    plan = results.plan
    title = f"{results.title}, mean ± SD over the runs" if several else "Mean ± SD over the runs"
    detailed = dict.fromkeys([plan.metric, "successes", "final_return"])
    training = [
        tables.overview(results, tables.TRAINING, "Training: the last tenth of the episodes, and the time"),
        tables.overview(results, tables.THRESHOLD, "Threshold: a run that never reaches it counts whole"),
    ]
    return {
        "title": results.title,
        "plan": plan,
        "verdict": tables.verdict(results),
        "overview": tables.overview(results, [*tables.RESULTS, plan.metric, *results.own_figures()], title),
        "training": [table for table in training if table.header[2:]],
        "statistics": [tables.statistics(results, metric) for metric in detailed if results.scores(metric)],
        "partitions": [tables.partitions(one) for one in results.arms if one.partitions],
        "unsplit": [one.arm.name for one in results.arms if one.rows and not one.partitions],
        "settings": [as_yaml(arm.settings) for arm in plan.arms],
        "versions": {library: ", ".join(sorted(found)) for library, found in results.versions.items()},
    }


def _replace_outputs(out: Path, content: dict[str, bytes]) -> None:
    for name, data in content.items():
        write_atomically(out / name, data)
    drawn = (f"figures/{path.name}" for path in out.glob("figures/*") if _OUR_FIGURES.fullmatch(path.name))
    for name in {*OUTPUTS, *drawn} - content.keys():
        (out / name).unlink(missing_ok=True)  # it would show other settings


def _data_url(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(image).decode()}"
