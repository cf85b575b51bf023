"""The quickest way to repeat one of PyTorch's operations into the same result.

Kernels are chosen by shapes and the processor's features and never by timing, so that a seeded run repeats.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.overrides import TorchFunctionMode

from sb3_mrm.dqn.fast import loops
from sb3_mrm.dqn.fast.small_products import TILE_COLUMNS, TILE_ROWS, bind_product

Kernel = Callable[[], object]

_aten = th.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)
# In multiplications for each thread. A call of oneDNN costs as much as a million of them.
_ONEDNN_FROM = 2**21
_NUMPY_UP_TO = 200_000  # beyond this its BLAS starts threads of its own
_CACHED_ENTRIES = 2**19  # the largest right matrix on which our own product is quicker than oneDNN's
_SMALL_ROW = 2**14  # entries in one observation's part of a tensor
_SMALL_PATCH = 128
_TINY = 2**12  # entries up to which NumPy's cheaper call outweighs PyTorch's quicker loop
_UFUNCS: dict[Any, np.ufunc] = {
    _aten.add.Tensor: np.add,
    _aten.sub.Tensor: np.subtract,
    _aten.mul.Tensor: np.multiply,
    _aten.mul.Scalar: np.multiply,
    _aten.div.Scalar: np.divide,
    _aten.copysign.Tensor: np.copysign,
    _aten.abs.default: np.abs,
    _aten.sqrt.default: np.sqrt,
}


class Call(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def bind_kernels(calls: list[Call], with_numba: bool) -> list[Kernel]:
    """Return functions that make the calls again, and overwrite their results."""
    kernels: list[Kernel] = []
    for before, call in zip([None, *calls], calls, strict=False):
        if with_numba and before and (both := _scaled_pixels(before, call)):
            kernels[-1] = both
        else:
            kernels.append(_special_kernel(call, with_numba) or _stock_kernel(call))
    return kernels


def _stock_kernel(call: Call) -> Kernel:
    operation, args, kwargs, result = call
    if operation in _COPIES:
        return partial(result.copy_, args[0])
    if operation is _aten.relu.default:
        return partial(th.clamp_min, args[0], 0, out=result)
    if operation is _aten.randn.default:
        return result.normal_
    if operation._schema.is_mutable:
        return partial(operation._op, *args, **kwargs)
    if variant := _out_variant(operation):
        return partial(variant._op, *args, **kwargs, **{variant._schema.arguments[-1].name: result})
    return partial(_copy_results, partial(operation._op, *args, **kwargs), result)


def _special_kernel(call: Call, with_numba: bool) -> Kernel | None:
    operation, args, kwargs, result = call
    if operation in _COPIES:
        return _copy(result, args[0]) if with_numba else None
    if not isinstance(result, th.Tensor) or result.dtype is not th.float32:
        return None
    if kernel := _tiny_kernel(call):
        return kernel
    if operation in (_aten.mm.default, _aten.addmm.default) and not kwargs and mkl_is_slow():
        return _product(result, args[-2], args[-1], args[0] if len(args) == 3 else None, with_numba)
    if operation is _aten.convolution.default and with_numba and mkl_is_slow():
        return _convolution(result, *args)
    if operation is _aten.sum.dim_IntList and with_numba and args[1] == [0] and _is_small_matrix(args[0]):
        return partial(np.dot, np.ones(len(args[0]), np.float32), args[0].numpy(), result.numpy().ravel())
    if operation is _aten.new_zeros.default:
        return partial(result.numpy().fill, 0)
    is_masking = operation is _aten.threshold_backward.default and result.is_set_to(args[0])
    if with_numba and is_masking and _lie_alike(result, args[1]) and args[1].dtype is th.float32:
        return partial(loops.zero_up_to, loops.memory_of(result), loops.memory_of(args[1]), float(args[2]))
    return None


def _tiny_kernel(call: Call) -> Kernel | None:
    """NumPy's kernels, for float32 tensors so small that calling one of PyTorch's is most of its cost."""
    operation, args, kwargs, result = call
    if operation not in (*_UFUNCS, _aten.relu.default, _aten.mean.dim, _aten.addmm.default):
        return None  # a view in NumPy would keep PyTorch's kernel from resizing its result
    has_floats = all(each.dtype is th.float32 for each in args if th.is_tensor(each))
    if kwargs or result.numel() > _TINY or not has_floats:
        return None
    arrays, out = [each.numpy() if th.is_tensor(each) else each for each in args], result.numpy()
    if operation in _UFUNCS:
        return partial(_UFUNCS[operation], *arrays, out)
    if operation is _aten.relu.default:
        return partial(np.maximum, *arrays, np.zeros((), np.float32), out=out)
    if operation is _aten.mean.dim and len(args[1] or ()) == 1 and 1 < args[0].numel() <= _TINY:
        values, (axis,) = arrays[:2]
        add_up = partial(np.add.reduce, values, axis, keepdims=out.ndim == values.ndim)
        return lambda: np.divide(add_up(), values.shape[axis], out)
    if operation is _aten.addmm.default and len(out) == 1 and args[2].numel() <= _NUMPY_UP_TO:
        bias, row, weights = arrays
        return lambda: np.add(row.dot(weights), bias, out)
    return None


def _scaled_pixels(first: Call, second: Call) -> Kernel | None:
    """Bytes turned into float32 and divided by a number in place, as SB3 prepares images, in one pass."""
    if (first.operation, second.operation) != (_aten._to_copy.default, _aten.div.Tensor):
        return None
    pixels, (floats, divisor), result = first.args[0], second.args, second.result
    is_in_place = th.is_tensor(floats) and floats.is_set_to(first.result) and result.is_set_to(floats)
    has_types = (pixels.dtype, result.dtype) == (th.uint8, th.float32) and isinstance(divisor, float)
    if is_in_place and has_types and _lie_alike(result, pixels):
        return partial(loops.divide_bytes, loops.memory_of(result), loops.memory_of(pixels), divisor)
    return None


@cache
def mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, which alone have SSE4a."""
    features = th.cpu.get_capabilities()
    has_libraries = th.backends.mkl.is_available() and th.backends.mkldnn.is_available()
    return has_libraries and bool(features.get("sse4a") and features.get("avx512_f"))


