"""The stored form of a window of steps: one row of 32-bit words, so that a draw reads one place.

A record holds, in order: a header; pool ids of observations; raw rewards; actions; a recurrent state.
A transition keeps its window's first and last observation and first action. A sequence keeps them all.
"""

from typing import NamedTuple

import numpy as np

from sb3_mrm.jit import copy_bytes, entry_kernel, kernel

# Header words. BIRTH is the buffer's step count modulo 2**32; LENGTH leaves the burn-in out.
BIRTH, LENGTH, FLAGS, IDS = range(4)
TERMINATED, TRUNCATED, BURNED_IN = 1, 2, 4
WORD = 4


class Layout(NamedTuple):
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
    return Layout(
        *(stride, n_steps, burn_in, span, kept + 1, kept, action_bytes, state_size),
        *(rewards_at, actions_at, state_at, state_at + state_size),
    )


@kernel
def steps_counted(layout: Layout, record: np.ndarray) -> int:
    """A record's share of ``buffer_size``. Steps that windows have in common count once."""
    return min(layout.stride, record[LENGTH])


@entry_kernel
def unpack(
    layout: Layout,
    records: np.ndarray,
    slots: np.ndarray,
    ids: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    endings: np.ndarray,
) -> None:
    """Spread the records at ``slots`` into time-major arrays. ``endings`` gets lengths and flags."""
    rows = len(slots)
    # On its own this loop is short enough for the processor to wait for many cache misses at once.
    for row in range(rows):
        endings[0, row] = records[slots[row], LENGTH]
        endings[1, row] = records[slots[row], FLAGS]
    for row in range(rows):
        record = records[slots[row]]
        for step in range(layout.id_count):
            ids[step * rows + row] = record[IDS + step]
        for step in range(len(rewards)):
            rewards[step, row] = np.int32(record[layout.rewards_at + step]).view(np.float32)
        for step in range(layout.action_count):
            source = record[layout.actions_at :].ctypes.data + step * layout.action_bytes
            copy_bytes(actions[step * rows + row].ctypes.data, source, layout.action_bytes)


@entry_kernel
def fold(
    layout: Layout,
    rewards: np.ndarray,
    endings: np.ndarray,
    gamma: float,
    done_flags: int,
    folded: np.ndarray,
) -> None:
    """Write the n-step return, done and discount of each learning step; zeros on padding."""
    for step in range(layout.stride):
        for row in range(rewards.shape[1]):
            remaining = endings[0, row] - step
            total, discount = 0.0, 1.0
            for ahead in range(min(layout.n_steps, remaining)):
                total += discount * rewards[layout.burn_in + step + ahead, row]
                discount *= gamma
            folded[0, step, row] = total
            folded[1, step, row] = 0 < remaining <= layout.n_steps and endings[1, row] & done_flags != 0
            folded[2, step, row] = discount if remaining > 0 else 0.0
