"""Large arrays that grow and load without a second copy."""

import math
import mmap

import numpy as np

_MOST_SET_ASIDE = 1 << 28  # Bytes.
_PART_BYTES = 1 << 20
_COUNTED_AT_ONCE = 1 << 14  # Rows.


def mapped_zeros(shape: tuple[int, ...], dtype: np.dtype | type = np.uint8) -> np.ndarray:
    """Unlike NumPy's, they take memory one small page at a time, and all of it goes back to the system."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY))


def resized(table: np.ndarray, rows: int, most_expected: int) -> np.ndarray:
    """A table with so many rows, the new ones zero. ``table`` is empty, or came from this function.

    It is the start of a longer array, which takes no memory until it is written to. So growing seldom copies.
    """
    whole = table if table.base is None else table.base
    if len(whole) < rows:
        row_bytes = table.itemsize * math.prod(table.shape[1:])
        set_aside = min(most_expected, _MOST_SET_ASIDE // max(row_bytes, 1))
        whole = mapped_zeros((max(2 * rows, set_aside), *table.shape[1:]), table.dtype)
        whole[: len(table)] = table
    return whole[:rows]


def in_parts(table: np.ndarray) -> list[np.ndarray]:
    """Views of the table's rows, to save it in a form that :func:`pour` can free bit by bit."""
    rows = max(_PART_BYTES // max(table[:1].nbytes, 1), 1)
    return [table[start : start + rows] for start in range(0, len(table), rows)]


def pour(parts: list[np.ndarray], table: np.ndarray) -> None:
    """Move loaded parts to the start of a table, emptying their list."""
    end = sum(map(len, parts))
    while parts:
        start = end - len(parts[-1])
        table[start:end], end = parts.pop(), start


def count_references(counts: np.ndarray, ids: np.ndarray) -> None:
    """Add one to ``counts`` for each of ``ids``, which come from a file, with no large temporary array."""
    for start in range(0, len(ids), _COUNTED_AT_ONCE):
        part = ids[start : start + _COUNTED_AT_ONCE].ravel()
        if len(part) and not 0 <= part.min() <= part.max() < len(counts):
            raise ValueError("it points past the stored observations")
        np.add.at(counts, part, counts.dtype.type(1))
