"""The largest study that is accepted, and the check of a count against it."""

from typing import Any

ARMS = 100
SEEDS = 10_000
RUNS = 20_000
SEED = 10**9
BUDGET = 10**12
EVAL_EPISODES = 100_000
EVALUATIONS = 10_000
TRIALS = 100_000
JOBS = 512
NAME_LENGTH = 100


def whole_number(value: Any, low: int, high: int) -> int:
    """``value`` as an integer, also where it was typed as ``1e5`` or in quotes."""
    try:
        number = float(str(value))
    except ValueError:
        number = float("nan")
    if not (low <= number <= high and number.is_integer()):
        raise ValueError(f"expected a whole number from {low} to {high:_}, not {value!r:.60}.")
    return int(number)
