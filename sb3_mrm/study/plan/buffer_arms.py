"""The arms of a study that lists none: a block with uniform, prioritized and partitioned replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sb3_mrm.errors import Location
from sb3_mrm.rules.partitions import DEMONSTRATIONS
from sb3_mrm.study.plan.keys import Number, checked
from sb3_mrm.zoo.blocks import Block

# These say what is learned from and where it is held, not how it is drawn, so every arm keeps them.
_ONLY_IN_OURS = (DEMONSTRATIONS, "storage_dir", "compression")
_DATA_ARGUMENTS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict", *_ONLY_IN_OURS)


def uniform(block: Block) -> Block:
    if block.buffer_kwargs.keys() & _ONLY_IN_OURS:
        return _with_buffer(block, "PartitionedReplayBuffer", "PartitionedHerReplayBuffer", rule="uniform")
    return _with_buffer(block, None, "HerReplayBuffer")


def prioritized(block: Block) -> Block:
    if block.has_hindsight:
        return _with_buffer(block, None, "PartitionedHerReplayBuffer", rule="uniform", scheme="proportional")
    return _with_buffer(block, "PrioritizedReplayBuffer", None)


class RuleFlags(NamedTuple):
    """``--rule`` and ``--quotas``, the latter each as LABEL:SHARE."""

    rule: str | None = None
    quotas: list[str] | None = None

    def partitioned(self, block: Block) -> Block:
        """A partitioned block with these. Another rule drops the old one's quotas and capacities.

        Demonstrations keep their share, as in the other arms, unless ``--quotas`` names it.
        """
        shown = _quota_of_demonstrations(block)
        if not block.is_partitioned:
            block = _with_buffer(block, "PartitionedReplayBuffer", "PartitionedHerReplayBuffer")
        if self.rule is not None:
            kept = {k: v for k, v in block.buffer_kwargs.items() if k not in ("quotas", "capacities")}
            kept |= {"rule": self.rule} | ({"quotas": shown} if shown else {})
            block = block.override({"replay_buffer_kwargs": kept}, Location("--rule"))
        if not self.quotas:
            return block
        location = Location("--quotas")
        shares = {label: share for label, _, share in (pair.rpartition(":") for pair in self.quotas)}
        if "" in shares or len(shares) < len(self.quotas):
            raise location.error("give each label once, with its share, as in crash:1 other:3.")
        quotas = checked(dict[str, Number], shares, location)
        if shown and DEMONSTRATIONS not in quotas:
            rest = (1 - shown[DEMONSTRATIONS]) / (sum(quotas.values()) or 1)
            quotas = {label: quota * rest for label, quota in quotas.items()} | shown
        return block.with_buffer_kwargs(quotas=quotas)

    def arms(self) -> dict[str, Callable[[Block], Block]]:
        return {"uniform": uniform, "prioritized": prioritized, "partitioned": self.partitioned}


def _with_buffer(block: Block, name: str | None, with_hindsight: str | None, **arguments: Any) -> Block:
    """The block with the buffer class ``name``, or with the other one if its own relabels goals."""
    changes: dict[str, Any] = {"replay_buffer_class": with_hindsight if block.has_hindsight else name}
    if shown := _quota_of_demonstrations(block):
        arguments["quotas"] = shown
    if kwargs := {k: v for k, v in block.buffer_kwargs.items() if k in _DATA_ARGUMENTS} | arguments:
        changes["replay_buffer_kwargs"] = kwargs
    return block.override(changes, Location("the default arms"))


def _quota_of_demonstrations(block: Block) -> dict[str, float]:
    """Quotas that name only their share of a batch, or none if the block leaves that to the buffer."""
    quotas = block.buffer_kwargs.get("quotas")
    if not (DEMONSTRATIONS in block.buffer_kwargs and isinstance(quotas, dict) and DEMONSTRATIONS in quotas):
        return {}
    quotas = checked(dict[Any, Number], quotas, block.location_of("replay_buffer_kwargs") / "quotas")
    total = sum(quotas.values()) if len(quotas) > 1 else 1
    return {DEMONSTRATIONS: quotas[DEMONSTRATIONS] / (total or 1)}
