"""``sb3-mrm tune``: search a rule's quotas, then test the winner on seeds that the search never saw."""

import math
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from optuna.trial import FrozenTrial, TrialState

from sb3_mrm.errors import Location
from sb3_mrm.rules.labeller import plain_label
from sb3_mrm.study import limits, plots, tables
from sb3_mrm.study.engines import Engine, RunError, open_engine
from sb3_mrm.study.entries import Entries
from sb3_mrm.study.folder import StudyFolder, claimed, write_atomically
from sb3_mrm.study.measures import METRICS, measure
from sb3_mrm.study.plan import Plan, fingerprint
from sb3_mrm.study.report import show, write_outputs
from sb3_mrm.study.rule_flags import RuleFlags
from sb3_mrm.study.run import Run
from sb3_mrm.study.runner import run_missing
from sb3_mrm.study.study_file import (
    BUFFER_ARMS,
    base_block,
    describe_arm,
    import_gym_packages,
    read_plan,
    read_protocol,
)
from sb3_mrm.study.trials import Search, Space
from sb3_mrm.yaml_files import as_yaml
from sb3_mrm.zoo.passwords import hide_password
from sb3_mrm.zoo.search import HEARTBEAT_SECONDS, label_text, open_database, open_journal, plain_write_errors

# Far enough from the search's seeds that not even the seeds of their parallel envs meet.
_FRESH_SEEDS = 10 * limits.SEEDS


