"""What a study is to do, as plain data. A study folder stores it, and the report reads it back."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Protocol:
    """How each run is trained and evaluated.

    :param budget: the length of training
    :param unit: of ``budget`` and ``eval_every``: ``"steps"`` or ``"episodes"``
    :param eval_episodes: greedy episodes after training
    :param eval_every: the gap between greedy evaluations during training, or 0 for none
    :param curve_episodes: greedy episodes in each of those
    :param eval_starts: options for ``reset``, which the episodes of an evaluation take in turn
    :param eval_max_steps: where an evaluation episode that does not end is cut
    """

    budget: int
    unit: str = "steps"
    eval_episodes: int = 20
    eval_every: int = 0
    curve_episodes: int = 10
    eval_starts: list[dict[str, Any]] = field(default_factory=list)
    eval_max_steps: int = 30_000


@dataclass(frozen=True)
class Arm:
    """One of the settings that a study compares.

    :param name: any text; it never becomes part of a path
    :param algo: the Zoo's name of the algorithm
    :param env: the env's id
    :param settings: the whole Zoo block, with the overrides applied
    :param seeds: one for each run
    :param fingerprint: of everything that decides a run's result, apart from its seed
    :param threshold: the mean return at which the task counts as learned
    :param success_return: the return that makes an episode a success, where ``is_success`` is not used
    """

    name: str
    algo: str
    env: str
    settings: dict[str, Any]
    seeds: list[int]
    fingerprint: str
    threshold: float | None
    success_return: float | None


@dataclass(frozen=True)
class Plan:
    """A study on one task. Apart from the protocol and the arms, changing it changes only the report.

    :param name: the report's title
    :param protocol: shared by all arms
    :param arms: in the order of the tables
    :param baseline: the arm that the others are tested against
    :param metric: the column of ``runs.csv`` that the verdict is about
    :param window: episodes in the moving averages
    :param use_is_success: whether an env's ``is_success`` decides what a success is
    :param references: known results to show beside the arms: name, then metric, then value
    :param gif: the arm whose first run is filmed
    :param rivals: for some arms, the others that the verdict also tests them against
    :param task: the name under ``envs``, or nothing in a study that has ``env`` instead
    :param random_return: the return of random play, which is 0 on the scale that the tasks share
    :param good_return: the return that is 1 on that scale, or ``None`` for that of the best run
    :param tensorboard: whether each run gets a TensorBoard log
    """

    name: str
    protocol: Protocol
    arms: list[Arm]
    baseline: str
    metric: str = "final_return"
    window: int = 20
    use_is_success: bool = True
    references: dict[str, dict[str, float]] = field(default_factory=dict)
    gif: str | None = None
    rivals: dict[str, list[str]] = field(default_factory=dict)
    task: str = ""
    random_return: float | None = None
    good_return: float | None = None
    tensorboard: bool = False

    def pairs(self, arms: Collection[str]) -> list[tuple[str, str]]:
        """What the verdict compares among these arms: each with the baseline, then with its rivals."""
        pairs = [(arm, self.baseline) for arm in arms if arm != self.baseline]
        pairs += [(arm, rival) for arm, rivals in self.rivals.items() for rival in rivals]
        return [(arm, other) for arm, other in dict.fromkeys(pairs) if arm in arms and other in arms]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        parts: dict[str, Any] = {
            "protocol": Protocol(**stored["protocol"]),
            "arms": [Arm(**arm) for arm in stored["arms"]],
        }
        return cls(**stored | parts)


def as_plain(value: Any) -> Any:
    """``value`` as JSON can hold it, with other objects described by the same text in every process."""
    return json.loads(json.dumps(value, default=lambda other: re.sub(r" at 0x\w+", "", repr(other))))


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(as_plain(parts)).encode()).hexdigest()[:16]
