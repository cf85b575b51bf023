"""The file behind ``storage_dir``."""

import io
import os
import tempfile
import warnings
import weakref
import zlib
from typing import Any

from sb3_mrm.buffers.storage.streaming import Streamed, check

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


class FileParts(Streamed):
    """Spans of a file. A copy of it, pickled or not, has a new file."""

    def __init__(self, file: ScratchFile, spans: list[tuple[int, int]]) -> None:
        super().__init__(spans)
        self.file = file

    def read_into(self, start: int, out: bytearray) -> None:
        self.file.read_into(start, out)

    def write(self, start: int, data: bytearray) -> None:
        self.file.write(start, data)

    def __deepcopy__(self, memo: dict[int, object]) -> "FileParts":
        twin = FileParts(ScratchFile(self.file.folder), self.spans)
        for start, length in self.spans:
            twin.write(start, self.read(start, length))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        folder = os.fsencode(self.file.folder)
        return _empty_file, (folder, zlib.crc32(folder)), self.spans_to_pickle()


def _empty_file(folder: bytes, checksum: int) -> FileParts:
    """Saved buffers name this function."""
    check(folder, checksum)
    file = ScratchFile(os.fsdecode(folder))
    try:
        file.opened()
    except OSError as error:
        warnings.warn(
            f"This buffer was saved with storage_dir={file.folder!r}, which cannot be used here "
            f"({error.strerror}). It now uses {tempfile.gettempdir()!r}. Set TMPDIR to choose another.",
            stacklevel=2,
        )
        file = ScratchFile(tempfile.gettempdir())
    return FileParts(file, [])
