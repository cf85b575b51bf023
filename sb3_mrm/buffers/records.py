"""The stored form of a window of steps: one row of 32-bit words, so that a draw reads one place.

A record holds, in order: a header; pool ids of observations; raw rewards; actions; a recurrent state.
A transition keeps its window's first and last observation and first action. A sequence keeps them all.
"""

from typing import NamedTuple

import numpy as np

from sb3_mrm.jit import copy_bytes, entry_kernel, kernel

# Header words. BIRTH is the buffer's step count modulo 2**32; LENGTH leaves the burn-in out.
BIRTH, LENGTH, FLAGS, IDS = range(4)
# CUT_SHORT: the buffer ended the window itself, in mid-episode.
TERMINATED, TRUNCATED, CUT_SHORT, BURNED_IN = 1, 2, 4, 8
ENV_SHIFT = 8  # The flags' higher bits tell the env.
WORD = 4


class Layout(NamedTuple):
    is_sequence: bool
    stride: int  # Steps between the starts of windows, which is also the steps learned from each.
    n_steps: int
    burn_in: int
    span: int  # Steps in a full window after the burn-in.
    id_count: int
    action_count: int
    action_bytes: int
    state_size: int
    rewards_at: int
    actions_at: int
    state_at: int
    words: int


def make_layout(
    n_steps: int, sequence_length: int | None, burn_in: int, action_bytes: int, state_size: int
) -> Layout:
    stride = sequence_length or 1
    span = stride + n_steps - 1
    kept = burn_in + span if sequence_length else 1
    rewards_at = IDS + kept + 1
    actions_at = rewards_at + burn_in + span
    state_at = actions_at + -(-kept * action_bytes // WORD)
    steps = sequence_length is not None, stride, n_steps, burn_in, span
    sizes = kept + 1, kept, action_bytes, state_size
    return Layout(*steps, *sizes, rewards_at, actions_at, state_at, state_at + state_size)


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
    for step in range(layout.action_count):
        offset = layout.actions_at * WORD + step * layout.action_bytes
        for row in range(rows):
            source = records[np.uintp(work.slots[row])].ctypes.data + offset
            copy_bytes(actions[step * rows + row].ctypes.data, source, layout.action_bytes)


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
