"""Holds each observation once, as a row of bytes with a reference count."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_mrm.jit import byte_pointer, copy_bytes, entry_kernel, kernel

_CHUNK_BYTES = 1 << 26
USED, FREE = range(2)


class PoolArrays(NamedTuple):
    chunk_addresses: np.ndarray
    references: np.ndarray
    free_ids: np.ndarray  # A stack.
    counts: np.ndarray  # USED: ids ever handed out. FREE: height of the stack.
    chunk_bits: int
    row_bytes: int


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
    """Grows a chunk at a time, so that it never moves a row or reserves for the worst case."""

    def __init__(self, space: spaces.Space, expected_rows: int) -> None:
        self.fields = fields_of(space)
        self.is_dict = isinstance(space, spaces.Dict)
        row_bytes = sum(field.size for field in self.fields)
        chunk_bits = min(expected_rows, _CHUNK_BYTES // max(row_bytes, 8)).bit_length()
        self._chunks: list[np.ndarray] = []
        self._chunk_rows = 1 << chunk_bits
        no_ids = np.zeros(0, np.int32)
        self.arrays = PoolArrays(
            np.zeros(0, np.intp), no_ids, no_ids, np.zeros(2, np.int64), chunk_bits, row_bytes
        )

    def grow(self, chunk: np.ndarray | None = None) -> None:
        old = self.arrays
        if chunk is None:
            chunk = np.empty((self._chunk_rows, old.row_bytes), np.uint8)
        known = len(old.chunk_addresses)
        references, free_ids = np.zeros((2, (known + 1) * self._chunk_rows), np.int32)
        references[: len(old.references)] = old.references
        free_ids[: old.counts[FREE]] = old.free_ids[: old.counts[FREE]]
        self._chunks[known:] = [chunk]
        addresses = np.append(old.chunk_addresses, np.intp(chunk.ctypes.data))
        self.arrays = old._replace(chunk_addresses=addresses, references=references, free_ids=free_ids)

    def take(self, ids: np.ndarray, leading_shape: tuple[int, ...]) -> Any:
        """The rows ``ids`` (flat, int32), shaped as SB3 samples them: an array, or a dict of arrays."""
        taken = {}
        for key, dtype, _, shape, offset, size in self.fields:
            taken[key] = np.ndarray(leading_shape + shape, dtype, self._bytes(ids, len(ids), offset, size))
        return taken if self.is_dict else taken[None]

    def copies(self, ids: np.ndarray, count: int) -> Any:
        """A sequence of the first ``count`` rows of ``ids``, each as the env gave it."""
        copies: list[dict[str, Any]] = []
        for key, dtype, shape, _, offset, size in self.fields:
            part = np.ndarray((count, *shape), dtype, self._bytes(ids, count, offset, size))
            if key is None:
                return part
            copies = copies or [{} for _ in range(count)]
            for row in range(count):
                copies[row][key] = part[row]
        return copies

    def _bytes(self, ids: np.ndarray, count: int, offset: int, size: int) -> np.ndarray:
        raw = np.empty((count, size), np.uint8)
        _take(self.arrays, ids, offset, raw)
        return raw

    def state(self) -> dict[str, Any]:
        bits, used = self.arrays.chunk_bits, int(self.arrays.counts[USED])
        starts = range(0, used, self._chunk_rows)
        chunks = [chunk[: used - start] for chunk, start in zip(self._chunks, starts, strict=False)]
        return {"chunk_bits": bits, "chunks": chunks}

    def restore(self, state: dict[str, Any], held_ids: np.ndarray) -> None:
        """Refill an empty pool. ``held_ids`` lists every reference to a row."""
        self.arrays = self.arrays._replace(chunk_bits=int(state["chunk_bits"]))
        self._chunk_rows = 1 << self.arrays.chunk_bits
        full_shape, used = (self._chunk_rows, self.arrays.row_bytes), 0
        for chunk in state["chunks"]:
            if chunk.shape == full_shape:  # Adopted, so that loading needs no second copy.
                self.grow(np.require(chunk, np.uint8, ["C", "W"]))
            else:
                self.grow()
                self._chunks[-1][: len(chunk)] = chunk
            used += len(chunk)
        references = np.bincount(held_ids, minlength=used)
        if len(references) > used:
            raise ValueError("a transition points past the stored observations")
        free_ids = np.flatnonzero(references == 0)
        self.arrays.references[:used] = references
        self.arrays.free_ids[: len(free_ids)] = free_ids
        self.arrays.counts[:] = used, len(free_ids)


class EntryReader:
    """Reads a few entries of observations as floats, without copying the rest.

    :param entries: for each field, positions in its flattened values
    """

    def __init__(self, pool: ObservationPool, entries: Sequence[np.ndarray]) -> None:
        self._pool, self.entries = pool, entries
        self._runs: list[tuple[slice, np.dtype]] = []  # Neighbouring fields of one dtype convert together.
        offsets: list[int] = []
        for dtype, run in groupby(zip(pool.fields, entries, strict=True), lambda pair: pair[0].dtype):
            start = len(offsets)
            for field, chosen in run:
                by_entry = np.arange(field.offset, field.offset + field.size).reshape(-1, dtype.itemsize)
                offsets += by_entry[chosen].ravel().tolist()
            self._runs.append((slice(start, len(offsets)), dtype))
        self._offsets = np.array(offsets, np.uintp)

    def read(self, id_pairs: np.ndarray, count: int) -> np.ndarray:
        """A row of entries for the first id of each of ``count`` pairs."""
        raw = np.empty((count, len(self._offsets)), np.uint8)
        _pick(self._pool.arrays, id_pairs, self._offsets, raw)
        if len(self._runs) == 1:
            return raw.view(self._runs[0][1]).astype(np.float64)
        parts = [raw[:, columns].view(dtype) for columns, dtype in self._runs]
        return np.concatenate(parts, axis=1, dtype=np.float64)


@kernel
def _address(pool: PoolArrays, row_id: int) -> int:
    row = row_id & ((1 << pool.chunk_bits) - 1)
    return pool.chunk_addresses[row_id >> pool.chunk_bits] + row * pool.row_bytes


@kernel
def holds(pool: PoolArrays, row_id: int, row: np.ndarray) -> bool:
    stored = byte_pointer(_address(pool, row_id))
    difference = np.uint8(0)
    for index in range(pool.row_bytes):
        difference = np.uint8(difference | (stored[index] ^ row[index]))
    return bool(difference == 0)


@kernel
def spare_rows(pool: PoolArrays) -> int:
    return len(pool.references) - pool.counts[USED] + pool.counts[FREE]


@kernel
def write_spare(pool: PoolArrays, rank: int, row: np.ndarray) -> int:
    """Write into the ``rank``-th spare row and return its id. It stays spare until :func:`claim`."""
    free = pool.counts[FREE]
    row_id = pool.free_ids[free - 1 - rank] if rank < free else pool.counts[USED] + rank - free
    copy_bytes(_address(pool, row_id), row.ctypes.data, pool.row_bytes)
    return row_id


@kernel
def claim(pool: PoolArrays, rows: int) -> None:
    reused = min(rows, pool.counts[FREE])
    pool.counts[FREE] -= reused
    pool.counts[USED] += rows - reused


@kernel
def release(pool: PoolArrays, row_id: int) -> None:
    pool.references[row_id] -= 1
    if pool.references[row_id] == 0:
        pool.free_ids[pool.counts[FREE]] = row_id
        pool.counts[FREE] += 1


@entry_kernel
def _take(pool: PoolArrays, ids: np.ndarray, offset: int, taken: np.ndarray) -> None:
    for row in range(len(taken)):
        copy_bytes(taken[row].ctypes.data, _address(pool, ids[row]) + offset, taken.shape[1])


@entry_kernel
def _pick(pool: PoolArrays, id_pairs: np.ndarray, offsets: np.ndarray, picked: np.ndarray) -> None:
    for row in range(len(picked)):
        stored, target = byte_pointer(_address(pool, id_pairs[2 * row])), picked[row]
        for index in range(len(offsets)):
            target[index] = stored[offsets[index]]
