"""Brings weights and priorities to stock algorithms, whose ``train()`` knows of neither.

``sample()`` returns the rewards as a tensor subclass that follows the arithmetic into the TD target.
When that target reaches one of PyTorch's regression losses, the TD errors are noted. On
``backward()`` each row's gradient is weighted and the errors become priorities, so looking at a batch
changes nothing. The loss's value stays unweighted, which spares autograd two operations.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.nn import functional as F

from sb3_mrm.buffers.batches import Batch, to_array
from sb3_mrm.buffers.sampling.schemes import unclipping_weights

Update = Callable[[np.ndarray, np.ndarray], None]

_LOSSES = (F.smooth_l1_loss, F.mse_loss, F.huber_loss, F.l1_loss)
_CLIPPED_AT = {F.smooth_l1_loss: "beta", F.huber_loss: "delta"}  # The keyword that says where.
_MOST_BATCHES_UNUSED = 4


def _refuse(_gradient: object = None) -> NoReturn:
    raise RuntimeError(
        "This algorithm cannot take importance weights or report TD errors: its targets never reach "
        "mse_loss, smooth_l1_loss, huber_loss or l1_loss, one row per transition. Use "
        "a new PartitionedReplayBuffer without scheme, alpha and bias_correction; or DQN, SAC, TD3, DDPG or "
        "CrossQ; or, in a loop of your own, draw() and update_priorities()."
    )


class StockAdapter:
    def __init__(self) -> None:
        self.has_reached_a_loss = False
        self._batches_unused = 0

    def track(
        self, batch: Batch, update: Update | None, unclipping: float | None, is_needed: bool, in_train: bool
    ) -> th.Tensor:
        """The batch's rewards, tracked.

        :param update: takes the errors; ``None`` where there are only weights
        :param is_needed: whether to refuse a loss that cannot be weighted, or else to leave it alone
        """
        # An algorithm that leaves PyTorch, as SBX does, drops the subclass without a trace.
        if not self.has_reached_a_loss and in_train and is_needed:
            self._batches_unused += 1
            if self._batches_unused > _MOST_BATCHES_UNUSED:
                self._batches_unused = 0
                _refuse()
        return _tracked(batch.rewards, _Ticket(self, batch, update, unclipping, is_needed))


class _Ticket:
    """One batch on its way through an update."""

    def __init__(
        self,
        adapter: StockAdapter,
        batch: Batch,
        update: Update | None,
        unclipping: float | None,
        is_needed: bool,
    ) -> None:
        self._adapter, self._update_priorities = adapter, update
        self._unclipping, self.is_needed = unclipping, is_needed
        self._weights, self._handles = batch.weights, batch.handles
        self._errors: list[np.ndarray] = []

    def fits(self, first: th.Tensor, second: th.Tensor) -> bool:
        return first.shape == second.shape and first.shape[:1] == (first.numel(),) == self._handles.shape

    def weigh(self, loss: th.Tensor, first: th.Tensor, second: th.Tensor, clipped_at: float) -> None:
        """In NumPy, whose calls cost a fraction of PyTorch's. The errors must reach the CPU anyway."""
        self._errors.append(errors := to_array(first) - to_array(second))
        weights = to_array(self._weights).reshape(errors.shape)
        if self._unclipping and clipped_at:
            weights = weights * unclipping_weights(errors / clipped_at, self._unclipping)

        def on_backward(gradients: tuple[th.Tensor | None, ...], _incoming: object) -> tuple[Any, ...]:
            self._report()
            return tuple([each if each is None else _times(each, weights) for each in gradients])

        loss.grad_fn.register_hook(on_backward)  # type: ignore[union-attr]

    def _report(self) -> None:
        """Every critic's loss exists before the first is differentiated, so their errors are averaged."""
        self._adapter.has_reached_a_loss = True
        errors, self._errors = self._errors, []
        if errors and self._update_priorities is not None:
            combined = errors[0] if len(errors) == 1 else sum(map(abs, errors)) / len(errors)
            self._update_priorities(self._handles, combined)


def _times(tensor: th.Tensor, array: np.ndarray) -> th.Tensor:
    factors = th.from_numpy(array)
    return tensor * (factors if tensor.is_cpu and tensor.dtype is factors.dtype else factors.to(tensor))


def untrack(samples: Batch | ReplayBufferSamples) -> tuple[th.Tensor, th.Tensor, np.ndarray]:
    """A weighted sample's plain rewards, weights and handles, for an algorithm that applies them itself."""
    rewards = samples.rewards
    if isinstance(samples, Batch):
        return rewards, samples.weights, samples.handles
    if not (isinstance(rewards, TrackedTensor) and rewards.ticket.fits(rewards, rewards)):
        raise RuntimeError(
            "This buffer's sample() has lost its rows' weights. Compute the rewards from those of "
            "super().sample() with PyTorch, one for each row, or return a Batch as draw() does."
        )
    rewards.ticket._adapter.has_reached_a_loss = True
    return rewards._plain(), rewards.ticket._weights, rewards.ticket._handles


class TrackedTensor(th.Tensor):
    """A tensor computed from one batch's rewards."""

    ticket: _Ticket

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tickets = _tickets_in([*args, *kwargs.values()])
        with th._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if func in _LOSSES and result.requires_grad and len(tickets) == 1 and tickets[0].fits(*args[:2]):
                clipped_at = kwargs.get(_CLIPPED_AT[func], 1) if func in _CLIPPED_AT else 0
                tickets[0].weigh(result, args[0], args[1], clipped_at)
                return result
            if not isinstance(result, th.Tensor):
                return result
            if result.requires_grad and th.is_grad_enabled() and result.grad_fn is not None:
                if any(ticket.is_needed for ticket in tickets):
                    result.register_hook(_refuse)
                return result
            # Rows of several batches, once joined, no longer match any one batch's weights.
            return _tracked(result, tickets[0]) if type(result) is th.Tensor and len(tickets) == 1 else result

    def _plain(self) -> th.Tensor:
        with th._C.DisableTorchFunctionSubclass():
            return self.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, specification: str) -> str:
        return format(self._plain(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> th.Tensor:
        return self._plain().clone()


def _tracked(tensor: th.Tensor, ticket: _Ticket) -> th.Tensor:
    tracked = tensor.as_subclass(TrackedTensor)
    tracked.ticket = ticket
    return tracked


def _tickets_in(values: Any) -> list[_Ticket]:
    tickets: list[_Ticket] = []
    for value in values:
        if isinstance(value, TrackedTensor):
            tickets.append(value.ticket)
        elif isinstance(value, (list, tuple)):
            tickets += _tickets_in(value)
    return tickets if len(tickets) < 2 else list(dict.fromkeys(tickets))
