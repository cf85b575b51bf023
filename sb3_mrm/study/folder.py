"""A study folder: each task's plan in ``study.json``, and a file in ``runs/`` for each finished run.

A run's file is named after its settings' fingerprint and its seed, so changed settings find none.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_mrm.errors import Location
from sb3_mrm.files import remove_partial_files, replacing
from sb3_mrm.study.plan import Arm, Plan

FORMAT = 2
OUTPUTS = ("report.html", "runs.csv", "tables.md", "tables.tex", "curves.png", "across-envs.png", "agent.gif")
Record = dict[str, Any]  # all that is kept of a run


class RunError(RuntimeError):
    """A run raised an error or its process died. The message is the traceback."""

    @property
    def summary(self) -> str:
        """The error's type and text, without the frames."""
        lines = str(self).rstrip().splitlines()
        frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
        return next((line for line in lines[frames[-1] if frames else 0 :] if line[:1].strip()), lines[-1])


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file whole, or leave it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def as_file_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)[:40]


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._plan, self._runs = path / "study.json", path / "runs"

    @contextmanager
    def claimed(self, further_outputs: Iterable[str] = ()) -> Iterator["StudyFolder"]:
        """Create the folder if need be, and keep other commands out of it.

        It refuses to write over a later release's folder, or over someone's own files.
        """
        location = Location(str(self.path))
        if not (self._stored_plans() or any(self._runs.glob("[0-9a-f]" * 16 + "-*.json"))):
            for name in (self._plan.name, *OUTPUTS, "figures", *further_outputs):
                if (self.path / name).exists():
                    raise location.error(f"no study wrote the {name} here; use another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise location.error("another command is working here; wait, or use another --out.") from None
        with lock:
            for folder in (self.path, self._runs):
                remove_partial_files(folder)
            yield self

    def write_plans(self, plans: list[Plan]) -> None:
        stored = {"format": FORMAT, "plans": [asdict(plan) for plan in plans]}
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

    def model_folder(self, arm: Arm, seed: int) -> Path:
        """What ``sb3-mrm enjoy`` takes as ``--folder``."""
        return self.path / "models" / f"{arm.fingerprint}-{seed}"

    def has_model(self, arm: Arm, seed: int) -> bool:
        return any(self.model_folder(arm, seed).glob("*/*.zip"))

    def write_run(self, arm: Arm, record: Record) -> None:
        seed = record["seed"]
        for name, content in record.pop("model", {}).items():
            write_atomically(self.model_folder(arm, seed) / name, content)
        if "gif" in record:
            write_atomically(self.file(arm, seed, "gif"), record.pop("gif"))
        write_atomically(self.file(arm, seed), json.dumps({"format": FORMAT} | record, separators=(",", ":")))
        self.file(arm, seed, "error.txt").unlink(missing_ok=True)

    def read_run(self, arm: Arm, seed: int) -> Record | None:
        return _read(self.file(arm, seed))

    def count_other_runs(self, plans: list[Plan]) -> int:
        """Finished runs whose settings are not those of any arm."""
        current = {arm.fingerprint for plan in plans for arm in plan.arms}
        return sum(path.name.partition("-")[0] not in current for path in self._runs.glob("*.json"))

    def is_in_format_1(self) -> bool:
        return "plan" in (_read(self._plan) or {})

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
