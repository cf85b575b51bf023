"""Gives each observation an id with a reference count, and types the bytes that a storage keeps."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_mrm.buffers.storage.base import Storage
from sb3_mrm.buffers.storage.plain import PlainStorage
from sb3_mrm.jit import kernel

Arrays = np.ndarray | dict[str, np.ndarray]  # Observations, by key for a Dict space.
USED, FREE = range(2)


class PoolArrays(NamedTuple):
    references: np.ndarray
    free_ids: np.ndarray  # A stack.
    counts: np.ndarray  # USED: ids ever handed out. FREE: height of the stack.


class Field(NamedTuple):
    """One Dict key's place in a row. Any other space is a single field with no key."""

    key: str | None
    dtype: np.dtype
    env_shape: tuple[int, ...]
    sample_shape: tuple[int, ...]  # SB3 samples a Discrete as (1,).
    offset: int
    size: int

    def view(self, rows: np.ndarray) -> np.ndarray:
        """This field of each row of bytes, typed and shaped as the env gives it."""
        values = rows[:, self.offset : self.offset + self.size].view(self.dtype)
        return values.reshape(len(rows), *self.env_shape)


def fields_of(space: spaces.Space) -> list[Field]:
    parts: dict[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    fields, offset = [], 0
    for key, part in parts.items():
        sample_shape = get_obs_shape(part)
        if part.shape is None or isinstance(sample_shape, dict):
            raise ValueError(f"The observation key {key!r} is a nested space. Flatten it with a wrapper.")
        if math.prod(part.shape) != math.prod(sample_shape):
            raise ValueError(f"SB3 cannot store observations of {part}. Flatten them with a wrapper.")
        dtype = np.dtype(part.dtype)
        size = dtype.itemsize * math.prod(sample_shape)
        fields.append(Field(key, dtype, part.shape, sample_shape, offset, size))
        offset += size
    return fields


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
        self.storage: Storage = PlainStorage(self.row_bytes, expected_rows)
        self.arrays = PoolArrays(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(2, np.int64))

    @property
    def nbytes(self) -> int:
        return self.arrays.references.nbytes * 2 + self.arrays.counts.item(USED) * self.row_bytes

    def make_room(self, count: int) -> None:
        """See to it that ``count`` more ids can be acquired."""
        old = self.arrays
        used, free = old.counts.tolist()
        if used - free + count > len(old.references):
            references, free_ids = np.zeros((2, self.storage.reserve(used - free + count)), np.int32)
            references[:used], free_ids[:free] = old.references[:used], old.free_ids[:free]
            self.arrays = PoolArrays(references, free_ids, old.counts)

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

    def restore(self, state: dict[str, Any], held_ids: np.ndarray) -> None:
        """``held_ids`` lists every reference to a row."""
        used = self.storage.restore(state)
        if held_ids.max(initial=-1) >= used:
            raise ValueError("a transition points past the stored observations")
        references, free_ids = np.zeros((2, self.storage.reserve(used)), np.int32)
        references[:used] = np.bincount(held_ids, minlength=used)
        free = np.flatnonzero(references[:used] == 0)
        free_ids[: len(free)] = free
        self.arrays = PoolArrays(references, free_ids, np.array([used, len(free)], np.int64))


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
