"""What a trial of ``tune`` runs, and how it is scored."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import optuna
import yaml
from optuna.trial import BaseTrial

from sb3_mrm.errors import Location
from sb3_mrm.rules.labeller import plain_label
from sb3_mrm.study.folder import RunError
from sb3_mrm.study.measures import measure
from sb3_mrm.study.plan import Plan, fingerprint
from sb3_mrm.study.plan.study_file import PlannedTask
from sb3_mrm.study.run.engines import Engine, OnProgress
from sb3_mrm.study.run.training import Run
from sb3_mrm.study.tune.outputs import Settings, summary
from sb3_mrm.yaml_files import as_yaml
from sb3_mrm.zoo.search import label_text
from sb3_mrm.zoo.search_space import Space, shares_of


class Objective:
    """Trials change each task's arm ``tuned``, and run on its seeds. One is built at once, as a check.

    :param tasks: of the final comparison
    :param terms: what to search beside the quotas
    """

    def __init__(self, tasks: list[PlannedTask], terms: list[str]) -> None:
        self.plans, self.starts = [task.plan for task in tasks], [task.runs["tuned"] for task in tasks]
        self.seeds = [plan.arms[-1].seeds for plan in self.plans]
        shares, *others = map(_starting_shares, self.starts)
        if any(other["quotas"].keys() != shares["quotas"].keys() for other in others):
            raise Location("--rule").error("the envs' rules have different labels; give one rule for all.")
        self.space, block = Space(shares["quotas"], terms), self.starts[0].block
        example = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
        for run in self.runs_of(example):
            run.checked(Location("--search"))
        known = {"bias_correction": 0} | block.values | block.buffer_kwargs | shares
        self.start: Settings = {key: known.get(key) for key in self.settings_of(example)}

    @property
    def name(self) -> str:
        """Other settings get another name, and so never meet these trials."""
        plan, run = self.plans[0], self.starts[0]
        parts: list[Any] = [run.fingerprint, self.seeds[0], self.space.terms, plan.metric]
        if plan.task:
            parts += [
                self.seeds,
                [(one.arms[-1].fingerprint, one.random_return, one.good_return) for one in self.plans],
            ]
        return f"{run.block.env} {fingerprint(*parts)}"

    def settings_of(self, trial: BaseTrial) -> Settings:
        return self.start if "start" in trial.user_attrs else self.space.suggest(trial, self.starts[0].block)

    def runs_of(self, trial: BaseTrial) -> list[Run]:
        if "start" in trial.user_attrs:
            return self.starts
        return [replace(run, block=self.space.block_of(trial, run.block)) for run in self.starts]

    def scores(self, engine: Engine, trial: optuna.Trial, on_progress: OnProgress) -> Iterator[float]:
        """After each seed, the mean over the tasks of their mean scores so far."""

        def show(done: float) -> None:
            on_progress((sum(map(len, found)) + done) / sum(map(len, self.seeds)))

        self.space.suggest_shares(trial)  # the start's too, so that the sampler learns from it
        trial.set_user_attr("summary", summary(self.settings_of(trial)))
        runs = [replace(run, film=False, keep_model=False) for run in self.runs_of(trial)]
        found: list[list[float]] = [[] for _ in runs]
        for index in range(max(map(len, self.seeds))):
            for plan, run, seeds, scores in zip(self.plans, runs, self.seeds, found, strict=True):
                if index < len(seeds):
                    scores.append(_score(engine, replace(run, seed=seeds[index]), plan, show))
            yield fmean(map(fmean, found))


def _starting_shares(run: Run) -> dict[str, dict[Any, float]]:
    location = run.block.location_of("replay_buffer_kwargs")
    _, partitions = run.checked(location)
    if any(plain_label(label_text(label)) != label for label in partitions.labels):
        raise location.error("best.yml needs labels that are text or numbers.")
    if len(partitions.labels) < 2:
        raise location.error("this rule has one partition, so no quotas.")
    try:
        as_yaml(run.block.values)
    except yaml.YAMLError as error:
        raise Location("-conf").error(
            "best.yml cannot hold Python objects; name them by dotted path."
        ) from error
    return shares_of(partitions)


def _score(engine: Engine, run: Run, plan: Plan, on_progress: OnProgress) -> float:
    record = engine.execute(run, on_progress)
    if not record["updates"]:
        raise RunError("The run ended before learning_starts, so quotas change nothing; raise the budget.")
    score = measure(record, plan, plan.arms[-1])[plan.metric]
    if not math.isfinite(score):
        remedy = "set info['is_success'] as each episode ends" if "success" in plan.metric else "train longer"
        raise RunError(f"The run has no {plan.metric}; {remedy}, or choose another --metric.")
    low, high = plan.random_return, plan.good_return
    return float(score if low is None or high is None else (score - low) / (high - low))
