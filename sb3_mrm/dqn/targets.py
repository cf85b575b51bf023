"""Temporal-difference targets and losses, as pure functions of tensors."""

from collections.abc import Callable

import torch as th

LOSSES = ("huber", "mse")
# The kernels behind `torch.nn.functional`, whose argument checks cost more than a small batch's loss.
_LOSS_KERNELS: dict[str, Callable[..., th.Tensor]] = {
    "huber": th._C._nn.smooth_l1_loss,
    "mse": th._C._nn.mse_loss,
}
_NO_REDUCTION, _MEAN = 0, 1


def greedy_values(target_q: th.Tensor, online_q: th.Tensor | None = None) -> th.Tensor:
    """Return the target network's value of the best action, keeping the last axis with length 1.

    :param target_q: the target network's Q-values, actions last
    :param online_q: the online network's Q-values; if given, they choose the action (Double DQN)
    """
    if online_q is None:
        return target_q.amax(-1, keepdim=True)
    return target_q.gather(-1, online_q.argmax(-1, keepdim=True))


def td_targets(
    rewards: th.Tensor, dones: th.Tensor, discounts: th.Tensor | float, next_values: th.Tensor
) -> th.Tensor:
    """Return ``rewards + (1 - dones) * discounts * next_values``."""
    future = next_values.addcmul(dones, next_values, value=-1)
    if isinstance(discounts, th.Tensor):
        return rewards.addcmul(discounts, future)
    return rewards.add(future, alpha=discounts)


def td_loss(values: th.Tensor, targets: th.Tensor, weights: th.Tensor | None, kind: str) -> th.Tensor:
    """Return the mean of the weighted losses.

    :param weights: one weight for each value, or None for equal weights
    :param kind: ``"huber"`` or ``"mse"``
    """
    if weights is None:
        return _LOSS_KERNELS[kind](values, targets, _MEAN)
    return (_LOSS_KERNELS[kind](values, targets, _NO_REDUCTION) * weights).mean()


def sequence_priorities(td_errors: th.Tensor, mask: th.Tensor) -> th.Tensor:
    """Reduce time-major TD errors to one per sequence: 0.9 of the largest plus 0.1 of the mean (R2D2)."""
    errors = td_errors.abs() * mask
    return 0.9 * errors.amax(0) + 0.1 * errors.sum(0) / mask.sum(0)
