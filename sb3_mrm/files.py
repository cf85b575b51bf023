"""Writing a file whole or not at all, and naming one that is not whole."""

import io
import os
import pickle
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile

if sys.platform != "win32":
    import fcntl

PathOrFile = str | os.PathLike[str] | io.BufferedIOBase

_SB3_ON_DAMAGE = re.compile("^No data found in the saved file|wasn't a zip-file$")
_PARTIAL_NAME = re.compile(r"\..+\.\d+\.partial")


class DamagedFileError(ValueError):
    """A saved model or buffer cannot be read to its end."""


@contextmanager
def reading(path: PathOrFile) -> Iterator[None]:
    """Load one of SB3's files inside this."""
    try:
        yield
    except (EOFError, pickle.UnpicklingError, BadZipFile, AssertionError, ValueError) as error:
        if isinstance(error, AssertionError | ValueError) and not _SB3_ON_DAMAGE.search(str(error)):
            raise
        raise DamagedFileError(
            f"{path} is cut short or damaged ({error}). Use another copy, or an earlier checkpoint."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is complete."""
    remove_partial_files(path.parent)
    try:
        with _partial_file(path) as file:
            if path.exists():
                shutil.copymode(path, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            os.replace(file.name, path)
    except OSError as error:
        if error.errno:  # a failed write names no file, and a failed open the partial one
            error.filename = str(path)
        raise


@contextmanager
def _partial_file(path: Path) -> Iterator[BinaryIO]:
    """A new hidden file beside ``path``, locked for as long as this process writes it."""
    while True:
        partial = path.with_name(f".{path.name}.{secrets.randbits(32)}.partial")
        try:
            with partial.open("wb") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # on a file system without locks, nobody clears it either
                        fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # another save may have cleared it before it was locked
                    yield file
                    return
        finally:
            partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear what killed saves left in a folder. A live writer holds its file's lock, and keeps the file."""
    for partial in folder.glob(".*.partial"):
        if _PARTIAL_NAME.fullmatch(partial.name):
            with suppress(OSError):
                _remove_unless_locked(partial)


def _remove_unless_locked(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()  # fails while the file is open
    else:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def save_whole(
    save: Callable[..., object], suffix: str, path: PathOrFile, *args: object, **kwargs: object
) -> None:
    """Call one of SB3's functions that save to a path or a file, so that a failure spares the old file."""
    if isinstance(path, str | os.PathLike):
        path = Path(path) if Path(path).suffix else Path(f"{Path(path)}.{suffix}")
        if not path.exists() or (path.is_file() and os.access(path, os.W_OK)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path.resolve()) as file:  # SB3 writes through a link
                save(file, *args, **kwargs)
            return
    save(path, *args, **kwargs)
