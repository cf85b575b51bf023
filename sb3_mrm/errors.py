"""Errors in what a user typed, and the locations that they point to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from sb3_mrm.checks import suggestion


class SettingsError(ValueError):
    """A file or an argument cannot be used. The message says where, why and what to do."""


def normalized(name: object) -> str:
    """A name without what typing adds to it: letter case, spaces and an editor's curly quotes."""
    return normalize("NFKC", str(name)).strip().strip("\u2018\u2019\u201c\u201d").casefold()


@dataclass(frozen=True)
class Location:
    """Where a value was typed. ``location / key`` is the location of one of its entries.

    :param source: a file or a command-line flag
    :param keys: the way to the value inside the source
    :param lines: the line of each such way in a file
    :param anchored: the ways to the values that have a YAML anchor
    """

    source: str
    keys: tuple[str, ...] = ()
    lines: dict[tuple[str, ...], int] = field(default_factory=dict, repr=False)
    anchored: set[tuple[str, ...]] = field(default_factory=set, repr=False)

    def __truediv__(self, key: object) -> "Location":
        return Location(self.source, (*self.keys, str(key)), self.lines, self.anchored)

    def __str__(self) -> str:
        ways = (self.keys[:length] for length in range(len(self.keys), 0, -1))
        line = next((f", line {self.lines[way]}" for way in ways if way in self.lines), "")
        return self.source + line + (f" ({' > '.join(self.keys)})" if self.keys else "")

    def error(self, message: str) -> SettingsError:
        return SettingsError(f"{self}: {message}")

    def choose(self, name: object, valid: Iterable[str], kind: str, advice: str = "") -> str:
        """The valid name that ``name`` is, in any letter case, or an error that gives the nearest."""
        valid = list(valid)
        if name in valid:
            return str(name)
        by_normalized = {option.casefold(): option for option in valid}
        if normalized(name) in by_normalized:
            return by_normalized[normalized(name)]
        hint = suggestion(name, valid) or ("" if advice else f" Use one of: {', '.join(valid)}.")
        raise self.error(f"unknown {kind} {name!r}.{hint} {advice}".rstrip())

    def mapping(self, value: object) -> dict[Any, Any]:
        """``value`` as a mapping; an entry left empty is an empty one."""
        if value is not None and not isinstance(value, dict):
            raise self.error(f"expected entries of the form 'key: value', not {value!r:.60}.")
        return value or {}
