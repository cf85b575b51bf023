"""One way to build, draw from and interrupt both SB3's replay buffers and ours."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers import PartitionedReplayBuffer

# Limits on one draw of several batches, which should stay in the processor's cache.
_MAX_ROWS = 512
_MAX_OBSERVATION_ENTRIES = 2**17


def choose_buffer(
    buffer_class: type[ReplayBuffer] | None,
    kwargs: dict[str, Any],
    observation_space: spaces.Space,
    n_steps: int,
    gamma: float,
) -> tuple[type[ReplayBuffer], dict[str, Any]]:
    """Return the buffer class and its keywords, with the algorithm's ``n_steps`` and ``gamma`` passed on."""
    if buffer_class in (None, ReplayBuffer, DictReplayBuffer):
        is_dict = isinstance(observation_space, spaces.Dict)
        if n_steps == 1:
            return buffer_class or (DictReplayBuffer if is_dict else ReplayBuffer), dict(kwargs)
        buffer_class = PartitionedReplayBuffer if is_dict else NStepReplayBuffer
        kwargs = {"rule": "uniform", **kwargs} if is_dict else kwargs
    assert buffer_class is not None
    if issubclass(buffer_class, (PartitionedReplayBuffer, NStepReplayBuffer)):
        # SB3 tells users to give n_steps to the buffer alone, so the algorithm's default gives way.
        if n_steps == 1:
            n_steps = kwargs.get("n_steps", 1)
        return buffer_class, pass_on(kwargs, n_steps=n_steps, gamma=gamma)
    if n_steps not in (1, kwargs.get("n_steps")):
        raise ValueError(
            f"{buffer_class.__name__} has no n-step returns: set n_steps=1 or use PartitionedReplayBuffer"
        )
    return buffer_class, dict(kwargs)


def pass_on(kwargs: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """Add the algorithm's settings to a buffer's keywords, refusing a contradiction."""
    for name, value in settings.items():
        if kwargs.get(name, value) != value:
            raise ValueError(
                f"replay_buffer_kwargs has {name}={kwargs[name]!r} but the algorithm has {name}={value!r}: "
                "remove it from replay_buffer_kwargs, as the algorithm passes its own on"
            )
    return {**kwargs, **settings}


def close_windows(buffer: ReplayBuffer | None) -> None:
    """Keep n-step returns and sequences from running on into whatever is added next."""
    if isinstance(buffer, PartitionedReplayBuffer):
        buffer.close_windows()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size() > 0:
        last = buffer.pos - 1
        buffer.timeouts[last, buffer.dones[last] == 0] = 1


def add_mid_episode(
    buffer: ReplayBuffer, obs: Any, next_obs: Any, actions: Any, rewards: Any, dones: Any, infos: Any
) -> None:
    """Add a step that ended no episode. SB3's plain buffer is spared its copy of every argument."""
    if not _is_stock(buffer) or obs.ndim == 1:
        return buffer.add(obs, next_obs, actions, rewards, dones, infos)
    row = buffer.pos
    buffer.observations[row], buffer.next_observations[row] = obs, next_obs
    buffer.actions[row, :, 0], buffer.rewards[row] = actions, rewards
    buffer.dones[row] = buffer.timeouts[row] = 0.0
    buffer.pos = (row + 1) % buffer.buffer_size
    buffer.full |= buffer.pos == 0


def _is_stock(buffer: ReplayBuffer) -> bool:
    """Tell whether this is SB3's plain buffer, with the usual layout and no method replaced."""
    replaced = "add" in vars(buffer) or "sample" in vars(buffer)
    return type(buffer) is ReplayBuffer and not (buffer.optimize_memory_usage or replaced)


def is_prioritized(buffer: ReplayBuffer | None) -> bool:
    """Tell whether the buffer wants TD errors."""
    return isinstance(buffer, PartitionedReplayBuffer) and buffer.prioritized


def plan_draws(buffer: ReplayBuffer, batches: int, batch_size: int, steps_per_row: int = 1) -> list[int]:
    """Return how many batches to take in each draw.

    The target network is fixed during a run of gradient steps, so it can value several batches in one
    pass, wherever drawing them together gives the same distribution as drawing them one by one.
    """
    independent_rows = type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
    joinable = independent_rows or (isinstance(buffer, PartitionedReplayBuffer) and not buffer.prioritized)
    if batches == 1 or not joinable:
        return [1] * batches
    entries = spaces.flatdim(buffer.observation_space) * steps_per_row
    most = max(min(_MAX_ROWS, _MAX_OBSERVATION_ENTRIES // entries) // batch_size, 1)
    return [min(most, batches - done) for done in range(0, batches, most)]


def split(value: Any, parts: int, axis: int = 0) -> Any:
    """Cut a tensor, or a tuple or dict of tensors, into equal parts; anything else is repeated."""
    if parts > 1:
        if isinstance(value, th.Tensor):
            return value.chunk(parts, axis)
        if isinstance(value, tuple):
            return zip(*(split(item, parts, axis) for item in value), strict=True)
        if isinstance(value, dict):
            return [dict(zip(value, run, strict=True)) for run in split(tuple(value.values()), parts, axis)]
    return [value] * parts


def draw(
    buffer: ReplayBuffer, batch_size: int, batches: int, env: VecNormalize | None
) -> tuple[Any, th.Tensor | None, Any]:
    """Return concatenated batches with SB3's fields, their weights and their handles (None if unused)."""
    if isinstance(buffer, PartitionedReplayBuffer):
        batch = buffer.draw(batch_size, env, batches=batches)
        return batch, batch.weights if buffer.weighted else None, batch.handles
    if _is_stock(buffer) and env is None and buffer.size() > 0:
        return _sample_uniformly(buffer, batch_size * batches), None, None
    return buffer.sample(batch_size * batches, env), None, None


def _sample_uniformly(buffer: ReplayBuffer, n: int) -> ReplayBufferSamples:
    """Do what ``buffer.sample`` does, without its two-axis indexing and second copy."""
    rows = (np.random.random(n) * (buffer.size() * buffer.n_envs)).astype(np.intp)
    shape = (-1, *buffer.observations.shape[2:])
    column = rows[:, None]
    terminated = buffer.dones.take(column) > buffer.timeouts.take(column)
    arrays = (
        buffer.observations.reshape(shape).take(rows, 0),
        buffer.actions.take(column),
        buffer.next_observations.reshape(shape).take(rows, 0),
        terminated.astype(np.float32),
        buffer.rewards.take(column),
    )
    tensors = map(th.from_numpy, arrays)
    if buffer.device.type != "cpu":
        return ReplayBufferSamples(*(tensor.to(buffer.device) for tensor in tensors))
    return ReplayBufferSamples(*tensors)
