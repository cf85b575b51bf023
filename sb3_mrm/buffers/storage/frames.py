"""Observations as frames that rows share, compressed where that pays, in memory or on disk."""

import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.buffers.storage import frame_table
from sb3_mrm.buffers.storage.base import STEP_IDS, Storage
from sb3_mrm.buffers.storage.compression import Compressor
from sb3_mrm.buffers.storage.fields import Field
from sb3_mrm.buffers.storage.frame_table import FRAME, NO_FRAME, USED, FrameTable
from sb3_mrm.buffers.storage.pages import FilePages, MemoryPages, Pages
from sb3_mrm.buffers.storage.plain import saved_chunks
from sb3_mrm.buffers.storage.slots import NEW, NEXT_OBS, OBS, Step, assemble, concatenate, make_slots, match
from sb3_mrm.buffers.storage.stacks import Stack, find_stack, likely_stack, reorder
from sb3_mrm.buffers.storage.tables import count_references, in_parts, pour, resized

_PAGE_BYTES = 1 << 18, 1 << 22  # The least and the most, unless rows are very large.
_PAGES = 1 << 13  # That a full buffer would take with nothing shared or compressed.
_IDS_AT_ONCE = 1024
_TIDY_EVERY = 1024  # Rows written.


class _Layout(NamedTuple):
    stacks: list[Stack]
    interleaved: list[tuple[Stack, int]]  # With their offsets in a row.
    slots: np.ndarray
    slot_at: dict[int, int]  # By each offset at which a field starts or ends.
    step: Step


