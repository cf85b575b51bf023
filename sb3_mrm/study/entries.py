"""The keys of a study, read as counts, numbers and names, with errors that say where they were typed."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sb3_mrm.checks import whole_number
from sb3_mrm.errors import Location
from sb3_mrm.study import limits

ARM_KEYS = ("algo", "env", "conf", "seeds")
TASK_KEYS = (
    *ARM_KEYS,
    *("gym_packages", "hyperparams", "arms", "steps", "episodes"),
    *("eval_episodes", "eval_every", "curve_episodes", "eval_starts", "eval_max_steps"),
    *("success_return", "threshold", "window", "references", "score_range"),
)
KEYS = (*TASK_KEYS, "envs", "name", "first_seed", "metric", "baseline", "rivals", "gif")
_BUDGETS = {"steps", "episodes"}


class Entries:
    """The keys of a study, each with the location where it was typed: a file's line, or a flag."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.values: dict[str, Any] = {}
        self.locations: dict[str, Location] = {}
        self.hyperparams: list[tuple[Any, Location]] = []  # the study's, then a task's

    def at(self, key: str) -> Location:
        return self.locations.get(key, self.location / key)

    def with_entries(self, typed: dict[Any, Any], location: Location, folder: Path) -> "Entries":
        """These entries with more from a file in ``folder``."""
        keys = [(location / name).choose(name, KEYS, "key") for name in typed]
        new = self._copy_to_take(keys)
        for key, (name, value) in zip(keys, typed.items(), strict=True):
            if keys.count(key) > 1:
                raise (location / name).error("this key is given twice; remove one.")
            if key == "conf" and str(value).lower().endswith((".yml", ".yaml", ".py")):
                value = str(folder / value)
            new.values[key], new.locations[key] = value, location / name
            if key == "hyperparams":
                new.hyperparams.append((value, location / name))
        return new

    def with_flags(self, flags: dict[str, Any]) -> "Entries":
        """These entries with the flags that were given laid over them."""
        given = {key: value for key, value in flags.items() if value not in (None, [])}
        new = self._copy_to_take(given)
        for key, value in given.items():
            new.values[key], new.locations[key] = value, Location("--" + key.replace("_", "-"))
        return new

    def count(self, key: str, default: int, high: int, low: int = 1) -> int:
        if self.values.get(key) is None:
            return default
        try:
            return whole_number(key, str(self.values[key]), low, high)
        except ValueError as error:
            raise self.at(key).error(str(error)) from None

    def number(self, key: str, default: float | None = None) -> float | None:
        return default if self.values.get(key) is None else as_number(self.values[key], self.at(key))

    def choice(self, key: str, default: str, valid: Any, kind: str) -> str:
        value = self.values.get(key)
        return default if value is None else self.at(key).choose(str(value), valid, kind)

    def _copy_to_take(self, keys: Iterable[str]) -> "Entries":
        """A new budget replaces the old one, whichever their units."""
        replaced = _BUDGETS if _BUDGETS.intersection(keys) else ()
        new = Entries(self.location)
        new.values = {key: value for key, value in self.values.items() if key not in replaced}
        new.locations, new.hyperparams = dict(self.locations), list(self.hyperparams)
        return new


def as_number(value: Any, location: Location) -> float:
    try:
        if math.isfinite(number := float(str(value))):
            return number
    except ValueError:
        pass
    raise location.error(f"expected a number such as 500 or 0.5, not {value!r:.60}.")


def check_name(name: str, location: Location) -> None:
    if not 0 < len(name.strip()) <= limits.NAME_LENGTH or any(ord(letter) < 32 for letter in name):
        raise location.error(f"a name is one line of 1 to {limits.NAME_LENGTH} characters.")


def choose_arm(typed: Any, arms: Iterable[str], location: Location) -> str:
    if not isinstance(typed, str):
        raise location.error(
            f"expected an arm's name, not {typed!r:.60}. Quote a name such as 'off' or '0.5'."
        )
    return location.choose(typed, arms, "arm")
