"""Gives each observation an id with a reference count, and types the bytes that a storage keeps."""

import os
import weakref
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_mrm.buffers.storage.base import Storage
from sb3_mrm.buffers.storage.fields import Field as Field
from sb3_mrm.buffers.storage.fields import fields_of
from sb3_mrm.buffers.storage.forecast import Forecast
from sb3_mrm.buffers.storage.frames import FrameStorage, as_plain_rows
from sb3_mrm.buffers.storage.plain import PlainStorage
from sb3_mrm.buffers.storage.stacks import is_image
from sb3_mrm.buffers.storage.tables import count_references, resized
from sb3_mrm.jit import kernel

Arrays = np.ndarray | dict[str, np.ndarray]  # Observations, by key for a Dict space.
USED, FREE = range(2)


class PoolArrays(NamedTuple):
    references: np.ndarray
    free_ids: np.ndarray  # A stack.
    counts: np.ndarray  # USED: ids ever handed out. FREE: height of the stack.


class ObservationPool:
    def __init__(
        self,
        space: spaces.Space,
        expected_rows: int,
        compression: str,
        storage_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.fields = fields_of(space)
        self.is_dict = isinstance(space, spaces.Dict)
        self.row_bytes = sum(field.size for field in self.fields)
        self.storage: Storage
        if storage_dir is None and not any(map(is_image, self.fields)):
            self.storage = PlainStorage(self.row_bytes, expected_rows)
        else:
            pool = weakref.proxy(self)  # With a cycle, memory and files would wait for the garbage collector.
            self.storage = FrameStorage(
                self.fields, expected_rows, compression == "auto", storage_dir, lambda: pool.free_ids()
            )
        self._forecast = Forecast(expected_rows, storage_dir)
        self._most_ids = 2 * expected_rows  # A transition that has outlived its neighbours needs two.
        self.arrays = PoolArrays(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(2, np.int64))

    @property
    def nbytes(self) -> int:
        used, free = self.arrays.counts.tolist()
        return (used + free) * self.arrays.references.itemsize + self.storage.nbytes(used)

    def free_ids(self) -> np.ndarray:
        return self.arrays.free_ids[: self.arrays.counts[FREE]]

    def make_room(self, count: int) -> None:
        """See to it that ``count`` more ids can be acquired."""
        used, free = self.arrays.counts.tolist()
        if used - free + count > len(self.arrays.references):
            self._forecast.check(used - free, self.nbytes, self.storage.file_bytes)
            self._reserve(used - free + count)

    def _reserve(self, count: int) -> None:
        room, (references, free_ids, counts) = self.storage.reserve(count), self.arrays
        self.arrays = PoolArrays(
            resized(references, room, self._most_ids), resized(free_ids, room, self._most_ids), counts
        )

    def take(self, ids: np.ndarray) -> Arrays:
        """The rows ``ids`` (int32), shaped as SB3 samples them: an array, or a dict of arrays."""
        taken: dict[Any, np.ndarray] = {}
        for key, dtype, _, shape, offset, size in self.fields:
            self.storage.read(ids, offset, raw := np.empty((len(ids), size), np.uint8))
            taken[key] = np.ndarray((len(ids), *shape), dtype, raw)
        return taken if self.is_dict else taken[None]

    def copies(self, ids: np.ndarray, count: int) -> np.ndarray | list[dict[str, np.ndarray]]:
        """A sequence of the first ``count`` rows of ``ids``, each as the env gave it."""
        copies: list[dict[str, np.ndarray]] = []
        for key, dtype, shape, _, offset, size in self.fields:
            part = np.ndarray((count, *shape), dtype, self.read(ids, count, offset, size))
            if key is None:
                return part
            copies = copies or [{} for _ in range(count)]
            for row in range(count):
                copies[row][key] = part[row]
        return copies

    def read(self, ids: np.ndarray, count: int, offset: int, size: int) -> np.ndarray:
        """``size`` bytes from each of the first ``count`` rows of ``ids``."""
        raw = np.empty((count, size), np.uint8)
        self.storage.read(ids, offset, raw)
        return raw

    def state(self) -> dict[str, Any]:
        return self.storage.state(self.arrays.counts.item(USED))

    def restore(self, state: dict[str, Any], *held_ids: np.ndarray) -> None:
        """The arrays ``held_ids``, of any shape, list every reference to a row."""
        if "frames" in state and not isinstance(self.storage, FrameStorage):  # Vectors that were on disk.
            state = as_plain_rows(self.fields, state)
        used = self.storage.restore(state)
        self.arrays.references[:] = 0
        self._reserve(used)
        references = self.arrays.references[:used]
        for held in held_ids:
            count_references(references, held)
        free = np.flatnonzero(references == 0)
        self.arrays.free_ids[: len(free)] = free
        self.arrays.counts[:] = used, len(free)


@kernel
def spare_ids(pool: PoolArrays) -> int:
    return len(pool.references) - pool.counts[USED] + pool.counts[FREE]


@kernel
def acquire(pool: PoolArrays) -> int:
    """An unused id, with one reference."""
    if pool.counts[FREE]:
        pool.counts[FREE] -= 1
        row_id = pool.free_ids[pool.counts[FREE]]
    else:
        row_id = pool.counts[USED]
        pool.counts[USED] += 1
    pool.references[row_id] = 1
    return row_id


@kernel
def release(pool: PoolArrays, row_id: int) -> None:
    pool.references[row_id] -= 1
    if pool.references[row_id] == 0:
        pool.free_ids[pool.counts[FREE]] = row_id
        pool.counts[FREE] += 1
