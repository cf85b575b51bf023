"""Recording a function's GPU kernels, to replay them in one launch."""

import gc
from collections.abc import Callable
from typing import Any

import torch as th


def record(function: Callable[[], Any], device: th.device) -> tuple[Callable[[], None] | None, Any]:
    """Return a function that runs the same kernels on the same memory again, and where their result lies."""
    with th.cuda.device(device):
        graph, stream = th.cuda.CUDAGraph(), th.cuda.Stream()
        stream.wait_stream(th.cuda.current_stream())
        with th.cuda.stream(stream):
            # Libraries set themselves up on a stream's first call, which cannot be recorded.
            function()
        collects = gc.isenabled()
        gc.disable()  # freeing a dropped model's graphs would abort the recording
        try:
            with th.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = function()
        finally:
            if collects:
                gc.enable()
    return graph.replay, outputs