def tune_command(
    out: Path,
    trials: int,
    seeds: int,
    final_seeds: int | None,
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
    final_seeds = final_seeds or 3 * seeds
    if 3 * final_seeds > limits.RUNS:
        raise Location("--final-seeds").error(f"the three arms may have at most {limits.RUNS // 3:,} each.")
    entries = Entries(Location("the command line")).with_flags(flags)
    start, space = _starting_point(entries, RuleFlags(rule, quotas), sorted(set(search)), device)
    plan = read_plan(entries, start.protocol, baseline="uniform")
    first = flags["first_seed"] or 0
    search_seeds = list(range(first, first + seeds))
    fresh_seeds = [first + _FRESH_SEEDS + index for index in range(final_seeds)]
    describe_arm("start", start, search_seeds, entries)  # refuses a metric that the env lacks
    folder = StudyFolder(out)
    folder.check_is_ours(["best.yml", "trials.csv", "quotas.png"])
    database = open_database(hide_password(storage), heartbeat or HEARTBEAT_SECONDS) if storage else None
    # Other settings get another name, and so never meet these trials.
    name = f"{start.block.env} {fingerprint(start.fingerprint, search_seeds, space.extras, plan.metric)}"

    with claimed(out), plain_write_errors(), open_engine(scheduler, jobs) as (engine, threads):
        searcher = Search(
            database or open_journal(out / "search.journal"),
            name,
            space,
            lambda buffer, *rest: _score(engine, _with_buffer(start, buffer), plan, entries, *rest),
            search_seeds,
            METRICS[plan.metric][1],
            None if database else first,
        )
        if database is None:
            searcher.recover()
        try:
            searcher.run(trials, engine.jobs, threads)
        except RunError as error:
            print(f"{error}\nThe starting quotas failed, so the search stops: {error.summary}")
            return 1
        best = searcher.study.best_trial
        tuned = _with_buffer(start, best.user_attrs["buffer"])

        uniform = replace(start, block=start.block.override(BUFFER_ARMS["uniform"], entries.location))
        runs = {"uniform": uniform, "start": start, "tuned": tuned}
        arms = [describe_arm(arm, run, fresh_seeds, entries) for arm, run in runs.items()]
        plan = replace(
            plan,
            name=f"Tuned quotas on {start.block.env}, on fresh seeds",
            arms=arms,
            rivals={"tuned": ["start"]},
        )
        folder.write_plans([plan])  # first, since it marks the other files as ours
        _write_trials(out, searcher.trials(TrialState.COMPLETE, TrialState.PRUNED), space, plan.metric)
        _write_best(out / "best.yml", tuned, best, space)
        failures = run_missing([(plan, runs)], folder, engine, threads)
        write_outputs(folder)

    _show_winner(out, tuned, best, space)
    if searcher.errors:
        print(f"{len(searcher.errors)} trials FAILED, and were left out: {searcher.errors[0].summary}")
    return int(bool(failures or searcher.errors))


def _starting_point(entries: Entries, rule: RuleFlags, extras: list[str], device: str) -> tuple[Run, Space]:
    packages = import_gym_packages(entries)
    block = base_block(entries)
    if block.is_prioritized:
        raise block.location_of("replay_buffer_class").error(
            "this has no quotas. For priorities inside partitions, give PartitionedReplayBuffer an alpha."
        )
    if not block.is_partitioned:
        block = block.override(BUFFER_ARMS["partitioned"], Location("--algo"))
    block = rule.applied_to(block)
    run = Run(block, read_protocol(entries, block), packages, device)
    run, partitions = run.checked(entries.location)

    labels = list(map(label_text, partitions.labels))
    if tuple(map(plain_label, labels)) != partitions.labels:
        raise block.location_of("replay_buffer_kwargs").error(
            "best.yml needs labels that are text or numbers."
        )
    if len(labels) < 2:
        raise block.location_of("replay_buffer_kwargs").error("this rule has one partition, so no quotas.")
    start: dict[str, Any] = {"quotas": dict(zip(labels, map(float, partitions.quotas), strict=True))}
    if partitions.capacities is not None:
        start["capacities"] = dict(zip(labels, map(float, partitions.capacities), strict=True))
    start["bias_correction"] = block.buffer_kwargs.get("bias_correction", 0)
    if "bias_correction" in extras:  # not every algorithm can take it
        _with_buffer(run, {"bias_correction": 0.5}).checked(Location("--search"))
    try:
        as_yaml(block.values)
    except yaml.YAMLError as error:
        raise Location("-conf").error(
            "best.yml cannot hold Python objects; name them by dotted path."
        ) from error
    return run, Space(start, extras)


def _with_buffer(run: Run, arguments: dict[str, Any]) -> Run:
    return replace(run, block=run.block.with_buffer_kwargs(**arguments)) if arguments else run


def _score(
    engine: Engine, run: Run, plan: Plan, entries: Entries, seed: int, on_progress: Callable[[float], None]
) -> float:
    record = engine.execute(replace(run, seed=seed), on_progress)
    if not record["updates"]:
        raise RunError("The run ended before learning_starts, so quotas change nothing; raise the budget.")
    score = measure(record, plan, describe_arm("trial", run, [seed], entries))[plan.metric]
    if not math.isfinite(score):
        remedy = "set info['is_success'] as each episode ends" if "success" in plan.metric else "train longer"
        raise RunError(f"The run has no {plan.metric}; {remedy}, or choose another --metric.")
    return score


def _write_best(path: Path, run: Run, trial: FrozenTrial, space: Space) -> None:
    block, protocol = run.block, run.protocol
    if "quotas" not in block.buffer_kwargs:  # a rule's defaults won
        block = block.with_buffer_kwargs(quotas=space.start["quotas"])
    values = block.values | ({"n_timesteps": protocol.budget} if protocol.unit == "steps" else {})
    header = f"# Trial {trial.number} of a search for {block.algo}. report.html shows whether it gains.\n"
    write_atomically(path, header + as_yaml({block.env: values}))


def _write_trials(out: Path, trials: list[FrozenTrial], space: Space, metric: str) -> None:
    """``trials.csv`` and ``quotas.png``. A pruned trial's score is the mean of the runs that it had."""
    rows = []
    for trial in trials:
        row = {
            "trial": trial.number,
            "state": trial.state.name.lower(),
            "runs": trial.last_step,
            metric: trial.value,
        }
        buffer = space.start | trial.user_attrs["buffer"]
        for key, name in {"quotas": "quota", "capacities": "capacity"}.items():
            if key in ("quotas", *space.extras):
                row |= {f"{name} {label}": buffer.get(key, {}).get(label) for label in buffer["quotas"]}
        rows.append(row | {key: buffer[key] for key in space.extras if key == "bias_correction"})
    write_atomically(out / "trials.csv", tables.as_csv(list(rows[0]), (row.values() for row in rows)))

    kinds = ["start" if "start" in trial.user_attrs else trial.state.name.lower() for trial in trials]
    settings = {name: [row[name] for row in rows] for name in list(rows[0])[4:]}
    with plots.style():
        figure = plots.score_against(settings, [row[metric] for row in rows], kinds, metric)
        write_atomically(out / "quotas.png", plots.encode(figure, "png"))


def _show_winner(out: Path, run: Run, best: FrozenTrial, space: Space) -> None:
    buffer = space.start | best.user_attrs["buffer"]
    rows = [
        [label, f"{share:.1%}", f"{buffer['quotas'][label]:.1%}"]
        for label, share in space.start["quotas"].items()
    ]
    train = ["train", "--algo", run.block.algo, "--env", run.block.env, "-conf", str(out / "best.yml")]
    train += ["--gym-packages", *run.packages] if run.packages else []
    # best.yml has it too, but a search's budget is often too short to go unseen.
    train += ["-n", str(run.protocol.budget)] if run.protocol.unit == "steps" else []
    lines = [
        *([] if best.user_attrs["buffer"] else ["No trial beat the start, so best.yml keeps its quotas."]),
        f"Wrote {out / 'best.yml'}, {out / 'trials.csv'}, {out / 'quotas.png'}",
        f"Train with: sb3-mrm {shlex.join(train)}",
    ]
    show(
        [tables.Table(f"Quotas of the winner, trial {best.number}", ["partition", "start", "tuned"], rows)],
        lines,
    )
