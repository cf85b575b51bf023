"""Pools the studies ``rules-*``: each rule's area under the learning curve against uniform replay's.

``python -m benchmarks.default_rule`` reads their tables in ``docs/results``, and ``--runs DIR`` reads
``DIR/rules-*/runs.csv``. An area is scaled so that random play is 0 and the task's threshold is 1.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.timing import print_table
from sb3_mrm.study.study_file import read_study
from sb3_mrm.zoo.manager import ModelBuilder

TASKS = ["cartpole", "mountaincar", "frozenlake", "pendulum", "acrobot", "lunarlander"]
RULES = ["auto", "outcome", "per"]
RANDOM_EPISODES = 100


def anchors(task: str) -> tuple[float, float]:
    """The mean return of random play, and the threshold."""
    plan, runs = read_study(f"rules-{task}", {}, ["uniform"], "cpu")
    builder = ModelBuilder(runs["uniform"].block, 0, "cpu")
    builder.build()
    env = builder.evaluation_env(1)
    env.action_space.seed(0)
    env.reset()
    returns: list[float] = []
    while len(returns) < RANDOM_EPISODES:
        (info,) = env.step(np.array([env.action_space.sample()]))[3]
        returns += [info["episode"]["r"]] if "episode" in info else []
    return float(np.mean(returns)), plan.arms[0].threshold


def gain(tables: list[pd.DataFrame], rule: str) -> tuple[float, float, float]:
    """A rule's mean lead on uniform replay over these tasks, and its 90% Welch-Satterthwaite interval."""
    samples = [table.area[table.arm == arm] for table in tables for arm in (rule, "uniform")]
    means, variances, runs = np.transpose([(each.mean(), each.sem() ** 2, len(each)) for each in samples])
    lead = means[::2].mean() - means[1::2].mean()
    freedom = variances.sum() ** 2 / (variances**2 / (runs - 1)).sum()
    return lead, *stats.t.interval(0.9, freedom, lead, variances.sum() ** 0.5 / len(tables))


def plot(groups: dict[str, list[pd.DataFrame]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for offset, rule in zip((-0.2, 0, 0.2), RULES, strict=True):
        mean, low, high = np.transpose([gain(tables, rule) for tables in groups.values()])
        rows = np.arange(len(groups)) + offset
        axes.errorbar(mean, rows, xerr=[mean - low, high - mean], fmt="o", label=rule)
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.set_xlabel("Scaled area, less uniform replay's (90% interval)")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def area_cell(runs: pd.DataFrame) -> str:
    return f"{runs.area.mean():.2f} ± {runs.area.std():.2f}"


def steps_cell(runs: pd.DataFrame) -> str:
    """The median counts a run that never reaches the threshold with all its steps."""
    return f"{runs.steps_to_threshold.median():,.0f} ({runs.reached_threshold.sum():.0f} of {len(runs)})"


def cells(table: pd.DataFrame, cell: Callable[[pd.DataFrame], str]) -> list[str]:
    return [cell(table[table.arm == arm]) for arm in ("uniform", *RULES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--plot", type=Path, help="a PNG to write")
    args = parser.parse_args()
    tables, rows = {}, []
    for task in TASKS:
        ours = Path(__file__).parents[1] / f"docs/results/rules-{task}.csv"
        table = pd.read_csv(args.runs / f"rules-{task}/runs.csv" if args.runs else ours)
        random, threshold = anchors(task)
        tables[table.env[0]] = table = table.assign(area=(table.auc - random) / (threshold - random))
        rows.append([table.env[0], f"{round(random, 2):,g}", f"{threshold:g}", *cells(table, area_cell)])
    groups = {env: [table] for env, table in tables.items()} | {"pooled": list(tables.values())}
    leads = ("{:+.3f} ({:+.3f} to {:+.3f})".format(*gain(groups["pooled"], rule)) for rule in RULES)
    rows.append(["Pooled lead (90% interval)", "", "", "", *leads])
    print_table(["Scaled area", "Random play", "Threshold", "uniform", *RULES], rows)
    print_table(
        ["Steps to the threshold", "uniform", *RULES],
        ([env, *cells(table, steps_cell)] for env, table in tables.items()),
    )
    if args.plot:
        plot(groups, args.plot)


if __name__ == "__main__":
    main()
