"""One gradient step: loss, backward pass, clipping and the optimiser.

PyTorch's Python wrappers cost more than the arithmetic of a small network, so this file calls the
autograd engine and the fused Adam kernel directly. The optimiser object still holds all state.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch as th
from torch.autograd.graph import _engine_run_backward

from sb3_mrm.checks import NAN_ADVICE
from sb3_mrm.dqn.cuda_graphs import CudaGraphs
from sb3_mrm.dqn.networks import QFunction

LossFunction = Callable[..., tuple[th.Tensor, th.Tensor | None]]
Gradients = Sequence[th.Tensor | None]

_ONE = th.ones(())


class Updater:
    """Takes gradient steps on a loss function.

    :param loss_function: maps a batch to the loss and the TD errors, if any are wanted
    :param compile: whether to run the loss, the backward pass and the norm through ``torch.compile``
    :param device: where the network is
    """

    def __init__(self, loss_function: LossFunction, compile: bool, device: th.device) -> None:
        self._loss_function = loss_function
        self._differentiate = _compile(_differentiate, device) if compile else _differentiate
        self._graphs = CudaGraphs() if device.type == "cuda" and not compile else None

    def step(
        self,
        batch: tuple[Any, ...],
        network: QFunction,
        optimizer: th.optim.Optimizer,
        max_grad_norm: float,
        fixed_loss: Hashable = None,
    ) -> tuple[th.Tensor, th.Tensor | None]:
        """Update the parameters, except frozen and unused ones, and return the loss and the TD errors.

        :param fixed_loss: names the loss function's settings, if it always launches the same kernels
        """
        trainable = []
        for parameter in network.parameters:
            parameter.grad = None
            if parameter.requires_grad:
                trainable.append(parameter)
        if self._graphs and fixed_loss and not any(each._backward_hooks for each in trainable):
            recordable = partial(self._gradients_for_recording, network, max_grad_norm)
            settings = fixed_loss, max_grad_norm
            loss, td_errors, gradients = self._graphs.call(recordable, batch, network.parameters, settings)
        else:
            loss, td_errors, gradients = self._gradients(batch, trainable, max_grad_norm)
        if loss.is_cpu:  # before the weights are spoilt; a GPU is asked once, after its run of steps
            check_loss(loss.item())
        for parameter, gradient in zip(trainable, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient.contiguous()
        if not _step_fused_adam(optimizer):
            optimizer.step()
        return loss, td_errors

    def _gradients(self, batch: tuple[Any, ...], trainable: list[th.Tensor], max_norm: float) -> Any:
        loss, td_errors, gradients, squared_norm = self._differentiate(
            self._loss_function, batch, trainable, max_norm < math.inf
        )
        return (
            loss,
            td_errors,
            gradients if squared_norm is None else _clipped(gradients, squared_norm, max_norm),
        )

    def _gradients_for_recording(self, network: QFunction, max_norm: float, *batch: Any) -> Any:
        # A Q-value that the user still holds ties the parameters to a stream that is not being recorded.
        with network.fresh_parameters() as parameters:
            return self._gradients(batch, [each for each in parameters if each.requires_grad], max_norm)


def check_loss(loss: float) -> float:
    """Return the loss if it is finite."""
    if not math.isfinite(loss):
        raise ValueError(f"The loss is {loss}. {NAN_ADVICE}")
    return loss


def _clipped(gradients: Gradients, squared_norm: th.Tensor, max_norm: float) -> Gradients:
    scale: Any
    if not squared_norm.is_cpu:  # reading the norm would wait for the device
        scale = (max_norm / (squared_norm.sqrt() + 1e-6)).clamp_(max=1.0)
    elif not (scale := max_norm / (math.sqrt(squared_norm.item()) + 1e-6)) < 1:
        return gradients
    # Not in place: autograd may hand two parameters the same tensor.
    scaled = iter(th._foreach_mul([each for each in gradients if each is not None], scale))
    return [None if each is None else next(scaled) for each in gradients]


def _compile(function: Callable[..., Any], device: th.device) -> Callable[..., Any]:
    if th.__version__ < "2.13":
        raise ValueError(f"compile=True needs PyTorch 2.13, not {th.__version__}: upgrade or leave it out")
    options = {"triton.cudagraphs": device.type == "cuda", "size_asserts": False, "alignment_asserts": False}
    # Isolated, or the ninth differently shaped model in a process would silently run uncompiled.
    compiled = th.compile(function, dynamic=False, options=options, isolate_recompiles=True)  # type: ignore[call-overload]
    return th._dynamo.config.patch(trace_autograd_ops=True, allow_rnn=True)(compiled)


def _differentiate(
    loss_function: LossFunction, batch: tuple[Any, ...], parameters: list[th.Tensor], with_norm: bool
) -> tuple[th.Tensor, th.Tensor | None, Gradients, th.Tensor | None]:
    loss, td_errors = loss_function(*batch)
    squared_norm = None
    if th.compiler.is_compiling():
        gradients = th.autograd.grad(loss, parameters, allow_unused=True)
        if with_norm:
            squared_norm = th.stack([each.square().sum() for each in gradients if each is not None]).sum()
    else:
        one = _ONE if loss.is_cpu else th.ones_like(loss)
        gradients = _engine_run_backward(
            (loss,), (one,), False, False, tuple(parameters), True, accumulate_grad=False
        )
        if with_norm:
            flat = th._C._nn.flatten_dense_tensors([each for each in gradients if each is not None])
            squared_norm = flat.dot(flat)
    return loss.detach(), td_errors, gradients, squared_norm


def _step_fused_adam(optimizer: th.optim.Optimizer) -> bool:
    """Take the step of a stock Adam or AdamW in one kernel; for anything else, return False."""
    if (
        type(optimizer) not in (th.optim.Adam, th.optim.AdamW)
        or len(optimizer.param_groups) != 1
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or "step" in vars(optimizer)  # a PyTorch scheduler is counting the calls
    ):
        return False
    group = optimizer.param_groups[0]
    if group["amsgrad"]:
        return False
    parameters, gradients, means, variances, steps = [], [], [], [], []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is not None:
            state = optimizer.state[parameter]  # empty until the optimiser has taken a step itself
            if not (state and (parameter.is_cpu or parameter.is_cuda) and parameter.is_contiguous()):
                return False
            if parameter.is_cuda and state["step"].is_cpu:  # the kernel reads it on the device
                state["step"] = state["step"].to(parameter.device)
            parameters.append(parameter)
            gradients.append(gradient)
            means.append(state["exp_avg"])
            variances.append(state["exp_avg_sq"])
            steps.append(state["step"])
    kernel = th._fused_adamw_ if group["decoupled_weight_decay"] else th._fused_adam_
    with th.no_grad():
        if steps[0].is_cpu:
            th._foreach_add_(steps, _ONE, alpha=1.0)  # a plain 1 would be made a tensor for each
        else:
            th._foreach_add_(steps, 1)
        kernel(
            parameters,
            gradients,
            means,
            variances,
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
    return True
