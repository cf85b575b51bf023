"""The file behind ``storage_dir``, and how its contents pass through a pickle without filling memory."""

import io
import os
import tempfile
import warnings
import weakref
import zlib
from typing import Any

from sb3_mrm.files import DamagedFileError

_IN_ANOTHER_PROCESS = (
    "A buffer with a storage_dir cannot be used in a forked process, which would share its file. "
    "Send the other process a pickled copy, or build the buffer there."
)


class ScratchFile:
    """A file with no name, so that it collides with none and the system deletes it, even after a kill.

    It is made when first written to, so that a model can be loaded for playing where the folder is not.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        self._file: io.RawIOBase | None = None
        self._process = 0

    def opened(self) -> io.RawIOBase:
        if self._file is None:
            os.makedirs(self.folder, exist_ok=True)
            file = tempfile.TemporaryFile(buffering=0, prefix="sb3-mrm-", dir=self.folder)  # noqa: SIM115
            weakref.finalize(self, file.close).atexit = False  # A buffer may be saved at exit.
            self._process, self._file = os.getpid(), file
        if self._process != os.getpid():
            raise RuntimeError(_IN_ANOTHER_PROCESS)
        return self._file

    def write(self, start: int, data: bytes | bytearray | memoryview) -> None:
        try:
            file = self.opened()
            file.seek(start)
            while len(data):
                data = data[file.write(data) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write observations to storage_dir={self.folder!r}: {error.strerror}. Nothing stored "
                "is lost. Free some space there, or use another folder or a smaller buffer_size.",
            ) from error

    def read_into(self, start: int, out: bytearray | memoryview) -> None:
        if len(out):
            file = self.opened()
            file.seek(start)
            count = file.readinto(out)
            if not count:
                raise OSError(f"The buffer's file in storage_dir={self.folder!r} has been cut short.")
            if count < len(out):
                self.read_into(start + count, memoryview(out)[count:])


class FileParts:
    """Spans of a file, each a start and a length. A copy of it, pickled or not, has a new file.

    Picklers remember all that they have handled. So each span travels as a bytearray, emptied after use.
    """

    def __init__(self, file: ScratchFile, spans: list[tuple[int, int]]) -> None:
        self.file, self.spans = file, spans
        self._in_flight = bytearray()

    def read(self, start: int, length: int) -> bytearray:
        self._in_flight.clear()
        self._in_flight = bytearray(length)
        self.file.read_into(start, self._in_flight)
        return self._in_flight

    def __deepcopy__(self, memo: dict[int, object]) -> "FileParts":
        twin = ScratchFile(self.file.folder)
        for start, length in self.spans:
            twin.write(start, self.read(start, length))
        return FileParts(twin, self.spans)

    def __reduce__(self) -> tuple[Any, ...]:
        folder = os.fsencode(self.file.folder)
        return _receive, (folder, zlib.crc32(folder)), [_Span(self, *span) for span in self.spans]

    def __setstate__(self, spans: list[tuple[int, int]]) -> None:
        self.spans = spans


class _Span:
    def __init__(self, parts: FileParts, start: int, length: int) -> None:
        self._parts, self._start, self._length = parts, start, length

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._parts.read(self._start, self._length)
        return _receive_span, (self._parts, self._start, data, zlib.crc32(data))


# Saved buffers name these two functions.
def _receive(folder: bytes, checksum: int) -> FileParts:
    _check(folder, checksum)
    file = ScratchFile(os.fsdecode(folder))
    try:
        file.opened()
    except OSError as error:
        warnings.warn(
            f"This buffer was saved with storage_dir={file.folder!r}, which cannot be used here "
            f"({error.strerror}). It now uses {tempfile.gettempdir()!r}; set TMPDIR to choose another folder.",
            stacklevel=2,
        )
        file = ScratchFile(tempfile.gettempdir())
    return FileParts(file, [])


def _receive_span(parts: FileParts, start: int, data: bytearray, checksum: int) -> tuple[int, int]:
    _check(data, checksum)
    parts.file.write(start, data)
    length = len(data)
    data.clear()
    return start, length


def _check(data: bytes | bytearray, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise damaged("its checksum does not match")


def damaged(cause: object) -> DamagedFileError:
    return DamagedFileError(f"This saved buffer is damaged ({cause}). Load another copy.")
