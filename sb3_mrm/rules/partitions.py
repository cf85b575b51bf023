"""Turns a user's rule, quotas and capacities into checked partitions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_mrm.checks import find_function, real_number, suggestion
from sb3_mrm.rules.batched_rules import BatchedLabeller, is_batched
from sb3_mrm.rules.built_in import BUILT_IN_RULES, BuiltInRule
from sb3_mrm.rules.labeller import FunctionLabeller, Label, Labeller, Rule, Transition, plain_label

MAX_PARTITIONS = 4096
DEMONSTRATIONS = "demonstrations"

Shares = Mapping[Any, float] | Sequence[float] | np.ndarray


class Partitions(NamedTuple):
    """The rule's quotas and capacities are shares that sum to 1, in the order of ``labels``.

    Demonstrations come last. They have no capacity, and their quota is their share of each batch.
    """

    labeller: Labeller
    labels: tuple[Label, ...]
    quotas: tuple[float, ...]
    capacities: tuple[float, ...] | None
    rate_limit: float  # The most that a row is drawn, as a multiple of the uniform rate.
    follows_stream: bool  # Whether the oldest row goes first, and shares grow with what is held.
    scheme: str | None  # The priorities that come with the rule.
    rule_partitions: int


def resolve_partitions(
    rule: Rule | str,
    quotas: Shares | None,
    capacities: Shares | str | None,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    has_demonstrations: bool = False,
) -> Partitions:
    """Check a buffer's partition settings and fill in a built-in rule's defaults."""
    if has_demonstrations:
        if not (isinstance(quotas, Mapping) and DEMONSTRATIONS in quotas):
            return _with_demonstrations(
                resolve_partitions(rule, quotas, capacities, observation_space, action_space)
            )
        labels_alone = {label: 1 for label in quotas if label != DEMONSTRATIONS} or None
        partitions = resolve_partitions(rule, labels_alone, capacities, observation_space, action_space, True)
        return partitions._replace(quotas=changed_quotas(partitions, partitions.quotas, quotas))
    if isinstance(rule, str) and (make := BUILT_IN_RULES.get(rule.lower())):
        defaults = make(observation_space, action_space)
    else:
        function = _find_function(rule)
        if quotas is None:
            raise ValueError(
                f"The rule {rule!r} needs quotas: a share of the batch for each label that it returns, "
                "such as quotas={'crash': 1, 'other': 3}, or --quotas crash:1 other:3 in study and tune."
            )
        by_label = _by_label("quotas", quotas)
        kind = BatchedLabeller if is_batched(function) else FunctionLabeller
        defaults = BuiltInRule(kind(function, list(by_label), action_space), by_label)

    labels = tuple(defaults.quotas)
    if capacities is None:
        capacities = defaults.capacities
    elif isinstance(capacities, str) and capacities.lower() == "shared":
        capacities = None
    capacity_shares = None if capacities is None else ordered_shares("capacities", capacities, labels)
    if capacity_shares is not None and 0 in capacity_shares:
        raise ValueError(
            f"capacities must all be positive, not {capacities!r}. "
            "To keep a label out of training, give it a quota of 0."
        )
    quota_shares = ordered_shares("quotas", defaults.quotas if quotas is None else quotas, labels)
    options = defaults.rate_limit, defaults.follows_stream, defaults.scheme, len(labels)
    return Partitions(defaults.labeller, labels, quota_shares, capacity_shares, *options)


def _with_demonstrations(partitions: Partitions) -> Partitions:
    if partitions.rule_partitions == MAX_PARTITIONS:
        raise ValueError(f"Demonstrations need a partition. Give the rule fewer than {MAX_PARTITIONS:,}.")
    return partitions._replace(labels=(*partitions.labels, DEMONSTRATIONS), quotas=(*partitions.quotas, 0.5))


def batch_shares(partitions: Partitions, quotas: Sequence[float]) -> dict[Label, float]:
    """Each label's share of a whole batch. The rule's quotas divide what the demonstrations leave."""
    count = partitions.rule_partitions
    left = 1 - sum(quotas[count:])
    shares = *(quota * left for quota in quotas[:count]), *quotas[count:]
    return dict(zip(partitions.labels, shares, strict=True))


def changed_quotas(partitions: Partitions, old: Sequence[float], given: Shares) -> tuple[float, ...]:
    """The quotas after a user's change, which may name only the demonstrations, or only the rest."""
    labels, count = partitions.labels, partitions.rule_partitions
    by_label = _by_label("quotas", given)
    if count == len(labels) or (
        DEMONSTRATIONS not in by_label and (isinstance(given, Mapping) or len(given) <= count)
    ):
        return *ordered_shares("quotas", given, labels[:count]), *old[count:]
    if len(by_label) == 1:
        return *old[:count], real_number(
            "The share of demonstrations, given alone,", by_label[DEMONSTRATIONS], 0, 1
        )
    *of_rule, share = ordered_shares("quotas", given, labels)
    total = math.fsum(of_rule)
    return *([each / total for each in of_rule] if total else old[:count]), share


