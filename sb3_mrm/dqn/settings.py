"""Checks on the settings that the algorithms share."""

from collections.abc import Sequence
from typing import Any

from sb3_mrm.checks import whole_number

Interval = int | tuple[int, str] | Sequence[Any]


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse a value that is not one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_interval(name: str, value: Any) -> int | tuple[int, str]:
    """Return an interval as a number of steps, or as a ``(count, unit)`` tuple."""
    if not isinstance(value, (tuple, list)):
        return whole_number(name, value, 1)
    if len(value) != 2:
        raise ValueError(f"{name} must be a number of steps or a pair such as (5, 'episode'), not {value!r}")
    unit: Any = getattr(value[1], "value", value[1])  # SB3 keeps the unit of `train_freq` as an enum
    check_choice(f"The unit of {name}", unit, ("step", "episode"))
    return whole_number(name, value[0], 1), unit
