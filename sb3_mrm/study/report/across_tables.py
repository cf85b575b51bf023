"""The tables and the verdict across a study's tasks."""

import numpy as np

from sb3_mrm.study.report.across import Across
from sb3_mrm.study.report.bootstrap import Estimate
from sb3_mrm.study.report.formats import Table
from sb3_mrm.study.report.statistics import FEWEST_RUNS
from sb3_mrm.study.report.tables import FINDINGS, figure, mean_and_sd


def every(across: Across) -> list[Table]:
    makers = [
        scaled_scores,
        *([ratios, catch_up] if across.others else []),
        *([leads] if across.leads else []),
    ]
    return [make(across) for make in makers if across.tasks]


def scaled_scores(across: Across) -> Table:
    rows = [
        [
            task.title,
            " to ".join(map(figure, task.score_range)),
            *(mean_and_sd(across.scaled(task, arm)[0]) for arm in across.arms),
        ]
        for task in across.tasks
    ]
    rows.append(["Mean (95% interval)", "", *(_text(one.mean) for one in across.summaries.values())])
    rows.append(["IQM (95% interval)", "", *(_text(one.iqm) for one in across.summaries.values())])
    title = f"Scaled {across.plan.metric}, mean ± SD: 0 is random play and 1 is good play"
    return Table(title, ["task", "score range", *across.arms], rows)


def ratios(across: Across) -> Table:
    rows = [[task.title, *(_text(across.ratio(task, arm)) for arm in across.others)] for task in across.tasks]
    rows.append(["Geometric mean", *(_text(across.geometric_mean_ratio(arm)) for arm in across.others)])
    title = f"Mean scaled {across.plan.metric} as a ratio to {across.plan.baseline}'s (95% interval)"
    return Table(title, ["task", *across.others], rows)


def catch_up(across: Across) -> Table:
    def cell(fraction: float) -> str:
        return "never" if fraction == np.inf else figure(fraction)

    fractions = np.array([[across.catch_up(task, arm) for arm in across.others] for task in across.tasks])
    rows = [[task.title, *map(cell, row)] for task, row in zip(across.tasks, fractions, strict=True)]
    defined = [column[~np.isnan(column)] for column in fractions.T]
    rows.append(["Median", *(cell(np.median(column)) if len(column) else "-" for column in defined)])
    units = " or ".join(dict.fromkeys(task.plan.protocol.unit for task in across.tasks))
    title = f"{units.capitalize()} to reach {across.plan.baseline}'s final score, as a fraction of its own"
    if np.isnan(fractions).any():
        title += " (- where its curve does not rise)"
    return Table(title, ["task", *across.others], rows)


def leads(across: Across) -> Table:
    rows = [[f"{arm} against {other}", *map(_text, lead)] for (arm, other), lead in across.leads.items()]
    header = ["arms", "difference in the mean", "difference in the IQM", "probability of improvement"]
    return Table("Scaled scores, paired by seed (95% interval)", header, rows)


def verdict(across: Across) -> list[str]:
    """A sentence for each pair of arms, and one for what leaves a ratio undefined."""

    def finding(difference: Estimate) -> str:
        return FINDINGS[int(difference.low > 0) - int(difference.high < 0)]

    plan, count = across.plan, len(across.tasks)
    sentences = []
    for (arm, other), lead in across.leads.items():
        needs = f" A test needs {FEWEST_RUNS} runs of each on every env." if np.isnan(lead.mean.low) else ""
        sentences.append(
            f"{arm} against {other}, in scaled {plan.metric} on {count} env{'s' * (count > 1)}: "
            f"{finding(lead.mean)} in the mean, {_text(lead.mean)}; "
            f"{finding(lead.iqm)} in the IQM, {_text(lead.iqm)}.{needs}"
        )
    if idle := [
        task.title for task in across.tasks if any(across.ratio(task, arm) is None for arm in across.others)
    ]:
        sentences.append(
            f"{plan.baseline} is at or under random play on {', '.join(idle)}, so ratios to it there, and "
            "their geometric mean, are undefined. --envs can leave a task out."
        )
    return sentences or [f"No verdict across envs: it needs {plan.metric} from two arms on one task."]


def _text(estimate: Estimate | None) -> str:
    if estimate is None:
        return "undefined"
    value, low, high = map(figure, estimate)
    return value if np.isnan(estimate.low) else f"{value} ({low} to {high})"
