"""What a rule sees, and how a buffer asks it for labels."""

import copy
import json
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

Label = Hashable

_JSON_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false|null")


class Transition(NamedTuple):
    """One step of one env, as the env saw it: before ``VecNormalize`` and SB3's scaling of Box actions.

    An n-step window or a sequence appears as one transition: its first step's ``obs`` and ``action``,
    the plain sum of its rewards, and the rest from its last step.
    """

    obs: Any
    action: Any
    reward: float
    next_obs: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


Rule = Callable[[Transition], Label]
Unscale = Callable[[np.ndarray], np.ndarray]  # From stored actions to the env's, as a new array.


class Arrivals(Protocol):
    """The windows that one ``add`` closed. Each view of them is built only when asked for."""

    count: int
    outcomes: np.ndarray  # Its first rows have each window's ``reward``, ``length`` and ``terminated``.

    def transitions(self, unscale: Unscale | None) -> list[Transition]: ...

    def features(self, entries: Sequence[np.ndarray]) -> np.ndarray:
        """A row of floats from each window's first observation: these entries of each flattened Dict key."""


def plain_label(label: Label) -> Label:
    """Undo what JSON does to a key when SB3 saves a model: ``"3"`` is ``3``, ``"null"`` is ``None``."""
    if isinstance(label, np.generic):
        label = label.item()
    return json.loads(label) if isinstance(label, str) and _JSON_SCALAR.fullmatch(label) else label


def _outline(value: Any) -> Any:
    """What a kernel relies on in a labeller's attribute: each array's shape and dtype."""
    if isinstance(value, list):
        return list(map(_outline, value))
    return isinstance(value, np.ndarray) and (value.shape, value.dtype)


class Labeller:
    """Sends everything to the first partition. Subclasses apply a rule."""

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        """Write each arrival's partition into the start of ``positions``, which begins as zeros."""

    def state(self) -> dict[str, Any]:
        """What the labeller has learned from the stream, as attribute names and plain values."""
        return {}

    def with_state(self, state: dict[str, Any]) -> "Labeller":
        """An independent labeller that has learned ``state``."""
        own = self.state()
        if state.keys() != own.keys() or any(_outline(state[name]) != _outline(own[name]) for name in own):
            raise ValueError("the rule's statistics do not fit the observations")
        labeller = copy.copy(self)
        vars(labeller).update(copy.deepcopy(state))
        return labeller


class FunctionLabeller(Labeller):
    """Calls a function of one :class:`Transition`."""

    def __init__(self, rule: Rule, labels: Sequence[Label], action_space: spaces.Space) -> None:
        self._rule = rule
        # SB3's algorithms hand a buffer their Box actions scaled to [-1, 1].
        self._unscale: Unscale | None = None
        if isinstance(action_space, spaces.Box) and action_space.is_bounded():
            low, high = action_space.low, action_space.high
            centre, reach = (high + low) / 2, (high - low) / 2
            self._unscale = lambda actions: centre + reach * actions
        self._position_of = {label: position for position, label in enumerate(labels)}

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        for row, transition in enumerate(arrivals.transitions(self._unscale)):
            try:
                label = self._rule(transition)
            # Never a ValueError: the Zoo would count it as a pruned trial and hide the fault.
            except Exception as error:
                given = f"{', '.join(Transition._fields)}, whose keys were {list(transition.info or ())}"
                raise self._failure(f"raised {error!r}. Its one argument has the fields {given}") from error
            try:
                positions[row] = self._position_of[label]
            except (KeyError, TypeError):
                positions[row] = self._position_of_other_spelling(label)

    def _position_of_other_spelling(self, label: Any) -> int:
        try:
            return self._position_of[plain_label(label)]
        except (KeyError, TypeError):
            raise self._failure(f"returned the unknown label {label!r}") from None

    def _failure(self, what: str) -> RuntimeError:
        name = getattr(self._rule, "__name__", repr(self._rule))
        return RuntimeError(
            f"The rule {name} {what}. It must return one of the labels in quotas: "
            f"{list(self._position_of)}. Nothing was stored."
        )
