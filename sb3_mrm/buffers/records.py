"""The stored form of a window of steps: one row of 32-bit words, so that a draw reads one place.

A record holds, in order: a header; pool ids of observations; raw rewards; the columns, actions first;
and how often it was drawn. A sequence keeps every observation and action. A transition keeps its window's
first action and its first and last observation, and with n-step returns the second, to hold one whole step.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.jit import copy_bytes, entry_kernel, kernel

# Header words. BIRTH is the buffer's step count modulo 2**32; LENGTH leaves the burn-in out.
BIRTH, LENGTH, FLAGS, IDS = range(4)
# CUT_SHORT: the buffer ended the window itself, in mid-episode.
TERMINATED, TRUNCATED, CUT_SHORT, BURNED_IN = 1, 2, 4, 8
ENDED = TERMINATED | TRUNCATED | CUT_SHORT
DEMONSTRATED, NO_SECOND_OBS = 32, 64  # The latter marks n-step windows of format 1.
DRAWS = -1  # The last word.
ENV_SHIFT = 8  # The flags' higher bits tell the env.
WORD = 4
# The steps that a column keeps a value of: those with an action, the first (with the burn-in), or the last.
EACH_STEP, FIRST_STEP, LAST_STEP = range(3)
# What kernels know of a column: its bytes for one step, where they lie in a step and a record, and its steps.
_PLACE = np.dtype([(name, np.int64) for name in ("bytes", "in_step", "in_record", "steps")])


class Column(NamedTuple):
    """Something that is added with each step and that the engine only carries."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    steps: int


class Layout(NamedTuple):
    is_sequence: bool
    stride: int  # Steps between the starts of windows, which is also the steps learned from each.
    n_steps: int
    burn_in: int
    span: int  # Steps in a full window after the burn-in.
    id_count: int  # Observations that a draw gives.
    held_ids: int
    action_count: int
    rewards_at: int
    words: int
    columns: np.ndarray


def make_layout(n_steps: int, sequence_length: int | None, burn_in: int, columns: Sequence[Column]) -> Layout:
    stride = sequence_length or 1
    span = stride + n_steps - 1
    kept = burn_in + span if sequence_length else 1
    held_ids = kept + 1 + (n_steps > 1 and not sequence_length)
    rewards_at = IDS + held_ids
    places, in_step, words = np.zeros(len(columns), _PLACE), 0, rewards_at + burn_in + span
    for index, (_, dtype, shape, steps) in enumerate(columns):
        size = dtype.itemsize * math.prod(shape)
        places[index] = size, in_step, words * WORD, steps
        in_step += size
        words += math.ceil(size * (kept if steps == EACH_STEP else 1) / WORD)
    is_sequence = sequence_length is not None
    return Layout(
        is_sequence, stride, n_steps, burn_in, span, kept + 1, held_ids, kept, rewards_at, words + 1, places
    )


def record_dtype(layout: Layout, columns: Sequence[Column]) -> np.dtype:
    """Lets Python read and write records by name, as in ``records.view(dtype)["action"]``."""
    fields: dict[str, Any] = {
        "rewards": ((np.float32, (layout.burn_in + layout.span,)), layout.rewards_at * WORD)
    }
    for (name, dtype, shape, steps), offset in zip(
        columns, layout.columns["in_record"].tolist(), strict=True
    ):
        fields[name] = (dtype, (layout.action_count, *shape) if steps == EACH_STEP else shape), offset
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": layout.words * WORD}
    )


@kernel
def is_one_step(layout: Layout) -> bool:
    return layout.span == 1 and not layout.is_sequence


@kernel
def as_one_step(layout: Layout) -> Layout:
    """The same layout in constants, with which the compiler drops the loops that only windows need."""
    return Layout(False, 1, 1, 0, 1, 2, 2, 1, IDS + 2, layout.words, layout.columns)


@kernel
def steps_counted(layout: Layout, record: np.ndarray) -> int:
    """A record's share of ``buffer_size``. Steps that windows have in common count once."""
    return min(layout.stride, record[LENGTH])


class Workspace(NamedTuple):
    """Arrays for choosing and unpacking a batch, time first. None reaches users, so they are reused."""

    slots: np.ndarray
    draws: np.ndarray
    lengths: np.ndarray
    flags: np.ndarray
    ids: np.ndarray
    rewards: np.ndarray


def make_workspace(layout: Layout, rows: int) -> Workspace:
    return Workspace(
        np.empty(rows, np.int64),
        np.empty(rows),
        np.empty(rows, np.int32),
        np.empty(rows, np.int32),
        np.empty(layout.id_count * rows, np.int32),
        np.empty((layout.burn_in + layout.span, rows), np.float32),
    )


@entry_kernel
def unpack(layout: Layout, records: np.ndarray, work: Workspace, actions: np.ndarray) -> None:
    """Spread out the records at ``work.slots``, a column at a time so that cache misses overlap."""
    rows = len(work.slots)
    for row in range(rows):
        record = records[np.uintp(work.slots[row])]
        work.lengths[row], work.flags[row] = record[LENGTH], record[FLAGS]
    for step in range(layout.id_count):
        ids, column = work.ids[step * rows :], records[:, IDS + step]
        for row in range(rows):
            ids[row] = column[np.uintp(work.slots[row])]
    for step in range(len(work.rewards)):
        column = records[:, layout.rewards_at + step]
        for row in range(rows):
            work.rewards[step, row] = np.int32(column[np.uintp(work.slots[row])]).view(np.float32)
    action = layout.columns[0]
    for step in range(layout.action_count):
        offset = action.in_record + step * action.bytes
        for row in range(rows):
            source = records[np.uintp(work.slots[row])].ctypes.data + offset
            copy_bytes(actions[step * rows + row].ctypes.data, source, action.bytes)


@entry_kernel
def n_step_returns(layout: Layout, work: Workspace, gamma: float, done_flags: int, out: np.ndarray) -> None:
    """Write each learning step's n-step return, done and discount as three columns; zeros on padding."""
    rows = len(work.slots)
    for step in range(layout.stride):
        for row in range(rows):
            remaining = work.lengths[row] - step
            total, discount = np.float64(0), 1.0
            for ahead in range(min(layout.n_steps, remaining)):
                total += discount * np.float64(work.rewards[np.uintp(layout.burn_in + step + ahead), row])
                discount *= gamma
            at = np.uintp(step * rows + row)
            out[0, at, 0] = total
            out[1, at, 0] = (0 < remaining <= layout.n_steps) & (work.flags[row] & done_flags != 0)
            out[2, at, 0] = discount if remaining > 0 else 0.0