class ConvolutionsAsProducts(TorchFunctionMode):
    """Computes a small first convolution as a dense layer on each patch, which saves oneDNN's set-up."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is th.conv2d and args[4:] == ((0, 0), (1, 1), 1) and not th.is_autocast_enabled("cpu"):
            grids, weight, bias, stride = args[:4]
            is_small = (
                grids.ndim == 4 and grids[0].numel() <= _SMALL_ROW and weight[0].numel() <= _SMALL_PATCH
            )
            if is_small and not grids.requires_grad:
                patches = _patches(grids, weight, stride).contiguous().flatten(3)
                return th.nn.functional.linear(patches, weight.flatten(1), bias).movedim(3, 1).contiguous()
        return function(*args, **kwargs or {})


def _product(
    result: th.Tensor, left: th.Tensor, right: th.Tensor, bias: th.Tensor | None, with_numba: bool
) -> Kernel | None:
    """``left @ right + bias``, if a kernel other than MKL's is quicker for these sizes."""
    is_dense = all(each.is_contiguous() or each.T.is_contiguous() for each in (left, right))
    is_per_column = bias is None or (bias.shape == right.shape[1:] and bias.is_contiguous())
    if not (is_dense and is_per_column and result.is_contiguous()):
        return None
    multiplications = len(left) * right.numel()
    with_numba = with_numba and len(right) * TILE_COLUMNS <= _CACHED_ENTRIES  # a panel must fit too
    if len(left) >= TILE_ROWS:
        if with_numba and right.numel() <= _CACHED_ENTRIES:
            return bind_product(result, left, right, bias)
        if with_numba and len(left) >= TILE_COLUMNS and left.numel() <= _CACHED_ENTRIES and bias is not None:
            return _transposed_product(result, left, right, bias)
        if multiplications >= _ONEDNN_FROM * th.get_num_threads() and th.backends.mkldnn.enabled:
            linear = partial(th.ops.mkldnn._linear_pointwise.default._op, left, right.T, bias, "none", [], "")
            return partial(_copy_results, linear, result)
    if multiplications <= _NUMPY_UP_TO and bias is None:
        return partial(np.matmul, left.numpy(), right.numpy(), result.numpy())
    return None


