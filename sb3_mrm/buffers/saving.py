"""What a pickle of a buffer holds: a format version, blocks of bytes, and a checksum of the blocks.

The first block is a pickle of the buffer's state, and the others are that state's large arrays, not
copied. So nothing is interpreted before it has been checked. The contents of a ``storage_dir`` follow
the blocks, page by page, each with a checksum of its own.
"""

import io
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from threading import RLock
from typing import Any

import cloudpickle
import numpy as np

from sb3_mrm.buffers import migrations
from sb3_mrm.buffers.storage.disk import FileParts
from sb3_mrm.buffers.storage.disk import damaged as damaged

FORMAT_VERSION = 2
_LARGE = 1 << 16  # Bytes.


def pack(state: dict[str, Any], owner: object, lock: RLock) -> dict[str, Any]:
    blocks, files = [], list[FileParts]()

    def stays_inside(array: pickle.PickleBuffer) -> bool:
        if array.raw().nbytes >= _LARGE:
            blocks.append(np.frombuffer(array.raw(), np.uint8))
        return array.raw().nbytes < _LARGE

    blocks.insert(0, np.frombuffer(dumps(state, owner, stays_inside, files), np.uint8))
    return {
        "format_version": FORMAT_VERSION,
        "checksum": _checksum(blocks),
        "blocks": blocks,
        "files": files,
        "end": _HeldLock(lock),
    }


def unpack(saved: dict[str, Any], owner: object) -> dict[str, Any]:
    """The state, in today's format."""
    version = saved.get("format_version", 0)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This buffer was saved in format {version}, and this sb3-mrm reads up to format "
            f"{FORMAT_VERSION}. Upgrade sb3-mrm."
        )
    if version == 1 and "engine" in saved:
        return _from_format_1(saved, owner)
    if (
        version != FORMAT_VERSION
        or not saved.get("blocks")
        or saved.get("checksum") != _checksum(saved["blocks"])
    ):
        raise damaged("its checksum does not match")
    state = loads(saved["blocks"][0], owner, saved["blocks"][1:], saved.get("files", ()))
    for parts in saved.get("files", ()):  # It may have had to go to another folder.
        state["arguments"]["storage_dir"] = parts.file.folder
    return state


def _from_format_1(state: dict[str, Any], owner: object) -> dict[str, Any]:
    migrations.from_format_1(state)
    partitions = loads(state["partitions"], owner)
    if isinstance(partitions["rule"], str) and partitions["rule"].lower() == "auto":
        state["partitions"] = dumps(partitions | {"rule": "signs"}, owner)  # What "auto" meant then.
    return state


def _checksum(blocks: Iterable[np.ndarray]) -> int:
    return reduce(lambda checksum, block: zlib.crc32(block.data, checksum), blocks, 0)


class _HeldLock:
    """Keeps other threads out of a buffer until a pickler has come this far, or has failed."""

    def __init__(self, lock: RLock) -> None:
        lock.acquire()
        self._release = weakref.finalize(self, lock.release)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        self._release()
        return tuple, ()


def dumps(
    value: object,
    owner: object,
    buffer_callback: Callable[..., bool] | None = None,
    files: list[FileParts] | None = None,
) -> bytes:
    """Unlike the plain pickle that SB3 saves with, this takes a lambda.

    A rule may refer to its own buffer, as a method does, or a function that reads a global model. That
    reference is kept as a marker, since following it would never end. Parts of files are added to ``files``.
    """

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, candidate: object) -> str | int | None:
            if files is not None and type(candidate) is FileParts:
                files.append(candidate)
                return len(files) - 1
            return "owner" if candidate is owner else None

    stream = io.BytesIO()
    Pickler(stream, 5, buffer_callback).dump(value)
    return stream.getvalue()


def loads(
    data: bytes, owner: object, buffers: Iterable[np.ndarray] = (), files: Sequence[FileParts] = ()
) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, marker: str | int) -> object:
            return files[marker] if isinstance(marker, int) else owner

    return Unpickler(io.BytesIO(data), buffers=buffers).load()
