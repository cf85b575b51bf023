"""Compresses each frame with LZ4, taking the key frame that is most like it as the dictionary."""

from collections import Counter
from typing import Any

import lz4.block
import numpy as np

from sb3_mrm.jit import byte_pointer, copy_bytes, entry_kernel, kernel

MOST_BYTES = 2**16 - 1  # In a frame: LZ4 looks no further back, so it would not reach the key frame.
_LEVEL = 6  # Higher ones save a few percent, for up to four times the time.
_PAYS_BELOW = 0.8  # Of the frame's size.
_PATIENCE, _MOST_SKIPPED = 8, 60  # Frames in a row.
_MOST_KEYS = 2**16
_SKETCH_BYTES = 128
_SHORT = 32  # Bytes that one or two instructions copy.

# Key 0 is no dictionary. A sketch has a hash of each strip of the frame.
KEY = np.dtype(
    [("address", np.intp), ("size", np.int64), ("references", np.int64), ("sketch", np.uint8, _SKETCH_BYTES)]
)


class Compressor:
    """Its user counts the stored frames that need each key frame, in ``keys["references"]``."""

    def __init__(self) -> None:
        self.keys = np.zeros(1, KEY)
        self._key_frames = {0: np.zeros(0, np.uint8)}
        self._sketch = np.zeros(_SKETCH_BYTES, np.uint8)
        self._failures, self._skips = Counter[int](), Counter[int]()
        self._output, self._keys_in_use = 0, 0  # Bytes since the last key frame was chosen, and keys then.
        self._next_key: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(map(len, self._key_frames.values()))

    def compress(self, frame: np.ndarray, source: int) -> tuple[bytes | np.ndarray, int]:
        """A shorter block and its key, or else the frame itself. A ``source`` of noise is seldom tried."""
        if self._skips[source]:
            self._skips[source] -= 1
            return frame, 0
        key = _nearest_key(self.keys, frame, self._sketch)
        block = lz4.block.compress(
            frame, "high_compression", store_size=False, compression=_LEVEL, dict=self._key_frames[key]
        )
        # Key frames come ever more slowly, and sooner when frames compress badly.
        self._output += len(block)
        if self._output > self._keys_in_use * len(frame):
            self._output, self._next_key = 0, frame.copy()
        if len(block) < _PAYS_BELOW * len(frame):
            self._failures[source] = 0
            return block, key
        self._failures[source] += 1
        self._skips[source] = min(max(self._failures[source] - _PATIENCE, 0), _MOST_SKIPPED)
        return frame, 0

    @property
    def has_new_key(self) -> bool:
        return self._next_key is not None

    def renew_keys(self, stored_bytes: int) -> None:
        """Drop the key frames that nothing needs and add the new one. Call it between stored frames."""
        frame, self._next_key = self._next_key, None
        unused = (np.flatnonzero(self.keys["references"][1:] == 0) + 1).tolist()
        self.keys["size"][unused] = 0
        for key in unused:
            self._key_frames.pop(key, None)
        self._keys_in_use = len(self.keys) - len(unused)
        # Rare transitions can hold on to every key frame of a long run, so their number has a bound.
        is_affordable = frame is not None and (self._keys_in_use - 1) ** 2 * len(frame) <= 8 * stored_bytes
        if frame is not None and is_affordable and self._keys_in_use < _MOST_KEYS:
            self._set_key(unused[0] if unused else len(self.keys), frame)

    def _set_key(self, key: int, frame: np.ndarray) -> None:
        if key >= len(self.keys):
            self.keys = np.append(self.keys, np.zeros(key + 1 - len(self.keys), KEY))
        self._key_frames[key] = frame
        _nearest_key(self.keys, frame, self._sketch)
        self.keys[key] = frame.ctypes.data, len(frame), 0, self._sketch

    def state(self) -> dict[int, np.ndarray]:
        return {key: frame for key, frame in self._key_frames.items() if key}

    def restore(self, state: dict[int, np.ndarray]) -> None:
        for key, frame in state.items():
            self._set_key(key, np.require(frame, np.uint8, ["C", "W"]))
        self._keys_in_use = len(state)


@entry_kernel
def _nearest_key(keys: np.ndarray, frame: np.ndarray, sketch: np.ndarray) -> int:
    """Write the frame's sketch, and find the key frame with the most strips in common."""
    for strip in range(_SKETCH_BYTES):
        pixels = frame[strip * len(frame) // _SKETCH_BYTES : (strip + 1) * len(frame) // _SKETCH_BYTES]
        total = np.int64(0)
        for at in range(len(pixels)):
            total += np.int64(pixels[at]) * (2 * at + 1)
        sketch[strip] = total % 251
    nearest, most = 0, -1
    for key in range(1, len(keys)):
        if keys[key].size == len(frame):
            theirs, common = keys[key].sketch, 0
            for strip in range(_SKETCH_BYTES):
                common += theirs[strip] == sketch[strip]
            if common > most:
                nearest, most = key, common
    return nearest


@kernel
def _copy(target: int, source: int, count: int, room: int) -> None:
    """``room`` bytes may be read and written, which spares a short copy the call of memcpy."""
    if count <= _SHORT <= room:
        copy_bytes(target, source, _SHORT)
    else:
        copy_bytes(target, source, count)


@kernel
def _length(nibble: int, source: int, end: int) -> tuple[int, int]:
    """A length in LZ4's code, and where the block goes on."""
    length, goes_on = nibble, nibble == 15
    while goes_on and source < end:
        more = int(byte_pointer(source)[0])
        length, source, goes_on = length + more, source + 1, more == 255
    return length, source


@kernel
def decompress(source: int, source_bytes: int, target: int, target_bytes: int, key: Any) -> bool:
    """Decode an LZ4 block between two addresses. Returns whether it was a valid one of that size.

    The library decodes as quickly, but a call from Python and its copy take as long again.
    """
    source_end, start, end = source + source_bytes, target, target + target_bytes
    while source < source_end:
        token = np.int64(byte_pointer(source)[0])
        literals, source = _length(token >> 4, source + 1, source_end)
        room = min(source_end - source, end - target)
        if literals > room:
            return False
        _copy(target, source, literals, room)
        source, target = source + literals, target + literals
        if source + 2 > source_end:
            break

        distance = np.int64(byte_pointer(source)[0]) | np.int64(byte_pointer(source)[1]) << 8
        length, source = _length(token & 15, source + 2, source_end)
        length, in_key = length + 4, distance - (target - start)
        if length > end - target or in_key > key.size or distance == 0:
            return False
        if in_key > 0:
            count = min(length, in_key)
            _copy(target, key.address + key.size - in_key, count, min(in_key, end - target))
            target, length = target + count, length - count
        while length:  # A match may overlap its own output, and then repeats.
            count = min(length, distance)
            _copy(target, target - distance, count, end - target)
            target, length, distance = target + count, length - count, 2 * distance
    return source == source_end and target == end
