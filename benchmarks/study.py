"""What a study costs over its bare ``learn()`` calls, and what a second job gains.

Every run does the same work, so the bare call is timed once. A study is timed as a whole command:
starting Python, checking the file, evaluating, and writing the report. Needs two idle cores.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch as th

from benchmarks.timing import seconds_to_run

ALGO, ENV = "dqn", "sb3_mrm/BallAvoiderRelative-v0"


def bare_learn(steps: int) -> float:
    from sb3_mrm.zoo.lookup import find_block
    from sb3_mrm.zoo.manager import ModelBuilder

    model = ModelBuilder(find_block(ALGO, ENV), 0, "cpu").build()
    started = time.perf_counter()
    model.learn(steps, log_interval=None)
    return time.perf_counter() - started


def whole_study(steps: int, runs: int, jobs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # Equal arms would share one run, so these differ in a setting that changes nothing.
        arms = {f"copy {index}": {"stats_window_size": 100 + index} for index in range(runs)}
        study = {"algo": ALGO, "env": ENV, "steps": steps, "seeds": 1, "arms": arms}
        Path(folder, "study.yml").write_text(json.dumps(study))
        flags = ["--out", f"{folder}/out", "--device", "cpu", "--jobs", str(jobs)]
        return seconds_to_run("-m", "sb3_mrm", "study", f"{folder}/study.yml", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="length of a run")
    parser.add_argument("--runs", type=int, default=4)
    args = parser.parse_args()
    th.set_num_threads(1)

    bare_learn(1500)  # fills Numba's cache
    steps = round(args.seconds * 10_000 / bare_learn(10_000))
    bare = args.runs * bare_learn(steps)
    one, two = (whole_study(steps, args.runs, jobs) for jobs in (1, 2))
    print(f"{args.runs} runs of {steps:,} steps, {ALGO} on {ENV}\n")
    print("| | Seconds | |\n|---|---|---|")
    print(f"| Bare `learn()` calls | {bare:.1f} | |")
    print(f"| Study, one job | {one:.1f} | {one / bare - 1:+.1%} over the bare calls |")
    print(f"| Study, two jobs | {two:.1f} | {one / two:.2f}x the throughput of one |")


if __name__ == "__main__":
    main()
