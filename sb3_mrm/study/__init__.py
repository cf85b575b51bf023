"""Studies: arms run over several seeds, their statistics and report, and the search for better settings.

The functions here import what they need, so that the ``sb3-mrm`` command starts without PyTorch.
"""

import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_mrm.checks import whole_number
from sb3_mrm.extras import naming_extras, require
from sb3_mrm.study import limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

__all__ = ["load_study", "plot_study", "run_study"]

Source = str | PathLike[str] | Mapping[str, Any]


def run_study(study: Source, out: str | PathLike[str], jobs: int = 1) -> "DataFrame":
    """Do the runs that ``out`` still lacks, write the report, and return ``load_study(out)``.

    :param study: the name of an installed study, a study file, or a mapping with such a file's keys
    :param out: the study's folder
    :param jobs: runs at once
    :raises RuntimeError: if a run failed, once the others have finished
    """
    jobs = whole_number("jobs", jobs, 1, limits.JOBS)
    find_modules_here()
    require("sb3_mrm.study.run.local", "study").warm_up()
    with naming_extras():
        if require("sb3_mrm.study.run.runner", "study").study_command(study, Path(out), jobs):
            raise RuntimeError(f"Some runs failed; {out}/report.html says why. load_study gives the others.")
    return load_study(out)


def load_study(out: str | PathLike[str]) -> "DataFrame":
    """The rows of ``runs.csv``, for the runs in ``out`` that have finished so far."""
    results = require("sb3_mrm.study.report.results", "study")
    return require("pandas", "study").DataFrame(results.run_rows(results.read_results(Path(out))))


def plot_study(
    out: str | PathLike[str],
    panel: str = "return",
    *,
    task: str | None = None,
    arm: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one panel of the report's figures, and return its axes.

    :param out: the study's folder
    :param panel: which one; docs/studies.md lists them
    :param task: in a study of several envs, the one to draw
    :param arm: for ``"mix"`` and ``"errors"``, if several arms have partitions
    :param ax: where to draw; a new figure by default
    """
    return require("sb3_mrm.study.report.figures", "study").draw_panel(Path(out), panel, task, arm, ax)


def find_modules_here() -> None:
    """Let users name the modules in the current folder, as under ``python -m``."""
    if (here := str(Path.cwd())) in sys.path:
        return
    if Path("sb3_mrm").is_dir():  # a clone, which workers must not import in the place of this package
        sys.path += [str(Path(__file__).parents[2]), here]
    else:
        sys.path.insert(0, here)
