"""Memory, saving and start-up, each measured in a new process.

Run with ``python -m benchmarks.footprint``; it needs the ``bench`` extra and 4 GB of memory.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from benchmarks.contenders import SB3, SPACES, by_first_entry, ours
from benchmarks.timing import print_table

# Unequal capacities, so that rows outlive their neighbours and share fewer observations.
BUFFERS = {
    "SB3": SB3,
    "one partition": lambda *arguments: ours(*arguments, rule="uniform"),
    "3 partitions": lambda *arguments: ours(*arguments, **by_first_entry(3), capacities=[1, 3, 20]),
    "12 partitions": lambda *arguments: ours(*arguments, **by_first_entry(12), capacities=[*range(1, 13)]),
}
FIRST_CALLS = """
import time, numpy as np
from gymnasium import spaces
from sb3_mrm import PartitionedReplayBuffer
buffer = PartitionedReplayBuffer(9, spaces.Box(0, 1, (1,)), spaces.Discrete(2), alpha=0.6)
start = time.perf_counter()
buffer.add([0], [1], 0, 0, False, [{}])
buffer.update_priorities(buffer.draw(1).handles, [1])
print(time.perf_counter() - start)
"""


def measure(name: str, space_name: str, size: int) -> list[float]:
    """Resident megabytes of a buffer that has turned over once; seconds to save it and to load it."""
    space = SPACES[space_name]
    BUFFERS[name](10, space).buffer.sample(1)  # Loads the code, which is not the buffer's memory.
    before = psutil.Process().memory_info().rss
    filled = BUFFERS[name](size, space, 1 if size < 10**6 else 64)
    while not filled.buffer.full:
        filled.add()
    for _ in range(filled.buffer.buffer_size):
        filled.add()
    buffer = filled.buffer
    del filled
    megabytes = (psutil.Process().memory_info().rss - before) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        save_to_pkl(Path(folder, "buffer.pkl"), buffer)
        saving = time.process_time() - start
        del buffer
        start = time.process_time()
        load_from_pkl(Path(folder, "buffer.pkl"))
        return [megabytes, saving, time.process_time() - start]


def memory_rows():
    for space_name, size in (("84x84x4", 50_000), ("8 floats", 10**6)):
        for name in BUFFERS:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                megabytes, *seconds = process.submit(measure, name, space_name, size).result()
            if name == "SB3":
                baseline = megabytes
            ratio = f"{megabytes / baseline:.2f}x"
            yield [
                f"{size:,} of {space_name}",
                name,
                f"{megabytes:,.0f}",
                ratio,
                *(f"{s:.2f}" for s in seconds),
            ]


def seconds_to_run(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def start_up_rows():
    commands = {
        "`import stable_baselines3`": ("-c", "import stable_baselines3"),
        "`import sb3_mrm`": ("-c", "import sb3_mrm"),
        "`from sb3_mrm import *`": ("-c", "from sb3_mrm import *"),
        "`sb3-mrm --help`": ("-m", "sb3_mrm", "--help"),
    }
    for name, arguments in commands.items():
        yield [name, f"{statistics.median(seconds_to_run(*arguments) for _ in range(5)):.2f}"]
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            output = subprocess.check_output(
                [sys.executable, "-c", FIRST_CALLS], env={**os.environ, "NUMBA_CACHE_DIR": cache}
            )
            yield [f"first add, draw and update, {state} Numba cache", f"{float(output):.2f}"]


if __name__ == "__main__":
    print_table(["Full buffer", "Kind", "Resident MB", "of SB3's", "Save, s", "Load, s"], memory_rows())
    print_table(["Start-up", "Seconds"], start_up_rows())
