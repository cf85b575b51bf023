"""Passes large amounts of bytes through a pickle, a checked span at a time.

Picklers and unpicklers hold on to all that they have handled. So each span travels as a bytearray, which
is emptied after use. Saved buffers name this module's functions.
"""

import zlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_mrm.buffers.storage.tables import mapped_zeros
from sb3_mrm.files import DamagedFileError

_SPAN_BYTES = 1 << 18


class Streamed(ABC):
    """A subclass's ``__reduce__`` builds an empty one, and gives ``spans_to_pickle()`` as its state."""

    def __init__(self, spans: list[tuple[int, int]]) -> None:
        self.spans = spans  # Each a start and a length.
        self._in_flight = bytearray()

    @abstractmethod
    def read_into(self, start: int, out: bytearray) -> None: ...

    @abstractmethod
    def write(self, start: int, data: bytearray) -> None: ...

    def read(self, start: int, length: int) -> bytearray:
        """It is valid until the next call."""
        self._in_flight.clear()
        self._in_flight = bytearray(length)
        self.read_into(start, self._in_flight)
        return self._in_flight

    def spans_to_pickle(self) -> list["_Span"]:
        return [_Span(self, *span) for span in (*self.spans, (0, 0))]  # The last frees the one before.

    def __setstate__(self, spans: list[tuple[int, int]]) -> None:
        self.spans = spans[:-1]


class Block(Streamed):
    """An array of bytes. Once it is taken out, its memory goes back to the system with its last user."""

    def __init__(self, array: np.ndarray) -> None:
        size = len(array)
        super().__init__([(start, min(_SPAN_BYTES, size - start)) for start in range(0, size, _SPAN_BYTES)])
        self._array = array

    def read_into(self, start: int, out: bytearray) -> None:
        memoryview(out)[:] = self._array[start : start + len(out)].data

    def write(self, start: int, data: bytearray) -> None:
        self._array.data[start : start + len(data)] = data

    def take(self) -> np.ndarray:
        if sum(length for _, length in self.spans) != len(self._array):
            raise damaged("part of an array is missing")
        array, self._array = self._array, np.zeros(0, np.uint8)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        size = str(len(self._array)).encode()
        return _empty_block, (size, zlib.crc32(size)), self.spans_to_pickle()


class _Span:
    def __init__(self, source: Streamed, start: int, length: int) -> None:
        self._source, self._start, self._length = source, start, length

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._source.read(self._start, self._length)
        return _receive_span, (self._source, self._start, data, zlib.crc32(data) ^ self._start)


def _empty_block(size: bytes, checksum: int) -> Block:
    check(size, checksum)
    return Block(mapped_zeros((int(size),)))


def _receive_span(target: Streamed, start: int, data: bytearray, checksum: int) -> tuple[int, int]:
    check(data, checksum ^ start)
    target.write(start, data)
    length = len(data)
    data.clear()
    return start, length


def check(data: bytes | bytearray, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise damaged("its checksum does not match")


def damaged(cause: object) -> DamagedFileError:
    return DamagedFileError(f"This saved buffer is damaged ({cause}). Load another copy.")
