"""Replay buffers. Partitions, priorities, n-step returns and sequences are settings of one engine."""

from sb3_mrm.buffers.batches import Batch, SequenceBatch
from sb3_mrm.buffers.callback import PartitionStatsCallback
from sb3_mrm.buffers.her import PartitionedHerReplayBuffer
from sb3_mrm.buffers.replay import PartitionedReplayBuffer, PrioritizedReplayBuffer

__all__ = [
    "Batch",
    "PartitionStatsCallback",
    "PartitionedHerReplayBuffer",
    "PartitionedReplayBuffer",
    "PrioritizedReplayBuffer",
    "SequenceBatch",
]
