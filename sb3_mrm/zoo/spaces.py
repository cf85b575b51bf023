"""Suits a policy to an env's spaces, and names the wrapper for a space that SB3 cannot take."""

from collections.abc import Iterable

from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN

from sb3_mrm.dqn.policies import fitting_extractor, is_small_grid

_FLATTEN = "gymnasium.wrappers.FlattenObservation"
_EXTRACTORS = {"Cnn": NatureCNN, "MultiInput": CombinedExtractor}  # by the start of a policy's name


def suitable_policy(aliases: Iterable[str], space: spaces.Space) -> str:
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Mlp"
    if is_image_space(space) and not is_small_grid(space):
        kind = "Cnn"
    return next((alias for alias in aliases if alias.startswith(kind)), f"{kind}Policy")


def grid_extractor(
    policy: str, space: spaces.Space, normalize_images: bool
) -> type[BaseFeaturesExtractor] | None:
    """The extractor that the policy needs if an image is too small for SB3's convolutions."""
    for kind, default in _EXTRACTORS.items():
        if (
            policy.startswith(kind)
            and (found := fitting_extractor(default, space, normalize_images)) != default
        ):
            return found
    return None


def missing_wrapper(algorithm: type, observations: spaces.Space, actions: spaces.Space) -> str | None:
    """What is wrong with these spaces and how to mend it, or ``None`` if they need no wrapper."""
    causes, wrappers = [], []
    parts = dict(observations.items()) if isinstance(observations, spaces.Dict) else {"": observations}
    kept = [key for key, part in parts.items() if _is_numeric(part)]
    if not kept:
        return (
            f"SB3 cannot take {type(observations).__name__} observations like this env's. "
            "Add a gymnasium.ObservationWrapper of your own that turns them into arrays."
        )
    if dropped := [key for key in parts if key not in kept]:
        causes.append(f"the observation's {' and '.join(map(repr, dropped))}")
        wrappers.append(f"gymnasium.wrappers.FilterObservation: {{filter_keys: {kept}}}")
    if nested := [parts[key] for key in kept if isinstance(parts[key], spaces.Tuple | spaces.Dict)]:
        causes.append(f"{'nested ' if '' not in parts else ''}{type(nested[0]).__name__} observations")
        wrappers.append(_FLATTEN)
    if issubclass(algorithm, DQN | QRDQN) and isinstance(actions, spaces.MultiDiscrete | spaces.MultiBinary):
        causes.append(f"{type(actions).__name__} actions")
        wrappers.append("sb3_mrm.envs.DiscreteActions")
    if not wrappers:
        return None
    return f'this algorithm cannot take {" or ".join(causes)}. Add "env_wrapper: [{", ".join(wrappers)}]".'


def _is_numeric(space: spaces.Space) -> bool:
    """Whether it is, or can be flattened into, an array of fixed size. Text would be mere character codes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_numeric, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
