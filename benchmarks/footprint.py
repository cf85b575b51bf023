"""Memory, saving and start-up, each measured in a new process.

Run with ``python -m benchmarks.footprint [TABLE ...]``; it needs the ``bench`` extra and 4 GB of memory.
The table ``on_disk`` needs Linux and 9 GB in the folder for temporary files.
"""

import os
import pickle
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

import sb3_mrm
from benchmarks.contenders import ACTIONS, SB3, SPACES, by_first_entry, ours
from benchmarks.timing import microseconds, print_table, run_tables, seconds_to_run

# Unequal capacities, so that rows outlive their neighbours and share fewer observations.
BUFFERS = {
    "SB3": SB3,
    "one partition": lambda *arguments: ours(*arguments, rule="uniform"),
    "the default": ours,
    "12 partitions": lambda *arguments: ours(*arguments, **by_first_entry(12), capacities=[*range(1, 13)]),
}
# Whether the package's folder and the home folder can be written to.
INSTALLS = {
    "cold Numba cache": (True, True),
    "read-only install": (False, True),
    "read-only install and home": (False, False),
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
    """Resident megabytes of a buffer that has turned over once; seconds to fill, save and load it."""
    space = SPACES[space_name]
    pickle.loads(pickle.dumps(BUFFERS[name](10, space).buffer)).sample(1)  # Loads the code.
    before, start = psutil.Process().memory_info().rss, time.process_time()
    filled = BUFFERS[name](size, space, 1 if size < 10**5 else 64)
    while not filled.buffer.full:
        filled.add()
    for _ in range(filled.buffer.buffer_size):
        filled.add()
    buffer, filling = filled.buffer, time.process_time() - start
    del filled
    megabytes = (psutil.Process().memory_info().rss - before) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        save_to_pkl(Path(folder, "buffer.pkl"), buffer)
        saving = time.process_time() - start
        del buffer
        start = time.process_time()
        load_from_pkl(Path(folder, "buffer.pkl"))
        return [megabytes, filling, saving, time.process_time() - start]


def measure_apart(name: str, space_name: str, size: int) -> list[float]:
    """The medians of three new processes."""
    runs = []
    for _ in range(3):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            runs.append(process.submit(measure, name, space_name, size).result())
    return list(map(statistics.median, zip(*runs, strict=True)))


def memory_rows() -> Iterator[list[str]]:
    for space_name, size in (("84x84x4", 50_000), ("Dict", 10**6), ("8 floats", 10**6)):
        for name in ("SB3", "one partition", "12 partitions"):
            megabytes, _, *seconds = measure_apart(name, space_name, size)
            if name == "SB3":
                baseline = megabytes
            cells = f"{megabytes:,.0f}", f"{megabytes / baseline:.2f}x", *(f"{s:.2f}" for s in seconds)
            yield [f"{size:,} of {space_name}", name, *cells]


def growth_rows() -> Iterator[list[str]]:
    """In brackets, each figure over that of the row above."""
    for name in ("SB3", "the default"):
        smaller = None
        for size in (10**5, 10**6, 10**7):
            figures = measure_apart(name, "8 floats", size)
            cells = [f"{figures[0]:,.0f}", *(f"{seconds:.3f}" for seconds in figures[1:])]
            for column, before in enumerate(smaller or ()):
                cells[column] += f" ({figures[column] / before:.0f}x)"
            yield [name, f"{size:,}", *cells]
            smaller = figures


def fill_on_disk(folder: str, cap: int, size: int) -> list[str]:
    """Fill, check, save and load a buffer of noise, in a process that may allocate ``cap`` more bytes."""

    def stack(step: int) -> np.ndarray:
        """Each frame is another part of one long run of noise."""
        return np.stack([noise[at : at + 2**16].reshape(256, 256) for at in range(step, step + 4)])

    def check() -> None:
        batch = buffer.draw(256)
        for obs, next_obs, step in zip(batch[0], batch[2], batch.rewards.int().ravel().tolist(), strict=True):
            assert (obs.numpy() == stack(step)).all() and (next_obs.numpy() == stack(step + 1)).all()

    limit = psutil.Process().memory_info().data + cap  # PyTorch's builds differ in what importing takes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    noise = np.random.default_rng(0).integers(0, 256, 2 * size + 2**16, np.uint8)
    space, path = spaces.Box(0, 255, (4, 256, 256), np.uint8), Path(folder, "buffer.pkl")
    buffer = sb3_mrm.PartitionedReplayBuffer(
        size, space, ACTIONS, "cpu", compression="none", storage_dir=folder
    )
    for step in range(size * 11 // 10):
        buffer.add(stack(step)[None], stack(step + 1)[None], [0], [step], [False], [{}])
    check()
    start = time.perf_counter()
    save_to_pkl(path, buffer)
    saved = time.perf_counter()
    buffer.reset()
    buffer = load_from_pkl(path)
    seconds = saved - start, time.perf_counter() - saved
    check()
    sampling = microseconds({"sample": lambda: buffer.sample(32)})["sample"]
    sizes = path.stat().st_size, cap, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, buffer.nbytes
    return [
        *(f"{each / 1e6:,.0f}" for each in sizes),
        *(f"{each:.0f}" for each in seconds),
        f"{sampling:,.0f}",
    ]


def start_up_rows() -> Iterator[list[str]]:
    commands = {
        "`import stable_baselines3`": ("-c", "import stable_baselines3"),
        "`import sb3_mrm`": ("-c", "import sb3_mrm"),
        "`from sb3_mrm import *`": ("-c", "from sb3_mrm import *"),
        "`sb3-mrm --help`": ("-m", "sb3_mrm", "--help"),
    }
    for name, arguments in commands.items():
        yield [name, f"{statistics.median(seconds_to_run(*arguments) for _ in range(5)):.2f}"]
    for case, (package_is_writable, home_is_writable) in INSTALLS.items():
        with tempfile.TemporaryDirectory() as folder:
            package, home = Path(folder, "sb3_mrm"), Path(folder, "home")
            shutil.copytree(
                Path(sb3_mrm.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
            )
            # A file in a folder's place stops even root, whom permissions do not.
            for cache in () if package_is_writable else (package / "buffers", package / "rules"):
                (cache / "__pycache__").touch()
            home.mkdir() if home_is_writable else home.touch()
            environment = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
            environment.pop("NUMBA_CACHE_DIR", None)
            first, second = (
                float(
                    subprocess.check_output([sys.executable, "-c", FIRST_CALLS], cwd=folder, env=environment)
                )
                for _ in range(2)
            )
        yield [f"first add, draw and update, {case}", f"{first:.2f}, then {second:.2f}"]


def memory() -> None:
    print_table(["Full buffer", "Kind", "Resident MB", "of SB3's", "Save, s", "Load, s"], memory_rows())


def growth() -> None:
    print_table(
        ["Buffer", "Transitions", "Resident MB", "Fill twice, s", "Save, s", "Load, s"], growth_rows()
    )


def on_disk() -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        row = process.submit(fill_on_disk, folder, 10**9, 64_000).result()
    header = (
        "Saved MB",
        "Cap, MB",
        "Peak resident MB",
        "`nbytes`, MB",
        "Save, s",
        "Load, s",
        "`sample(32)`, µs",
    )
    print_table(header, [row])


def start_up() -> None:
    print_table(["Start-up", "Seconds"], start_up_rows())


if __name__ == "__main__":
    run_tables(memory, growth, on_disk, start_up)
