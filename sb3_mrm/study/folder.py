"""A study folder: each task's plan in ``study.json``, and a file in ``runs/`` for each finished run.

A run's file is named after its settings' fingerprint and its seed, so changed settings find none.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_mrm.errors import Location
from sb3_mrm.files import remove_partial_files, replacing
from sb3_mrm.study.plan import Arm, Plan

FORMAT = 2
OUTPUTS = ("report.html", "runs.csv", "curves.png", "across-envs.png", "agent.gif")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file whole, or leave it as it was."""
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Create a folder if need be, and keep other commands out of it."""
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Location(str(path)).error(
            "another command is working here; wait, or use another --out."
        ) from None
    try:
        for folder in (path, path / "runs"):
            remove_partial_files(folder)
        yield
    finally:
        lock.release()


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._plan, self._runs = path / "study.json", path / "runs"

    def check_is_ours(self, further_outputs: Iterable[str] = ()) -> None:
        """Refuse to write over a later release's folder, or over someone's own files."""
        if self._stored_plans() or any(self._runs.glob("[0-9a-f]" * 16 + "-*.json")):
            return
        for name in (self._plan.name, *OUTPUTS, *further_outputs):
            if (self.path / name).exists():
                raise Location(str(self.path)).error(f"no study wrote the {name} here; use another --out.")

    def write_plans(self, plans: list[Plan]) -> None:
        self._runs.mkdir(exist_ok=True)
        stored = {"format": FORMAT, "plans": [plan.to_dict() for plan in plans]}
        write_atomically(self._plan, json.dumps(stored, indent=1))

    def read_plans(self) -> list[Plan]:
        if not (stored := self._stored_plans()):
            raise Location(str(self._plan)).error(
                "missing or unreadable, so this is not a study's folder. If it is, run the study's command "
                "again; finished runs are kept."
            )
        return [Plan.from_dict(plan) for plan in stored]

    def file(self, arm: Arm, seed: int, suffix: str = "json") -> Path:
        return self._runs / f"{arm.fingerprint}-{seed}.{suffix}"

    def write_run(self, arm: Arm, record: dict[str, Any]) -> None:
        seed = record["seed"]
        if "gif" in record:
            write_atomically(self.file(arm, seed, "gif"), record.pop("gif"))
        write_atomically(self.file(arm, seed), json.dumps({"format": FORMAT} | record, separators=(",", ":")))
        self.file(arm, seed, "error.txt").unlink(missing_ok=True)

    def read_run(self, arm: Arm, seed: int) -> dict[str, Any] | None:
        return _read(self.file(arm, seed))

    def count_other_runs(self, plans: list[Plan]) -> int:
        """Finished runs whose settings are not those of any arm."""
        current = {arm.fingerprint for plan in plans for arm in plan.arms}
        return sum(path.name.partition("-")[0] not in current for path in self._runs.glob("*.json"))

    def _stored_plans(self) -> list[dict[str, Any]]:
        stored = _read(self._plan) or {}
        if "plan" in stored:  # format 1 has one plan, and one rival for an arm
            rivals = {arm: [rival] for arm, rival in stored["plan"].get("rivals", {}).items()}
            return [stored["plan"] | {"rivals": rivals}]
        return stored.get("plans", [])


def _read(path: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        raise Location(str(path)).error(f"written in format {version} by a later release; upgrade sb3-mrm.")
    return stored
