"""Gathers chosen records into the batches that users get."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.records import BURNED_IN, fold, unpack
from sb3_mrm.buffers.sampler import Choice

Convert = Callable[[np.ndarray], Any]


class Batch(NamedTuple):
    """SB3's sample fields, shaped as SB3 shapes them, and three more.

    :param discounts: What to multiply the next value by, or ``None`` if the buffer has no ``gamma``.
    :param weights: ``(n, 1)``: what to multiply each row's loss by.
    :param handles: For ``update_priorities``. Always a NumPy array.
    :param partitions: Each row's position in ``buffer.labels``. Always a NumPy array.
    """

    observations: Any
    actions: Any
    next_observations: Any
    dones: Any
    rewards: Any
    discounts: Any
    weights: Any
    handles: np.ndarray
    partitions: np.ndarray


class SequenceBatch(NamedTuple):
    """``n`` sequences, time first. With B burn-in steps and L learning steps, T = B + L + n_steps - 1.

    :param observations: ``(T + 1, n, ...)``.
    :param actions: ``(T, n, action_dim)``.
    :param step_rewards: ``(T, n)``.
    :param states: ``(n, state_size)``, as added with each sequence's first real step.
    :param burned_in: ``(n,)``. False at an episode's start, where the first B steps are padding.
    :param rewards: ``(L, n)``: the n-step return from each learning step.
    :param dones: ``(L, n)``.
    :param discounts: ``(L, n)``.
    :param mask: ``(L, n)``. False on padding.
    :param next_steps: ``(L, n)``: the step of ``observations[B:]`` to bootstrap from.
    """

    observations: Any
    actions: Any
    step_rewards: Any
    states: Any
    burned_in: Any
    rewards: Any
    dones: Any
    discounts: Any
    mask: Any
    next_steps: Any
    weights: Any
    handles: np.ndarray
    partitions: np.ndarray


def _gather(
    engine: Engine, choice: Choice, env: VecNormalize | None, gamma: float, done_flags: int
) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Time-major observations, action bytes, rewards, endings, and folded returns, dones and discounts."""
    layout, pool, rows = engine.layout, engine.pool, len(choice.slots)
    ids = np.empty(layout.id_count * rows, np.int32)
    actions = np.empty((layout.action_count * rows, layout.action_bytes), np.uint8)
    rewards = np.empty((layout.burn_in + layout.span, rows), np.float32)
    endings = np.empty((2, rows), np.int64)
    unpack(layout, choice.records, choice.slots, ids, actions, rewards, endings)

    parts = pool.take(ids, (layout.id_count, rows))
    observations: Any = parts[0]
    if pool.is_dict:
        observations = {field.key: part for field, part in zip(pool.fields, parts, strict=True)}
    if env is not None:
        observations = env.normalize_obs(observations)
        # Step by step, before summing, because normalising also clips.
        rewards[...] = env.normalize_reward(rewards)
    folded = np.empty((3, layout.stride, rows), np.float32)
    fold(layout, rewards, endings, gamma, done_flags, folded)
    return observations, actions, rewards, endings, folded


def gather_transitions(
    engine: Engine,
    choice: Choice,
    env: VecNormalize | None,
    gamma: float | None,
    done_flags: int,
    convert: Convert,
) -> Batch:
    both, actions, _, _, folded = _gather(engine, choice, env, 1.0 if gamma is None else gamma, done_flags)
    if engine.pool.is_dict:
        first, last = ({key: convert(part[side]) for key, part in both.items()} for side in range(2))
    else:
        first, last = convert(both[0]), convert(both[1])
    columns = folded.reshape(3, len(actions), 1)
    return Batch(
        first,
        convert(actions.view(engine.action.dtype)),
        last,
        convert(columns[1]),
        convert(columns[0]),
        None if gamma is None else convert(columns[2]),
        convert(choice.weights),
        choice.handles,
        choice.partitions,
    )


def gather_sequences(
    engine: Engine, choice: Choice, env: VecNormalize | None, gamma: Any, done_flags: int, convert: Convert
) -> SequenceBatch:
    layout = engine.layout
    observations, actions, step_rewards, (lengths, flags), folded = _gather(
        engine, choice, env, gamma, done_flags
    )
    steps = np.arange(layout.stride)[:, None]
    shape = (layout.action_count, len(lengths), *engine.action.sample_shape)
    return SequenceBatch(
        {key: convert(part) for key, part in observations.items()}
        if engine.pool.is_dict
        else convert(observations),
        convert(np.ndarray(shape, engine.action.dtype, actions)),
        convert(step_rewards),
        convert(choice.records[choice.slots, layout.state_at :].view(np.float32)),
        convert(flags & BURNED_IN != 0),
        *map(convert, folded),
        convert(steps < lengths),
        convert(np.minimum(steps + layout.n_steps, lengths)),
        convert(choice.weights),
        choice.handles,
        choice.partitions,
    )
