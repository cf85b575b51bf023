"""Pickles a buffer's rule. SB3 saves buffers with plain pickle, which fails on a lambda.

A rule may refer to its own buffer, as a method does, or a function that reads a global model. That
reference is kept as a marker, since following it would never end.
"""

import io
import pickle
from typing import Any

import cloudpickle


def dumps(value: Any, owner: object) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, candidate: Any) -> str | None:
            return "owner" if candidate is owner else None

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def loads(data: bytes, owner: object) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _marker: Any) -> object:
            return owner

    return Unpickler(io.BytesIO(data)).load()
