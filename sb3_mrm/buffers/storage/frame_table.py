"""Which frames each row is made of, and where they lie. Ctrl-C cannot split a kernel's changes."""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.jit import entry_kernel, kernel

# A frame that is smaller than its slot is compressed. An unused entry's ``offset`` is the next unused one.
FRAME = np.dtype(
    [
        ("page", np.int32),
        ("offset", np.int32),
        ("references", np.int32),
        ("size", np.uint16),
        ("key", np.uint16),
    ]
)
NO_FRAME = 0
USED, FIRST_UNUSED = range(2)


class FrameTable(NamedTuple):
    rows: np.ndarray  # For each id, the frame in each slot.
    frames: np.ndarray
    counts: np.ndarray  # USED: entries of ``frames`` ever handed out. FIRST_UNUSED: one to reuse, or 0.


@kernel
def _count(frame: Any, change: int, pages: Any, keys: Any) -> None:
    pages[frame.page].live += change * np.int64(frame.size)
    keys[frame.key].references += change


@kernel
def _recycle(table: FrameTable, number: int) -> None:
    table.frames[number].offset, table.counts[FIRST_UNUSED] = table.counts[FIRST_UNUSED], number


@kernel
def _clear(table: FrameTable, row_id: int, pages: np.ndarray, keys: np.ndarray) -> None:
    row = table.rows[row_id]
    for slot, number in enumerate(row):
        if number != NO_FRAME:
            row[slot], frame = NO_FRAME, table.frames[number]
            frame.references -= 1
            if frame.references == 0:
                _count(frame, np.int64(-1), pages, keys)
                _recycle(table, np.int64(number))


@entry_kernel
def clear_rows(table: FrameTable, ids: np.ndarray, pages: np.ndarray, keys: np.ndarray) -> None:
    for row_id in ids:
        _clear(table, np.int64(row_id), pages, keys)


@entry_kernel
def set_rows(
    table: FrameTable,
    ids: tuple[int, int],
    contents: np.ndarray,
    new: np.ndarray,
    place: tuple[int, int],
    pages: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Replace two rows. In ``contents``, ``~i`` is ``new[i]``; those lie in order from ``place`` on."""
    page, offset = place
    for each in new:
        number = table.counts[FIRST_UNUSED]
        if number:
            table.counts[FIRST_UNUSED] = table.frames[number].offset
        else:
            number = table.counts[USED]
            table.counts[USED] += 1
        frame, each.number = table.frames[number], number
        frame.page, frame.offset, frame.size, frame.key = page, offset, each.size, each.key
        _count(frame, np.int64(1), pages, keys)
        offset += int(each.size)
    for row in range(2):
        _clear(table, ids[row], pages, keys)
        for slot, entry in enumerate(contents[row]):
            number = new[~entry].number if entry < 0 else entry
            table.rows[ids[row], slot] = number
            table.frames[number].references += number != NO_FRAME


@entry_kernel
def look_up(table: FrameTable, ids: np.ndarray, first_slot: int, slots: int, out: np.ndarray) -> None:
    """The frames in some slots of each row, one row after another."""
    for row in range(len(out) // slots):
        for slot in range(slots):
            out[row * slots + slot] = table.frames[table.rows[ids[row], first_slot + slot]]


@entry_kernel
def frames_on(table: FrameTable, is_chosen: np.ndarray, out: np.ndarray) -> int:
    """List the frames on the chosen pages. Returns how many there are."""
    count = 0
    for number in range(1, table.counts[USED]):
        if table.frames[number].references and is_chosen[table.frames[number].page]:
            out[count] = number
            count += 1
    return count


@entry_kernel
def relocate(table: FrameTable, numbers: np.ndarray, place: tuple[int, int], pages: np.ndarray) -> None:
    """These frames now lie in order from ``place`` on."""
    page, offset = place
    for number in numbers:
        frame = table.frames[number]
        pages[frame.page].live -= frame.size
        pages[page].live += frame.size
        frame.page, frame.offset = page, offset
        offset += int(frame.size)


@entry_kernel
def take_stock(table: FrameTable, pages: np.ndarray, keys: np.ndarray) -> bool:
    """Count what loaded frames need. Returns whether all of it is there."""
    for number in range(table.counts[USED] - 1, 0, -1):
        frame = table.frames[number]
        if frame.references == 0:
            _recycle(table, number)
        elif (
            0 <= frame.page < len(pages)
            and 0 <= frame.offset <= pages[frame.page].extent - frame.size
            and frame.key < len(keys)
        ):
            _count(frame, np.int64(1), pages, keys)
        else:
            return False
    return True
