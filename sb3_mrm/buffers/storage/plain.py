"""Observations as they are, in memory."""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.storage.base import Storage
from sb3_mrm.jit import byte_pointer, copy_bytes, entry_kernel, kernel

_CHUNK_BYTES = 1 << 26


class _Chunks(NamedTuple):
    addresses: np.ndarray
    bits: int  # A chunk has 2**bits rows.
    row_bytes: int


class PlainStorage(Storage):
    """Grows a chunk at a time, so that it never moves a row or reserves for the worst case."""

    def __init__(self, row_bytes: int, expected_rows: int) -> None:
        bits = min(expected_rows, _CHUNK_BYTES // max(row_bytes, 8)).bit_length()
        self._arrays: list[np.ndarray] = []
        self._chunks = _Chunks(np.zeros(0, np.intp), bits, row_bytes)

    def reserve(self, count: int) -> int:
        _, bits, row_bytes = self._chunks
        while len(self._arrays) << bits < count:
            self._arrays.append(np.zeros((1 << bits, row_bytes), np.uint8))
        self._chunks = _Chunks(
            np.array([each.ctypes.data for each in self._arrays], np.intp), bits, row_bytes
        )
        return len(self._arrays) << bits

    def write(self, ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        _write(self._chunks, ids, obs, next_obs)

    def read(self, ids: np.ndarray, offset: int, out: np.ndarray) -> None:
        _read(self._chunks, ids, offset, out)

    def state(self, count: int) -> dict[str, Any]:
        bits = self._chunks.bits
        chunks = [self._arrays[start >> bits][: count - start] for start in range(0, count, 1 << bits)]
        return {"chunk_bits": bits, "chunks": chunks}

    def restore(self, state: dict[str, Any]) -> int:
        self._arrays, self._chunks = [], self._chunks._replace(bits=int(state["chunk_bits"]))
        full_shape, count = (1 << self._chunks.bits, self._chunks.row_bytes), 0
        for chunk in state["chunks"]:
            count += len(chunk)
            if chunk.shape == full_shape:  # Adopted, so that loading needs no second copy.
                self._arrays.append(np.require(chunk, np.uint8, ["C", "W"]))
            else:
                self._arrays.append(np.zeros(full_shape, np.uint8))
                self._arrays[-1][: len(chunk)] = chunk
        self.reserve(count)
        return count


@kernel
def _address(chunks: _Chunks, row_id: int) -> int:
    return chunks.addresses[row_id >> chunks.bits] + (row_id & ((1 << chunks.bits) - 1)) * chunks.row_bytes


@kernel
def _holds(chunks: _Chunks, row_id: int, row: np.ndarray) -> bool:
    stored = byte_pointer(_address(chunks, row_id))
    difference = np.uint8(0)
    for index in range(chunks.row_bytes):
        difference = np.uint8(difference | (stored[index] ^ row[index]))
    return bool(difference == 0)


@entry_kernel
def _write(chunks: _Chunks, step_ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
    for env, ids in enumerate(step_ids):
        ids.repeats = ids.previous >= 0 and _holds(chunks, ids.previous, obs[env])
        if not ids.repeats:
            copy_bytes(_address(chunks, ids.obs), obs[env].ctypes.data, chunks.row_bytes)
        copy_bytes(_address(chunks, ids.next_obs), next_obs[env].ctypes.data, chunks.row_bytes)


@entry_kernel
def _read(chunks: _Chunks, ids: np.ndarray, offset: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        copy_bytes(out[row].ctypes.data, _address(chunks, ids[row]) + offset, out.shape[1])
