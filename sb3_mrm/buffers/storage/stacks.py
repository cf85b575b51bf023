"""Finds the frames in an image. A wrong answer costs memory, and never changes an observation."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from sb3_mrm.buffers.storage.fields import Field
from sb3_mrm.jit import byte_pointer, copy_bytes, entry_kernel

_SMALLEST_IMAGE = 4096  # Bytes. Smaller grids are quicker to copy than to share.
_SMALLEST_FRAME = 256
_MOST_FRAMES = 64


class Stack(NamedTuple):
    """A field's bytes as an array of this shape, in which frame ``i`` is ``[:, i]``."""

    runs: int  # 1 when the frames follow one another, and more when they are interleaved.
    frames: int
    run_bytes: int


def is_image(field: Field) -> bool:
    return len(field.env_shape) >= 2 and field.size >= _SMALLEST_IMAGE


def likely_stack(field: Field) -> Stack:
    """Judged by the shape alone: each channel is a frame, or else each entry of a fourth, leading axis."""
    shape, possible = field.env_shape, _possible_stacks(field)
    if possible and len(shape) > 2:
        channels_last = len(shape) == 3 and shape[2] < shape[0]
        runs, frames = (shape[0] * shape[1], shape[2]) if channels_last else (1, shape[0])
        is_colour = channels_last and frames == 3
        if (stack := Stack(runs, frames, field.size // (runs * frames))) in possible and not is_colour:
            return stack
    return Stack(1, 1, field.size)


def find_stack(field: Field, obs: np.ndarray, next_obs: np.ndarray) -> Stack:
    """The stack in which the row ``next_obs`` is ``obs`` moved on by a frame, if the two tell."""
    before, after = (row[field.offset : field.offset + field.size] for row in (obs, next_obs))
    if (before != after).any() and (before != before[0]).any():
        for stack in _possible_stacks(field):
            if np.array_equal(before.reshape(stack)[:, 1:], after.reshape(stack)[:, :-1]):
                return stack
    return likely_stack(field)


def _possible_stacks(field: Field) -> list[Stack]:
    """Along the first axis, then the last, the deepest first."""
    if not is_image(field):
        return []
    shape = field.env_shape
    return [
        Stack(runs, frames, field.size // (runs * frames))
        for runs, length in ((1, shape[0]), (math.prod(shape[:-1]), shape[-1]))
        for frames in range(min(_MOST_FRAMES, field.size // _SMALLEST_FRAME), 1, -1)
        if length % frames == 0
    ]


def reorder(stack: Stack, rows: np.ndarray, offset: int, spare: np.ndarray, interleave: bool) -> None:
    """Interleave or separate, in place, the frames that start at ``offset`` in each row."""
    _compiled_for(*stack, interleave)(rows, offset, spare)


@cache
def _compiled_for(runs: int, frames: int, run_bytes: int, interleave: bool) -> Callable[..., None]:
    """With the stack's shape as constants, the compiler makes a loop that is many times as quick."""

    def reorder_rows(rows: np.ndarray, offset: int, spare: np.ndarray) -> None:
        source = np.intp(spare.ctypes.data)
        for row in range(len(rows)):
            target = np.intp(rows[row].ctypes.data) + offset
            copy_bytes(source, target, runs * frames * run_bytes)
            before, after = byte_pointer(source), byte_pointer(target)
            for run in range(runs):
                for frame in range(frames):
                    apart, together = (frame * runs + run) * run_bytes, (run * frames + frame) * run_bytes
                    to, start = (together, apart) if interleave else (apart, together)
                    if run_bytes == 1:
                        after[to] = before[start]
                    else:
                        copy_bytes(target + to, source + start, run_bytes)

    return entry_kernel(reorder_rows)
