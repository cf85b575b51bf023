"""Checks the arguments of ``add`` and turns them into the plain arrays that kernels read."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_mrm.buffers.masks import MASK_COLUMNS, packed_masks
from sb3_mrm.buffers.records import CUT_SHORT, TERMINATED, TRUNCATED, Column
from sb3_mrm.buffers.storage.pool import Field

Observations = ArrayLike | Mapping[str, ArrayLike]
Infos = Sequence[dict[str, Any]] | dict[str, Any]  # SB3's dict per env, or Gymnasium's dict of arrays.

RESET_FOLLOWS = 16  # In an ending, beside a record's flags: the env may spend its next step on a reset.
_WORTH_NO_COPY = 4096  # Bytes.


class Step(NamedTuple):
    """One step of every env, apart from its observations."""

    rewards: np.ndarray
    dones: np.ndarray
    endings: np.ndarray  # Meaningful only where done.
    columns: np.ndarray  # Rows of bytes.


class StepReader:
    """Holds the step last read. Its ``obs`` and ``next_obs`` are a row of bytes per env."""

    def __init__(
        self, n_envs: int, fields: Sequence[Field], columns: Sequence[Column], mask_size: int
    ) -> None:
        values = np.zeros((n_envs, 1), [(name, dtype, shape) for name, dtype, shape, _ in columns])
        self.step = Step(
            np.zeros(n_envs, np.float32),
            np.zeros(n_envs, bool),
            np.zeros(n_envs, np.int32),
            values.view(np.uint8),
        )
        self._extras = {column.name: values[column.name][:, 0] for column in columns}
        self._actions = self._extras.pop("action")
        self._masks = [self._extras.pop(name) for name in MASK_COLUMNS if name in self._extras]
        self._mask_size = mask_size
        self._needs_extras = any(view.size for view in self._extras.values())
        self.infos: Sequence[dict[str, Any]] = ()
        self.is_from_gymnasium = False
        self._obs, self._next_obs = (_Rows(name, n_envs, fields) for name in ("obs", "next_obs"))
        self.obs = self.next_obs = np.zeros((0, 0), np.uint8)

    def read(
        self,
        obs: Observations,
        next_obs: Observations,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Infos,
        truncations: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        rewards, dones, endings, _ = self.step
        self.obs, self.next_obs = self._obs.read(obs), self._next_obs.read(next_obs)
        put(self._actions, action, "action")
        put(rewards, reward, "reward")
        put(dones, done, "done")
        if extras or self._needs_extras:
            for name, view in self._extras.items():
                put(view, (extras or {}).get(name, None if view.size else view), name)
        self.is_from_gymnasium = truncations is not None
        if not isinstance(infos, (list, tuple, np.ndarray)) or len(infos) != len(dones):
            if not isinstance(infos, dict):
                raise ValueError(
                    f"infos must be a list with a dict for each of {len(dones)} envs, or Gymnasium's dict."
                )
            infos = [_info_of(infos, env, len(dones)) for env in range(len(dones))]
            self.is_from_gymnasium = True
        self.infos = infos
        if self.is_from_gymnasium:
            self._read_gymnasium_endings(truncations)
        elif 1 in dones.tobytes():  # The quickest way to ask.
            for env in dones.nonzero()[0].tolist():
                endings[env] = TRUNCATED if infos[env].get("TimeLimit.truncated") else TERMINATED
        if self._masks:
            packed = packed_masks(self.infos, dones & (endings & TERMINATED != 0), self._mask_size)
            for view in self._masks:
                view[...] = packed

    def show(self, block: "StepReader", rows: slice) -> None:
        """Hold some rows of another reader. This one can read no more afterwards."""
        self.obs, self.next_obs, self.infos = block.obs[rows], block.next_obs[rows], block.infos[rows]
        self.step = Step(*[column[rows] for column in block.step])

    def _read_gymnasium_endings(self, truncations: ArrayLike | None) -> None:
        """So far ``dones`` holds the terminations alone."""
        dones, endings = self.step.dones, self.step.endings
        endings[:] = np.where(dones, TERMINATED, CUT_SHORT) | RESET_FOLLOWS
        if truncations is not None:
            put(truncated := np.empty_like(dones), truncations, "truncations")
            dones |= truncated
        self.infos = list(self.infos)
        for env, info in enumerate(self.infos):
            if "final_obs" in info:  # It was reset within this step, so the rest is of its next episode.
                dones[env] = True
                endings[env] &= ~RESET_FOLLOWS
                self.next_obs = self._next_obs.with_row(self.next_obs, env, info["final_obs"])
                self.infos[env] = info | info.get("final_info", {})


def _info_of(infos: dict[str, Any], env: int, n_envs: int) -> dict[str, Any]:
    """One env's part of Gymnasium's infos, in which ``_KEY`` tells which envs have ``KEY``."""
    masks, info = {f"_{key}" for key in infos}, {}
    for key, value in infos.items():
        if key in masks or (f"_{key}" in infos and not infos[f"_{key}"][env]):
            continue
        if isinstance(value, dict):
            info[key] = _info_of(value, env, n_envs)
        elif isinstance(value, np.ndarray) and value.shape[:1] == (n_envs,):
            info[key] = value[env]
        else:  # As from a single env.
            info[key] = value
    return info


class _Rows:
    """Turns an observation of every env into rows of bytes."""

    def __init__(self, name: str, n_envs: int, fields: Sequence[Field]) -> None:
        self._name, self._rows = name, np.zeros((n_envs, sum(field.size for field in fields)), np.uint8)
        self._views = {field.key: field.view(self._rows) for field in fields}
        self._only = self._views.get(None)
        self._is_large = self._rows.size >= _WORTH_NO_COPY

    def read(self, value: Any) -> np.ndarray:
        if (only := self._only) is None:
            for key, view in self._views.items():
                try:
                    part = value[key]
                except (KeyError, IndexError, TypeError):
                    raise ValueError(
                        f"This buffer takes Dict observations with the keys {list(self._views)}."
                    ) from None
                put(view, part, key)
        elif (
            self._is_large
            and type(value) is np.ndarray
            and (value.dtype, value.shape) == (only.dtype, only.shape)
        ):
            return value.ravel().view(np.uint8).reshape(self._rows.shape)
        else:
            put(only, value, self._name)
        return self._rows

    def with_row(self, rows: np.ndarray, env: int, value: Any) -> np.ndarray:
        """``rows`` with another observation for one env. The caller's array stays as it is."""
        self._rows[...] = rows
        for key, view in self._views.items():
            put(view[env : env + 1], [value if key is None else value[key]], "final_obs")
        return self._rows


def put(target: np.ndarray, value: Any, name: str | None) -> None:
    if type(value) is np.ndarray and value.dtype is target.dtype and value.shape == target.shape:
        target[...] = value
        return
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of numbers of shape {target.shape}, not {value!r:.80}.")
    if given.shape != target.shape:
        # Axes of length 1 may come and go, and each env's part may be flat. Nothing is broadcast.
        if given.squeeze().shape != target.squeeze().shape and given.shape != (len(target), target[0].size):
            raise ValueError(
                f"{name} has shape {given.shape}, but this buffer takes {target.shape}, with n_envs="
                f"{len(target)} first. Use the spaces and n_envs that it was built with."
            )
        given = given.reshape(target.shape)
    if target.dtype.kind in "fb" or given.dtype == target.dtype:
        target[...] = given
        return
    with np.errstate(invalid="ignore"):
        target[...] = given
    if (target != given).any():
        raise ValueError(
            f"{name} has values that the space's {target.dtype} cannot hold. Declare a wider space."
        )
