"""Side-by-side timing and Markdown tables."""

import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Mapping

import torch as th

ROUNDS = 15
SECONDS_PER_ROUND = 0.02


def microseconds(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median CPU time of each call. They take turns, so that a slow spell falls on all of them."""
    timers = {name: timeit.Timer(call, timer=time.process_time) for name, call in calls.items()}
    repeats = {}
    for name, timer in timers.items():
        timer.timeit(3)  # Compiles, where there is something to compile.
        repeats[name] = 1 + int(SECONDS_PER_ROUND / (timer.timeit(5) / 5))
    rounds = [{name: timers[name].timeit(n) / n * 1e6 for name, n in repeats.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def seconds_to_run(*arguments: str) -> float:
    """Wall time of a new Python process."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Rows print as they are measured."""
    names = list(header)
    print("\n|", " | ".join(names), "|\n|" + "---|" * len(names))
    for row in rows:
        print(
            "|",
            " | ".join(f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in row),
            "|",
            flush=True,
        )


def run_tables(*tables: Callable[[], None]) -> None:
    """Print the tables that the command line names, or else all of them."""
    th.set_num_threads(1)
    by_name = {table.__name__: table for table in tables}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
