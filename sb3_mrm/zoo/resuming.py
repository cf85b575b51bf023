"""What ``train -i`` loads beside the model."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.callbacks import BaseCallback

from sb3_mrm.buffers import PartitionedReplayBuffer
from sb3_mrm.buffers.sb3.fit import check_fit
from sb3_mrm.files import DamagedFileError, reading
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.errors import Place

_ADVICE = "Keep the setting, or move that file away to start with an empty buffer."


def saved_block(algo: str, env: str, config: Path) -> Block:
    """The block that a run was trained with, from the ``config.yml`` that the Zoo wrote."""
    place = Place(str(config))
    with suppress(yaml.YAMLError):
        if values := yaml.unsafe_load(config.read_bytes()):  # as the Zoo does; it holds Python objects
            return Block(algo, env).override(values, place)
    raise place.error("cannot read the run's settings; pass them with -conf.")


def beside_checkpoint(agent: Path, kind: str) -> Path | None:
    """The ``"replay_buffer"`` or ``"vecnormalize"`` file of a checkpoint, if ``agent`` is one and has it."""
    name, is_checkpoint = re.subn(r"_(\d+_steps)\.zip$", rf"_{kind}_\1.pkl", agent.name)
    return agent.with_name(name) if is_checkpoint and agent.with_name(name).exists() else None


def load_buffer(model: Any, agent: Path, truncate_last_trajectory: bool, place: Place) -> None:
    """Load the saved buffer with the model's quotas. Its other settings are fixed, and so must agree."""
    path = beside_checkpoint(agent, "replay_buffer") or agent.with_name("replay_buffer.pkl")
    if not path.exists():
        print("The replay buffer starts empty: the model was saved without --save-replay-buffer.")
        return
    print(f"Replay buffer: {path}")
    wanted = model.replay_buffer
    try:
        with reading(path):
            model.load_replay_buffer(path, truncate_last_traj=truncate_last_trajectory)
        check_fit(model.replay_buffer, model, replaces=wanted, exact=True)
    except DamagedFileError:
        raise
    except ValueError as error:
        raise place.error(f"cannot load {path}. {str(error).rstrip('.')}. {_ADVICE}") from error
    if isinstance(wanted, PartitionedReplayBuffer):
        model.replay_buffer.set_quotas(wanted.quotas)


class ShorterWarmUp(BaseCallback):
    """Counts a loaded buffer's steps towards ``learning_starts``, or a trained agent would act at random.

    It is lowered only between rollouts, where SB3 reads it. Checkpoints are saved during them, and keep it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._as_set = model, model.learning_starts
        self._left = max(self._as_set - model.replay_buffer.size() * model.n_envs, 0)

    def lower(self) -> None:
        self._model.learning_starts = self._left

    def restore(self) -> None:
        self._model.learning_starts = self._as_set

    _on_training_start = _on_rollout_end = lower
    _on_rollout_start = restore

    def _on_step(self) -> bool:
        return True
