"""Brings weights and priorities to stock algorithms, whose ``train()`` knows of neither.

``sample()`` returns the rewards as a tensor subclass that follows the arithmetic into the TD target.
When that target reaches one of PyTorch's regression losses, or the pairwise differences that open a
quantile loss, the TD errors are noted. On ``backward()`` each row's gradient is weighted and the errors
become priorities, so looking at a batch changes nothing. The loss's value stays unweighted, which spares
autograd two operations.
"""

import copy
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.nn import functional as F

from sb3_mrm.buffers.batches import Batch, to_array
from sb3_mrm.buffers.sampling.schemes import unclipping_weights

if TYPE_CHECKING:
    from sb3_mrm.buffers.replay import PartitionedReplayBuffer

CANNOT_WEIGH = (
    "This algorithm cannot take importance weights or report TD errors: its targets never reach mse_loss, "
    "smooth_l1_loss, huber_loss, l1_loss or a quantile loss, one row per transition, in the order drawn and "
    "with no weight of their own. Use a PartitionedReplayBuffer without scheme, alpha and bias_correction; "
    "or an algorithm of SB3 or sb3-contrib; or, in a loop of your own, draw() and update_priorities()."
)
# Each loss, and the keyword that says where it clips.
_LOSSES = {F.smooth_l1_loss: "beta", F.huber_loss: "delta", F.mse_loss: None, F.l1_loss: None}
_SUBTRACTIONS = {th.sub, th.Tensor.sub, th.Tensor.__sub__}
_INDEXING = {th.Tensor.__getitem__} | {
    getattr(owner, name) for owner in (th, th.Tensor) for name in ("index_select", "gather", "flip", "roll")
}
_ATTRIBUTES = th.overrides.get_default_nowrap_functions()  # Such as ``_base``, which torch.compile follows.


class TrackedBatch:
    """One batch on its way through an update."""

    is_in_order = True

    def __init__(self, buffer: "PartitionedReplayBuffer", batch: Batch[th.Tensor], model_id: int) -> None:
        self.buffer, self.handles = buffer, batch.handles
        self.weights = batch.weights if buffer.weighted else None  # None: for statistics alone.
        self._unclipping, self._model_id = buffer.unclipping, model_id
        self._errors: list[np.ndarray] = []

    def track(self, tensor: th.Tensor) -> th.Tensor:
        tracked = tensor.as_subclass(TrackedTensor)
        tracked.batch = self
        return tracked

    def fits(self, first: th.Tensor, second: th.Tensor) -> bool:
        shape = first.shape
        return (
            self.is_in_order and shape == second.shape and shape[:1] == (first.numel(),) == self.handles.shape
        )

    def fits_quantiles(self, first: th.Tensor, second: th.Tensor) -> bool:
        """Whether, in each row, one holds estimated quantiles down a column and the other targets along."""
        estimates, targets = (first, second) if first.requires_grad else (second, first)
        return (
            self.is_in_order
            and estimates.ndim == targets.ndim > 2
            and len(estimates) == len(targets) == len(self.handles)
            and estimates.shape[-1] == targets.shape[-2] == 1
            and not targets.requires_grad
        )

    def weigh(self, loss: th.Tensor, first: th.Tensor, second: th.Tensor, clipped_at: float) -> None:
        """In NumPy, whose calls cost a fraction of PyTorch's. The errors must reach the CPU anyway."""
        self._errors.append(errors := to_array(first) - to_array(second))
        weights = None if self.weights is None else to_array(self.weights).reshape(errors.shape)
        if weights is not None and self._unclipping and clipped_at:
            scaled = errors if clipped_at == 1 else errors / clipped_at
            weights = weights * unclipping_weights(scaled, self._unclipping)
        self._on_backward(loss, weights)

    def weigh_quantiles(self, differences: th.Tensor, first: th.Tensor, second: th.Tensor) -> None:
        """A row's TD error is that of its mean, averaged over the critics.

        Nothing is unclipped: a gradient that grew with the error would learn expectiles, not quantiles.
        """
        errors = to_array(first).mean(axis=(-2, -1)) - to_array(second).mean(axis=(-2, -1))
        self._errors.append(abs(errors).reshape(len(errors), -1).mean(axis=1))
        by_row = (-1,) + (1,) * (first.ndim - 1)
        weights = None if self.weights is None else to_array(self.weights).reshape(by_row)
        self._on_backward(differences, weights)

    def _on_backward(self, loss: th.Tensor, weights: np.ndarray | None) -> None:
        def on_backward(gradients: tuple[th.Tensor | None, ...], _incoming: object) -> tuple[object, ...]:
            self.report()
            if weights is None:
                return gradients
            return tuple([each if each is None else _times(each, weights) for each in gradients])

        loss.grad_fn.register_hook(on_backward)  # type: ignore[union-attr]

    def report(self) -> None:
        """Every critic's loss exists before the first is differentiated, so their errors are averaged."""
        self.buffer._weighing_model_id = self._model_id
        errors, self._errors = self._errors, []
        if len(errors) > 1:
            errors = [reduce(np.add, [abs(each).ravel() for each in errors]) / len(errors)]
        if errors:
            self.buffer.update_priorities(self.handles, errors[0])

    def on_unweighted_gradient(self, _gradient: th.Tensor) -> None:
        self.buffer._do_without_weights(CANNOT_WEIGH)


