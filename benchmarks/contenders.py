"""Our buffers and their peers behind one interface, fed the same stream of steps."""

import itertools
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_mrm import PartitionedReplayBuffer

ACTIONS = spaces.Discrete(4)
SPACES = {
    "8 floats": spaces.Box(0, 1, (8,)),
    "Dict": spaces.Dict({"goal": spaces.Box(0, 1, (3,)), "state": spaces.Box(0, 1, (25,))}),
    "84x84x4": spaces.Box(0, 255, (4, 84, 84), np.uint8),
}
EPISODE_STEPS = 200
GAMMA = 0.99


def parts_of(space: spaces.Space) -> dict[str, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {"obs": space}


def episode(space: spaces.Space, n_envs: int) -> list[tuple]:
    """The arguments of SB3's ``add`` for one episode of random observations in each env."""
    random = np.random.default_rng(0)

    def observe() -> Any:
        parts = {
            key: (random.random((n_envs, *part.shape), np.float32) * part.high).astype(part.dtype)
            for key, part in parts_of(space).items()
        }
        return parts if isinstance(space, spaces.Dict) else parts["obs"]

    observations = [observe() for _ in range(EPISODE_STEPS + 1)]
    return [
        (
            *observations[step : step + 2],
            random.integers(4, size=n_envs),
            random.random(n_envs, np.float32),
            np.full(n_envs, step == EPISODE_STEPS - 1),
            [{"TimeLimit.truncated": False} for _ in range(n_envs)],
        )
        for step in range(EPISODE_STEPS)
    ]


def by_first_entry(partitions: int) -> dict[str, Any]:
    """A user's Python rule that spreads the stream evenly over ``partitions``."""

    def rule(t: Any) -> int:
        return (
            int(t.reward * partitions)
            if type(t.obs) is dict or t.obs.ndim > 1
            else int(t.obs.item(0) * partitions)
        )

    return {"rule": rule, "quotas": [1] * partitions}


class SB3:
    """A full buffer with SB3's interface: SB3's own, or ours when a class is given."""

    def __init__(
        self, size: int, space: spaces.Space, n_envs: int = 1, cls: Any = None, **keywords: Any
    ) -> None:
        if keywords.get("n_steps") or keywords.get("sequence_length"):
            keywords["gamma"] = GAMMA
        cls = cls or (
            DictReplayBuffer
            if isinstance(space, spaces.Dict)
            else NStepReplayBuffer
            if keywords
            else ReplayBuffer
        )
        self.buffer = cls(size, space, ACTIONS, "cpu", n_envs, **keywords)
        self._steps = itertools.cycle(episode(space, n_envs))
        for _ in range(size // n_envs + EPISODE_STEPS):
            self.add()

    def add(self) -> None:
        self.buffer.add(*next(self._steps))

    def draw_and_update(self, td_errors: np.ndarray) -> None:
        self.buffer.update_priorities(self.buffer.draw(len(td_errors)).handles, td_errors)


def ours(size: int, space: spaces.Space, n_envs: int = 1, **keywords: Any) -> SB3:
    return SB3(size, space, n_envs, PartitionedReplayBuffer, **keywords)


def _columns(step: tuple) -> dict[str, np.ndarray]:
    obs, next_obs = ({"obs": each} if isinstance(each, np.ndarray) else each for each in step[:2])
    return {
        **obs,
        **{f"next_{key}": part for key, part in next_obs.items()},
        "act": step[2],
        "rew": step[3],
        "done": step[4],
    }


def _stacked(steps: list[tuple]) -> dict[str, np.ndarray]:
    columns = [_columns(step) for step in steps]
    return {key: np.concatenate([each[key] for each in columns]) for key in columns[0]}


class Cpprb:
    def __init__(self, size: int, space: spaces.Space, n_envs: int = 1, prioritized: bool = True) -> None:
        import cpprb

        fields = {"act": {"dtype": np.int64}, "rew": {}, "done": {}}
        for key, part in parts_of(space).items():
            fields[key], fields[f"next_{key}"] = (
                {"shape": part.shape, "dtype": part.dtype} for _ in range(2)
            )
        self.buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(size, fields)
        steps = episode(space, n_envs)
        self._steps, block = itertools.cycle(map(_columns, steps)), _stacked(steps[:20])
        while self.buffer.get_stored_size() < size:
            self.buffer.add(**block)

    def add(self) -> None:
        self.buffer.add(**next(self._steps))

    def draw_and_update(self, td_errors: np.ndarray) -> dict[str, th.Tensor]:
        batch = self.buffer.sample(len(td_errors), beta=0.4)
        self.buffer.update_priorities(batch.pop("indexes"), td_errors)
        return {key: th.from_numpy(column) for key, column in batch.items()}


class Tianshou:
    """Its single-env buffer, which draws faster than its vector one, filled in bulk."""

    def __init__(self, size: int, space: spaces.Space) -> None:
        from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

        rows = {
            key: np.resize(column, (size, *column.shape[1:]))
            for key, column in _stacked(episode(space, 1)).items()
        }
        self._keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        obs, next_obs = (
            Batch({key: rows[prefix + key] for key in self._keys}) if self._keys else rows[prefix + "obs"]
            for prefix in ("", "next_")
        )
        done = rows["done"]
        self.buffer = PrioritizedReplayBuffer(size, alpha=0.6, beta=0.4)
        self.buffer.update(
            ReplayBuffer.from_data(obs, rows["act"], rows["rew"], done, done & False, done, next_obs)
        )

    def draw_and_update(self, td_errors: np.ndarray) -> list[th.Tensor]:
        batch, indices = self.buffer.sample(len(td_errors))
        self.buffer.update_weight(indices, td_errors)
        both = [batch.obs, batch.obs_next]
        observations = [each[key] for each in both for key in self._keys] if self._keys else both
        return [
            th.from_numpy(column)
            for column in (*observations, batch.act, batch.rew, batch.terminated, batch.weight)
        ]
