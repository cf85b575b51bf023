"""Features extractors for small grids. Saved models refer to these classes by this module's name."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

from sb3_mrm.checks import whole_number
from sb3_mrm.dqn.policies.layers import with_layer_norm
from sb3_mrm.dqn.settings import choice

_SMALLEST_NATURE_SIDE = 36
_KERNEL_SIDE, _POOLED_KERNEL_SIDE = 3, 5


class GridCNN(BaseFeaturesExtractor):
    """One 3x3 convolution and one dense layer, as in MinAtar's agents (Young and Tian, 2019).

    :param features_dim: units in the dense layer
    :param filters: output channels of the convolution
    :param layer_norm: normalize after both layers
    :param channel_axis: 0 for channels first or -1 for last; by default it is told from the shape
    :param pooled_filters: the 5x5 filters of a convolution beside it. Only each one's strongest response
        in the grid is kept, so that a pattern learned in one place is known in all; 0 for none
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 128,
        filters: int = 16,
        layer_norm: bool = False,
        channel_axis: int | None = None,
        pooled_filters: int = 0,
    ) -> None:
        super().__init__(observation_space, whole_number("features_dim", features_dim, 1))
        if not _is_grid(observation_space):
            raise ValueError(
                f"GridCNN needs a Box with three axes, not {observation_space}: "
                "use CombinedGridExtractor for a Dict, and MlpPolicy for a vector"
            )
        shape = list(observation_space.shape or ())
        axis = _channel_axis(shape) if channel_axis is None else channel_axis
        self.channel_axis = whole_number("channel_axis", axis, -3, 2) % 3
        channels, filters = shape.pop(self.channel_axis), whole_number("filters", filters, 1)
        height, width = (min(side, _KERNEL_SIDE) for side in shape)
        n_outputs = filters * (shape[0] - height + 1) * (shape[1] - width + 1)
        self.cnn = nn.Sequential(nn.Conv2d(channels, filters, (height, width)), nn.ReLU(), nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(n_outputs, self.features_dim), nn.ReLU())
        if pooled_filters := whole_number("pooled_filters", pooled_filters, 0):
            if pooled_filters == 1:
                raise ValueError("pooled_filters are normalized against each other: give at least 2, or 0")
            self.pooled = nn.Sequential(
                nn.Conv2d(channels, pooled_filters, _POOLED_KERNEL_SIDE, padding=_POOLED_KERNEL_SIDE // 2),
                *(nn.MaxPool2d((shape[0], shape[1])), nn.Flatten(), nn.LayerNorm(pooled_filters), nn.ReLU()),
                nn.Linear(pooled_filters, self.features_dim),
            )
        if choice("layer_norm", layer_norm, (False, True)):
            add_layer_norm(self)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        grids = observations.movedim(self.channel_axis + 1, 1)
        if not hasattr(self, "pooled"):
            return self.linear(self.cnn(grids))
        return self.linear[1:](self.linear[0](self.cnn(grids)) + self.pooled(grids))


class CombinedGridExtractor(CombinedExtractor):
    """SB3's ``CombinedExtractor``, with a :class:`GridCNN` for each small grid in the Dict.

    :param cnn_output_dim: features from each grid or image
    :param layer_norm: normalize after each convolution and dense layer
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        layer_norm: bool = False,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict):
            raise ValueError(f"CombinedGridExtractor needs a Dict, not {observation_space}: use GridCNN")
        others = [(key, part) for key, part in observation_space.items() if not is_small_grid(part)]
        super().__init__(spaces.Dict(others), cnn_output_dim, normalized_image)
        self._observation_space = observation_space
        for key, part in observation_space.items():
            if is_small_grid(part):
                self.extractors[key] = GridCNN(part, cnn_output_dim)
                self._features_dim += cnn_output_dim
        if choice("layer_norm", layer_norm, (False, True)):
            add_layer_norm(self)


def is_small_grid(space: spaces.Space) -> bool:
    """Tell whether this is an array of channels over a grid that is too small for ``NatureCNN``."""
    if not _is_grid(space):
        return False
    sides = list(space.shape or ())
    del sides[_channel_axis(sides)]
    return min(sides) < _SMALLEST_NATURE_SIDE


def fitting_extractor(
    default: type[BaseFeaturesExtractor], space: spaces.Space, normalize_images: bool = True
) -> type[BaseFeaturesExtractor]:
    """Return a policy's default extractor, or its counterpart for grids where SB3's would fail."""
    if default is NatureCNN and is_small_grid(space):
        return GridCNN
    if default is CombinedExtractor and isinstance(space, spaces.Dict):
        images = (part for part in space.values() if is_image_space(part, False, not normalize_images))
        return CombinedGridExtractor if any(map(is_small_grid, images)) else default
    return default


def add_layer_norm(extractor: nn.Module) -> None:
    """Give layer norm to each ``NatureCNN`` and ``GridCNN`` in the extractor that has none yet."""
    for part in list(extractor.modules()):
        if type(part) in (NatureCNN, GridCNN) and not has_layer_norm(part.get_submodule("linear")):
            part.cnn, part.linear = with_layer_norm(part.cnn), with_layer_norm(part.linear)  # type: ignore[arg-type]


def dense_parts(extractor: nn.Module) -> list[nn.Module]:
    """Return the parts that hold the dense layers of each ``NatureCNN`` and ``GridCNN`` in the extractor."""
    ours = (part for part in extractor.modules() if type(part) in (NatureCNN, GridCNN))
    return [child for part in ours for child in part.children()]


def has_layer_norm(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.LayerNorm) for layer in network.modules())


def _is_grid(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3


def _channel_axis(shape: list[int]) -> int:
    """The odd axis of a square grid, or else the shorter of the first and the last. A cube's is the last."""
    odd = [axis for axis, size in enumerate(shape) if shape.count(size) == 1]
    if len(odd) == 1:
        return odd[0]
    return 0 if shape[0] < shape[2] else 2
