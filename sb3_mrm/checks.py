"""Checks on users' settings, with messages that name the remedy."""

import difflib
import math
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

NAN_ADVICE = (
    "Either an observation or a reward is NaN or infinite, which SB3's VecCheckNan finds, or training has "
    "diverged and needs a lower learning rate or smaller rewards."
)


def real_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """``value`` as a finite float in ``[low, high]``. Text counts: YAML reads ``1e5`` as text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high):
        bounds = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}.")
    return number


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """``value`` as an integer in ``[low, high]``."""
    if type(value) is int and low <= value <= high:
        return value
    number = real_number(name, value, low, high)
    if isinstance(value, bool | np.bool_) or not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    return int(number)


def find_function(name: str, value: Any) -> Callable[..., Any]:
    """``value`` if it is a function, or else the function at that dotted import path."""
    try:
        function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} {value!r} cannot be imported: {error}. Give it as 'module.function', with the "
            "module on Python's path."
        ) from error
    if not callable(function):
        raise ValueError(f"{name} {value!r} names {function!r}; it must name a function.")
    return function


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the known name nearest to ``name``, or nothing when none is near."""
    by_lower_case = {str(each).lower(): str(each) for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
