"""Compares arms across a study's tasks, by their scaled scores."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sb3_mrm.study.measures import curve_grid, learning_curve_key
from sb3_mrm.study.report.bootstrap import Bootstrap, Estimate, Scores
from sb3_mrm.study.report.results import Results


class Summary(NamedTuple):
    """One arm over all tasks. ``profile`` is the share of its runs above each level."""

    mean: Estimate
    iqm: Estimate
    profile: Estimate


class Lead(NamedTuple):
    """One arm against another: the differences in mean and IQM, and the probability of improvement."""

    mean: Estimate
    iqm: Estimate
    improvement: Estimate


class Across:
    """Takes the tasks that have a scale, and a seed at which every arm has a score.

    An arm alone is judged on all its seeds, and two arms on the seeds that both have.
    """

    def __init__(self, tasks: list[Results]) -> None:
        self.plan = plan = tasks[0].plan
        self._scores = scores = {task: task.scores_by_seed(plan.metric) for task in tasks}
        self.arms = [arm.name for arm in plan.arms if any(arm.name in found for found in scores.values())]
        self.others = [arm for arm in self.arms if arm != plan.baseline and plan.baseline in self.arms]
        self.tasks: list[Results] = []
        self.caveats: list[str] = []
        for task in tasks:
            if not self.arms or not self._shared_seeds(task, *self.arms):
                self.caveats.append(f"{task.title} is left out across envs: no seed has a run of every arm.")
            elif np.isnan(task.score_range[0]):
                self.caveats.append(
                    f"{task.title} is left out across envs: no run beat random play. Give it a score_range."
                )
            else:
                self.tasks.append(task)

    def position(self, arm: str) -> int:
        return [one.name for one in self.plan.arms].index(arm)

    def scaled(self, task: Results, *arms: str) -> list[np.ndarray]:
        """Each arm's scaled scores on a task, at the seeds that they all have."""
        seeds = self._shared_seeds(task, *arms)
        return [task.scaled(np.array([self._scores[task][arm][seed] for seed in seeds])) for arm in arms]

    @cached_property
    def levels(self) -> np.ndarray:
        """Where the profiles are read."""
        pooled = np.concatenate([task for arm in self.arms for task in self._on_all_tasks(arm)[0]])
        return np.linspace(min(pooled.min(), 0), max(pooled.max(), 1), 201)

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        return {arm: self._summary(arm) for arm in self.arms}

    @cached_property
    def leads(self) -> dict[tuple[str, str], Lead]:
        return {pair: self._lead(*pair) for pair in self.plan.pairs(self.arms) if self.tasks}

    def ratio(self, task: Results, arm: str) -> Estimate | None:
        """Of an arm's mean scaled score to the baseline's, unless that is at or under random play."""
        ours, theirs = self.scaled(task, arm, self.plan.baseline)
        if theirs.mean() <= 0:
            return None
        bootstrap = Bootstrap([ours])
        return bootstrap.estimate(bootstrap.ratios([ours], [theirs])[0])

    def geometric_mean_ratio(self, arm: str) -> Estimate | None:
        ours, theirs = self._on_all_tasks(arm, self.plan.baseline)
        if any(task.mean() <= 0 for task in theirs):
            return None
        bootstrap = Bootstrap(ours)
        return bootstrap.estimate(bootstrap.geometric_mean_ratio(ours, theirs))

    def catch_up(self, task: Results, arm: str) -> float:
        """``steps_fraction`` of the mean learning curves of an arm and the baseline."""
        arms = arm, self.plan.baseline
        seeds, key = set(self._shared_seeds(task, *arms)), learning_curve_key(task.plan)
        means = {}
        for one in (one for one in task.arms if one.arm.name in arms):
            runs = [
                curves[key] for row, curves in zip(one.rows, one.curves, strict=True) if row["seed"] in seeds
            ]
            means[one.arm.name] = np.mean(runs, axis=0)
        return steps_fraction(curve_grid(task.plan), means[arm], means[self.plan.baseline])

    def _summary(self, arm: str) -> Summary:
        (scores,) = self._on_all_tasks(arm)
        bootstrap = Bootstrap(scores)
        statistics = bootstrap.mean(scores), bootstrap.iqm(scores), bootstrap.profile(scores, self.levels)
        return Summary(*map(bootstrap.estimate, statistics))

    def _lead(self, arm: str, other: str) -> Lead:
        ours, theirs = self._on_all_tasks(arm, other)
        bootstrap = Bootstrap(ours)
        return Lead(
            bootstrap.estimate(bootstrap.mean(ours) - bootstrap.mean(theirs)),
            bootstrap.estimate(bootstrap.iqm(ours) - bootstrap.iqm(theirs)),
            bootstrap.estimate(bootstrap.improvement(ours, theirs)),
        )

    def _on_all_tasks(self, *arms: str) -> list[Scores]:
        return list(zip(*(self.scaled(task, *arms) for task in self.tasks), strict=True))

    def _shared_seeds(self, task: Results, *arms: str) -> list[int]:
        return sorted(set.intersection(*(set(self._scores[task].get(arm, ())) for arm in arms)))


def steps_fraction(grid: np.ndarray, curve: np.ndarray, baseline: np.ndarray) -> float:
    """When a curve first reaches the baseline's final score, as a fraction of when the baseline's does.

    The final score is the mean of the last tenth of the baseline's curve. The fraction is infinite if the
    curve never gets there, and NaN if the baseline starts there, and so has learned nothing.
    """
    final = baseline[grid >= 0.9 * grid[-1]].mean() - 1e-9
    known = baseline[~np.isnan(baseline)]
    if np.isnan(final) or known[0] >= final:
        return np.nan
    ours, theirs = (grid[each >= final].min(initial=np.inf) for each in (curve, baseline))
    return ours / theirs
