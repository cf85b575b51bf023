"""A feature extractor for Ball Avoider's relative view."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from torch import nn

from sb3_mrm.checks import whole_number
from sb3_mrm.dqn.symmetries import is_centred

_ENTRIES_PER_BALL = 4
_NEAREST = 0.2  # a floor under distances and their squares, just inside a collision


class ClosenessExtractor(BaseFeaturesExtractor):
    """Features that grow as a ball or a wall comes close, where the observation's entries shrink.

    One perceptron reads each of the nearest balls, and its results are summed by closeness.

    :param observation_space: that of ``sb3_mrm/BallAvoiderRelative-v0``
    :param balls: how many are read
    :param width: features of the balls
    """

    to_walls: th.Tensor

    def __init__(self, observation_space: spaces.Space, balls: int = 3, width: int = 64) -> None:
        shape = observation_space.shape or ()
        if not is_centred(observation_space) or shape[0] % _ENTRIES_PER_BALL:
            raise ValueError(
                f"ClosenessExtractor needs Ball Avoider's relative view, not {observation_space}"
            )
        self.balls = whole_number("balls", balls, 1, shape[0] // _ENTRIES_PER_BALL - 1)
        width = whole_number("width", width, 1)
        super().__init__(observation_space, width + 6)
        self.encoder = nn.Sequential(*create_mlp(5, 0, [32, width]))
        # Scaled so that the default arena's walls are measured in the unit of the balls' offsets.
        self.register_buffer("to_walls", th.tensor([[4.0, -4, 0, 0], [0, 0, 2, -2]]), persistent=False)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        position = observations[:, :2]
        walls = th.addmm(self.to_walls.abs().sum(0), position, self.to_walls).clamp(min=_NEAREST)
        balls = observations.unflatten(1, (-1, _ENTRIES_PER_BALL))[:, 1 : 1 + self.balls]
        offsets, velocities = balls.chunk(2, -1)
        squared = (offsets[..., :1].square() + offsets[..., 1:].square()).clamp(min=_NEAREST)
        closeness = squared.rsqrt()
        encoded = self.encoder(th.cat([offsets / squared, velocities, closeness], -1))
        return th.cat([position, 0.5 / walls, (encoded * closeness).sum(1)], 1)
