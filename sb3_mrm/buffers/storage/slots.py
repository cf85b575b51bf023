"""Cuts a row of bytes into slots of one frame each, finds the frames that repeat, and puts rows together."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sb3_mrm.buffers.storage.compression import MOST_BYTES, decompress
from sb3_mrm.buffers.storage.fields import Field
from sb3_mrm.buffers.storage.stacks import Stack, is_image
from sb3_mrm.jit import byte_pointer, copy_bytes, entry_kernel, kernel

# A large frame takes several slots. The slots in range(first, stop, step) hold the same part of a
# stack's frames. ``start`` is in a row whose frames have been separated.
SLOT = np.dtype([(name, np.int64) for name in ("start", "size", "first", "stop", "step", "is_image")])
# A frame that is not stored yet: where it starts in a step's rows, and its slot.
NEW = np.dtype([(name, np.int32) for name in ("start", "slot", "size", "key", "number")])
PREVIOUS, OBS, NEXT_OBS = range(3)
_COMPARED_AT_ONCE = 512  # Bytes.


class Step(NamedTuple):
    """One env's previous next observation, its observation and its next one."""

    rows: np.ndarray
    contents: np.ndarray  # The number of the frame in each slot, or ``~i`` for ``new[i]``.
    new: np.ndarray


def make_slots(fields: Sequence[Field], stacks: Sequence[Stack]) -> np.ndarray:
    slots: list[tuple[int, ...]] = []
    for field, stack in zip(fields, stacks, strict=True):
        frame_bytes = field.size // stack.frames
        parts, first = math.ceil(frame_bytes / MOST_BYTES), len(slots)
        edges = [frame_bytes * part // max(parts, 1) for part in range(parts + 1)]
        for frame in range(stack.frames):
            for part, (start, end) in enumerate(pairwise(edges)):
                alike = first + part, first + stack.frames * parts, parts
                slots.append(
                    (field.offset + frame * frame_bytes + start, end - start, *alike, is_image(field))
                )
    return np.array(slots, SLOT)


@kernel
def _same(one: int, other: int, size: int) -> bool:
    for start in range(0, size, _COMPARED_AT_ONCE):
        left, right, difference = byte_pointer(one + start), byte_pointer(other + start), np.uint8(0)
        for at in range(min(_COMPARED_AT_ONCE, size - start)):
            difference = np.uint8(difference | (left[at] ^ right[at]))
        if difference:
            return False
    return True


@kernel
def _address(step: Step, row: int, start: int) -> int:
    return np.intp(step.rows.ctypes.data) + row * step.rows.shape[1] + start


@kernel
def _equal_frame(slots: np.ndarray, step: Step, row: int, index: int, has_row_before: bool) -> int:
    """The entry of an equal frame, in the row before or just before in this row; or else 0."""
    slot = slots[index]
    address = _address(step, row, slot.start)
    if index > slot.first and _same(address, _address(step, row, slots[index - slot.step].start), slot.size):
        return step.contents[row, index - slot.step]
    for other in range(slot.first, slot.stop if has_row_before else 0, slot.step):
        if _same(address, _address(step, row - 1, slots[other].start), slot.size):
            return step.contents[row - 1, other]
    return 0


@entry_kernel
def match(slots: np.ndarray, step: Step, rows: np.ndarray, previous: int) -> tuple[bool, int]:
    """Fill in the step's contents. Returns whether ``obs`` repeats the previous row, and the new frames."""
    size, count = step.rows.shape[1], 0
    repeats = previous >= 0 and _same(_address(step, PREVIOUS, 0), _address(step, OBS, 0), size)
    for index in range(len(slots) if previous >= 0 else 0):
        step.contents[OBS if repeats else PREVIOUS, index] = rows[previous, index]
    for row in range(NEXT_OBS if repeats else OBS, NEXT_OBS + 1):
        for index, slot in enumerate(slots):
            entry = _equal_frame(slots, step, row, index, row == NEXT_OBS or previous >= 0)
            if entry == 0:
                new, entry = step.new[count], ~count
                new.start, new.slot, new.size, new.key = row * size + slot.start, index, slot.size, 0
                count += 1
            step.contents[row, index] = entry
    if repeats:
        step.contents[OBS] = 0
    return repeats, count


@entry_kernel
def assemble(
    slots: np.ndarray,
    frames: np.ndarray,
    addresses: np.ndarray,
    keys: np.ndarray,
    seen: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fill rows with their frames, decoding each only once. Returns whether all could be decoded.

    ``seen`` is an empty hash table, of a frame's address and its copy's. Its length is a power of two.
    """
    for turn in range(len(out)):
        # A batch's second half mostly repeats frames of its first, which are copied best while in the cache.
        row = turn // 2 + turn % 2 * ((len(out) + 1) // 2)
        for index, slot in enumerate(slots):
            frame, source = frames[row * len(slots) + index], addresses[row * len(slots) + index]
            start = slot.start - slots[0].start
            target = np.intp(out[row].ctypes.data) + start
            if frame.size == slot.size:
                copy_bytes(target, source, slot.size)
            elif frame.size == 0:  # Never written.
                out[row, start : start + slot.size] = 0
            else:
                entry = (source >> 2 ^ source >> 13) & (len(seen) - 1)
                while seen[entry, 0] != 0 and seen[entry, 0] != source:
                    entry = (entry + 1) & (len(seen) - 1)
                if seen[entry, 0]:
                    copy_bytes(target, seen[entry, 1], slot.size)
                elif decompress(source, np.int64(frame.size), target, slot.size, keys[frame.key]):
                    seen[entry, 0], seen[entry, 1] = source, target
                else:
                    return False
    return True


@entry_kernel
def concatenate(frames: np.ndarray, addresses: np.ndarray, out: np.ndarray) -> None:
    """The frames' stored bytes, one after another."""
    target = np.intp(out.ctypes.data)
    for at, frame in enumerate(frames):
        copy_bytes(target, addresses[at], np.int64(frame.size))
        target += np.int64(frame.size)
