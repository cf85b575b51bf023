"""``sb3-mrm study``: run what a plan's folder still lacks, then report."""

from concurrent.futures import as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_mrm.study import Source
from sb3_mrm.study.folder import RunError, StudyFolder, write_atomically
from sb3_mrm.study.measures import measure
from sb3_mrm.study.plan import Arm, Plan
from sb3_mrm.study.plan.buffer_arms import RuleFlags
from sb3_mrm.study.plan.study_file import PlannedTask, read_study
from sb3_mrm.study.report.outputs import write_outputs
from sb3_mrm.study.report.tables import figure
from sb3_mrm.study.run.cluster import DaskEngine
from sb3_mrm.study.run.engines import Engine
from sb3_mrm.study.run.local import LocalEngine
from sb3_mrm.study.run.progress import Bars
from sb3_mrm.study.run.tensorboard_logs import write_log
from sb3_mrm.study.run.training import Run


def study_command(
    study: Source | None,
    out: Path,
    jobs: int | None,
    scheduler: str | None = None,
    arms: list[str] | None = None,
    envs: list[str] | None = None,
    rule: str | None = None,
    quotas: list[str] | None = None,
    device: str = "auto",
    **flags: Any,
) -> int:
    """Run a study, and return 1 if any run failed. ``flags`` override the file's keys of the same name."""
    tasks = read_study(study, flags, arms, device, RuleFlags(rule, quotas), envs)
    with StudyFolder(out).claimed() as folder:
        with open_engine(scheduler, jobs) as engine:
            failures = run_missing(tasks, folder, engine)
        write_outputs(out)
    return int(failures > 0)


def open_engine(scheduler: str | None, jobs: int | None) -> closing[Engine]:
    return closing(LocalEngine(jobs or 1) if scheduler is None else DaskEngine(scheduler, jobs))


def run_missing(tasks: list[PlannedTask], folder: StudyFolder, engine: Engine) -> int:
    """Store the plans and each run that the folder lacks, and return how many failed."""
    plans = [plan for plan, _ in tasks]
    folder.write_plans(plans)
    wanted = [
        (seed, plan, arm, runs[arm.name]) for plan, runs in tasks for arm in plan.arms for seed in arm.seeds
    ]
    wanted.sort(key=lambda job: job[0])  # seed by seed, so that a stopped study is balanced
    # Arms with equal settings share their runs.
    missing: dict[Path, tuple[Plan, Arm, Run]] = {}
    for seed, plan, arm, run in wanted:
        film = run.film and seed == arm.seeds[0] and not folder.file(arm, seed, "gif").exists()
        is_done = folder.read_run(arm, seed) and (not run.keep_model or folder.has_model(arm, seed))
        if film or not (is_done or folder.file(arm, seed) in missing):
            missing[folder.file(arm, seed)] = plan, arm, replace(run, seed=seed, film=film)

    protocol = plans[0].protocol
    extent = f"on {len(plans)} envs" if plans[1:] else f"of {protocol.budget:,} {protocol.unit}"
    print(f"{plans[0].name}: {len(wanted)} runs {extent}, {len(missing)} to do.")
    if others := folder.count_other_runs(plans):
        print(f"The folder also holds {others} runs with other settings or measures, kept and left out.")

    def attempt(plan: Plan, arm: Arm, run: Run) -> tuple[bool, str]:
        title = ", ".join(filter(None, [plan.task, arm.name, f"seed {run.seed}"]))
        try:
            with bars.piece(title) as on_progress:
                record = engine.execute(run, on_progress)
        except RunError as error:
            write_atomically(path := folder.file(arm, run.seed, "error.txt"), str(error))
            return False, f"{title} FAILED: {error.summary} Details: {path}"
        folder.write_run(arm, record)
        write_log(folder, plan, arm, run.seed)
        score = figure(measure(record, plan, arm)[plan.metric])
        return True, f"{title}: {plan.metric} {score} in {record['seconds']:.0f} s"

    failures = 0
    with Bars(f"{len(missing)} runs", len(missing)) as bars:
        futures = [engine.threads.submit(attempt, *job) for job in missing.values()]
        for number, future in enumerate(as_completed(futures), 1):
            finished, line = future.result()
            failures += not finished
            bars.say(f"[{number}/{len(futures)}] {line}")
    for seed, plan, arm, _ in wanted:  # those of earlier commands, and of equal arms
        write_log(folder, plan, arm, seed)
    return failures
