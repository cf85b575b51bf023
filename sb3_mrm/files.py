"""Writing a file whole or not at all, and naming one that is not whole."""

import os
import pickle
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_SB3_ON_DAMAGE = re.compile("^No data found in the saved file|wasn't a zip-file$")


class DamagedFileError(ValueError):
    """A saved model or buffer cannot be read to its end."""


@contextmanager
def reading(path: Any) -> Iterator[None]:
    """Load one of SB3's files inside this."""
    try:
        yield
    except (EOFError, pickle.UnpicklingError, AssertionError, ValueError) as error:
        if isinstance(error, AssertionError | ValueError) and not _SB3_ON_DAMAGE.search(str(error)):
            raise
        raise DamagedFileError(
            f"{path} is cut short or damaged ({error}). Use another copy, or an earlier checkpoint."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno:  # a failed write names no file, and a failed open the partial one
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear what killed processes left. No other may be writing in the folder."""
    for partial in folder.glob(".*.[0-9]*.partial"):
        partial.unlink(missing_ok=True)


def save_whole(save: Callable[..., None], suffix: str, path: Any, *args: Any, **kwargs: Any) -> None:
    """Call one of SB3's functions that save to a path or a file, so that a failure spares the old file."""
    if isinstance(path, str | os.PathLike):
        path = Path(path) if Path(path).suffix else Path(f"{Path(path)}.{suffix}")
        if not path.exists() or (path.is_file() and os.access(path, os.W_OK)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path.resolve()) as file:  # SB3 writes through a link
                return save(file, *args, **kwargs)
    return save(path, *args, **kwargs)
