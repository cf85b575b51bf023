"""Symmetries of Cart Pole, Acrobot and Ball Avoider, for ``DQN(augment=...)``.

They need observations that are zero at the centre. ``ScaleObservation`` makes them so, and
``VecNormalize`` does not.
"""

from collections.abc import Callable

import numpy as np
import torch as th
from gymnasium import spaces

Rows = tuple[th.Tensor, th.Tensor, th.Tensor]
Augment = Callable[[th.Tensor, th.Tensor, th.Tensor], Rows]

_ENTRIES_PER_BALL = 4


def reverse(observations: th.Tensor, actions: th.Tensor, next_observations: th.Tensor) -> Rows:
    """In half of the transitions, negate the observations and swap the two actions, as Cart Pole allows."""
    flipped = th.randint(2, actions.shape, device=actions.device)
    signs = 1.0 - 2.0 * flipped
    return observations * signs, actions ^ flipped, next_observations * signs


def mirror_acrobot(observations: th.Tensor, actions: th.Tensor, next_observations: th.Tensor) -> Rows:
    """In half of Acrobot's transitions, negate the sines, the velocities and the torque."""
    flipped = th.randint(2, actions.shape, device=actions.device)
    signs = 1.0 - 2.0 * flipped * observations.new_tensor([0, 1, 0, 1, 1, 1])
    return observations * signs, actions + 2 * flipped * (1 - actions), next_observations * signs


def mirror(observations: th.Tensor, actions: th.Tensor, next_observations: th.Tensor) -> Rows:
    """Mirror each of Ball Avoider's transitions from east to west, north to south, both or neither."""
    flipped = th.randint(2, (len(actions), 2), device=actions.device)
    signs = (1.0 - 2.0 * flipped).repeat(1, observations.shape[1] // 2)
    # Actions 0 and 1 are opposites along x, and 2 and 3 along y.
    return observations * signs, actions ^ flipped.gather(1, actions >> 1), next_observations * signs


def mirror_and_shuffle(observations: th.Tensor, actions: th.Tensor, next_observations: th.Tensor) -> Rows:
    """Also list the red balls in a random order. This is not for the relative view, which sorts them."""
    rows, bodies = len(actions), observations.shape[1] // _ENTRIES_PER_BALL
    keys = th.rand(rows, bodies, device=actions.device)
    keys[:, 0] = -1  # the player stays first
    order = keys.argsort(1)[:, :, None].expand(-1, -1, _ENTRIES_PER_BALL)
    before, after = (
        each.reshape(order.shape).gather(1, order).flatten(1) for each in (observations, next_observations)
    )
    return mirror(before, actions, after)


SYMMETRIES = (reverse, mirror_acrobot, mirror, mirror_and_shuffle)


def is_centred(space: spaces.Space) -> bool:
    """Tell whether this is a flat Box with zero in the middle of its bounds."""
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and np.allclose(space.low, -space.high)


def check_symmetry(augment: Augment, observations: spaces.Space, actions: spaces.Space) -> None:
    """Refuse one of this module's functions on spaces where its transitions would be false."""
    if augment is mirror_acrobot and observations.shape != (6,):
        raise ValueError(
            f"augment=mirror_acrobot needs Acrobot's six observations, not the shape {observations.shape}: "
            "set augment to None"
        )
    for function, count in zip(SYMMETRIES, (2, 3, 4, 4), strict=True):
        if augment is function and not (is_centred(observations) and actions == spaces.Discrete(count)):
            raise ValueError(
                f"augment={function.__name__} needs {count} actions and observations that are zero at the "
                "centre: use it on its own task, with the ScaleObservation wrapper or the relative view"
            )
