"""Replays a function's GPU kernels in one launch, since launching them costs more than running them."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch as th

_MOST_RECORDINGS = 8  # each holds memory, so further shapes are computed as usual


class _Recording(NamedTuple):
    graph: th.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any
    weights: list[th.Tensor]  # held, so that nothing else can take their addresses


class CudaGraphs:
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
        :param arguments: CUDA tensors or None
        :param weights: the other tensors that it reads
        :param settings: all else that decides what it does
        """
        if th.is_inference_mode_enabled() or th.is_autocast_enabled():  # a recording would keep the mode
            return function(*arguments)
        shapes = (None if each is None else (each.shape, each.dtype) for each in arguments)
        key = (settings, *shapes, *((each.data_ptr(), each.requires_grad) for each in weights))
        if (recording := self._recordings.get(key)) is None:
            if len(self._recordings) == _MOST_RECORDINGS:
                return function(*arguments)
            recording = self._recordings[key] = _record(function, arguments, weights)
        for recorded, argument in zip(recording.inputs, arguments, strict=True):
            if recorded is not None:
                recorded.copy_(argument)
        recording.graph.replay()
        return recording.outputs

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CudaGraphs, ()  # a copy has other weights


def _record(
    function: Callable[..., Any], arguments: Sequence[Any], weights: Sequence[th.Tensor]
) -> _Recording:
    inputs = [None if each is None else each.clone() for each in arguments]
    with th.cuda.device(weights[0].device):
        graph, stream = th.cuda.CUDAGraph(), th.cuda.Stream()
        stream.wait_stream(th.cuda.current_stream())
        with th.cuda.stream(stream):
            # Libraries set themselves up on a stream's first call, which cannot be recorded.
            function(*inputs)
        collects = gc.isenabled()
        gc.disable()  # freeing a dropped model's graphs would abort the recording
        try:
            with th.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = function(*inputs)
        finally:
            if collects:
                gc.enable()
    return _Recording(graph, inputs, outputs, [each.detach() for each in weights])