def _transposed_product(result: th.Tensor, left: th.Tensor, right: th.Tensor, bias: th.Tensor) -> Kernel:
    """A dense layer with many weights, which are then read once and not copied into panels."""
    transposed = th.empty_like(result.T, memory_format=th.contiguous_format)
    multiply = bind_product(transposed, right.T, left.T, None)

    def kernel() -> None:
        multiply()
        th.add(transposed.T, bias, out=result)

    return kernel


def _convolution(
    result: th.Tensor, images: th.Tensor, weight: th.Tensor, bias: th.Tensor | None, *options: Any
) -> Kernel | None:
    """A convolution without padding, as a product that reads the patches where they lie."""
    stride, padding, dilation, is_transposed, _, groups = options
    is_plain = (padding, dilation, is_transposed, groups) == ([0, 0], [1, 1], False, 1) and len(stride) == 2
    if not (is_plain and weight.is_contiguous() and (bias is None or bias.is_contiguous())):
        return None
    rows = result.movedim(1, 3)
    if not (rows.is_contiguous() and rows[..., 0].numel() >= TILE_ROWS and len(weight) % TILE_COLUMNS == 0):
        return None
    return bind_product(rows, _patches(images, weight, stride), weight.flatten(1).T, bias)


def _patches(images: th.Tensor, weight: th.Tensor, stride: Sequence[int]) -> th.Tensor:
    """A view with the axes image, row and column of the result, and then those of one filter."""
    return images.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1]).movedim(1, 3)


def _copy(result: th.Tensor, source: th.Tensor) -> Kernel | None:
    """A copy into another layout, if it is of a small tensor or of stacks of four frames."""
    if source.dtype is not result.dtype or source.ndim < 3 or source.stride() == result.stride():
        return None
    if result.dtype is th.float32 and result.is_contiguous() and 0 < source[0].numel() <= 2 * _SMALL_ROW:
        rows, offsets = result.flatten(1).numpy(), loops.offsets_of(source, slice(1, None)).astype(np.uint32)
        return partial(loops.gather_rows, rows, loops.memory_of(source), source.stride(0), offsets)
    is_stack = result.dtype is th.uint8 and source.ndim == 4 and source.shape[1] == 4
    if is_stack and source.is_contiguous() and result.is_contiguous(memory_format=th.channels_last):
        return partial(
            loops.interleave_four, result.movedim(1, 3).flatten(1).numpy(), source.flatten(2).numpy()
        )
    return None


def _is_small_matrix(tensor: th.Tensor) -> bool:
    return (
        tensor.ndim == 2
        and tensor.dtype is th.float32
        and tensor.is_contiguous()
        and tensor.numel() <= _NUMPY_UP_TO
    )


def _lie_alike(first: th.Tensor, second: th.Tensor) -> bool:
    return (first.shape, first.stride()) == (second.shape, second.stride())


@cache
def _out_variant(operation: Any) -> Any:
    """The overload that takes the same arguments, and then one tensor to write to."""
    wanted = _signature(operation._schema.arguments)
    for name in operation.overloadpacket.overloads():
        variant = getattr(operation.overloadpacket, name)
        arguments = variant._schema.arguments
        if _signature(arguments[:-1]) == wanted and arguments and arguments[-1].is_out:
            return variant
    return None


def _signature(arguments: Sequence[Any]) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in arguments]


def _copy_results(kernel: Callable[[], Any], results: Any) -> None:
    if isinstance(results, th.Tensor):
        results.copy_(kernel())
        return
    for result, value in zip(results, kernel(), strict=True):
        if result is not None:
            result.copy_(value)
