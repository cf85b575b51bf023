"""The policies of DQN. Saved models refer to these classes by this module's name."""

import inspect
from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as stock
from torch import nn

from sb3_mrm.dqn.policies.extractors import GridCNN, fitting_extractor
from sb3_mrm.dqn.policies.networks import QNetwork
from sb3_mrm.dqn.settings import choice


class MlpPolicy(stock.DQNPolicy):
    """SB3's ``DQNPolicy``, whose arguments it takes. Without those below it builds SB3's own networks.

    :param layer_norm: normalize before each activation, also inside ``NatureCNN`` and ``GridCNN``
    :param dueling: learn a state's value and the actions' advantages in two streams
    :param noisy: explore by learned noise in the dense layers, also those of ``NatureCNN`` and ``GridCNN``
    :param bfloat16: compute the features in bfloat16; the algorithms pass their own setting on
    :param atom_grid: the lowest atom, the highest and their number; the algorithms set it for their loss
    """

    default_extractor: ClassVar[type] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type | None = None,
        *args: Any,
        layer_norm: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        bfloat16: bool = False,
        atom_grid: tuple[float, float, int] | None = None,
        **kwargs: Any,
    ) -> None:
        given = {"layer_norm": layer_norm, "dueling": dueling, "noisy": noisy, "bfloat16": bfloat16}
        self.network_options: dict[str, Any] = {
            name: True for name in given if choice(name, given[name], (False, True))
        }
        self.network_options |= {"atom_grid": atom_grid} if atom_grid else {}
        extractor = features_extractor_class or fitting_extractor(
            self.default_extractor, observation_space, kwargs.get("normalize_images", True)
        )
        if net_arch is None and extractor is GridCNN:
            net_arch = []  # like NatureCNN, it ends in a dense layer
        super().__init__(
            observation_space, action_space, lr_schedule, net_arch, activation_fn, extractor, *args, **kwargs
        )

    def make_q_net(self) -> stock.QNetwork:
        if not self.network_options:
            return super().make_q_net()
        return QNetwork(**self._update_features_extractor(self.net_args), **self.network_options).to(
            self.device
        )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.network_options


class CnnPolicy(MlpPolicy, stock.CnnPolicy):
    """:class:`MlpPolicy` with ``NatureCNN`` in front, or ``GridCNN`` for a small grid."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy, stock.MultiInputPolicy):
    """:class:`MlpPolicy` for Dict observations, whose small images get a ``GridCNN``."""

    default_extractor = CombinedExtractor


def takes_argument(policy_class: type, name: str) -> bool:
    for each in policy_class.__mro__:  # to the first constructor that does not just pass keywords on
        if "__init__" in vars(each):
            arguments = inspect.getfullargspec(each)
            if name in arguments.args + arguments.kwonlyargs or not arguments.varkw:
                return name in arguments.args + arguments.kwonlyargs
    return False


# Our algorithms build these in the place of SB3's, and save the name that they were given.
EXTENDED: dict[type, type[MlpPolicy]] = {
    stock.MlpPolicy: MlpPolicy,
    stock.CnnPolicy: CnnPolicy,
    stock.MultiInputPolicy: MultiInputPolicy,
}
