"""Rules: which partition a transition belongs to."""

from sb3_mrm.rules.batched_rules import batched
from sb3_mrm.rules.built_in import BUILT_IN_RULES
from sb3_mrm.rules.labeller import Arrivals, Label, Labeller, Rule, Transition
from sb3_mrm.rules.partitions import DEMONSTRATIONS, MAX_PARTITIONS, Partitions, Shares, resolve_partitions

__all__ = [
    "BUILT_IN_RULES",
    "DEMONSTRATIONS",
    "MAX_PARTITIONS",
    "Arrivals",
    "Label",
    "Labeller",
    "Partitions",
    "Rule",
    "Shares",
    "Transition",
    "batched",
    "resolve_partitions",
]
