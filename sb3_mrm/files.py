"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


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
    finally:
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
