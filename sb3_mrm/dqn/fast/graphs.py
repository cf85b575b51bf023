"""Records a function's kernels once and replays them, since launching them costs more than running them."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch as th

from sb3_mrm.dqn.fast import cpu_graphs, cuda_graphs
from sb3_mrm.dqn.fast.guard import placement
from sb3_mrm.dqn.observations import map_observations

_MOST_RECORDINGS = 8  # each holds memory, so further shapes are computed as usual
_REQUIRES_GRAD = attrgetter("requires_grad")


class _Recording(NamedTuple):
    replay: Callable[[], object] | None  # None if the function turned out not to be recordable
    outputs: Any
    inputs: list[th.Tensor]
    weights: list[th.Tensor]  # held, so that nothing else can take their addresses


class Graphs:
    """Records a function once for each shape of its arguments."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        weights: Sequence[th.Tensor],
        settings: Hashable = None,
    ) -> Any:
        """Return ``function(*arguments)`` in tensors that the next call overwrites.

        :param function: has no side effects, and launches the same kernels whatever the tensors hold
        :param arguments: tensors, dicts of them or None
        :param weights: the other tensors that it reads
        :param settings: all else that decides what it does
        """
        device = "cpu" if weights[0].is_cpu else "cuda"
        if th.is_inference_mode_enabled() or th.is_autocast_enabled(device) or th.is_anomaly_enabled():
            return function(*arguments)  # a recording would keep the mode, or miss it
        tensors, layout = _flatten(arguments)
        key = (settings, th.get_num_threads(), *layout, *placement(weights), *map(_REQUIRES_GRAD, weights))
        recording = self._recordings.get(key)
        if recording is None and len(self._recordings) < _MOST_RECORDINGS:
            recording = self._recordings[key] = _record(function, arguments, weights)
        if recording is None or recording.replay is None:
            return function(*arguments)
        for recorded, tensor in zip(recording.inputs, tensors, strict=True):
            recorded.copy_(tensor)
        recording.replay()
        return recording.outputs

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()  # a copy has other weights


def _flatten(arguments: Sequence[Any]) -> tuple[list[th.Tensor], list[Hashable]]:
    """Return the tensors among the arguments, and all about the arguments but the tensors' values."""
    tensors, layout = list[th.Tensor](), list[Hashable]()
    for argument in arguments:
        if argument is None:
            layout.append(None)
        elif isinstance(argument, dict):
            tensors += argument.values()
            layout += [(key, part.shape, part.dtype) for key, part in argument.items()]
        else:
            tensors.append(argument)
            layout += argument.shape, argument.dtype
    return tensors, layout


def _record(
    function: Callable[..., Any], arguments: Sequence[Any], weights: Sequence[th.Tensor]
) -> _Recording:
    inputs = [None if each is None else map_observations(_copy, each) for each in arguments]
    device = weights[0].device
    if device.type == "cuda":
        replay, outputs = cuda_graphs.record(lambda: function(*inputs), device)
    else:
        try:
            replay, outputs = cpu_graphs.record(lambda: function(*inputs), weights)
        except (AttributeError, RuntimeError):  # a private name has gone, or a `view` needs another layout
            replay, outputs = None, None
    return _Recording(replay, outputs, _flatten(inputs)[0], [each.detach() for each in weights])


def _copy(tensor: th.Tensor) -> th.Tensor:
    return tensor.detach().clone()
