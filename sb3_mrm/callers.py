"""Finds who is calling, since SB3 tells a buffer nothing of its model or its env."""

import sys
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


def caller(kind: type[T], *methods: str) -> T | None:
    """The nearest instance of ``kind`` that is running one of these methods in this thread."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in methods and isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None
