"""What a CUDA graph is to a GPU: the kernels that a function ran, to run again on the same memory.

The kernels of a backward pass are recorded as autograd launches them, so none is written here. A replay
pays for no modules, autograd or views, and may use another library's kernel for the same operation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_mrm.dqn.fast import loops
from sb3_mrm.dqn.fast.cpu_kernels import Call, ConvolutionsAsProducts, bind_kernels, mkl_is_slow

# After such an operation, what a function does next may differ from call to call.
_UNREPEATABLE = {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        # Aliases, since a later operation may change a tensor's shape in place.
        tensors = tree_map_only(th.Tensor, th.Tensor.detach, (args, kwargs or {}, result))
        self.calls.append(Call(operation, *tensors))
        return result


def record(
    function: Callable[[], Any], weights: Sequence[th.Tensor]
) -> tuple[Callable[[], None] | None, Any]:
    """Return a function that runs the same kernels on the same memory again, and where their result lies.

    Both are None if the function read a tensor's values. Only replays use up random numbers.
    """
    with_numba = loops.are_worthwhile(weights)
    rewriting = ConvolutionsAsProducts() if with_numba and mkl_is_slow() else nullcontext()
    with th.random.fork_rng(devices=[]), rewriting, _Recorder() as recorder:
        outputs = function()
    if any(_UNREPEATABLE.intersection(call.operation.tags) for call in recorder.calls):
        return None, None
    calls = _in_place([call for call in recorder.calls if not _is_view(call)], _storages(outputs))
    kernels = bind_kernels(list(calls), with_numba)

    @np.errstate(all="ignore")  # as PyTorch's kernels do, whatever the user has set for NumPy's
    def replay() -> None:
        for kernel in kernels:
            kernel()

    return replay, outputs


def _is_view(call: Call) -> bool:
    if call.operation._schema.is_mutable:
        return th.Tag.inplace_view in call.operation.tags
    return _storages(call.result) <= _storages(call.args)


def _in_place(calls: list[Call], kept: set[int]) -> Iterator[Call]:
    """Let each elementwise operation overwrite its first argument if that is spent, to spare the cache."""
    last_uses = {storage: index for index, call in enumerate(calls) for storage in _storages(call)}
    computed, moves = set[int](), dict[int, th.UntypedStorage]()
    move = partial(tree_map_only, th.Tensor, partial(_moved, moves))
    for index, call in enumerate(calls):
        operation, args, kwargs, result = call
        if operation._schema.is_mutable:
            yield move(call)
            continue
        if th.Tag.pointwise in operation.tags and th.is_tensor(result) and th.is_tensor(args[0]):
            first = _address(args[0])
            is_spent = first in computed and last_uses[first] == index
            is_free = is_spent and first not in _storages([args[1:], kwargs])
            if is_free and _layout(args[0]) == _layout(result) and kept.isdisjoint([first, _address(result)]):
                moves[_address(result)] = moves.get(first, args[0].untyped_storage())
        computed |= _storages(result)
        yield move(call)


def _layout(tensor: th.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _moved(moves: dict[int, th.UntypedStorage], tensor: th.Tensor) -> th.Tensor:
    """Return the same view of the memory that takes the place of the tensor's, if any does."""
    if (storage := moves.get(_address(tensor))) is None:
        return tensor
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _address(tensor: th.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storages(values: Any) -> set[int]:
    return {_address(each) for each in tree_leaves(values) if isinstance(each, th.Tensor)}
