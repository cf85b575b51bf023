"""What a CUDA graph is to a GPU: the kernels that a function ran, to run again on the same memory.

The kernels of a backward pass are recorded as autograd launches them, so none is written here. A replay
pays for no modules, autograd or views, and may use another library's kernel for the same operation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_mrm.dqn.fast.cpu_kernels import bind_kernel

# After such an operation, what a function does next may differ from call to call.
_UNREPEATABLE = {th.Tag.nondeterministic_seeded, th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}


class _Call(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        # Aliases, since a later operation may change a tensor's shape in place.
        tensors = tree_map_only(th.Tensor, th.Tensor.detach, (args, kwargs or {}, result))
        self.calls.append(_Call(operation, *tensors))
        return result


def record(function: Callable[[], Any]) -> tuple[Callable[[], None] | None, Any]:
    """Return a function that runs the same kernels on the same memory again, and where their result lies.

    Both are None if the function drew random numbers or read a tensor's values.
    """
    with _Recorder() as recorder:
        outputs = function()
    if any(_UNREPEATABLE.intersection(call.operation.tags) for call in recorder.calls):
        return None, None
    kernels = [bind_kernel(*call) for call in recorder.calls if not _is_view(call)]

    def replay() -> None:
        for kernel in kernels:
            kernel()

    return replay, outputs


def _is_view(call: _Call) -> bool:
    if call.operation._schema.is_mutable:
        return th.Tag.inplace_view in call.operation.tags
    return _storages(call.result) <= _storages(call.args)


def _storages(values: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, th.Tensor)}
