"""``--rule`` and ``--quotas``, which ``study`` and ``tune`` share."""

from typing import NamedTuple

from sb3_mrm.errors import Location
from sb3_mrm.study.entries import as_number
from sb3_mrm.zoo.blocks import Block


class RuleFlags(NamedTuple):
    rule: str | None
    quotas: list[str]  # each as LABEL:SHARE

    def applied_to(self, block: Block) -> Block:
        """A partitioned block with these. Another rule drops the old one's quotas and capacities."""
        if self.rule is not None:
            kept = {k: v for k, v in block.buffer_kwargs.items() if k not in ("quotas", "capacities")}
            block = block.override({"replay_buffer_kwargs": kept | {"rule": self.rule}}, Location("--rule"))
        if not self.quotas:
            return block
        location = Location("--quotas")
        shares = {label: share for label, _, share in (pair.rpartition(":") for pair in self.quotas)}
        if "" in shares or len(shares) < len(self.quotas):
            raise location.error("give each label once, with its share, as in crash:1 other:3.")
        return block.with_buffer_kwargs(
            quotas={label: as_number(share, location) for label, share in shares.items()}
        )


NO_RULE_FLAGS = RuleFlags(None, [])
