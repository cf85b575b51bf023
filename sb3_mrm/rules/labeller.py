"""What a rule sees, and how a buffer asks it for labels."""

import copy
import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from sb3_mrm.rules.env_view import ORIGINAL_LAST_OBS, EnvView
from sb3_mrm.stale_code import StaleCodeError

Label = Hashable

_JSON_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false|null")
# Labels that by custom mean "nothing happened", and how many answers each counts as before it has any.
_PRIOR_COUNTS: dict[Label, float] = {"other": math.inf, None: math.inf, False: 20}


class Transition[ObsType, ActType](NamedTuple):
    """One step of one env, as the env saw it: before SB3 normalizes, transposes or scales anything.

    An n-step window or a sequence appears as one transition: its first step's ``obs`` and ``action``,
    the plain sum of its rewards, and the rest from its last step. A rule that reads ``info`` is asked
    again with each earlier step's, and the window gets the rarest of the answers.
    """

    obs: ObsType
    action: ActType
    reward: float
    next_obs: ObsType
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Window(Transition):
    """Notes whether the rule has looked at ``info``."""

    info_was_read = False

    @property
    def info(self) -> dict[str, Any]:
        self.info_was_read = True
        return super().info

    def __iter__(self) -> Iterator[Any]:
        self.info_was_read = True
        return super().__iter__()


Rule = Callable[[Transition], Label]
Unscale = Callable[[np.ndarray], np.ndarray]  # From stored actions to the env's, as a new array.


class Arrivals(Protocol):
    """The windows that one ``add`` closed. Each view of them is built only when asked for."""

    count: int
    span: int  # The most steps in a window.
    outcomes: np.ndarray  # Its first rows have each window's ``reward``, ``length`` and ``terminated``.

    def transitions(self, unscale: Unscale | None) -> list[Transition]: ...

    def as_arrays(self, unscale: Unscale | None) -> Transition:
        """The same as one transition of new arrays, with a list of infos."""

    def earlier_infos(self, row: int) -> list[dict[str, Any]]:
        """The infos of a window's steps before its last, latest first."""

    def features(self, entries: Sequence[np.ndarray]) -> np.ndarray:
        """A row of floats from each window's first observation: these entries of each flattened Dict key."""


def plain_label(label: Label) -> Label:
    """Undo what JSON does to a key when SB3 saves a model: ``"3"`` is ``3``, ``"null"`` is ``None``."""
    if isinstance(label, np.generic):
        label = label.item()
    return json.loads(label) if isinstance(label, str) and _JSON_SCALAR.fullmatch(label) else label


def _array_types(value: Any) -> Any:
    """What a kernel relies on in a labeller's attribute: each array's shape and dtype."""
    if isinstance(value, list):
        return list(map(_array_types, value))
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
        if state.keys() != own.keys() or any(
            _array_types(state[name]) != _array_types(own[name]) for name in own
        ):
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
        self._prior_counts = [_PRIOR_COUNTS.get(label, 0) for label in labels]
        self.env_view = EnvView()
        self.answers = np.zeros(len(labels), np.int64)  # How often the rule gave each label for a window.

    def state(self) -> dict[str, Any]:
        return {"answers": self.answers}

    def with_state(self, state: dict[str, Any]) -> Labeller:
        return super().with_state(self.state() | state)  # Format 1 counted no answers.

    def label(self, arrivals: Arrivals, positions: np.ndarray) -> None:
        self.env_view.follow_model()
        transitions = arrivals.transitions(self._unscale)
        for row, t in enumerate(transitions):
            if t.terminated or t.truncated or self.env_view.transposed:
                transitions[row] = self._as_the_env_saw(t)
        if arrivals.span == 1:
            for row, transition in enumerate(transitions):
                positions[row] = self._ask(transition)
            return
        all_answers = [self._ask_of_each_info(each, arrivals, row) for row, each in enumerate(transitions)]
        self._choose_rarest(all_answers, positions)

    def _choose_rarest(self, all_answers: list[list[int]], positions: np.ndarray) -> None:
        """It counts the answers, so it comes once the rule can no longer fail."""
        for row, answers in enumerate(all_answers):
            for position in answers:
                self.answers[position] += 1
            positions[row] = min(answers, key=lambda at: self.answers.item(at) + self._prior_counts[at])

    def _as_the_env_saw(self, t: Transition) -> Transition:
        if ORIGINAL_LAST_OBS in (t.info or ()):
            t = t._replace(next_obs=copy.deepcopy(t.info[ORIGINAL_LAST_OBS]))
        in_env_layout = self.env_view.in_env_layout
        return t._replace(obs=in_env_layout(t.obs), next_obs=in_env_layout(t.next_obs))

    def _ask_of_each_info(self, transition: Transition, arrivals: Arrivals, row: int) -> list[int]:
        window = tuple.__new__(Window, transition)
        answers = [self._ask(window)]
        for info in arrivals.earlier_infos(row) if window.info_was_read else ():
            # The rule may count on a key that goes with the last step's reward or observation.
            with suppress(RuntimeError):
                answers.append(self._ask(Transition(*transition[:4], False, False, info)))
        return answers

    def _ask(self, transition: Transition) -> int:
        try:
            label = self._rule(transition)
        except StaleCodeError:
            raise
        # Never a ValueError: the Zoo would count it as a pruned trial and hide the fault.
        except Exception as error:
            given = f"{', '.join(Transition._fields)}, whose keys were {list(transition.info or ())}"
            raise self._failure(f"raised {error!r}. Its one argument has the fields {given}") from error
        return self._position(label)

    def _position(self, label: Label) -> int:
        try:
            return self._position_of[label if label in self._position_of else plain_label(label)]
        except (KeyError, TypeError):
            raise self._failure(f"returned the unknown label {label!r}") from None

    def _failure(self, what: str) -> RuntimeError:
        name = getattr(self._rule, "__name__", repr(self._rule))
        return RuntimeError(
            f"The rule {name} {what}. It must return one of the labels in quotas: "
            f"{list(self._position_of)}. Nothing was stored."
        )
