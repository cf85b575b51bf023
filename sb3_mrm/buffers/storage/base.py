"""What a way of storing observations must provide."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

# One env's part of a step. ``previous`` is the id of its last next observation, or -1. ``obs`` and
# ``next_obs`` are unused ids. The storage sets ``repeats``.
STEP_IDS = np.dtype(
    [("previous", np.int32), ("obs", np.int32), ("next_obs", np.int32), ("repeats", bool)], align=True
)


class Storage(ABC):
    """Keeps each observation, a row of bytes, under an id. Writing to an id replaces what it held."""

    @property
    def file_bytes(self) -> int:
        """The bytes that it keeps on disk."""
        return 0

    @abstractmethod
    def nbytes(self, count: int) -> int:
        """The bytes of memory that the ids below ``count`` take."""

    @abstractmethod
    def reserve(self, count: int) -> int:
        """Make room for the ids below ``count``. Returns how many ids there is room for."""

    @abstractmethod
    def write(self, ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Write a row of each per env. An ``obs`` that equals the ``previous`` row only sets ``repeats``."""

    @abstractmethod
    def read(self, ids: np.ndarray, offset: int, out: np.ndarray) -> None:
        """Fill each row of ``out`` with bytes of the matching id's row, from ``offset`` on."""

    @abstractmethod
    def state(self, count: int) -> dict[str, Any]:
        """The rows of the ids below ``count``, as plain values. Arrays need not be copies."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> int:
        """Hold what ``state`` holds, and nothing else. Returns its ``count``."""
