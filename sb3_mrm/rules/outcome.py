"""A rule for any env that separates terminations and rare rewards from the rest."""

from typing import Any

import numpy as np

from sb3_mrm.jit import entry_kernel, kernel
from sb3_mrm.rules.labeller import Arrivals, Labeller

QUOTAS = {"terminal": 1, "rare_reward": 1, "other": 6}
_TERMINAL, _RARE_REWARD, _OTHER = range(3)
_OUTLIER_DEVIATIONS = 3
_USUAL_SHARE = 0.9
_MOST_VALUES_COUNTED = 64
_TOTALS = np.dtype(
    [("steps", np.int64), ("mean", np.float64), ("squared_deviation", np.float64), ("top_count", np.int64)]
)
_COUNT = np.dtype([("reward", np.float64), ("count", np.int64)])


class OutcomeLabeller(Labeller):
    """A reward is rare when it is an outlier, or differs from a value that nine steps in ten have.

    The second test finds a small bonus that a large one would hide. Both leave terminal steps out.
    """

    def __init__(self) -> None:
        self._totals = np.zeros(1, _TOTALS)
        self._counts = np.zeros(_MOST_VALUES_COUNTED, _COUNT)

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        _label_by_outcome(arrivals.outcomes, arrivals.count, self._totals, self._counts, positions)

    def state(self) -> dict[str, Any]:
        totals = dict(zip(_TOTALS.names or (), self._totals.item(), strict=True))
        return {**totals, "counts": dict(self._counts[self._counts["count"] > 0].tolist())}

    def with_state(self, state: dict[str, Any]) -> Labeller:
        labeller = OutcomeLabeller()
        labeller._totals[0] = tuple(state[name] for name in _TOTALS.names or ())
        labeller._counts[: len(state["counts"])] = list(state["counts"].items())
        return labeller


@kernel
def _count_in(counts: np.ndarray, reward: float) -> int:
    """Count one more of this value. Values that come after the table is full always count as new."""
    for entry in counts:
        if entry.count == 0 or entry.reward == reward:
            entry.reward = reward
            entry.count += 1
            return entry.count
    return 1


@kernel
def _is_rare(totals: Any, counts: np.ndarray, reward: float) -> bool:
    totals.steps += 1
    before = reward - totals.mean
    totals.mean += before / totals.steps
    deviation = reward - totals.mean
    totals.squared_deviation += before * deviation

    count = _count_in(counts, reward)
    if count >= totals.top_count:
        totals.top_count = count
    elif totals.top_count >= _USUAL_SHARE * totals.steps:
        return True
    return deviation**2 * totals.steps > _OUTLIER_DEVIATIONS**2 * totals.squared_deviation


@entry_kernel
def _label_by_outcome(
    outcomes: np.ndarray, count: int, totals: np.ndarray, counts: np.ndarray, positions: np.ndarray
) -> None:
    for row in range(count):
        if outcomes[row].terminated:
            positions[row] = _TERMINAL
        else:
            is_rare = _is_rare(totals[0], counts, outcomes[row].reward / outcomes[row].length)
            positions[row] = _RARE_REWARD if is_rare else _OTHER
