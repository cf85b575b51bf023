"""Targets that look along a whole sequence."""

import torch as th


def lambda_returns(targets: th.Tensor, next_values: th.Tensor, decays: th.Tensor, n_steps: int) -> th.Tensor:
    """Return Peng's Q(lambda) targets: ``G[t] = targets[t] + decays[t] * (G[t + n] - next_values[t])``.

    All tensors are time first. The last ``n_steps`` keep their targets.

    :param targets: each step's n-step target
    :param next_values: the values that those bootstrap from
    :param decays: lambda times the n-step discount, or 0 where step ``t + n`` is padding
    """
    returns, decays, reach = targets.clone(), decays[:-n_steps], n_steps
    returns[:-n_steps] -= decays * next_values[:-n_steps]
    while reach < len(returns):  # each pass doubles how far ahead the sums reach
        returns[:-reach] += decays * returns[reach:]
        decays, reach = decays[:-reach] * decays[reach:], 2 * reach
    return returns
