"""A study folder's finished runs, reduced to what the tables and plots show."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_mrm.study.engines import RunError
from sb3_mrm.study.folder import StudyFolder
from sb3_mrm.study.measures import curves, draws, measure
from sb3_mrm.study.plan import Arm


@dataclass
class ArmResults:
    """Lists with an entry for each finished run of one arm."""

    arm: Arm
    rows: list[dict[str, float]] = field(default_factory=list)
    curves: list[dict[str, np.ndarray]] = field(default_factory=list)
    partitions: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    draws: list[np.ndarray] = field(default_factory=list)


class Results:
    """Reads one record at a time, so that memory does not grow with the length of the runs."""

    def __init__(self, folder: StudyFolder) -> None:
        self.plan = plan = folder.read_plan()
        self.arms = [ArmResults(arm) for arm in plan.arms]
        self.versions: dict[str, set[str]] = defaultdict(set)
        self.failures: list[str] = []
        self.unfinished = 0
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

    def scores(self, metric: str) -> dict[str, np.ndarray]:
        """Each arm's values of a metric, leaving out the runs and arms for which it is not defined."""
        every = {one.arm.name: np.array([row[metric] for row in one.rows]) for one in self.arms}
        return {
            name: values[np.isfinite(values)] for name, values in every.items() if np.isfinite(values).any()
        }

    def _add(self, results: ArmResults, record: dict[str, Any]) -> None:
        results.rows.append({"seed": record["seed"]} | measure(record, self.plan, results.arm))
        results.curves.append(curves(record, self.plan, results.arm))
        if record["partitions"]:
            results.partitions.append(record["partitions"])
            results.draws.append(draws(record, self.plan))
        for library, version in record["versions"].items():
            self.versions[library].add(version)
