"""Logs a buffer's partitions."""

import re

from stable_baselines3.common.callbacks import BaseCallback

from sb3_mrm.buffers.replay import PartitionedReplayBuffer

_BREAKS_CSV = re.compile(r'[,"\r\n]')  # SB3 does not quote its header.
_LONGEST_NAME = 30  # SB3's console table cuts keys short, and fails if two become equal.


class PartitionStatsCallback(BaseCallback):
    """Logs ``replay_fill/LABEL``, and likewise ``replay_arrivals``, ``replay_sampled_share``,
    ``replay_recent_share``, ``replay_td_error`` and ``replay_age``, whenever an episode ends, which is when
    SB3 writes its logs. It has a buffer without priorities collect TD errors too.
    """

    def _on_training_start(self) -> None:
        self._record()

    def _on_step(self) -> bool:
        if True in self.locals["dones"].tolist():
            self._record()
        return True

    def _on_training_end(self) -> None:
        self._record()

    def _record(self) -> None:
        buffer = getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, PartitionedReplayBuffer):
            raise TypeError(
                f"PartitionStatsCallback needs a model with a PartitionedReplayBuffer, not a "
                f"{type(buffer).__name__}. Set replay_buffer_class, or leave the callback out."
            )
        record, buffer.track_td_errors = self.logger.record, True
        for position, (label, stats) in enumerate(buffer.stats().items()):
            name = _BREAKS_CSV.sub("_", str(label))
            if name != str(label) or len(name) > _LONGEST_NAME:
                name = f"{position}_{name}"
            record(f"replay_fill/{name}", stats["stored"] / max(stats["capacity"], 1))
            for key in ("arrivals", "sampled_share", "recent_share", "td_error", "age"):
                if stats[key] is not None:
                    record(f"replay_{key}/{name}", stats[key])
