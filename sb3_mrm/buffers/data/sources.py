"""Finds the episodes in whatever a user has them in."""

import os
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import load_from_pkl

from sb3_mrm.buffers.data.episode import Episode, Units
from sb3_mrm.extras import require

_MINARI_ID = re.compile(r"\w[-\w/]*-v[0-9]+")
_KINDS = "a list of episodes, a Minari dataset or its id, a replay buffer, or the path of one of these"


def open_source(source: Any) -> Any:
    """What a path or a Minari id names. Anything else is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    for file in (path, Path(f"{path}.pkl")):  # SB3 adds the suffix when it saves.
        if file.is_file():
            try:
                return load_from_pkl(file)
            except (pickle.UnpicklingError, EOFError) as error:
                raise ValueError(f"{file} is no saved buffer, or is damaged. Give {_KINDS}.") from error
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return require("minari", "minari").MinariDataset(folder)
    missing = f"There is no file or dataset's folder {str(source)!r}"
    if not (isinstance(source, str) and _MINARI_ID.fullmatch(source)):
        raise FileNotFoundError(f"{missing}. Give {_KINDS}.")
    try:
        return require("minari", "minari").load_dataset(source)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{missing}, and no such Minari dataset on this machine. "
            f"If it is a public one, run: minari download {source}"
        ) from None


def checked_episodes(source: Any, units: Units) -> list[Episode]:
    if isinstance(source, Mapping):
        source = [source]
    if not isinstance(source, Iterable):
        raise TypeError(f"Give {_KINDS}, not a {type(source).__name__}.")
    episodes = []
    for index, given in enumerate(source):
        try:
            episodes.append(units.from_env(given))
        except ValueError as error:
            raise ValueError(f"Episode {index} does not fit. {error} Nothing was stored.") from None
    return episodes
