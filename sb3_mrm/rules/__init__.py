"""Rules: which partition a transition belongs to."""

from sb3_mrm.rules.built_in import BUILT_IN_RULES
from sb3_mrm.rules.labeller import Arrivals, Label, Labeller, Rule, Transition
from sb3_mrm.rules.partitions import MAX_PARTITIONS, Partitions, Shares, resolve_partitions

__all__ = [
    "BUILT_IN_RULES",
    "MAX_PARTITIONS",
    "Arrivals",
    "Label",
    "Labeller",
    "Partitions",
    "Rule",
    "Shares",
    "Transition",
    "resolve_partitions",
]
