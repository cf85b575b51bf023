"""Where each part of an observation lies in its row of bytes."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape


class Field(NamedTuple):
    """One Dict key's place in a row. Any other space is a single field with no key."""

    key: str | None
    dtype: np.dtype
    env_shape: tuple[int, ...]
    sample_shape: tuple[int, ...]  # SB3 samples a Discrete as (1,).
    offset: int
    size: int

    def view(self, rows: np.ndarray) -> np.ndarray:
        """This field of each row of bytes, typed and shaped as the env gives it."""
        values = rows[:, self.offset : self.offset + self.size].view(self.dtype)
        return values.reshape(len(rows), *self.env_shape)


def fields_of(space: spaces.Space) -> list[Field]:
    parts: dict[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
    fields, offset = [], 0
    for key, part in parts.items():
        sample_shape = get_obs_shape(part)
        if part.shape is None or isinstance(sample_shape, dict):
            raise ValueError(f"The observation key {key!r} is a nested space. Flatten it with a wrapper.")
        if math.prod(part.shape) != math.prod(sample_shape):
            raise ValueError(f"SB3 cannot store observations of {part}. Flatten them with a wrapper.")
        dtype = np.dtype(part.dtype)
        size = dtype.itemsize * math.prod(sample_shape)
        fields.append(Field(key, dtype, part.shape, sample_shape, offset, size))
        offset += size
    return fields
