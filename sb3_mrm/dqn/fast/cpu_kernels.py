"""The quickest way to repeat one of PyTorch's operations into the same result.

Kernels are chosen by shapes and the processor's features and never by timing, so that a seeded run repeats.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch as th

Kernel = Callable[[], object]

_aten = th.ops.aten
# In multiplications for each thread. A call of oneDNN costs as much as a million of them.
_ONEDNN_FROM = 2**21
_NUMPY_UP_TO = 200_000  # beyond this its BLAS starts threads of its own
_NARROW = 16


def bind_kernel(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Kernel:
    """Return a function that overwrites ``result`` with ``operation(*args, **kwargs)``."""
    is_product = operation in (_aten.mm.default, _aten.addmm.default) and not kwargs
    if is_product and _mkl_is_slow() and (kernel := _product(result, *args[-2:], *args[:-2])):
        return kernel
    if operation in (_aten.clone.default, _aten._to_copy.default):
        return partial(result.copy_, args[0])
    if operation is _aten.relu.default:
        return partial(th.clamp_min, args[0], 0, out=result)
    if operation._schema.is_mutable:
        return partial(operation._op, *args, **kwargs)
    if variant := _out_variant(operation):
        return partial(variant._op, *args, **kwargs, **{variant._schema.arguments[-1].name: result})
    return partial(_copy_results, partial(operation._op, *args, **kwargs), result)


@cache
def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, which alone have SSE4a."""
    features: Any = getattr(th.cpu, "get_capabilities", dict)()
    has_libraries = th.backends.mkl.is_available() and th.backends.mkldnn.is_available()
    return has_libraries and bool(features.get("sse4a") and features.get("avx512_f"))


def _product(
    result: th.Tensor, left: th.Tensor, right: th.Tensor, bias: th.Tensor | None = None
) -> Kernel | None:
    """``left @ right + bias`` by oneDNN if it is large, or by NumPy if it is small and narrow."""
    sides = (*left.shape, right.shape[1])
    multiplications = left.numel() * right.shape[1]
    is_dense = all(each.is_contiguous() or each.T.is_contiguous() for each in (left, right))
    if result.dtype is not th.float32 or not is_dense or (bias is not None and bias.shape != sides[2:]):
        return None
    if (
        multiplications >= _ONEDNN_FROM * th.get_num_threads()
        and min(sides) >= 8
        and th.backends.mkldnn.enabled
    ):
        linear = partial(th.ops.mkldnn._linear_pointwise.default._op, left, right.T, bias, "none", [], "")
        return partial(_copy_results, linear, result)
    if multiplications <= _NUMPY_UP_TO and min(sides) <= _NARROW and bias is None:
        return partial(np.matmul, left.numpy(), right.numpy(), result.numpy())
    return None


@cache
def _out_variant(operation: Any) -> Any:
    """The overload that takes the same arguments, and then one tensor to write to."""
    wanted = list(map(str, operation._schema.arguments))
    for name in operation.overloadpacket.overloads():
        variant = getattr(operation.overloadpacket, name)
        arguments = variant._schema.arguments
        if list(map(str, arguments[:-1])) == wanted and arguments and arguments[-1].is_out:
            return variant
    return None


def _copy_results(kernel: Callable[[], Any], results: Any) -> None:
    if isinstance(results, th.Tensor):
        results.copy_(kernel())
        return
    for result, value in zip(results, kernel(), strict=True):
        if result is not None:
            result.copy_(value)
