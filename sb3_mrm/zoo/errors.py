"""Errors in what a user typed, and the places that they point to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize


class SettingsError(ValueError):
    """A file or an argument cannot be used. The message says where, why and what to do."""


@dataclass(frozen=True)
class Place:
    """Where a value was typed. ``place / key`` is the place of one of its entries.

    :param source: a file or a command-line flag
    :param keys: the way to the value inside the source
    :param lines: the line of each such way in a file
    """

    source: str
    keys: tuple[str, ...] = ()
    lines: dict[tuple[str, ...], int] = field(default_factory=dict, repr=False)

    def __truediv__(self, key: Any) -> "Place":
        return Place(self.source, (*self.keys, str(key)), self.lines)

    def __str__(self) -> str:
        ways = (self.keys[:length] for length in range(len(self.keys), 0, -1))
        line = next((f", line {self.lines[way]}" for way in ways if way in self.lines), "")
        return self.source + line + (f" ({' > '.join(self.keys)})" if self.keys else "")

    def error(self, message: str) -> SettingsError:
        return SettingsError(f"{self}: {message}")

    def choose(self, name: Any, valid: Iterable[str], kind: str) -> str:
        """The valid name that ``name`` is, in any letter case, or an error that gives the nearest."""
        valid = list(valid)
        if name in valid:
            return name
        by_folded = {option.casefold(): option for option in valid}
        folded = normalize("NFKC", str(name)).strip().casefold()
        if folded in by_folded:
            return by_folded[folded]
        nearest = get_close_matches(folded, by_folded, n=1, cutoff=0)
        hint = f" The nearest valid one is {by_folded[nearest[0]]!r}." if nearest else ""
        raise self.error(f"unknown {kind} {name!r}.{hint}")

    def mapping(self, value: Any) -> dict[Any, Any]:
        """``value`` as a mapping; an entry left empty is an empty one."""
        if value is not None and not isinstance(value, dict):
            raise self.error(f"expected entries of the form 'key: value', not {value!r:.60}.")
        return value or {}
