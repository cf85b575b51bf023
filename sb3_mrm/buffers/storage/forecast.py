"""Says early that a buffer will not fit. It only warns, since a run may stop before the buffer is full."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_mrm.callers import caller

_FIRST_CHECK = 1000  # Rows. Fewer say little about how well they compress.
_RECORD_BYTES = 60  # About what a transition takes beside its observation.
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Forecast:
    def __init__(self, capacity: int, folder: str | os.PathLike[str] | None) -> None:
        self._capacity, self._folder = capacity, folder
        self._next_check: float = _FIRST_CHECK

    def check(self, rows: int, memory_bytes: int, file_bytes: int) -> None:
        """Call it as the buffer grows, with what so many rows take."""
        if not self._next_check <= rows < self._capacity:
            return
        self._next_check = rows * 1.5
        to_come = self._capacity - rows
        if model := caller(BaseAlgorithm, "learn"):  # type: ignore[type-abstract]
            to_come = min(to_come, model._total_timesteps - model.num_timesteps)
        remedy = "" if self._folder else ", or keep the observations on disk with storage_dir='a/folder'"
        self._compare(rows, to_come, memory_bytes / rows + _RECORD_BYTES, free_memory(), "memory", remedy)
        if self._folder and file_bytes:
            with suppress(FileNotFoundError):  # The file has no name, so its folder can be removed.
                free, place = shutil.disk_usage(self._folder).free, f"disk space in {self._folder}"
                self._compare(rows, to_come, file_bytes / rows, free, place, ", or use another storage_dir")

    def _compare(self, rows: int, to_come: int, row_bytes: float, free: int, place: str, remedy: str) -> None:
        if to_come * row_bytes > free:
            self._next_check = float("inf")
            warnings.warn(
                f"This replay buffer will run out of {place}. A transition takes about {row_bytes:,.0f} "
                f"bytes, so the {to_come:,} still to come need {to_come * row_bytes / 1e9:,.1f} GB, and "
                f"{free / 1e9:,.1f} GB are free. Lower buffer_size to {rows + int(0.8 * free / row_bytes):,}"
                f"{remedy}.",
                RuntimeWarning,
                stacklevel=2,
            )


def free_memory() -> int:
    """The bytes that this process can still take, within the limits of its container or job."""
    resident = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(limit - resident for limit in _limits())]), 0)


def _limits() -> Iterator[int]:
    """Those of this process's control group and its ancestors, in version 1 or 2."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                yield int((root / folder / name).read_text())
