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
    path = path.resolve()  # a link stays a link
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
        path = Path(path) if Path(path).suffix else Path(f"{path}.{suffix}")
        if path.is_file() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                return save(file, *args, **kwargs)
    return save(path, *args, **kwargs)
