"""``sb3-mrm report`` as a whole command, on folders of 30 to 3,000 runs.

Run with ``python -m benchmarks.report``. Nine real runs of 1,000 episodes are repeated under other seeds.
"""

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.timing import print_table, seconds_to_run
from sb3_mrm.study.folder import StudyFolder

REAL_SEEDS = 3


def rows(folder: StudyFolder) -> Iterator[list[object]]:
    study = f"study --env sb3_mrm/Catch-v0 --episodes 1000 --seeds {REAL_SEEDS} --jobs 2 --out"
    seconds_to_run("-m", "sb3_mrm", *study.split(), str(folder.path))
    (plan,) = folder.read_plans()
    for seeds in (10, 100, 1000):
        for arm in plan.arms:
            for seed in range(REAL_SEEDS, seeds):
                folder.write_run(arm, folder.read_run(arm, seed % REAL_SEEDS) | {"seed": seed})
        arms = [replace(arm, seeds=list(range(seeds))) for arm in plan.arms]
        folder.write_plans([replace(plan, arms=arms)])
        times = [seconds_to_run("-m", "sb3_mrm", "report", str(folder.path)) for _ in range(3)]
        yield [f"{seeds * len(plan.arms):,}", statistics.median(times)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        print_table(["Runs in the report", "Seconds"], rows(StudyFolder(Path(path))))
