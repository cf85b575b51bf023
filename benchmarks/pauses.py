"""The longest ``add`` and the peaks of memory while ten million rows of 4 floats are filled and loaded.

Run with ``python -m benchmarks.pauses``, on Linux. Each step has a process of its own.
"""

import multiprocessing
import pickle
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

from benchmarks.contenders import ours
from benchmarks.timing import print_table

ROWS, N_ENVS, SPACE = 10**7, 64, spaces.Box(0, 1, (4,))


def peak_and_final(work: Callable[[], object]) -> tuple[float, float]:
    """In MB, beyond what the process held before. What ``work`` returns is still held at the end."""
    before, _held = psutil.Process().memory_info().rss, work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / 1e6, (psutil.Process().memory_info().rss - before) / 1e6


def warmed_up(keywords: dict) -> object:
    """A small buffer that has been saved and loaded, so that every kernel is compiled."""
    small = ours(1000, SPACE, N_ENVS, **keywords)
    pickle.loads(pickle.dumps(small.buffer))
    return small


def fill(keywords: dict, path: Path) -> list[str]:
    stream = warmed_up(keywords)
    stream.buffer, times = (
        type(stream.buffer)(ROWS, SPACE, stream.buffer.action_space, "cpu", N_ENVS, **keywords),
        np.zeros(3 * ROWS // 2 // N_ENVS),
    )

    def add_all() -> None:
        for step in range(len(times)):
            start = time.thread_time()
            stream.add()
            times[step] = time.thread_time() - start

    peak, final = peak_and_final(add_all)
    with path.open("wb") as file:
        pickle.dump(stream.buffer, file, 5)
    return [f"{times.max() * 1000:.1f}", f"{final:,.0f}", f"{peak / final:.2f}x"]


def load(keywords: dict, path: Path) -> list[str]:
    warmed_up(keywords)
    with path.open("rb") as file:
        peak, final = peak_and_final(lambda: pickle.load(file))
    return [f"{final:,.0f}", f"{peak / final:.2f}x"]


def row(name: str, keywords: dict) -> list[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        return [
            name,
            *(cell for step in (fill, load) for cell in pool.apply(step, (keywords, Path(folder, "buffer")))),
        ]


if __name__ == "__main__":
    cases = {
        "the default": {},
        '`"outcome"`': {"rule": "outcome"},
        "prioritized": {"rule": "uniform", "alpha": 0.6},
    }
    header = ["Buffer", "Longest `add`, ms", "Filled, MB", "Its peak", "Loaded, MB", "Its peak"]
    print_table(header, (row(name, keywords) for name, keywords in cases.items()))
