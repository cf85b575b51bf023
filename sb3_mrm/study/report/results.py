"""A study folder's finished runs, reduced to what the tables and plots show."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sb3_mrm.study.folder import Record, RunError, StudyFolder
from sb3_mrm.study.measures import OWN_PREFIX, curves, draws, measure, reports_success, td_errors
from sb3_mrm.study.plan import Arm, Plan


@dataclass
class ArmResults:
    """Lists with an entry for each finished run of one arm."""

    arm: Arm
    position: int  # among the study's arms, which gives it one colour in every figure
    rows: list[dict[str, Any]] = field(default_factory=list)
    curves: list[dict[str, np.ndarray]] = field(default_factory=list)
    partitions: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    draws: list[np.ndarray] = field(default_factory=list)
    td_errors: list[np.ndarray] = field(default_factory=list)
    untrained: int = 0  # runs without a gradient step

    @property
    def rule(self) -> str | None:
        """The rule's name, unless the buffer's arguments are a Python expression."""
        kwargs = self.arm.settings.get("replay_buffer_kwargs") or {}
        return str(kwargs.get("rule", "auto")) if isinstance(kwargs, dict) else None

    def partition_mean(self, label: str, key: str) -> float:
        return np.array([run[label][key] for run in self.partitions], float).mean()

    def caveats(self) -> list[str]:
        """Settings that had no effect."""
        name = self.arm.name
        if self.untrained:
            return [
                f"{name}: {self.untrained} runs ended before their first gradient step; raise the budget."
            ]
        if not self.partitions or (self.rule or "").lower() in ("auto", "signs"):  # some may stay empty
            return []
        mean, lines = self.partition_mean, []
        starved = [
            label for label in self.partitions[0] if mean(label, "sampled_share") < mean(label, "quota") / 2
        ]
        if never := [label for label in starved if not mean(label, "arrivals")]:
            lines.append(f"{name}: the rule never returned {', '.join(never)}.")
        if few := [label for label in starved if label not in never]:
            lines.append(
                f"{name}: {', '.join(few)} held too few rows to fill half its quota. A partition gives a "
                "batch at most as many rows as it holds, so a higher quota changes little."
            )
        return lines


class Results:
    """A plan's runs on one env. Reads a record at a time, so that memory does not grow with their length."""

    def __init__(self, folder: StudyFolder, plan: Plan, env: str) -> None:
        self.folder, self.title = folder, plan.task or env
        self.arms = [ArmResults(arm, position) for position, arm in enumerate(plan.arms) if arm.env == env]
        names = [one.arm.name for one in self.arms]
        baseline = plan.baseline if plan.baseline in names else names[0]
        self.plan = replace(plan, arms=[one.arm for one in self.arms], baseline=baseline)
        self.versions: dict[str, set[str]] = defaultdict(set)
        self.failures: list[str] = []
        self.unfinished = 0
        self._reporting: set[str] = set()
        self._silent: list[tuple[ArmResults, int, int]] = []
        for results in self.arms:
            arm = results.arm
            for seed in arm.seeds:
                if (record := folder.read_run(arm, seed)) is not None:
                    self._add(results, record)
                elif (path := folder.file(arm, seed, "error.txt")).exists():
                    self.failures.append(
                        f"{arm.name}, seed {seed}: {RunError(path.read_text('utf-8')).summary}"
                    )
                else:
                    self.unfinished += 1
        self._count_silent_runs_as_unsuccessful()

    def caveats(self) -> list[str]:
        """What a reader must know before trusting the figures."""
        metric = self.plan.metric
        lines = [f"Failed, and left out: {failure}" for failure in self.failures]
        if self.unfinished:
            lines.append(f"{self.unfinished} runs have not finished yet.")
        if undefined := sum(not np.isfinite(row[metric]) for one in self.arms for row in one.rows):
            lines.append(f"{undefined} runs have no {metric}, and are left out of its statistics.")
        for one in self.arms:
            lines += one.caveats()
            budget, unit = self.plan.protocol.budget, self.plan.protocol.unit
            if (spent := max((row[unit] for row in one.rows), default=0)) > 1.05 * budget:
                lines.append(
                    f"{one.arm.name} took up to {spent:,} of {budget:,} {unit}, to finish a rollout."
                )
        if any(arm.settings.get("env_wrapper") for arm in self.plan.arms) and self.folder.is_in_format_1():
            lines.append(
                "Version 0.1.0 made these runs, and mismeasured them if their env_wrapper ends episodes, as "
                "Atari's does. The study's command repeats the runs that this may concern."
            )
        mixed = [
            f"{name} {' and '.join(sorted(seen))}" for name, seen in self.versions.items() if len(seen) > 1
        ]
        if mixed:
            lines.append(f"These runs were made with {'; '.join(mixed)}. A new folder would not mix them.")
        return lines

    def own_figures(self) -> list[str]:
        """The names of the figures that any run's callbacks logged."""
        return sorted(
            {key for one in self.arms for row in one.rows for key in row if key.startswith(OWN_PREFIX)}
        )

    def scores_by_seed(self, metric: str) -> dict[str, dict[int, float]]:
        """Each arm's values of a metric, leaving out the runs and arms for which it is not defined."""
        every = {
            one.arm.name: {
                row["seed"]: row[metric] for row in one.rows if np.isfinite(row.get(metric, np.nan))
            }
            for one in self.arms
        }
        return {name: values for name, values in every.items() if values}

    def scores(self, metric: str) -> dict[str, np.ndarray]:
        return {name: np.array(list(values.values())) for name, values in self.scores_by_seed(metric).items()}

    @cached_property
    def score_range(self) -> tuple[float, float]:
        """The returns that are 0 and 1 on the scale that the tasks share, or NaN where there is none."""
        low, high = self.plan.random_return, self.plan.good_return
        if high is None:
            high = max((values.max() for values in self.scores("final_return").values()), default=-np.inf)
        return (low, high) if low is not None and high > low else (np.nan, np.nan)

    def scaled(self, returns: Any) -> Any:
        low, high = self.score_range
        return (returns - low) / (high - low)

    def _count_silent_runs_as_unsuccessful(self) -> None:
        """Where other runs show that the env sets ``is_success``, a run without any has never succeeded."""
        for results, index, seed in self._silent:
            arm = results.arm
            if _wrapped_env(arm) in self._reporting and (record := self.folder.read_run(arm, seed)):
                record["final"]["success"][0] = False
                results.rows[index] |= measure(record, self.plan, arm)
                results.curves[index] = curves(record, self.plan, arm)

    def _add(self, results: ArmResults, record: Record) -> None:
        if reports_success(record):
            self._reporting.add(_wrapped_env(results.arm))
        else:
            self._silent.append((results, len(results.rows), record["seed"]))
        results.rows.append({"seed": record["seed"]} | measure(record, self.plan, results.arm))
        results.curves.append(curves(record, self.plan, results.arm))
        results.untrained += record.get("updates") == 0  # older records lack it
        if record["partitions"]:
            results.partitions.append(record["partitions"])
            results.draws.append(draws(record, self.plan))
            results.td_errors.append(td_errors(record, self.plan))
        for library, version in record["versions"].items():
            self.versions[library].add(version)


def read_results(out: Path) -> list[Results]:
    """One for each task. Arms that name another env are set apart, since their returns do not compare."""
    folder = StudyFolder(out)
    return [
        Results(folder, plan, env)
        for plan in folder.read_plans()
        for env in dict.fromkeys(arm.env for arm in plan.arms)
    ]


def run_rows(envs: list[Results]) -> list[dict[str, Any]]:
    """The rows of ``runs.csv``."""
    rows = []
    for results in envs:
        plan, folder = results.plan, results.folder
        for arm, row in ((one.arm, row) for one in results.arms for row in one.rows):
            rows.append({"arm": arm.name, **row, "algo": arm.algo, "env": arm.env})
            if plan.task:
                rows[-1] |= {"task": plan.task, "scaled_score": results.scaled(row[plan.metric])}
            if folder.has_model(arm, row["seed"]):
                rows[-1]["model"] = folder.model_folder(arm, row["seed"]).relative_to(folder.path).as_posix()
    return rows


def _wrapped_env(arm: Arm) -> str:
    return f"{arm.env} {arm.settings.get('env_wrapper')}"
