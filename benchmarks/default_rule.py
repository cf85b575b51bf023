"""Pools the studies ``rules-*``: each rule's area under the learning curve against uniform replay's.

``python -m benchmarks.default_rule`` reads their tables in ``docs/results``, and ``--runs DIR`` reads
``DIR/rules-*/runs.csv``. An area is scaled so that random play is 0 and the task's threshold is 1.
"""

import argparse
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
    env, returns = ModelBuilder(runs["uniform"].block, 0, "cpu").build().get_env(), []
    env.reset()
    while len(returns) < RANDOM_EPISODES:
        infos = env.step(np.array([env.action_space.sample() for _ in range(env.num_envs)]))[3]
        returns += [info["episode"]["r"] for info in infos if "episode" in info]
    return float(np.mean(returns)), plan.arms[0].threshold


def gain(tables: list[pd.DataFrame], rule: str) -> tuple[float, float, float]:
    """The mean over tasks of a rule's lead on uniform replay, and its 90% bootstrap interval."""
    samples = [table.area[table.arm == arm].to_numpy() for table in tables for arm in (rule, "uniform")]

    def lead(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        means = [sample.mean(axis) for sample in samples]
        return np.mean(means[::2], 0) - np.mean(means[1::2], 0)

    rng = np.random.default_rng(0)
    interval = stats.bootstrap(samples, lead, confidence_level=0.9, method="percentile", rng=rng)
    return lead(*samples), *interval.confidence_interval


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--plot", type=Path, help="a PNG to write")
    args = parser.parse_args()
    tables, rows = {}, []
    for task in TASKS:
        ours = Path(__file__).parents[1] / f"docs/results/rules-{task}.csv"
        table = tables[task] = pd.read_csv(args.runs / f"rules-{task}/runs.csv" if args.runs else ours)
        random, threshold = anchors(task)
        table["area"] = (table.auc - random) / (threshold - random)
        areas = table.groupby("arm", sort=False).area
        spreads = map("{:.2f} ± {:.2f}".format, areas.mean(), areas.std())
        rows.append([table.env[0], f"{random:.3g}", f"{threshold:g}", *spreads])
    print_table(["Task", "Random play", "Threshold", "uniform", *RULES], rows)

    groups = {task: [table] for task, table in tables.items()} | {"pooled": list(tables.values())}
    print_table(
        ["Rule", "Pooled lead", "90% interval"],
        (
            [rule, *"{:+.3f}|{:+.3f} to {:+.3f}".format(*gain(groups["pooled"], rule)).split("|")]
            for rule in RULES
        ),
    )
    print_table(
        ["Median steps to the threshold (runs that reach it)", "uniform", *RULES],
        (
            [
                table.env[0],
                *(
                    f"{runs.steps_to_threshold.median():,.0f} ({runs.reached_threshold.sum():.0f})"
                    for _, runs in table.groupby("arm", sort=False)
                ),
            ]
            for table in tables.values()
        ),
    )
    if args.plot:
        plot(groups, args.plot)


if __name__ == "__main__":
    main()
