"""The figures and curves of one run, computed from its record. NaN stands for "not defined"."""

import numpy as np

from sb3_mrm.study.folder import Record
from sb3_mrm.study.plan import Arm, Plan

# Each metric's meaning, and 1 where more is better or -1 where less is.
METRICS = {
    "successes": ("Successful training episodes", 1),
    "final_return": ("Mean greedy return after training", 1),
    "final_success_rate": ("Greedy success rate after training", 1),
    "training_return": ("Mean return in the last tenth of the training episodes", 1),
    "training_success_rate": ("Success rate in the last tenth of the training episodes", 1),
    "auc": ("Mean height of the learning curve", 1),
    "steps_to_threshold": ("Steps until the threshold; a run that never reaches it counts all its steps", -1),
    "episodes_to_threshold": ("Episodes until the threshold; a run that never reaches it counts all", -1),
    "loss": ("Training loss in the last tenth of the episodes", -1),
    "seconds": ("Seconds of training, without evaluations", -1),
}
RETURNS = ("final_return", "training_return", "auc")  # the metrics that a score range scales
CURVE_POINTS = 200
OWN_PREFIX = "study/"


def measure(record: Record, plan: Plan, arm: Arm) -> dict[str, float]:
    """A run's row of ``runs.csv``."""
    episodes = record["episodes"]
    returns = np.array(episodes["return"], float)
    won, final_won = _successes(record, plan, arm)
    late = slice(-max(1, len(returns) // 10), None)

    if evaluations := record["evaluations"]:
        curve = np.array([np.mean(one["return"]) for one in evaluations])
        at, steps, counts = (np.array([one[key] for one in evaluations]) for key in ("at", "step", "episode"))
        auc = np.sum((curve[1:] + curve[:-1]) / 2 * np.diff(at)) / at[-1] if at[-1] else np.nan
    else:
        steps, counts = np.array(episodes["step"]), np.arange(1, len(returns) + 1)
        # A lucky first episode is not a moving average yet.
        curve = np.where(counts >= plan.window, _moving_average(returns, plan.window), -np.inf)
        weights = episodes["length"] if plan.protocol.unit == "steps" else None
        auc = np.average(returns, weights=weights) if len(returns) else np.nan

    reached, to_threshold = np.nan, (np.nan, np.nan)
    if arm.threshold is not None:
        hits = np.flatnonzero(curve >= arm.threshold - 1e-9)
        reached = float(len(hits) > 0)
        to_threshold = (steps[hits[0]], counts[hits[0]]) if reached else (record["steps"], len(returns))
    row = {
        "successes": won.sum() if np.isfinite(final_won).all() else np.nan,
        "final_return": np.mean(record["final"]["return"]),
        "final_success_rate": _mean(final_won),
        "training_return": _mean(returns[late]),
        "training_success_rate": _mean(won[late]),
        "auc": auc,
        "steps_to_threshold": to_threshold[0],
        "episodes_to_threshold": to_threshold[1],
        "reached_threshold": reached,
        "loss": _mean(np.array(episodes["loss"][late], float)),
        "steps": record["steps"],
        "episodes": len(returns),
        "seconds": record["seconds"],
    }
    logged = (pair for checkpoint in record["checkpoints"] for pair in checkpoint["logged"].items())
    return row | {key: value for key, value in logged if key.startswith(OWN_PREFIX)}


def curve_grid(plan: Plan) -> np.ndarray:
    """Where along the budget the curves are read."""
    return np.unique(np.linspace(0, plan.protocol.budget, CURVE_POINTS + 1).round())


def learning_curve_key(plan: Plan) -> str:
    """Which of a run's curves is its learning curve, as ``auc`` takes it."""
    return "greedy" if plan.protocol.eval_every else "return"


def curves(record: Record, plan: Plan, arm: Arm) -> dict[str, np.ndarray]:
    """A run's curves on the grid. Each holds its value from one episode's end to the next."""
    episodes, grid = record["episodes"], curve_grid(plan)
    by_steps = plan.protocol.unit == "steps"
    ended = np.searchsorted(
        episodes["step"] if by_steps else np.arange(len(episodes["step"])) + 1, grid, "right"
    )
    won, final_won = _successes(record, plan, arm)

    found = {
        key: np.append(np.nan, _moving_average(np.array(episodes[key], float), plan.window))[ended]
        for key in ("return", "length", "loss")
    }
    found["successes"] = np.append(final_won[0] * 0, np.cumsum(won))[ended]
    found["greedy"] = np.full(len(grid), np.nan)
    if evaluations := record["evaluations"]:
        means = [np.mean(one["return"]) for one in evaluations]
        found["greedy"] = np.interp(grid, [one["at"] for one in evaluations], means)
    return found


def draws(record: Record, plan: Plan, stretches: int = 50) -> np.ndarray:
    """Rows drawn from each partition in equal stretches of the budget: (partitions, stretches)."""
    at = [0, *(one["at"] for one in record["checkpoints"])]
    totals = np.array([[0] * len(record["partitions"]), *(one["sampled"] for one in record["checkpoints"])])
    edges = np.linspace(0, plan.protocol.budget, stretches + 1)
    return np.array([np.diff(np.interp(edges, at, total)) for total in totals.T])


def td_errors(record: Record, plan: Plan) -> np.ndarray:
    """Each partition's mean absolute TD error on the grid: (partitions, points). Older records have none."""
    unknown = [None] * len(record["partitions"])
    errors = np.array([unknown, *(one.get("td_error", unknown) for one in record["checkpoints"])], float)
    return errors[np.searchsorted([one["at"] for one in record["checkpoints"]], curve_grid(plan), "right")].T


def reports_success(record: Record) -> bool:
    """Whether the env set ``is_success`` in this run. Some set it only when it is true."""
    return any(flag is not None for part in ("episodes", "final") for flag in record[part]["success"])


def _successes(record: Record, plan: Plan, arm: Arm) -> tuple[np.ndarray, np.ndarray]:
    """1 or 0 for each training episode, and for each of the final evaluation."""
    parts = record["episodes"], record["final"]
    if plan.use_is_success and reports_success(record):
        training, final = (np.nan_to_num(np.array(part["success"], float)) for part in parts)
    elif (enough := arm.success_return) is not None:
        training, final = (1.0 * (np.array(part["return"]) >= enough) for part in parts)
    else:
        training, final = (np.full(len(part["return"]), np.nan) for part in parts)
    return training, final


def _moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Of the last ``window`` values, leaving NaN out."""
    sums, counts = (np.cumsum(np.append(0, each)) for each in (np.nan_to_num(values), ~np.isnan(values)))
    first = np.maximum(np.arange(1, len(values) + 1) - window, 0)
    with np.errstate(invalid="ignore"):
        return (sums[1:] - sums[first]) / (counts[1:] - counts[first])


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return known.mean() if len(known) else np.nan
