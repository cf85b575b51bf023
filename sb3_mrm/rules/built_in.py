"""The rules that have a name, each with its default quotas and capacities."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_mrm.rules import outcome, paper, signs
from sb3_mrm.rules.labeller import FunctionLabeller, Labeller, Rule


class BuiltInRule(NamedTuple):
    labeller: Labeller
    quotas: Mapping[Any, float]
    capacities: Mapping[Any, float] | None = None
    rate_limit: float = math.inf
    follows_stream: bool = False
    scheme: str | None = None


RuleMaker = Callable[[spaces.Space, spaces.Space], BuiltInRule]


def _signs(observation_space: spaces.Space, _action_space: spaces.Space) -> BuiltInRule:
    quotas = dict.fromkeys(range(signs.partition_count(observation_space)), 1)
    # Nobody chose these partitions, so one that holds a few odd rows must not dominate training.
    return BuiltInRule(signs.make_labeller(observation_space), quotas, rate_limit=10.0)


def _from_paper(
    rule: Rule, memories: Mapping[str, tuple[int, int]], shape: tuple[int, ...] | None, actions: int | None
) -> RuleMaker:
    """``memories`` holds each label's capacity and quota; the rule needs ``shape`` and ``actions``."""

    def make(observation_space: spaces.Space, action_space: spaces.Space) -> BuiltInRule:
        if shape is not None and observation_space.shape != shape:
            needed, given = f"observations of shape {shape}", observation_space
        elif actions is not None and action_space != spaces.Discrete(actions):
            needed, given = f"{actions} discrete actions", action_space
        else:
            return BuiltInRule(
                FunctionLabeller(rule, list(memories), action_space),
                quotas={label: quota for label, (_, quota) in memories.items()},
                capacities={label: capacity for label, (capacity, _) in memories.items()},
            )
        raise ValueError(
            f"The rule {rule.__name__!r} needs {needed}, but this env has {given}. "
            "Use 'auto', 'outcome' or a rule of your own."
        )

    return make


_CART_POLE = {"recovering_from_left": (1000, 32), "recovering_from_right": (1000, 32), "other": (1000, 64)}
_MOUNTAIN_CAR = {"pushing_right": (1000, 43), "pushing_left": (1000, 43), "other": (1000, 42)}
_BALL_AVOIDER_3 = {"wall": (2000, 256), "ball": (10_000, 256), "other": (18_000, 128)}
_BALL_AVOIDER_12 = {
    f"{kind}_{direction}": (capacity // 4, quota // 4)
    for kind, (capacity, quota) in _BALL_AVOIDER_3.items()
    for direction in paper.DIRECTIONS
}

BUILT_IN_RULES: dict[str, RuleMaker] = {
    "auto": lambda *both: _signs(*both)._replace(follows_stream=True, scheme="auto"),
    "signs": _signs,
    "outcome": lambda *_: BuiltInRule(outcome.OutcomeLabeller(), outcome.QUOTAS),
    "uniform": lambda *_: BuiltInRule(Labeller(), {"all": 1}),
    "cart_pole": _from_paper(paper.cart_pole, _CART_POLE, shape=(4,), actions=None),
    "mountain_car": _from_paper(paper.mountain_car, _MOUNTAIN_CAR, shape=(2,), actions=3),
    "ball_avoider_3": _from_paper(paper.ball_avoider_3, _BALL_AVOIDER_3, shape=None, actions=None),
    "ball_avoider_12": _from_paper(paper.ball_avoider_12, _BALL_AVOIDER_12, shape=None, actions=4),
}
