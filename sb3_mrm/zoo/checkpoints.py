"""Saves a model with all that belongs to it, so that a kill or a full disk leaves no half of one."""

import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from rl_zoo3.callbacks import SaveVecNormalizeCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.save_util import open_path, save_to_pkl

from sb3_mrm.files import PathOrFile, reading, save_whole
from sb3_mrm.zoo.patches import overriding

STATISTICS = "vecnormalize.pkl"


def saving_whole(algorithm: type[BaseAlgorithm], saved_as: Mapping[str, object]) -> type[BaseAlgorithm]:
    """A subclass whose zip appears complete, with its statistics inside and the values of ``saved_as``."""

    class SavingWhole(algorithm):  # type: ignore[valid-type, misc]
        def save(self, path: PathOrFile, *args: object, **kwargs: object) -> None:
            content = io.BytesIO()
            with overriding(self.__dict__, saved_as):
                super().save(content, *args, **kwargs)
            if normalizer := self.get_vec_normalize_env():
                with ZipFile(content, "a") as archive:
                    archive.writestr(STATISTICS, pickle.dumps(normalizer))
            save_whole(lambda target: open_path(target, "w").write(content.getbuffer()), "zip", path)

        def save_replay_buffer(self, path: PathOrFile) -> None:
            save_whole(super().save_replay_buffer, "pkl", path)

    SavingWhole.__name__ = algorithm.__name__
    return SavingWhole


def save_statistics(model: BaseAlgorithm, path: PathOrFile) -> None:
    """Write the model's ``VecNormalize``, if it has one, where the stock Zoo and SB3's users look for it."""
    if normalizer := model.get_vec_normalize_env():
        save_whole(save_to_pkl, "pkl", path, normalizer)


def read_statistics(agent: Path, env_name: str) -> bytes | None:
    """A saved model's pickled ``VecNormalize``: its own, or else its checkpoint's, or else its run's."""
    with reading(agent), ZipFile(agent) as archive:
        if STATISTICS in archive.namelist():
            return archive.read(STATISTICS)
    path = beside_checkpoint(agent, "vecnormalize") or agent.parent / env_name / STATISTICS
    if not path.exists():
        return None
    print(f"{agent.name} holds no VecNormalize statistics; using {path}")
    with reading(path):
        pickle.loads(content := path.read_bytes())
    return content


def beside_checkpoint(agent: Path, kind: str) -> Path | None:
    """The ``"replay_buffer"`` or ``"vecnormalize"`` file of a checkpoint, if ``agent`` is one and has it."""
    name, is_checkpoint = re.subn(r"_(\d+_steps)\.zip$", rf"_{kind}_\1.pkl", agent.name)
    return agent.with_name(name) if is_checkpoint and agent.with_name(name).exists() else None


class SaveCheckpoints(CheckpointCallback):
    """Writes the zip last: a checkpoint is found by its zip, and so only once it is whole."""

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq == 0:
            model: Any = self.model
            if self.save_replay_buffer and hasattr(model, "replay_buffer"):
                model.save_replay_buffer(self._checkpoint_path("replay_buffer_", "pkl"))
            save_statistics(model, self._checkpoint_path("vecnormalize_", "pkl"))
            model.save(self._checkpoint_path(extension="zip"))
        return True


class SaveStatistics(SaveVecNormalizeCallback):
    """The Zoo's callback for a new best model, which would write over the old file in place."""

    def _on_step(self) -> bool:
        save_statistics(self.model, Path(self.save_path, STATISTICS))
        return True
