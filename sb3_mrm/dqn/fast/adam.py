"""The step of a stock Adam or AdamW, without the Python wrappers that cost more than its arithmetic."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th

from sb3_mrm.dqn.fast import loops
from sb3_mrm.dqn.fast.guard import placement

_STATE = itemgetter("exp_avg", "exp_avg_sq", "step")


class FusedAdam:
    """Steps an optimizer with one group of parameters. The optimizer still holds all state."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._tensors: tuple[Any, ...] = ()  # the parameters, their two moments and their counts of steps
        self._viewed: tuple[object, ...] = ()
        self._counts: list[memoryview] = []  # through these, adding 1 takes a tenth of PyTorch's time
        self._arrays: list[list[np.ndarray]] = []  # each parameter and its moments, if our kernel suits them

    def prepare(self, parameters: list[th.Tensor]) -> bool:
        """Look up the state of the parameters to update, and tell whether a fused kernel can do that."""
        group = self._optimizer.param_groups[0]
        states = [self._optimizer.state[each] for each in parameters]  # empty before its own first step
        if group["amsgrad"] or not (states and all(states) and all(map(th.Tensor.is_contiguous, parameters))):
            return False
        if parameters[0].is_cuda:
            for state in states:  # the kernel reads the count on the device
                state["step"] = state["step"].to(parameters[0].device)
        elif not parameters[0].is_cpu:
            return False
        self._tensors = parameters, *zip(*map(_STATE, states), strict=True)
        if parameters[0].is_cpu:
            self._renew_views()
        return True

    def step(self, flat_gradients: Callable[[], Sequence[np.ndarray]]) -> None:
        """Update the prepared parameters from their gradients."""
        group, (parameters, means, variances, steps) = self._optimizer.param_groups[0], self._tensors
        (beta1, beta2), is_decoupled = group["betas"], group["decoupled_weight_decay"]
        if parameters[0].is_cuda:
            th._foreach_add_(list(steps), 1)
        else:
            for count in self._counts:
                count[0] += 1
            if self._arrays and not group["maximize"]:
                decays = (group["weight_decay"], 0) if is_decoupled else (0, group["weight_decay"])
                numbers = tuple(map(float, (group["lr"], beta1, beta2, group["eps"], *decays)))
                for arrays, gradient, count in zip(self._arrays, flat_gradients(), self._counts, strict=True):
                    loops.adam_step(*arrays, gradient, count[0], numbers)
                return
        kernel = th._fused_adamw_ if is_decoupled else th._fused_adam_
        gradients = [each.grad for each in parameters]
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        with th.no_grad():
            kernel(parameters, gradients, means, variances, [], steps, beta1=beta1, beta2=beta2, **settings)

    def _renew_views(self) -> None:
        """Make the arrays and counts again if their tensors have moved, or the threads have changed."""
        *updated, steps = self._tensors
        addresses = list(map(th.Tensor.data_ptr, chain(*updated[1:], steps)))
        viewed = placement(updated[0]), addresses, th.get_num_threads()
        if viewed == self._viewed:
            return
        self._viewed, self._counts = viewed, [each.numpy()[None].data for each in steps]
        rows = list(zip(*updated, strict=True))
        suits = (
            loops.are_worthwhile(updated[0])
            and all(each.dtype is th.float32 and each.is_contiguous() for each in chain(*updated))
            and all(each.shape == row[0].shape for row in rows for each in row)  # it checks no bounds
        )
        self._arrays = [list(map(loops.memory_of, row)) for row in rows] if suits else []
