"""Arrays that have a row per id."""

import math

import numpy as np

_MOST_SET_ASIDE = 1 << 28  # Bytes.
_COUNTED_AT_ONCE = 1 << 14  # Rows.


def resized(table: np.ndarray, rows: int, most_expected: int) -> np.ndarray:
    """A table with so many rows, the new ones zero. ``table`` is empty, or came from this function.

    It is the start of a longer array, which takes no memory until it is written to. So growing seldom copies.
    """
    whole = table if table.base is None else table.base
    if len(whole) < rows:
        row_bytes = table.itemsize * math.prod(table.shape[1:])
        set_aside = min(most_expected, _MOST_SET_ASIDE // max(row_bytes, 1))
        whole = np.zeros((max(2 * rows, set_aside), *table.shape[1:]), table.dtype)
        whole[: len(table)] = table
    return whole[:rows]


def count_references(counts: np.ndarray, ids: np.ndarray) -> None:
    """Add one to ``counts`` for each of ``ids``, which come from a file, with no large temporary array."""
    for start in range(0, len(ids), _COUNTED_AT_ONCE):
        part = ids[start : start + _COUNTED_AT_ONCE].ravel()
        if len(part) and not 0 <= part.min() <= part.max() < len(counts):
            raise ValueError("it points past the stored observations")
        np.add.at(counts, part, counts.dtype.type(1))
