"""Pages of bytes, in memory or in a file, that frames are appended to."""

import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sb3_mrm.buffers.storage.disk import FileParts, ScratchFile
from sb3_mrm.buffers.storage.tables import mapped_zeros
from sb3_mrm.jit import entry_kernel

# ``extent`` is how far it has ever been written, and ``live`` the bytes that frames still need.
PAGE = np.dtype([("extent", np.int64), ("live", np.int64), ("address", np.intp)])
_SPARE_PAGES = 2
_GAPS_TOLERATED = 1 / 256  # Of the live bytes.
_WORTH_EMPTYING = 7 / 8  # A page with more of it live costs too much copying.


class Pages(ABC):
    """Its user keeps ``table["live"]``. A page is written from its start again once none of it is live."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes, self.table = page_bytes, np.zeros(1, PAGE)
        self._cursor = 0, page_bytes  # The open page and the place in it. None is open yet.

    @property
    def nbytes(self) -> int:
        return int(self.table["extent"].sum())

    @property
    def room(self) -> int:
        return self.page_bytes - self._cursor[1]

    def append(self, data: bytes | memoryview) -> tuple[int, int]:
        """Returns the page and offset. There must be ``room``."""
        page, offset = self._cursor
        if data:
            self._write(page, offset, data)
            end = offset + len(data)
            if end > self.table.item(page)[0]:
                self.table["extent"][page] = end
            self._cursor = page, end
        return page, offset

    def open_page(self) -> None:
        empty = np.flatnonzero(self.table["live"] == 0)
        if len(empty):
            page = int(empty[(self.table["extent"][empty] > 0).argmax()])
        else:
            page = len(self.table)
            self.table = np.append(self.table, np.zeros(page // 8 + 1, PAGE))
        self._cursor = page, self.page_bytes
        self._prepare(page)
        self._cursor = page, 0

    def worth_emptying(self, room: int) -> np.ndarray:
        """Whether to move each page's frames elsewhere, so that at most ``room`` bytes are moved."""
        live, extents, chosen = self.table["live"], self.table["extent"], np.zeros(len(self.table), bool)
        sparse = np.flatnonzero((live > 0) & (live <= _WORTH_EMPTYING * extents))
        if (extents - live)[sparse].sum() > _GAPS_TOLERATED * live.sum() + self.page_bytes:
            sparse = sparse[np.argsort(live[sparse], kind="stable")]
            chosen[sparse[np.cumsum(live[sparse]) <= room]] = True
        return chosen

    def _used_pages(self) -> list[tuple[int, int]]:
        """Each page that is needed, with its extent."""
        return [(page, extent) for page, (extent, live, _) in enumerate(self.table.tolist()) if live]

    def _restore_extents(self, extents: dict[int, int]) -> None:
        self.table = np.zeros(max(extents, default=0) + 1, PAGE)
        self.table["extent"][list(extents)] = list(extents.values())

    @abstractmethod
    def shrink(self) -> None:
        """Give back the memory of empty pages."""

    @abstractmethod
    def locate(self, frames: np.ndarray, addresses: np.ndarray) -> object:
        """Write where each frame's bytes are in memory. They stay there while the result is held."""

    @abstractmethod
    def _prepare(self, page: int) -> None: ...

    @abstractmethod
    def _write(self, page: int, offset: int, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None:
        """Fill new pages. Their user then counts what is live."""


class MemoryPages(Pages):
    def __init__(self, page_bytes: int) -> None:
        super().__init__(page_bytes)
        self._arrays: dict[int, np.ndarray] = {}

    def shrink(self) -> None:
        empty = np.flatnonzero((self.table["live"] == 0) & (self.table["extent"] > 0)).tolist()
        for page in [page for page in empty if page != self._cursor[0]][_SPARE_PAGES:]:
            self.table["extent"][page] = 0
            self._arrays.pop(page, None)

    def locate(self, frames: np.ndarray, addresses: np.ndarray) -> None:
        _locate(self.table, frames, addresses)

    def _prepare(self, page: int) -> None:
        if len(self._arrays.get(page, ())) < self.page_bytes:
            self._arrays[page] = mapped_zeros((self.page_bytes,))
        self.table["address"][page] = self._arrays[page].ctypes.data

    def _write(self, page: int, offset: int, data: bytes | memoryview) -> None:
        self._arrays[page].data[offset : offset + len(data)] = data

    def state(self) -> dict[str, Any]:
        # A page that is nearly full is saved whole, so that its array can be written to again once loaded.
        return {
            "arrays": {
                page: self._arrays[page][: extent if extent < self.page_bytes * 3 // 4 else None]
                for page, extent in self._used_pages()
            }
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._arrays = {
            page: np.require(each, np.uint8, ["C", "W"]) for page, each in state["arrays"].items()
        }
        self._restore_extents({page: len(array) for page, array in self._arrays.items()})
        for page, array in self._arrays.items():
            self.table["address"][page] = array.ctypes.data


class FilePages(Pages):
    """Reads by system calls. A memory map would count as resident, and turn a full disk into a crash."""

    def __init__(self, page_bytes: int, folder: str | os.PathLike[str]) -> None:
        super().__init__(page_bytes)
        self._file = ScratchFile(folder)

    def shrink(self) -> None:
        pass

    def locate(self, frames: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        places = frames["page"].astype(np.int64) * self.page_bytes + frames["offset"]
        places[frames["size"] == 0] = -1  # Or an empty slot would pass for the file's first frame.
        places, first, inverse = np.unique(places, return_index=True, return_inverse=True)
        sizes = frames["size"][first].astype(np.int64)
        starts, copy = np.cumsum(sizes) - sizes, np.empty(sizes.sum(), np.uint8)
        addresses[:] = starts[inverse] + copy.ctypes.data
        # Frames that follow one another in the file, as those of a stack often do, take one read.
        leads = np.flatnonzero(np.diff(places - starts, prepend=-1 - len(copy)))
        edges = [*starts[leads].tolist(), len(copy)]
        for place, start, end in zip(places[leads].tolist(), edges, edges[1:], strict=False):
            self._file.read_into(place, copy.data[start:end])
        return copy

    def _prepare(self, page: int) -> None:
        pass

    def _write(self, page: int, offset: int, data: bytes | memoryview) -> None:
        self._file.write(page * self.page_bytes + offset, data)

    def state(self) -> dict[str, Any]:
        spans = [(page * self.page_bytes, extent) for page, extent in self._used_pages()]
        return {"file": FileParts(self._file, spans), "spans": spans}

    def restore(self, state: dict[str, Any]) -> None:
        if state["file"].spans != state["spans"]:
            raise ValueError("pages of observations are missing")
        self._file = state["file"].file
        self._restore_extents({start // self.page_bytes: extent for start, extent in state["spans"]})


@entry_kernel
def _locate(pages: np.ndarray, frames: np.ndarray, addresses: np.ndarray) -> None:
    for at, frame in enumerate(frames):
        addresses[at] = pages[frame.page].address + frame.offset
