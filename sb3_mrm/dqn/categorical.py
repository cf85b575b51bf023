"""Learning a distribution of returns over fixed values, the atoms, by cross-entropy."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch as th

from sb3_mrm.dqn.losses import best_actions, td_targets
from sb3_mrm.dqn.policies.atoms import expected_values, widen_to_hold
from sb3_mrm.dqn.replay import Minibatch

if TYPE_CHECKING:
    from sb3_mrm.dqn import DQN

_SMOOTHING = 0.75  # HL-Gauss's standard deviation, in distances between atoms
_ROOM = 2  # the distances between atoms that such a Gaussian needs on each side
_TAIL = 0.02  # the probability that C51 may lose past an end before the range widens


def project(values: th.Tensor, probabilities: th.Tensor, atoms: th.Tensor) -> th.Tensor:
    """Split each value's probability between its two nearest atoms, as C51 does (Bellemare et al., 2017)."""
    last = len(atoms) - 1
    places = ((values - atoms[0]) / (atoms[last] - atoms[0]) * last).clamp(0, last)
    below = places.nan_to_num().floor().clamp(max=last - 1)
    upper_part = probabilities * (places - below)
    projected = probabilities.new_zeros(len(values), len(atoms))
    projected.scatter_add_(1, below.long(), probabilities - upper_part)
    return projected.scatter_add_(1, below.long() + 1, upper_part)


def smooth(targets: th.Tensor, atoms: th.Tensor) -> th.Tensor:
    """Spread each target over the atoms as a Gaussian, as HL-Gauss does (Imani and White, 2018)."""
    spacing = atoms[1] - atoms[0]
    edges = th.cat([atoms - spacing / 2, atoms[-1:] + spacing / 2])
    below = th.erf((edges - targets) / (math.sqrt(2) * _SMOOTHING * spacing))
    # An end would cut the Gaussian and shift its mean, so a target near one goes to its two nearest atoms.
    has_room = th.minimum(targets - atoms[0], atoms[-1] - targets) >= _ROOM * spacing
    gaussians = below.diff() / (below[:, -1:] - below[:, :1])
    return th.where(has_room, gaussians, project(targets, th.ones_like(targets), atoms))


def target_distributions(
    model: "DQN",
    batch: Minibatch,
    target_logits: th.Tensor,
    online_logits: th.Tensor | None,
    call: Callable[..., Any] = operator.call,
) -> tuple[th.Tensor, th.Tensor]:
    """Return each row's TD target, and the probabilities that the network should give the atoms.

    :param target_logits: the target network's, for the next observations: ``(n, n_actions, n_atoms)``
    :param online_logits: the online network's; if given, they choose the action (Double DQN)
    :param call: calls a pure function of tensors; the fast path replays it instead
    """
    atoms = model.q_net_target.get_parameter("atoms").detach()
    steps = batch.rewards, batch.dones, th.as_tensor(batch.discounts, device=atoms.device), batch.next_masks
    returns, probabilities, targets = call(_backup, *steps, target_logits, online_logits, atoms)
    if model.value_range is None:
        held = call(_with_tails, targets, returns, probabilities, atoms) if model.loss == "c51" else targets
        widen_to_hold(held, model.policy)
    if model.loss == "c51":
        return targets, call(project, returns, probabilities, atoms)
    return targets, call(smooth, targets, atoms)


def cross_entropy(
    logits: th.Tensor,
    actions: th.Tensor,
    probabilities: th.Tensor,
    weights: th.Tensor | None,
    atoms: th.Tensor,
) -> tuple[th.Tensor, th.Tensor]:
    """Return the mean of the rows' weighted losses, and the Q-values of their actions."""
    taken = _of_actions(logits, actions)
    losses = -(probabilities * taken.log_softmax(1)).sum(1, keepdim=True)
    values = expected_values(taken.detach(), atoms)[:, None]
    return (losses if weights is None else losses * weights).mean(), values


def _backup(
    rewards: th.Tensor,
    dones: th.Tensor,
    discounts: th.Tensor,
    masks: th.Tensor | None,
    target_logits: th.Tensor,
    online_logits: th.Tensor | None,
    atoms: th.Tensor,
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """The return that each atom leads to, its probability after the best action, and their mean."""
    choosing = expected_values(target_logits if online_logits is None else online_logits, atoms)
    probabilities = _of_actions(target_logits, best_actions(choosing, masks)).softmax(1)
    returns = td_targets(rewards, dones, discounts, atoms[None])
    return returns, probabilities, (probabilities * returns).sum(1, keepdim=True)


def _with_tails(
    targets: th.Tensor, returns: th.Tensor, probabilities: th.Tensor, atoms: th.Tensor
) -> th.Tensor:
    """The targets, and any end that cuts off so much probability that they could never come near it."""
    beyond = th.stack([returns < atoms[0], returns > atoms[-1]])
    allowed = _TAIL + 2 / len(atoms)  # an untrained network spreads its probability evenly
    is_clipping = (beyond * probabilities).sum(2).mean(1) > allowed
    return th.cat([targets.ravel(), th.stack([atoms[0], atoms[-1]]).where(is_clipping, targets[0])])


def _of_actions(logits: th.Tensor, actions: th.Tensor) -> th.Tensor:
    return logits.gather(1, actions[:, :, None].expand(-1, -1, logits.shape[2]))[:, 0]
