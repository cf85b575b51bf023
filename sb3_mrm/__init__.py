"""Partitioned and prioritized replay, and DQN variants, for Stable-Baselines3.

Importing the package registers its environments. The classes load on first use, so that programs
which need only the environments never wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_mrm import envs as envs

if TYPE_CHECKING:
    from sb3_mrm.buffers import PartitionedHerReplayBuffer as PartitionedHerReplayBuffer
    from sb3_mrm.buffers import PartitionedReplayBuffer as PartitionedReplayBuffer
    from sb3_mrm.buffers import PartitionStatsCallback as PartitionStatsCallback
    from sb3_mrm.buffers import PrioritizedReplayBuffer as PrioritizedReplayBuffer
    from sb3_mrm.dqn import DQN as DQN
    from sb3_mrm.dqn import QMixDQN as QMixDQN
    from sb3_mrm.dqn import Rainbow as Rainbow
    from sb3_mrm.dqn import RecurrentDDQN as RecurrentDDQN
    from sb3_mrm.rules import Transition as Transition
    from sb3_mrm.rules import batched as batched

__version__ = "0.2.0"

_SUBPACKAGE_OF = {
    "DQN": "dqn",
    "PartitionStatsCallback": "buffers",
    "PartitionedHerReplayBuffer": "buffers",
    "PartitionedReplayBuffer": "buffers",
    "PrioritizedReplayBuffer": "buffers",
    "QMixDQN": "dqn",
    "Rainbow": "dqn",
    "RecurrentDDQN": "dqn",
    "Transition": "rules",
    "batched": "rules",
}
__all__ = list(_SUBPACKAGE_OF)


def __getattr__(name: str) -> Any:
    if name not in _SUBPACKAGE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUBPACKAGE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