def ordered_shares(name: str, shares: Shares | str, labels: Sequence[Label]) -> tuple[float, ...]:
    """A mapping by label or a list by position, as shares in the order of ``labels``."""
    by_label = _by_label(name, shares)
    if not isinstance(shares, Mapping):
        if len(by_label) != len(labels):
            raise ValueError(f"{name} has {len(by_label)} entries; give one for each of {list(labels)}.")
        by_label = dict(zip(labels, by_label.values(), strict=True))
    if set(by_label) != set(labels):
        hints = "".join(suggestion(label, labels) for label in list(set(by_label) - set(labels))[:1])
        raise ValueError(
            f"{name} has the labels {list(by_label)}, but must have the rule's: {list(labels)}.{hints} "
            "Change one of the two; with no rule given, it is 'auto'."
        )
    total = math.fsum(by_label.values())
    if total == 0:
        raise ValueError(f"{name} are all zero; at least one must be positive.")
    # A smaller share would never be drawn, and dividing by it could overflow.
    return tuple(by_label[label] / total if by_label[label] > 1e-100 * total else 0.0 for label in labels)


def _by_label(name: str, shares: Any) -> dict[Label, float]:
    is_list = isinstance(shares, list | tuple) or (isinstance(shares, np.ndarray) and shares.ndim == 1)
    if not (is_list or isinstance(shares, Mapping)):
        raise ValueError(f"{name} must be a mapping from label to share, or a list, not {shares!r}.")
    if not 1 <= len(shares) <= MAX_PARTITIONS:
        raise ValueError(f"{name} has {len(shares):,} entries; give from 1 to {MAX_PARTITIONS:,}.")
    by_label = {
        plain_label(label): real_number(f"{name}[{label!r}]", share, 0, 1e100)
        for label, share in (enumerate(shares) if is_list else shares.items())
    }
    if len(by_label) < len(shares):
        raise ValueError(f"{name} names a label twice (3 and '3' are the same label): {list(shares)}.")
    are_positions = set(by_label) == set(range(len(by_label)))
    return dict(sorted(by_label.items())) if are_positions else by_label


def _find_function(rule: Rule | str) -> Rule:
    if callable(rule):
        return rule
    if isinstance(rule, str) and rule.lower().startswith("info:") and (key := rule[5:].strip()):

        def read_info(t: Transition) -> Label:
            return t.info[key]

        read_info.__name__ = repr(rule)
        return read_info
    if not (isinstance(rule, str) and "." in rule):
        raise ValueError(
            f"Unknown rule {rule!r}.{suggestion(rule, BUILT_IN_RULES)} Give a function, its dotted "
            f"import path, 'info:KEY' or one of {list(BUILT_IN_RULES)}."
        )
    return find_function("The rule", rule)
