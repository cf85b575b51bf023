"""The arms of a study that lists none: a block with uniform, prioritized and partitioned replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sb3_mrm.errors import Location
from sb3_mrm.rules.partitions import DEMONSTRATIONS
from sb3_mrm.study.plan.keys import Number, checked
from sb3_mrm.zoo.blocks import Block, parameters

# These say what is learned from, not how it is drawn, so every arm keeps them.
_DATA_ARGUMENTS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict", DEMONSTRATIONS)


def uniform(block: Block) -> Block:
    if block.buffer_kwargs.get(DEMONSTRATIONS) is not None:
        return _with_buffer(block, "PartitionedReplayBuffer", "PartitionedHerReplayBuffer", rule="uniform")
    return _with_buffer(block, None, "HerReplayBuffer")


def prioritized(block: Block) -> Block:
    if "n_sampled_goal" in parameters(block.buffer_class):
        return _with_buffer(block, None, "PartitionedHerReplayBuffer", rule="uniform", scheme="proportional")
    return _with_buffer(block, "PrioritizedReplayBuffer", None)


class RuleFlags(NamedTuple):
    """``--rule`` and ``--quotas``, the latter each as LABEL:SHARE."""

    rule: str | None = None
    quotas: list[str] | None = None

    def partitioned(self, block: Block) -> Block:
        """A partitioned block with these. Another rule drops the old one's quotas and capacities."""
        if not block.is_partitioned:
            block = _with_buffer(block, "PartitionedReplayBuffer", "PartitionedHerReplayBuffer")
        if self.rule is not None:
            kept = {k: v for k, v in block.buffer_kwargs.items() if k not in ("quotas", "capacities")}
            block = block.override({"replay_buffer_kwargs": kept | {"rule": self.rule}}, Location("--rule"))
        if not self.quotas:
            return block
        location = Location("--quotas")
        shares = {label: share for label, _, share in (pair.rpartition(":") for pair in self.quotas)}
        if "" in shares or len(shares) < len(self.quotas):
            raise location.error("give each label once, with its share, as in crash:1 other:3.")
        return block.with_buffer_kwargs(quotas=checked(dict[str, Number], shares, location))

    def arms(self) -> dict[str, Callable[[Block], Block]]:
        return {"uniform": uniform, "prioritized": prioritized, "partitioned": self.partitioned}


def _with_buffer(block: Block, name: str | None, with_hindsight: str | None, **arguments: Any) -> Block:
    """The block with the buffer class ``name``, or with the other one if its own relabels goals."""
    relabels = "n_sampled_goal" in parameters(block.buffer_class)
    changes: dict[str, Any] = {"replay_buffer_class": with_hindsight if relabels else name}
    if isinstance(quotas := block.buffer_kwargs.get("quotas"), dict) and DEMONSTRATIONS in quotas:
        total = sum(quotas.values()) if len(quotas) > 1 else 1
        arguments["quotas"] = {DEMONSTRATIONS: quotas[DEMONSTRATIONS] / total}
    if kwargs := {k: v for k, v in block.buffer_kwargs.items() if k in _DATA_ARGUMENTS} | arguments:
        changes["replay_buffer_kwargs"] = kwargs
    return block.override(changes, Location("the default arms"))
