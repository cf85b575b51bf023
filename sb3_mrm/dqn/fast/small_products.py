"""A float32 matrix product for AVX-512 and one thread.

At a Q-network's sizes oneDNN spends a third of each call on setting itself up, and MKL and OpenBLAS leave
AVX-512 unused on AMD's processors. This is the textbook scheme: copy a panel of the right matrix to
where the cache holds it, then sum each tile of the result in registers. Numba has no vector types, so the
innermost steps are built from LLVM's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sb3_mrm.dqn.fast.loops import memory_of, offsets_of
from sb3_mrm.jit import entry_kernel, kernel, pointer_to

TILE_ROWS, TILE_COLUMNS = 8, 32  # 16 of the 32 registers
_BLOCK = 8  # the side of a square that is transposed in registers
_intrinsic: Any = intrinsic  # its type hints count the context among the caller's arguments


def bind_product(
    result: th.Tensor, left: th.Tensor, right: th.Tensor, bias: th.Tensor | None
) -> Callable[[], None]:
    """Return a function that sets ``result``, whose columns lie side by side, to ``left @ right + bias``.

    All are float32, and the bias is contiguous. ``left`` is any view, such as a convolution's patches: its
    first axes are the result's rows, of which there are at least ``TILE_ROWS``, and the others its columns.
    """
    row_axes = result.ndim - 1
    offsets = offsets_of(left, slice(row_axes)), offsets_of(left, slice(row_axes, None))
    panel = right.new_zeros(len(right) + 1 + TILE_ROWS, TILE_COLUMNS)
    tensors = result, left, right, right.new_zeros(right.shape[1]) if bias is None else bias, panel
    return partial(_multiply, *map(memory_of, tensors), *offsets, right.shape[1], right.stride())


@entry_kernel
def _multiply(
    result: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    bias: np.ndarray,
    panel: np.ndarray,
    left_rows: np.ndarray,
    left_columns: np.ndarray,
    columns: int,
    right_strides: tuple[int, int],
) -> None:
    rows, depth = len(left_rows), len(left_columns)
    edge = (depth + 1) * TILE_COLUMNS  # after the panel and its bias, room for one tile
    for column in range(0, columns, TILE_COLUMNS):
        width = min(columns - column, TILE_COLUMNS)
        _fill_panel(panel, right[column * right_strides[1] :], right_strides, depth, width)
        for offset in range(width):
            panel[depth * TILE_COLUMNS + offset] = bias[column + offset]
        for start in range(0, rows, TILE_ROWS):
            row = min(start, rows - TILE_ROWS)  # the last tile may overlap the one before
            corner = row * columns + column
            target, stride = pointer_to(result, corner), columns
            if width < TILE_COLUMNS:
                target, stride = pointer_to(panel, edge), TILE_COLUMNS
            factors = pointer_to(left, 0), pointer_to(left_rows, row), pointer_to(left_columns, 0)
            _sum_tile(target, stride, factors, pointer_to(panel, 0), depth)
            if width < TILE_COLUMNS:
                _copy(result[corner:], columns, panel[edge:], (TILE_COLUMNS, 1), TILE_ROWS, width)


@kernel
def _fill_panel(
    panel: np.ndarray, source: np.ndarray, strides: tuple[int, int], depth: int, width: int
) -> None:
    down, across = strides
    done = depth - depth % _BLOCK if down == 1 and width % _BLOCK == 0 else 0
    for column in range(0, width, _BLOCK):
        for row in range(0, done, _BLOCK):
            corner = pointer_to(panel, row * TILE_COLUMNS + column)
            _transpose_block(corner, pointer_to(source, row + column * across), across)
    _copy(panel[done * TILE_COLUMNS :], TILE_COLUMNS, source[done * down :], strides, depth - done, width)


@kernel
def _copy(
    target: np.ndarray, stride: int, source: np.ndarray, strides: tuple[int, int], rows: int, width: int
) -> None:
    down, across = strides
    for row in range(rows):
        to, start = pointer_to(target, row * stride), pointer_to(source, row * down)
        done = width - width % _BLOCK if across == 1 else 0
        for column in range(0, done, _BLOCK):
            _copy_block_row(
                pointer_to(target, row * stride + column), pointer_to(source, row * down + column)
            )
        for column in range(done, width):
            to[column] = start[column * across]


@_intrinsic
def _sum_tile(_context: Any, target: Any, stride: Any, factors: Any, panel: Any, depth: Any) -> Any:
    """Write the bias plus the product of some rows of the left matrix with the panel."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, stride, factors, panel, depth = arguments
        left, rows, columns = cgutils.unpack_tuple(builder, factors)

        def offset(table: Any, index: Any) -> list[Any]:
            return [builder.load(builder.gep(table, [index]))]

        starts = [builder.gep(left, offset(rows, depth.type(row))) for row in range(TILE_ROWS)]
        bias = _load(builder, _step(builder, panel, depth, TILE_COLUMNS), TILE_COLUMNS)
        sums = [cgutils.alloca_once_value(builder, bias) for _ in starts]
        with cgutils.for_range(builder, depth) as loop:
            terms = _load(builder, _step(builder, panel, loop.index, TILE_COLUMNS), TILE_COLUMNS)
            column = offset(columns, loop.index)
            for start, total in zip(starts, sums, strict=True):
                factor = _pick(builder, [_load(builder, builder.gep(start, column), 1)], [0] * TILE_COLUMNS)
                product = builder.fmul(factor, terms, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, total in enumerate(sums):
            _store(builder, _step(builder, target, stride, row), builder.load(total))

    return types.void(target, types.intp, factors, panel, types.intp), generate


@_intrinsic
def _transpose_block(_context: Any, target: Any, source: Any, stride: Any) -> Any:
    """Write a square of a matrix that lies column by column into the panel."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source, stride = arguments
        lines = [_load(builder, _step(builder, source, stride, index), _BLOCK) for index in range(_BLOCK)]
        half = _BLOCK // 2
        for _ in range(half.bit_length()):  # three perfect shuffles transpose 8 lines
            lines = [
                _pick(builder, pair, [start + lane // 2 + lane % 2 * _BLOCK for lane in range(_BLOCK)])
                for pair in zip(lines[:half], lines[half:], strict=True)
                for start in (0, half)
            ]
        for index, line in enumerate(lines):
            _store(builder, _step(builder, target, stride.type(index), TILE_COLUMNS), line)

    return types.void(target, source, types.intp), generate


@_intrinsic
def _copy_block_row(_context: Any, target: Any, source: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _store(builder, arguments[0], _load(builder, arguments[1], _BLOCK))

    return types.void(target, source), generate


def _step(builder: Any, pointer: Any, count: Any, size: int) -> Any:
    return builder.gep(pointer, [builder.mul(count, count.type(size))])


def _load(builder: Any, pointer: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(ir.FloatType(), lanes).as_pointer()), align=4)


def _store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def _pick(builder: Any, vectors: Sequence[Any], lanes: list[int]) -> Any:
    """Return these lanes of one vector, or of two laid end to end."""
    return builder.shuffle_vector(vectors[0], vectors[-1], ir.VectorType(ir.IntType(32), len(lanes))(lanes))
