"""Saves a model with all that belongs to it, so that a kill or a full disk leaves no half of one."""

import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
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


def save_model(model: BaseAlgorithm, path: PathOrFile, statistics_path: PathOrFile) -> None:
    """Save a model, after a copy of its statistics in the place where the stock Zoo looks for them."""
    if normalizer := model.get_vec_normalize_env():
        save_whole(save_to_pkl, "pkl", statistics_path, normalizer)
    save_whole(model.save, "zip", path)  # the Zoo's ParallelTrainCallback replaces this method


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
            save_model(model, self._checkpoint_path("", "zip"), self._checkpoint_path("vecnormalize_", "pkl"))
        return True


class SaveBest(BaseCallback):
    """Saves a new best model, which the Zoo would write over the old one in place."""

    def __init__(self, run_folder: Path, env_name: str) -> None:
        super().__init__()
        self._paths = run_folder / "best_model.zip", run_folder / env_name / STATISTICS

    def _on_step(self) -> bool:
        save_model(self.model, *self._paths)
        return True
