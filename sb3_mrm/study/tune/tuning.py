"""``sb3-mrm tune``: search a block's quotas and settings, then test the winner on seeds that it never saw."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
import yaml
from optuna.trial import TrialState

from sb3_mrm.errors import Location
from sb3_mrm.rules.labeller import plain_label
from sb3_mrm.study import limits
from sb3_mrm.study.folder import RunError, StudyFolder
from sb3_mrm.study.measures import METRICS, measure
from sb3_mrm.study.plan import Plan, as_plain, fingerprint
from sb3_mrm.study.plan.buffer_arms import RuleFlags, uniform
from sb3_mrm.study.plan.study_file import PlannedTask, plan_study, read_keys
from sb3_mrm.study.report.outputs import write_outputs
from sb3_mrm.study.run.engines import Engine, OnProgress
from sb3_mrm.study.run.runner import open_engine, run_missing
from sb3_mrm.study.run.training import Run
from sb3_mrm.study.tune import outputs
from sb3_mrm.study.tune.trials import Search
from sb3_mrm.yaml_files import as_yaml
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.passwords import hide_password
from sb3_mrm.zoo.search import HEARTBEAT_SECONDS, label_text, open_database, open_journal
from sb3_mrm.zoo.search_space import Space, shares_of

# Far enough from the search's seeds that not even the seeds of their parallel envs meet.
_FRESH_SEEDS = 10 * limits.SEEDS


def tune_command(
    study: str | None,
    out: Path,
    trials: int,
    final_seeds: int | None,
    envs: list[str] | None,
    rule: str | None,
    quotas: list[str],
    search: list[str],
    storage: str | None,
    heartbeat: int | None,
    jobs: int | None,
    scheduler: str | None,
    device: str,
    **flags: Any,
) -> int:
    """Search, compare and write the outputs. Return 1 if any run failed. ``flags`` are keys of a study."""
    if heartbeat and not storage:
        raise Location("--heartbeat").error("this is for a shared search; pass --storage too.")
    tasks = _plan_search(study, RuleFlags(rule, quotas), flags, device, envs)
    plan, seeds = tasks[0][0], [plan.arms[0].seeds for plan, _ in tasks]
    if 3 * sum(final_seeds or 3 * len(each) for each in seeds) > limits.RUNS:
        raise Location("--final-seeds").error(f"the three arms may have at most {limits.RUNS // 3:,} each.")
    space, start = _space_and_start(tasks, search)
    database = open_database(hide_password(storage), heartbeat or HEARTBEAT_SECONDS) if storage else None

    with StudyFolder(out).claimed(outputs.NAMES) as folder, open_engine(scheduler, jobs) as engine:
        searcher = Search(
            database or open_journal(out / "search.journal"),
            _name(tasks, space),
            partial(_scores, tasks, space, start, engine),
            max(map(len, seeds)),
            METRICS[plan.metric][1],
            None if database else seeds[0][0],
        )
        if database is None:
            searcher.recover()
        try:
            searcher.run(trials, space.start_params(start["quotas"]), engine)
        except RunError as error:
            print(f"{error}\nThe starting quotas failed, so the search stops: {error.summary}")
            return 1
        best, first = searcher.study.best_trial, tasks[0][1]["tuned"].block
        tasks = [_on_fresh_seeds(plan, runs, _run_of(best, space, runs), final_seeds) for plan, runs in tasks]
        folder.write_plans([plan for plan, _ in tasks])  # first, since it marks the other files as ours
        finished = searcher.trials(TrialState.COMPLETE, TrialState.PRUNED)
        tried = {trial.number: _settings_of(trial, space, first, start) for trial in finished}
        outputs.write_trials(out, finished, tried, f"scaled {plan.metric}" if plan.task else plan.metric)
        outputs.write_best(out, [runs["tuned"] for _, runs in tasks], best.number, start["quotas"])
        failures = run_missing(tasks, folder, engine)
        write_outputs(out)

    outputs.show_winner(out, [runs["tuned"] for _, runs in tasks], best, start, tried[best.number])
    if searcher.errors:
        print(f"{len(searcher.errors)} trials FAILED, and were left out: {searcher.errors[0].summary}")
    return int(bool(failures or searcher.errors))


def _plan_search(
    study: str | None, rule: RuleFlags, flags: dict[str, Any], device: str, envs: list[str] | None
) -> list[PlannedTask]:
    """The final comparison, still with the search's seeds, and with the start in the winner's place."""

    def start(block: Block) -> Block:
        if block.is_prioritized:
            raise block.location_of("replay_buffer_class").error(
                "this has no quotas. For priorities inside partitions, give PartitionedReplayBuffer an alpha."
            )
        return rule.partitioned(block)

    keys = read_keys(study, envs)
    if "arms" in keys.locations:
        raise keys.at("arms").error(
            "a search has its own arms; put the starting settings under 'hyperparams'."
        )
    keys.arms = {"uniform": uniform, "start": start, "tuned": start}
    keys.rivals = {"tuned": ["start"]} | keys.rivals
    keys.seeds = keys.seeds if "seeds" in keys.locations else 3
    tasks = plan_study(keys, flags, None, device, envs)
    if unscaled := [plan.task for plan, _ in tasks if plan.task and plan.good_return is None]:
        raise keys.at("envs").error(
            f"give {', '.join(unscaled)} a 'threshold' or 'score_range' in a study file."
        )
    if len({plan.arms[0].env for plan, _ in tasks}) < len(tasks):
        raise keys.at("envs").error("best.yml has one block for an id, so list each once.")
    return tasks


def _space_and_start(tasks: list[PlannedTask], terms: list[str]) -> tuple[Space, dict[str, Any]]:
    """What is searched, and the settings that the first task starts from. Builds a trial on each task."""
    spaces: list[tuple[Space, dict[str, Any]]] = []
    for run in (runs["tuned"] for _, runs in tasks):
        block, location = run.block, run.block.location_of("replay_buffer_kwargs")
        labels = (partitions := run.checked(location)[1]).labels
        if tuple(plain_label(label_text(label)) for label in labels) != labels:
            raise location.error("best.yml needs labels that are text or numbers.")
        if len(labels) < 2:
            raise location.error("this rule has one partition, so no quotas.")
        if spaces and set(labels) != spaces[0][1]["quotas"].keys():
            raise location.error(f"{block.env} has other labels than the first env; give all one --rule.")
        try:
            as_yaml(block.values)
        except yaml.YAMLError as error:
            raise Location("-conf").error(
                "best.yml cannot hold Python objects; name them by dotted path."
            ) from error
        space, trial = (
            Space(labels, terms),
            optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask(),
        )
        replace(run, block=space.block_of(trial, block)).checked(Location("--search"))
        start = {"bias_correction": 0} | block.values | block.buffer_kwargs | shares_of(partitions)
        spaces.append((space, {key: start.get(key) for key in space.suggest(trial, block)}))
    return spaces[0]


def _name(tasks: list[PlannedTask], space: Space) -> str:
    """Other settings get another name, and so never meet these trials."""
    (plan, runs), *_ = tasks
    parts = [runs["tuned"].fingerprint, plan.arms[0].seeds, space.terms, plan.metric]
    if plan.task:
        parts += [
            (one.arms[-1].fingerprint, one.arms[0].seeds, one.random_return, one.good_return)
            for one, _ in tasks
        ]
    return f"{plan.arms[0].env} {fingerprint(*parts)}"


def _run_of(trial: optuna.trial.BaseTrial, space: Space, runs: dict[str, Run]) -> Run:
    run = runs["tuned"]
    return run if "start" in trial.user_attrs else replace(run, block=space.block_of(trial, run.block))


def _settings_of(trial: optuna.trial.BaseTrial, space: Space, block: Block, start: dict[str, Any]) -> Any:
    return start if "start" in trial.user_attrs else space.suggest(trial, block)


def _scores(
    tasks: list[PlannedTask],
    space: Space,
    start: dict[str, Any],
    engine: Engine,
    trial: optuna.Trial,
    on_progress: OnProgress,
) -> Iterator[float]:
    """After each seed, the mean over the tasks of their mean scores so far."""
    space.suggest_shares(trial)  # of the start too, so that the sampler learns from it
    trial.set_user_attr(
        "summary", outputs.summary(_settings_of(trial, space, tasks[0][1]["tuned"].block, start))
    )
    found: list[list[float]] = [[] for _ in tasks]
    total = sum(len(plan.arms[0].seeds) for plan, _ in tasks)
    for index in range(max(len(plan.arms[0].seeds) for plan, _ in tasks)):
        for (plan, runs), scores in zip(tasks, found, strict=True):
            for seed in plan.arms[0].seeds[index : index + 1]:
                run = replace(_run_of(trial, space, runs), seed=seed, film=False, keep_model=False)
                scores.append(
                    _score(engine, run, plan, lambda done: on_progress((sum(map(len, found)) + done) / total))
                )
        yield fmean(map(fmean, found))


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


def _on_fresh_seeds(plan: Plan, runs: dict[str, Run], tuned: Run, count: int | None) -> PlannedTask:
    first = plan.arms[0].seeds[0] + _FRESH_SEEDS
    seeds = list(range(first, first + (count or 3 * len(plan.arms[0].seeds))))
    arms = [replace(arm, seeds=seeds) for arm in plan.arms]
    arms[-1] = replace(arms[-1], settings=as_plain(tuned.settings), fingerprint=tuned.fingerprint)
    return replace(plan, name=f"{plan.name}: the search's winner on fresh seeds", arms=arms), runs | {
        "tuned": tuned
    }