def untrack(
    buffer: "PartitionedReplayBuffer", samples: Batch[th.Tensor] | ReplayBufferSamples
) -> tuple[th.Tensor, th.Tensor | None, np.ndarray | None]:
    """A tracked sample's plain rewards, weights and handles, for an algorithm that applies them itself."""
    rewards = samples.rewards
    if isinstance(samples, Batch):
        return rewards, samples.weights, samples.handles
    if isinstance(rewards, TrackedTensor) and rewards.batch.fits(rewards, rewards):
        rewards.batch.report()
        return _plain(rewards), rewards.batch.weights, rewards.batch.handles
    buffer._do_without_weights(
        "This buffer's sample() has lost its rows' weights. Compute the rewards from those of "
        "super().sample() with PyTorch, one for each row and in that order, or return a Batch as draw() does."
    )
    return _plain(rewards), None, None


class TrackedTensor(th.Tensor):
    """A tensor computed from one batch's rewards."""

    batch: TrackedBatch

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if th.compiler.is_dynamo_compiling():  # A compiled graph would leave out the hooks.
            return th.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        kwargs = kwargs or {}
        batches = _batches_in([*args, *kwargs.values()])
        with th._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(result, th.Tensor) or func in _ATTRIBUTES:
                return result
            # Rows of several batches, once joined, no longer match any one batch's weights.
            batch = batches[0] if len(batches) == 1 else None
            if result.grad_fn is not None and th.is_grad_enabled():
                batch = batch if _can_hook(args, kwargs) else None
                if batch and func in _LOSSES and batch.fits(*args[:2]):
                    batch.weigh(result, args[0], args[1], kwargs.get(_LOSSES[func], 0))
                elif batch and func in _SUBTRACTIONS and not kwargs and batch.fits_quantiles(*args[:2]):
                    batch.weigh_quantiles(result, *args[:2])
                else:
                    for each in batches:
                        result.register_hook(each.on_unweighted_gradient)
                return result
            # A statistic, such as the mean reward, may live on into the targets of later batches.
            if batch is None or type(result) is not th.Tensor or result.numel() == 1 < len(batch.handles):
                return result
            if func in _INDEXING and args and not _keeps_order(func, *args, **kwargs):
                batch = copy.copy(batch)
                batch.is_in_order = False
            return batch.track(result)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain(self))

    def __format__(self, specification: str) -> str:
        return format(_plain(self), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> th.Tensor:
        return _plain(self).clone()


def _times(tensor: th.Tensor, array: np.ndarray) -> th.Tensor:
    factors = th.from_numpy(array)
    return tensor * (factors if tensor.is_cpu and tensor.dtype is factors.dtype else factors.to(tensor))


def _plain(tensor: th.Tensor) -> th.Tensor:
    with th._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _can_hook(args: tuple[object, ...], options: dict[str, object]) -> bool:
    """With a ``weight`` a loss is several operations, and under ``torch.func`` its inputs cannot be read."""
    is_pair = len(args) > 1 and isinstance(args[0], th.Tensor) and isinstance(args[1], th.Tensor)
    return is_pair and options.get("weight") is None and not th._C._are_functorch_transforms_active()


def _keeps_order(index: Callable[..., th.Tensor], source: th.Tensor, *args: object, **kwargs: object) -> bool:
    positions = th.arange(source.numel(), device=source.device).reshape(source.shape)
    return bool((index(positions, *args, **kwargs).flatten().diff() > 0).all())


def _batches_in(values: Iterable[object]) -> list[TrackedBatch]:
    batches: list[TrackedBatch] = []
    for value in values:
        if isinstance(value, TrackedTensor):
            batches.append(value.batch)
        elif isinstance(value, (list, tuple)):
            batches += _batches_in(value)
    return batches if len(batches) < 2 else list(dict.fromkeys(batches))
