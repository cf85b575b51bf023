"""One gradient step, compiled or replayed as a recording where it can be, with Adam in one kernel.

PyTorch's Python wrappers cost more than the arithmetic of a small network, so this file calls the
autograd engine directly.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th

from sb3_mrm.dqn.fast.adam import FusedAdam
from sb3_mrm.dqn.fast.graphs import Graphs
from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.fast.networks import QFunction
from sb3_mrm.dqn.losses import check_loss

if TYPE_CHECKING:
    from sb3_mrm.dqn import DQN

LossFunction = Callable[..., tuple[th.Tensor, th.Tensor | None]]
Gradients = Sequence[th.Tensor | None]
# The loss, the TD errors if any are wanted, and the clipped gradients.
Result = tuple[th.Tensor, th.Tensor | None, Gradients]

_ONE = th.ones(())
_PRIVATE_NAMES = attrgetter(
    *("_fused_adam_", "_fused_adamw_", "_foreach_add_", "_foreach_mul"),
    *("_C._nn.flatten_dense_tensors", "autograd.graph._engine_run_backward"),
)
_OPTIMIZERS = import_module("torch.optim.optimizer")  # torch.optim hides it


def steps_only_the_network(guard: Guard, model: "DQN") -> bool:
    """Tell whether a gradient step concerns the Q-network's parameters alone, and no hook sees it."""
    _PRIVATE_NAMES(th)  # an AttributeError means the plain path
    policy = guard.attribute(model, "policy")
    networks = {guard.attribute(model, name) for name in ("q_net", "q_net_target", *model._acting_networks)}
    optimizer, parameters = guard.attribute(policy, "optimizer"), list(model.q_net.parameters())
    groups = guard.members(guard.item(vars(optimizer), "param_groups"))
    optimized = [each for group in groups for each in guard.members(guard.item(group, "params"))]
    return (
        # The plain path clears the gradients of the optimizer's parameters, and clips all the policy's.
        sorted(map(id, optimized)) == sorted(map(id, parameters))
        and set(guard.members(policy._modules)) == networks
        and not guard.members(policy._parameters)
        and guard.has_no_hooks([optimizer], "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
        and guard.has_no_hooks([_OPTIMIZERS], "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
        and guard.has_no_hooks(parameters, "_backward_hooks", "_post_accumulate_grad_hooks")
        and guard.is_stock(optimizer, "zero_grad")
    )


class Updater:
    """Takes gradient steps on a loss function, which maps a batch to the loss and the TD errors."""

    def __init__(self, guard: Guard, model: "DQN", network: QFunction, loss_function: LossFunction) -> None:
        self._network, self._loss_function = network, loss_function
        self._optimizer = optimizer = model.policy.optimizer
        self.is_compiled = guard.attribute(model, "compile")
        self._differentiate = _compile(_differentiate, model.device) if self.is_compiled else _differentiate
        self._graphs, self._adam = Graphs(), FusedAdam(optimizer)
        self._flattened: tuple[Gradients, list[np.ndarray]] = (), []
        self._recorded: Gradients = ()
        self._prepared: Gradients | None = None
        # A PyTorch scheduler replaces `step`, to count the calls.
        is_adam = type(optimizer) in (th.optim.Adam, th.optim.AdamW) and len(optimizer.param_groups) == 1
        self.is_fused = is_adam and guard.is_stock(optimizer, "step")

    def step(
        self, batch: tuple[Any, ...], max_norm: float, fixed_loss: Hashable = None, is_next: bool = False
    ) -> tuple[th.Tensor | float, th.Tensor | None]:
        """Update the parameters, except frozen and unused ones, and return the loss and the TD errors.

        :param fixed_loss: names the loss function's settings, if it always launches the same kernels. The
            next step may then overwrite the TD errors, and :meth:`finish` must follow the last one.
        :param is_next: promises that none of a user's code has run since the previous step
        """
        network = self._network
        trainable = [each for each in network.parameters if each.requires_grad]
        if not (fixed_loss and network.is_recordable) or self.is_compiled:
            is_closed = bool(fixed_loss) and network.is_perceptron
            loss, td_errors, gradients = self._gradients(batch, trainable, max_norm, is_closed)
        elif network.parameters[0].is_cpu:
            recordable = partial(self._unclipped_gradients, trainable)
            loss, td_errors, gradients = self._graphs.call(recordable, batch, network.parameters, fixed_loss)
            self._recorded = gradients
            if max_norm < math.inf:
                gradients = _clipped(gradients, self._squared_norm(gradients), max_norm)
        else:
            recordable, settings = partial(self._gradients_for_cuda, max_norm), (fixed_loss, max_norm)
            loss, td_errors, gradients = self._graphs.call(recordable, batch, network.parameters, settings)
        # On a CPU this is before the weights are spoilt. A GPU is asked once, after its run of steps.
        checked = check_loss(loss.item()) if loss.is_cpu else loss
        if not (is_next and gradients is self._prepared is self._recorded):
            self._prepared = gradients if self._hand_over(trainable, gradients) else None
        if self._prepared is None:
            self._optimizer.step()
        else:
            self._adam.step(partial(self._flat, gradients))
        return checked, td_errors

    def _hand_over(self, trainable: list[th.Tensor], gradients: Gradients) -> bool:
        """Give the parameters their gradients, and tell whether the fused Adam is ready to step them."""
        for parameter in self._network.parameters if len(trainable) < len(self._network.parameters) else ():
            parameter.grad = None  # a layer may have been frozen since the last step
        used = []
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.contiguous()
            if gradient is not None:
                used.append(parameter)
        return self.is_fused and self._adam.prepare(used)

    def finish(self) -> None:
        """Leave the parameters with gradients that no later step overwrites, since a user may keep them."""
        recorded, self._recorded = set(map(id, self._recorded)), ()
        for parameter in self._network.parameters if recorded else ():
            if (gradient := parameter.grad) is not None and id(gradient) in recorded:
                parameter.grad = gradient.clone()

    def _gradients(
        self, batch: tuple[Any, ...], trainable: list[th.Tensor], max_norm: float, is_closed: bool = True
    ) -> Result:
        loss, td_errors, gradients, squared_norm = self._differentiate(
            self._loss_function, batch, trainable, max_norm < math.inf, is_closed
        )
        if squared_norm is not None:
            gradients = _clipped(gradients, squared_norm.item() if loss.is_cpu else squared_norm, max_norm)
        return loss, td_errors, gradients

    def _unclipped_gradients(self, trainable: list[th.Tensor], *batch: Any) -> Result:
        loss, td_errors, gradients = self._gradients(batch, trainable, math.inf)
        return loss, td_errors, [None if each is None else each.contiguous() for each in gradients]

    def _gradients_for_cuda(self, max_norm: float, *batch: th.Tensor | None) -> Result:
        # A Q-value that the user still holds ties the parameters to a stream that is not being recorded.
        with self._network.fresh_parameters() as parameters:
            return self._gradients(batch, [each for each in parameters if each.requires_grad], max_norm)

    def _squared_norm(self, gradients: Gradients) -> float:
        if th.get_num_threads() == 1:  # otherwise NumPy's threads could get in the way of PyTorch's
            return sum([float(each.dot(each)) for each in self._flat(gradients)])
        return sum(float(each.ravel().dot(each.ravel())) for each in gradients if each is not None)

    def _flat(self, gradients: Gradients) -> list[np.ndarray]:
        if gradients is not self._flattened[0]:  # a recording returns the same ones every time
            self._flattened = (
                gradients,
                [each.contiguous().numpy().ravel() for each in gradients if each is not None],
            )
        return self._flattened[1]


def _clipped(gradients: Gradients, squared_norm: th.Tensor | float, max_norm: float) -> Gradients:
    scale: Any
    if isinstance(squared_norm, th.Tensor):  # reading the norm would wait for the device
        scale = (max_norm / (squared_norm.sqrt() + 1e-6)).clamp_(max=1.0)
    elif not (scale := max_norm / (math.sqrt(squared_norm) + 1e-6)) < 1:
        return gradients
    # Not in place: autograd may hand two parameters the same tensor.
    scaled = iter(th._foreach_mul([each for each in gradients if each is not None], scale))
    return [None if each is None else next(scaled) for each in gradients]


def _compile(function: Callable[..., Any], device: th.device) -> Callable[..., Any]:
    options = {"triton.cudagraphs": device.type == "cuda", "size_asserts": False, "alignment_asserts": False}
    # Isolated, or the ninth differently shaped model in a process would silently run uncompiled.
    compiled = th.compile(function, dynamic=False, options=options, isolate_recompiles=True)  # type: ignore[call-overload]
    return th._dynamo.config.patch(trace_autograd_ops=True, allow_rnn=True)(compiled)


def _differentiate(
    loss_function: LossFunction,
    batch: tuple[Any, ...],
    parameters: list[th.Tensor],
    with_norm: bool,
    is_closed: bool,
) -> tuple[th.Tensor, th.Tensor | None, Gradients, th.Tensor | None]:
    """``is_closed`` promises that the loss reaches no other parameters, which would expect gradients too."""
    loss, td_errors = loss_function(*batch)
    gradients: Gradients
    squared_norm = None
    if th.compiler.is_compiling():
        gradients = th.autograd.grad(loss, parameters, allow_unused=True)
        if with_norm:
            squared_norm = th.stack([each.square().sum() for each in gradients if each is not None]).sum()
        return loss.detach(), td_errors, gradients, squared_norm
    if is_closed:
        one = _ONE if loss.is_cpu else th.ones_like(loss)
        gradients = th.autograd.graph._engine_run_backward(
            (loss,), (one,), False, False, tuple(parameters), True, accumulate_grad=False
        )
    else:
        for each in parameters:
            each.grad = None
        loss.backward()
        gradients = [each.grad for each in parameters]
    if with_norm:
        flat = th._C._nn.flatten_dense_tensors([each for each in gradients if each is not None])
        squared_norm = flat.dot(flat)
    return loss.detach(), td_errors, gradients, squared_norm
