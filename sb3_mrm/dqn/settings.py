"""Reading the settings that the algorithms share."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_mrm.checks import whole_number

Interval = int | tuple[int, str] | Sequence[Any]


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """Return the one of the choices that ``value`` is, in any letter case."""
    folded = value.lower() if isinstance(value, str) else value
    if folded not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return folded


def as_interval(name: str, value: Any) -> int | tuple[int, str]:
    """Return an interval as a number of steps, or as a ``(count, unit)`` tuple."""
    if not isinstance(value, (tuple, list)):
        return whole_number(name, value, 1)
    if len(value) != 2:
        raise ValueError(f"{name} must be a number of steps or a pair such as (5, 'episode'), not {value!r}")
    unit: Any = getattr(value[1], "value", value[1])  # SB3 keeps the unit of `train_freq` as an enum
    return whole_number(name, value[0], 1), choice(f"The unit of {name}", unit, ("step", "episode"))


def epsilon_schedule(model: Any, start: float) -> LinearSchedule:
    """The model's epsilon by progress, from ``start``."""
    # The schedule divides by the fraction when it is read before the first step.
    return LinearSchedule(start, model.exploration_final_eps, model.exploration_fraction or 1e-30)
