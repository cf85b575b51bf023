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
                f"remove it from replay_buffer_kwargs, as the algorithm passes its own on"
            )
    return {**kwargs, **settings}


def check_replacement(current: Any, loaded: Any, gamma: float) -> None:
    """Refuse a loaded buffer that would train on other targets or shapes than the model's own."""
    defaults: dict[str, Any] = {"observation_space": None, "action_space": None, "n_envs": None}
    defaults |= {"sequence_length": None, "n_steps": 1}
    if getattr(current, "sequence_length", None):
        defaults |= {"burn_in": None, "state_size": None}
    pairs = {
        name: [getattr(each, name, default) for each in (current, loaded)]
        for name, default in defaults.items()
    }
    if getattr(loaded, "gamma", None) is not None:
        pairs["gamma"] = [gamma, loaded.gamma]
    for name, (wanted, found) in pairs.items():
        if wanted != found:
            raise ValueError(
                f"The saved buffer has {name}={found} but the model has {name}={wanted}: "
                "load it into a model with the settings that it was filled with"
            )


def close_windows(buffer: ReplayBuffer | None) -> None:
    """Keep n-step returns and sequences from running on into whatever is added next."""
    if isinstance(buffer, PartitionedReplayBuffer):
        buffer.close_windows()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size() > 0:
        last = buffer.pos - 1
        buffer.timeouts[last, buffer.dones[last] == 0] = 1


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
    is_stock = type(buffer) is ReplayBuffer and "sample" not in vars(buffer)
    if is_stock and env is None and not buffer.optimize_memory_usage and buffer.size() > 0:
        return _sample_uniformly(buffer, batch_size * batches), None, None
    return buffer.sample(batch_size * batches, env), None, None


def _sample_uniformly(buffer: ReplayBuffer, n: int) -> ReplayBufferSamples:
    """Do what ``buffer.sample`` does, without its two-axis indexing and second copy."""
    rows = (np.random.random(n) * (buffer.size() * buffer.n_envs)).astype(np.intp)
    shape = (-1, *buffer.observations.shape[2:])
    column = rows[:, None]
    arrays = (
        buffer.observations.reshape(shape).take(rows, 0),
        buffer.actions.take(column),
        buffer.next_observations.reshape(shape).take(rows, 0),
        buffer.dones.take(column) > buffer.timeouts.take(column),
        buffer.rewards.take(column),
    )
    observations, actions, next_observations, terminated, rewards = arrays
    tensors = map(
        th.from_numpy, (observations, actions, next_observations, terminated.astype(np.float32), rewards)
    )
    if buffer.device.type != "cpu":
        return ReplayBufferSamples(*(tensor.to(buffer.device) for tensor in tensors))
    return ReplayBufferSamples(*tensors)
