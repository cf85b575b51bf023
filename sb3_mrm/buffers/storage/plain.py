"""Observations as they are, in memory."""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.storage.base import Storage
from sb3_mrm.jit import byte_pointer, copy_bytes, entry_kernel, kernel

_CHUNK_BYTES = 1 << 20  # At most. Loading copies the last chunk, and adopts the others.
_SLAB_CHUNKS = 128  # Allocated together, since the system gives its huge pages to large arrays only.


class Chunks(NamedTuple):
    addresses: np.ndarray
    bits: int  # A chunk has 2**bits rows.
    row_bytes: int


class PlainStorage(Storage):
    """Grows a chunk at a time, so that it never moves a row or reserves for the worst case."""

    def __init__(self, row_bytes: int, expected_rows: int) -> None:
        bits = min(2 * expected_rows, max(_CHUNK_BYTES // max(row_bytes, 8), 1)).bit_length() - 1
        self._slab_shape = min((expected_rows >> bits) + 1, _SLAB_CHUNKS), 1 << bits, row_bytes
        self._arrays: list[np.ndarray] = []
        self.chunks = Chunks(np.zeros(0, np.intp), bits, row_bytes)

    def nbytes(self, count: int) -> int:
        return count * self.chunks.row_bytes

    def reserve(self, count: int) -> int:
        addresses, bits, _ = self.chunks
        needed = -(-count >> bits)
        while len(self._arrays) < needed:
            self._arrays += list(np.zeros(self._slab_shape, np.uint8))
        if added := [chunk.ctypes.data for chunk in self._arrays[len(addresses) :]]:
            self.chunks = self.chunks._replace(addresses=np.append(addresses, added))
        return needed << bits

    def write(self, ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        _write(self.chunks, ids, obs, next_obs)

    def read(self, ids: np.ndarray, offset: int, out: np.ndarray) -> None:
        _read(self.chunks, ids, offset, out)

    def state(self, count: int) -> dict[str, Any]:
        bits = self.chunks.bits
        chunks = [self._arrays[start >> bits][: count - start] for start in range(0, count, 1 << bits)]
        return {"chunks": chunks}

    def restore(self, state: dict[str, Any]) -> int:
        self._arrays, self.chunks = [], self.chunks._replace(addresses=np.zeros(0, np.intp))
        rows, count = 1 << self.chunks.bits, 0
        for saved in saved_chunks(state, self.chunks.row_bytes):
            while len(saved):  # Its chunks may be of another size.
                start = count % rows
                part, saved = saved[: rows - start], saved[rows - start :]
                if len(part) == rows:
                    self._arrays.append(np.require(part, np.uint8, ["C", "W"]))
                else:
                    self._arrays += [] if start else [np.zeros(self._slab_shape[1:], np.uint8)]
                    self._arrays[-1][start : start + len(part)] = part
                count += len(part)
        self.reserve(count)
        return count


def saved_chunks(state: dict[str, Any], row_bytes: int) -> list[np.ndarray]:
    if any(chunk.shape[1:] != (row_bytes,) for chunk in state["chunks"]):
        raise ValueError("the observations do not match their space")
    return state["chunks"]


@kernel
def _address(chunks: Chunks, row_id: int) -> int:
    return chunks.addresses[row_id >> chunks.bits] + (row_id & ((1 << chunks.bits) - 1)) * chunks.row_bytes


@kernel
def _holds(chunks: Chunks, row_id: int, row: np.ndarray) -> bool:
    stored = byte_pointer(_address(chunks, row_id))
    difference = np.uint8(0)
    for index in range(chunks.row_bytes):
        difference = np.uint8(difference | (stored[index] ^ row[index]))
    return bool(difference == 0)


@kernel
def write_rows(chunks: Chunks, step_ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
    for env, ids in enumerate(step_ids):
        ids.repeats = ids.previous >= 0 and _holds(chunks, ids.previous, obs[env])
        if not ids.repeats:
            copy_bytes(_address(chunks, ids.obs), obs[env].ctypes.data, chunks.row_bytes)
        copy_bytes(_address(chunks, ids.next_obs), next_obs[env].ctypes.data, chunks.row_bytes)


@entry_kernel
def _write(chunks: Chunks, step_ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
    write_rows(chunks, step_ids, obs, next_obs)


@entry_kernel
def _read(chunks: Chunks, ids: np.ndarray, offset: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        copy_bytes(out[row].ctypes.data, _address(chunks, ids[row]) + offset, out.shape[1])
