"""What a search writes beside its comparison's report."""

import math
import shlex
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from sb3_mrm.study.folder import write_atomically
from sb3_mrm.study.report import figures
from sb3_mrm.study.report.formats import Table, as_csv, show
from sb3_mrm.study.report.plots import COLOURS
from sb3_mrm.study.run.training import Run
from sb3_mrm.yaml_files import as_yaml
from sb3_mrm.zoo.search import label_text
from sb3_mrm.zoo.search_space import SHARES

NAMES = ("best.yml", "trials.csv", "quotas.png")
_MARKS = {"pruned": ("x", "0.65"), "complete": ("o", COLOURS[0]), "start": ("D", COLOURS[1])}
_MOST_PANELS = 48
Settings = dict[str, Any]  # those that are searched


def summary(settings: Settings) -> str:
    return ", ".join(f"{name} {_text(name, value)}" for name, value in _columns(settings).items())


def write_best(out: Path, runs: list[Run], number: int, start_quotas: dict[Any, float]) -> None:
    blocks = {}
    for run in runs:
        block, protocol = run.block, run.protocol
        if len(runs) == 1 and "quotas" not in block.buffer_kwargs:  # a rule's defaults won
            block = block.with_buffer_kwargs(quotas=start_quotas)
        blocks[block.env] = block.values | (
            {"n_timesteps": protocol.budget} if protocol.unit == "steps" else {}
        )
    header = f"# Trial {number} of a search for {block.algo}. report.html shows whether it gains.\n"
    write_atomically(out / "best.yml", header + as_yaml(blocks))


def write_trials(out: Path, trials: list[FrozenTrial], tried: dict[int, Settings], metric: str) -> None:
    """``trials.csv``, and the score against each setting. A pruned trial's covers the seeds that it had."""
    rows: list[dict[str, Any]] = [
        {
            "trial": trial.number,
            "state": trial.state.name.lower(),
            "runs": trial.last_step,
            metric: trial.value,
        }
        | _columns(tried[trial.number])
        for trial in trials
    ]
    write_atomically(out / "trials.csv", as_csv(rows))

    kinds = ["start" if "start" in trial.user_attrs else trial.state.name.lower() for trial in trials]
    names = list(dict.fromkeys(name for row in rows for name in row))[4:][:_MOST_PANELS]
    with figures.style():
        figure, axes = figures.grid(len(names), columns=4 if len(names) > 6 else 3, height=2.4)
        for name, ax in zip(names, axes, strict=True):
            values = [row.get(name) for row in rows]
            if any(isinstance(value, int | float) for value in values):
                # The start may have a schedule in a number's place, or nothing.
                values = [value if isinstance(value, int | float) else math.nan for value in values]
            else:
                values = [_text(name, value) for value in values]
            for kind in filter(kinds.__contains__, _MARKS):
                points = [
                    (x, row[metric]) for x, row, one in zip(values, rows, kinds, strict=True) if one == kind
                ]
                ax.plot(*zip(*points, strict=True), _MARKS[kind][0], color=_MARKS[kind][1], label=kind)
            ax.set(xlabel=name, ylabel=metric)
        figure.legend(handles=axes[0].lines, loc="outside upper center", ncols=len(_MARKS))
        write_atomically(out / "quotas.png", figures.encode(figure, "png"))
        write_atomically(out / "figures/quotas.svg", figures.encode(figure, "svg"))


def show_winner(out: Path, runs: list[Run], best: FrozenTrial, start: Settings, tuned: Settings) -> None:
    before = _columns(start)
    rows = [
        [name, _text(name, before.get(name)), _text(name, value)] for name, value in _columns(tuned).items()
    ]
    lines = ["No trial beat the start, so best.yml keeps its quotas."] if "start" in best.user_attrs else []
    lines.append(f"Wrote {', '.join(str(out / name) for name in NAMES)}")
    for run in runs:
        train = ["train", "--algo", run.block.algo, "--env", run.block.env, "-conf", str(out / "best.yml")]
        train += ["--gym-packages", *run.packages] if run.packages else []
        # best.yml has it too, but a search's budget is often too short to go unseen.
        train += ["-n", str(run.protocol.budget)] if run.protocol.unit == "steps" else []
        lines.append(f"Train with: sb3-mrm {shlex.join(train)}")
    show([Table(f"The winner, trial {best.number}", ["setting", "start", "tuned"], rows)], lines)


def _columns(settings: Settings) -> dict[str, Any]:
    """With a column for each share."""
    columns = {
        f"{name} {label_text(label)}": share
        for key, name in SHARES.items()
        for label, share in settings.get(key, {}).items()
    }
    return columns | {key: value for key, value in settings.items() if key not in SHARES}


def _text(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1%}" if name.partition(" ")[0] in SHARES.values() else f"{value:.4g}"
    return "-" if value is None else str(value)
