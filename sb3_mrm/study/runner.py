"""``sb3-mrm study``: run what a plan's folder still lacks, then report."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_mrm.study.engines import Engine, RunError, open_engine
from sb3_mrm.study.folder import StudyFolder, claimed, write_atomically
from sb3_mrm.study.measures import measure
from sb3_mrm.study.plan import Arm, Plan
from sb3_mrm.study.progress import Bars
from sb3_mrm.study.report import write_outputs
from sb3_mrm.study.rule_flags import RuleFlags
from sb3_mrm.study.run import Run
from sb3_mrm.study.study_file import PlannedTask, read_study
from sb3_mrm.study.tables import figure


def study_command(
    study: str | None,
    out: Path,
    jobs: int | None,
    scheduler: str | None,
    arms: list[str] | None,
    envs: list[str] | None,
    rule: str | None,
    quotas: list[str],
    device: str,
    **flags: Any,
) -> int:
    """Run a study, and return 1 if any run failed. ``flags`` override the file's keys of the same name."""
    tasks = read_study(study, flags, arms, device, RuleFlags(rule, quotas), envs)
    folder = StudyFolder(out)
    folder.check_is_ours()
    with claimed(out):
        with open_engine(scheduler, jobs) as (engine, threads):
            failures = run_missing(tasks, folder, engine, threads)
        write_outputs(folder)
    return int(failures > 0)


def run_missing(
    tasks: list[PlannedTask], folder: StudyFolder, engine: Engine, threads: ThreadPoolExecutor
) -> int:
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
        film = arm.name == plan.gif and seed == arm.seeds[0] and not folder.file(arm, seed, "gif").exists()
        if film or (folder.file(arm, seed) not in missing and folder.read_run(arm, seed) is None):
            missing[folder.file(arm, seed)] = plan, arm, replace(run, seed=seed, film=film)

    protocol = plans[0].protocol
    extent = f"on {len(plans)} envs" if plans[1:] else f"of {protocol.budget:,} {protocol.unit}"
    print(f"{plans[0].name}: {len(wanted)} runs {extent}, {len(missing)} to do.")
    if others := folder.count_other_runs(plans):
        print(f"The folder also holds {others} runs with other settings. They are kept, and left out.")

    def attempt(plan: Plan, arm: Arm, run: Run) -> tuple[bool, str]:
        title = ", ".join(filter(None, [plan.task, arm.name, f"seed {run.seed}"]))
        try:
            with bars.piece(title) as on_progress:
                record = engine.execute(run, on_progress)
        except RunError as error:
            write_atomically(path := folder.file(arm, run.seed, "error.txt"), str(error))
            return False, f"{title} FAILED: {error.summary} Details: {path}"
        folder.write_run(arm, record)
        score = figure(measure(record, plan, arm)[plan.metric])
        return True, f"{title}: {plan.metric} {score} in {record['seconds']:.0f} s"

    failures = 0
    with Bars(f"{len(missing)} runs", len(missing)) as bars:
        futures = [threads.submit(attempt, *job) for job in missing.values()]
        for number, future in enumerate(as_completed(futures), 1):
            finished, line = future.result()
            failures += not finished
            bars.say(f"[{number}/{len(futures)}] {line}")
    return failures