class FrameStorage(Storage):
    """Frames are shared only after their bytes have been compared.

    :param free_ids: Gives the ids that nothing refers to, whose frames can go.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        expected_rows: int,
        compresses: bool,
        folder: str | os.PathLike[str] | None,
        free_ids: Callable[[], np.ndarray],
    ) -> None:
        self._fields, self._most_rows, self._free_ids = fields, 2 * expected_rows, free_ids
        self._compresses, self._folder = compresses, folder and os.fspath(folder)
        self._row_bytes = row_bytes = sum(field.size for field in fields)
        self._spare_row = np.zeros(row_bytes, np.uint8)
        self._until_tidy = 0  # So that its kernel is compiled with the others, at the first step.
        self._empty(_page_bytes(row_bytes, expected_rows), list(map(likely_stack, fields)), 0)

    def _empty(self, page_bytes: int, stacks: list[Stack], count: int) -> None:
        """Hold nothing, with room for ``count`` ids."""
        slots = make_slots(self._fields, stacks)
        edges = [*(field.offset for field in self._fields), self._row_bytes]
        self._layout = _Layout(
            stacks,
            [
                (stack, field.offset)
                for stack, field in zip(stacks, self._fields, strict=True)
                if stack.runs > 1
            ],
            slots,
            dict(zip(edges, np.searchsorted(slots["start"], edges).tolist(), strict=True)),
            Step(
                np.zeros((3, self._row_bytes), np.uint8),
                np.zeros((3, len(slots)), np.int32),
                np.zeros(2 * len(slots), NEW),
            ),
        )
        self._compressor = Compressor()
        self._pages: Pages = FilePages(page_bytes, self._folder) if self._folder else MemoryPages(page_bytes)
        rows = resized(np.zeros((0, len(slots)), np.int32), count, self._most_rows)
        self._table = FrameTable(rows, np.zeros(1, FRAME), np.array([1, 0], np.int64))

    @property
    def file_bytes(self) -> int:
        return self._pages.nbytes if self._folder else 0

    def nbytes(self, count: int) -> int:
        rows, frames, counts = self._table
        tables = rows[:count].nbytes + frames[: counts[USED]].nbytes + self._compressor.nbytes
        return tables + self._pages.nbytes - self.file_bytes

    def reserve(self, count: int) -> int:
        if count > len(self._table.rows):
            rows = resized(self._table.rows, count + _IDS_AT_ONCE, self._most_rows)
            self._table = self._table._replace(rows=rows)
        return len(self._table.rows)

    def _reserve_frames(self, count: int) -> None:
        if count > len(self._table.frames):
            most = self._most_rows * len(self._layout.slots)
            self._table = self._table._replace(frames=resized(self._table.frames, count + _IDS_AT_ONCE, most))

    def write(self, ids: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        if self._table.counts.item(USED) == 1:  # The first step shows how frames are stacked.
            stacks = [find_stack(field, obs[0], next_obs[0]) for field in self._fields]
            self._empty(self._pages.page_bytes, stacks, len(self._table.rows))
        repeats = ids["repeats"]
        for env, (previous, obs_id, next_obs_id, _) in enumerate(ids.tolist()):
            repeats[env] = self._write_step(previous, (obs_id, next_obs_id), obs[env], next_obs[env])
        self._until_tidy -= len(ids)
        if self._until_tidy <= 0:
            self._until_tidy = _TIDY_EVERY
            frame_table.clear_rows(self._table, self._free_ids(), self._pages.table, self._compressor.keys)
            self._pages.shrink()

    def _write_step(self, previous: int, ids: tuple[int, int], obs: np.ndarray, next_obs: np.ndarray) -> bool:
        _, interleaved, slots, _, step = self._layout
        step.rows[OBS], step.rows[NEXT_OBS] = obs, next_obs
        for stack, offset in interleaved:
            reorder(stack, step.rows[OBS:], offset, self._spare_row, interleave=False)
        if previous >= 0:
            self._assemble(np.array([previous], np.int32), 0, len(slots), step.rows[:OBS])
        repeats, count = match(slots, step, self._table.rows, previous)
        self._store(ids, count)
        return repeats

    def _store(self, ids: tuple[int, int], count: int) -> None:
        """Write the step's two rows, with ``count`` new frames. Nothing counts before ``set_rows``."""
        step, pages, compressor = self._layout.step, self._pages, self._compressor
        new = step.new[:count]
        data = self._encode(new)
        if len(data) > pages.room:
            self._open_page(len(data))
        place = pages.append(data)
        self._reserve_frames(self._table.counts.item(USED) + count)
        frame_table.set_rows(self._table, ids, step.contents[OBS:], new, place, pages.table, compressor.keys)
        if compressor.has_new_key:
            compressor.renew_keys(int(pages.table["live"].sum()))

    def _encode(self, new: np.ndarray) -> bytes:
        """The bytes to store for the step's new frames. It sets their sizes and keys."""
        pixels, is_image, blocks = self._layout.step.rows.ravel(), self._layout.slots["is_image"], []
        for at, (start, slot, size, _, _) in enumerate(new.tolist()):
            block: Any = pixels[start : start + size]
            if self._compresses and is_image[slot]:
                block, key = self._compressor.compress(block, slot)
                new[at] = start, slot, len(block), key, 0
            blocks.append(block)
        return b"".join(blocks)

    def _open_page(self, needed: int) -> None:
        """Start another page, and move into it the frames that keep mostly empty pages in use."""
        pages, table = self._pages, self._table
        pages.open_page()
        if (is_chosen := pages.worth_emptying(pages.room - needed)).any():
            numbers = np.empty(len(table.frames), np.int32)
            numbers = numbers[: frame_table.frames_on(table, is_chosen, numbers)]
            frames, addresses = table.frames[numbers], np.empty(len(numbers), np.intp)
            _held = pages.locate(frames, addresses)
            concatenate(frames, addresses, data := np.empty(int(frames["size"].sum()), np.uint8))
            frame_table.relocate(table, numbers, pages.append(data.data), pages.table)

    def read(self, ids: np.ndarray, offset: int, out: np.ndarray) -> None:
        slot_at, end = self._layout.slot_at, offset + out.shape[1]
        if offset not in slot_at or end not in slot_at:  # Not whole fields.
            self.read(ids, 0, whole := np.empty((len(out), self._row_bytes), np.uint8))
            out[...] = whole[:, offset:end]
            return
        self._assemble(ids, slot_at[offset], slot_at[end], out)
        for stack, start in self._layout.interleaved:
            if offset <= start < end:
                reorder(stack, out, start - offset, self._spare_row, interleave=True)

    def _assemble(self, ids: np.ndarray, first_slot: int, stop_slot: int, out: np.ndarray) -> None:
        slots = self._layout.slots[first_slot:stop_slot]
        if count := len(out) * len(slots):
            frames, addresses = np.empty(count, FRAME), np.empty(count, np.intp)
            frame_table.look_up(self._table, ids, first_slot, len(slots), frames)
            _held = self._pages.locate(frames, addresses)
            seen = np.zeros((2 << count.bit_length(), 2), np.intp)
            if not assemble(slots, frames, addresses, self._compressor.keys, seen, out):
                raise ValueError("A stored frame cannot be decoded: the memory or the disk has changed it.")

    def state(self, count: int) -> dict[str, Any]:
        rows, frames, counts = self._table
        return {
            "compresses": self._compresses,
            "stacks": list(map(tuple, self._layout.stacks)),
            "rows": in_parts(rows[:count]),
            "frames": in_parts(frames[: counts[USED]]),
            "key_frames": self._compressor.state(),
            "page_bytes": self._pages.page_bytes,
            "pages": self._pages.state(),
        }

    def restore(self, state: dict[str, Any]) -> int:
        if "chunks" in state:
            return self._copy_rows(saved_chunks(state, self._row_bytes))
        if _settings_of(state) != (self._compresses, self._folder):
            return self._copy_frames(*_as_saved(self._fields, state))
        count, used = (sum(map(len, state[name])) for name in ("rows", "frames"))
        self._empty(state["page_bytes"], [Stack(*stack) for stack in state["stacks"]], count)
        self._reserve_frames(used)
        self._compressor.restore(state["key_frames"])
        self._pages.restore(state["pages"])
        rows, frames, counts = self._table
        pour(state["rows"], rows)
        pour(state["frames"], frames)
        counts[USED] = used
        references = frames["references"][:used]
        references[:] = 0
        count_references(references, rows)
        frames[NO_FRAME] = 0
        if not frame_table.take_stock(self._table, self._pages.table, self._compressor.keys):
            raise ValueError("a frame lies outside the stored pages")
        return count

    def _copy_rows(self, chunks: list[np.ndarray]) -> int:
        """Take the rows of a plain storage, as format 1 has them. Rows with successive ids share frames."""
        count, last = sum(map(len, chunks)), None
        self.reserve(count + 1)
        for row_id, row in enumerate(row[None] for chunk in chunks for row in chunk):
            ids = np.array([(row_id - 1, count, row_id, False)], STEP_IDS)
            self.write(ids, row if last is None else last, row)
            last = row
        frame_table.clear_rows(
            self._table, np.array([count], np.int32), self._pages.table, self._compressor.keys
        )
        return count

    def _copy_frames(self, source: "FrameStorage", count: int) -> int:
        """Store another storage's frames in this one's way. Rows share what they shared there."""
        self._empty(self._pages.page_bytes, source._layout.stacks, count)
        slots, step = self._layout.slots, self._layout.step
        copies = np.zeros(len(source._table.frames), np.int32)
        for row_id, numbers in enumerate(source._table.rows[:count]):
            step.contents[NEXT_OBS] = copies[numbers]
            slot_of = {number: slot for slot, number in enumerate(numbers.tolist())}
            new = [number for number in slot_of if number != NO_FRAME and not copies[number]]
            for at, number in enumerate(new):
                start, size, *_ = slots.item(slot_of[number])
                step.new[at] = NEXT_OBS * self._row_bytes + start, slot_of[number], size, 0, 0
                step.contents[NEXT_OBS, numbers == number] = ~at
            source._assemble(np.array([row_id], np.int32), 0, len(slots), step.rows[NEXT_OBS:])
            self._store((row_id, row_id), len(new))
            copies[numbers] = self._table.rows[row_id]
        return count


