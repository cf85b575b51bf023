"""``sb3-mrm tune``: search a block's quotas and settings, then test the winner on seeds that it never saw."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from sb3_mrm.errors import Location
from sb3_mrm.study import limits
from sb3_mrm.study.folder import RunError, StudyFolder
from sb3_mrm.study.measures import METRICS
from sb3_mrm.study.plan import as_plain
from sb3_mrm.study.plan.buffer_arms import RuleFlags, uniform
from sb3_mrm.study.plan.study_file import PlannedTask, plan_study, read_keys
from sb3_mrm.study.report.outputs import write_outputs
from sb3_mrm.study.run.runner import open_engine, run_missing
from sb3_mrm.study.run.training import Run
from sb3_mrm.study.tune import outputs
from sb3_mrm.study.tune.objective import Objective
from sb3_mrm.study.tune.trials import Search
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.passwords import hide_password
from sb3_mrm.zoo.search import HEARTBEAT_SECONDS, open_database, open_journal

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
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if heartbeat and not storage:
        raise Location("--heartbeat").error("this is for a shared search; pass --storage too.")
    tasks = _plan_search(study, RuleFlags(rule, quotas), flags, device, envs)
    objective, plan = Objective(tasks, search), tasks[0].plan
    fresh = [final_seeds or 3 * len(seeds) for seeds in objective.seeds]
    if 3 * sum(fresh) > limits.RUNS:
        raise Location("--final-seeds").error(f"the three arms may have at most {limits.RUNS // 3:,} each.")
    database = open_database(hide_password(storage), heartbeat or HEARTBEAT_SECONDS) if storage else None

    with StudyFolder(out).claimed(outputs.NAMES) as folder, open_engine(scheduler, jobs) as engine:
        searcher = Search(
            database or open_journal(out / "search.journal"),
            objective.name,
            partial(objective.scores, engine),
            max(map(len, objective.seeds)),
            METRICS[plan.metric][1],
            None if database else objective.seeds[0][0],
        )
        if database is None:
            searcher.recover()
        try:
            searcher.run(trials, objective.space.start_params(objective.start["quotas"]), engine)
        except RunError as error:
            print(f"{error}\nThe starting quotas failed, so the search stops: {error.summary}")
            return 1
        best, finished = searcher.study.best_trial, searcher.trials(TrialState.COMPLETE, TrialState.PRUNED)
        winners, tried = objective.runs_of(best), {one.number: objective.settings_of(one) for one in finished}
        tasks = list(map(_on_fresh_seeds, tasks, winners, fresh))
        folder.write_plans([task.plan for task in tasks])  # first, since it marks the other files as ours
        outputs.write_trials(out, finished, tried, f"scaled {plan.metric}" if plan.task else plan.metric)
        outputs.write_best(out, winners, best.number, objective.start["quotas"])
        failures = run_missing(tasks, folder, engine)
        write_outputs(out)

    outputs.show_winner(out, winners, best, objective.start, tried[best.number])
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


def _on_fresh_seeds(task: PlannedTask, winner: Run, count: int) -> PlannedTask:
    first = task.plan.arms[-1].seeds[0] + _FRESH_SEEDS
    arms = [replace(arm, seeds=list(range(first, first + count))) for arm in task.plan.arms]
    arms[-1] = replace(arms[-1], settings=as_plain(winner.settings), fingerprint=winner.fingerprint)
    plan = replace(task.plan, name=f"{task.plan.name}: the search's winner on fresh seeds", arms=arms)
    return PlannedTask(plan, task.runs | {"tuned": winner})
