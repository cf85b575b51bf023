"""An array that is not laid out in memory: it fetches the rows that an index needs, and writes them back."""

from collections.abc import Callable
from threading import RLock
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def _apply_ufunc(_self: object, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """Compute on plain arrays. A change in place becomes an assignment."""
    ours = (LazyArray, _View)
    plain = [np.asarray(each) if isinstance(each, ours) else each for each in inputs]
    if method == "at" and isinstance(inputs[0], ours):  # It would write even to a read-only array.
        return NotImplemented
    if isinstance(target := options.get("out", [None])[0], ours):
        target[...] = getattr(ufunc, method)(*plain, **options | {"out": np.array(target)})
        return target
    return getattr(ufunc, method)(*plain, **options)


class LazyArray(NDArrayOperatorsMixin):
    """``read`` and ``write`` take distinct positions along the first axis, and run under ``lock``."""

    __array_ufunc__ = _apply_ufunc

    def __init__(
        self,
        length: int,
        read: Callable[[np.ndarray], np.ndarray],
        write: Callable[[np.ndarray, np.ndarray], None],
        lock: RLock,
    ) -> None:
        self._read, self._write, self._lock = read, write, lock
        no_rows = read(np.arange(0))
        self._template = np.broadcast_to(np.zeros((), no_rows.dtype), (length, *no_rows.shape[1:]))

    def __len__(self) -> int:
        return len(self._template)

    def __getitem__(self, index: Any) -> Any:
        rows, within = self._split(index)
        with self._lock:
            result = (block := self._read(rows))[within]
        if not (isinstance(result, np.ndarray) and np.may_share_memory(result, block)):
            return result
        view = result.view(_View)
        view.source, view.flags.writeable = (self, index, result), False
        return view

    def __setitem__(self, index: Any, value: Any) -> None:
        rows, within = self._split(index)
        with self._lock:
            block = self._read(rows)
            block[within] = value
            self._write(rows, block)

    def _split(self, index: Any) -> tuple[np.ndarray, Any]:
        """The rows that ``index`` touches, and the index that does the same on those rows alone."""
        first, *rest = (index or (...,)) if isinstance(index, tuple) else (index,)
        if first is Ellipsis or first is None:
            return np.arange(len(self)), index
        if isinstance(first, slice):
            return np.arange(*first.indices(len(self))), (slice(None), *rest)
        np.broadcast_to(False, self._template.shape[:2])[first]  # NumPy's own errors for a wrong index.
        if np.asarray(first).dtype == bool:
            first, *envs = np.nonzero(first)
            rest = envs + rest
        rows, inverse = np.unique(np.asarray(first, np.int64) % len(self), return_inverse=True)
        return rows, (inverse.reshape(np.shape(first))[()], *rest)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self[:], dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        needs_no_values = name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize")
        return getattr(self._template if needs_no_values else self[:], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (np.array(self),)

    def __repr__(self) -> str:
        return f"LazyArray(shape={self.shape}, dtype={self.dtype})"


class _View(np.ndarray):
    """What NumPy would give as a view. It passes assignments on, and is read-only by any other way."""

    __array_ufunc__ = _apply_ufunc
    source: tuple[LazyArray, Any, np.ndarray] | None = None  # Also its own values, writable.

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.source is not None:
            array, place, values = self.source
            with array._lock:
                changed = np.array(array[place])
                changed[index] = value
                array[place] = values[...] = changed
        elif self.flags.writeable:  # A copy.
            super().__setitem__(index, value)
        else:
            raise ValueError(
                "This is a view of a view. Assign in one step, as in buffer.rewards[row, env] = 0."
            )