def _page_bytes(row_bytes: int, expected_rows: int) -> int:
    """Whole rows, so that uncompressed frames leave no gap, and nearly whole pages of the system's."""
    rows = max(int(np.clip(expected_rows * row_bytes // _PAGES, *_PAGE_BYTES)) // max(row_bytes, 1), 8)
    return min((row_bytes * each for each in range(rows, rows + 4)), key=lambda size: -size % mmap.PAGESIZE)


def _settings_of(state: dict[str, Any]) -> tuple[bool, str | None]:
    parts = state["pages"].get("file")
    return state["compresses"], parts and parts.file.folder


def _as_saved(fields: Sequence[Field], state: dict[str, Any]) -> tuple[FrameStorage, int]:
    """A storage with the settings and contents of a state, to be read from; and its count of ids."""
    storage = FrameStorage(fields, 0, *_settings_of(state), lambda: np.zeros(0, np.int32))
    return storage, storage.restore(state)


def as_plain_rows(fields: Sequence[Field], state: dict[str, Any]) -> dict[str, Any]:
    """The state that a plain storage would have."""
    source, count = _as_saved(fields, state)
    chunks, start = in_parts(np.empty((count, source._row_bytes), np.uint8)), 0
    for rows in chunks:
        source.read(np.arange(start, start + len(rows), dtype=np.int32), 0, rows)
        start += len(rows)
    return {"chunks": chunks}
