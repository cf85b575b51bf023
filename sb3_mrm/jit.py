"""How the package's hot loops are compiled.

Kernels check no bounds and allocate nothing. They see only arrays that this package made or
validated. To debug one, run it as plain Python with ``NUMBA_DISABLE_JIT=1``.
"""

import ctypes
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_AS_PYTHON = numba.config.DISABLE_JIT  # type: ignore[attr-defined]
_USUAL_SIZES = (0, 4, 8, 16, 32)  # Of actions and small observations, which are copied without a call.


@cache
def _kernel_checksum() -> int:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return zlib.crc32(b"".join(source for source in sources if b"sb3_mrm.jit" in source))


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only other kernels call."""
    if _AS_PYTHON:
        function.py_func = function  # type: ignore[attr-defined]
        return function
    # Reference counting costs more than the work itself in the smaller kernels. So does passing
    # tuples of arrays, unless the call is inlined.
    defaults: dict[str, Any] = {
        "_nrt": False,
        "no_cfunc_wrapper": True,
        "no_cpython_wrapper": True,
        "forceinline": True,
    }
    return numba.njit(function, error_model="numpy", **defaults | options)


def entry_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, always with the same argument types.

    Looking the types up once saves over a microsecond per tuple of arrays in each call.
    """
    if _AS_PYTHON:
        return np.errstate(all="ignore")(lambda *arguments: function(*map(_with_attributes, arguments)))
    # Numba's cache misses edits to a callee in another file, so the cache's name covers all kernels.
    function.__qualname__ += f"_{_kernel_checksum():x}"
    function.__qualname__ += "_checked" if numba.config.BOUNDSCHECK else ""  # type: ignore[attr-defined]
    dispatcher = kernel(function, no_cpython_wrapper=False, forceinline=False)
    with suppress(RuntimeError):  # No writable cache folder: compile in each process.
        dispatcher.enable_caching()
    compiled = None

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            compiled = dispatcher.compile(tuple(map(numba.typeof, arguments)))
        return compiled(*arguments)

    return call


class _Record(np.void):  # type: ignore[misc]
    """A row of a structured array whose fields are attributes, as they are in a kernel."""

    def __getattribute__(self, name: str) -> Any:
        is_field = name in super().__getattribute__("dtype").names
        return self[name] if is_field else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def _with_attributes(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_with_attributes, value))
    is_structured = isinstance(value, np.ndarray) and value.dtype.names
    return value.view((_Record, value.dtype)) if is_structured else value


@intrinsic
def _byte_pointer(_typing_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.uint8)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.intp), generate


@intrinsic
def _pointer_to(_typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])

    return types.CPointer(array.dtype)(array, types.intp), generate


@intrinsic
def _copy_bytes(_typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        size, done = arguments[2], builder.append_basic_block()
        switch = builder.switch(size, other := builder.append_basic_block())
        for usual in (*_USUAL_SIZES, None):
            builder.position_at_end(other if usual is None else builder.append_basic_block())
            if usual is not None:
                switch.add_case(size.type(usual), builder.block)
            cgutils.raw_memcpy(builder, to, start, size if usual is None else size.type(usual), 1)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def _prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        options = map(cgutils.int32_t, (1, 3, 1))  # For writing, into the nearest cache, as data.
        values = builder.bitcast(address, cgutils.voidptr_t), *options
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in values])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind), values)

    return types.void(array, types.intp), generate


# For use inside kernels.
prefetch: Any = _prefetch  # (array, index): a hint, so the index may lie outside.
byte_pointer: Any = _byte_pointer  # (address): can be indexed.
pointer_to: Any = _pointer_to  # (array, index): can be indexed.
copy_bytes: Any = _copy_bytes  # (target address, source address, count).
if _AS_PYTHON:
    prefetch = lambda array, index: None  # noqa: E731
    byte_pointer = lambda address: ctypes.cast(int(address), ctypes.POINTER(ctypes.c_uint8))  # noqa: E731
    pointer_to = lambda array, index: array.reshape(-1)[index:]  # noqa: E731
    copy_bytes = lambda *arguments: ctypes.memmove(*map(int, arguments))  # noqa: E731
