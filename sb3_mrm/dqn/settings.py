"""Checks on the settings that the algorithms share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

Interval = int | tuple[int, str] | Sequence[Any]


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse a value that is not one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return a whole number as an int, so that ``1e5`` is as good as ``100000``."""
    if not isinstance(value, Real) or value % 1 != 0 or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(float(value))


def as_interval(name: str, value: Any) -> int | tuple[int, str]:
    """Return an interval as a number of steps, or as a ``(count, unit)`` tuple."""
    if not isinstance(value, (tuple, list)):
        return as_count(name, value)
    if len(value) != 2:
        raise ValueError(f"{name} must be a number of steps or a pair such as (5, 'episode'), not {value!r}")
    unit = getattr(value[1], "value", value[1])  # SB3 keeps the unit of `train_freq` as an enum
    check_choice(f"The unit of {name}", unit, ("step", "episode"))
    return as_count(name, value[0]), unit
