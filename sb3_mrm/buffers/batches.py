"""Gathers chosen records into the batches that users get."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecNormalize

from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.masked_batches import with_masks
from sb3_mrm.buffers.masks import AFTER_STEP, AFTER_WINDOW, unpacked_masks
from sb3_mrm.buffers.records import (
    BURNED_IN,
    LENGTH,
    TERMINATED,
    TRUNCATED,
    Layout,
    Workspace,
    n_step_returns,
    unpack,
)
from sb3_mrm.buffers.sampling.sampler import Choice
from sb3_mrm.buffers.storage.pool import Arrays

Convert = Callable[[np.ndarray], Any]


class Batch[Array: (th.Tensor, np.ndarray)](NamedTuple):
    """SB3's sample fields, shaped as SB3 shapes them, and three more.

    With ``action_masks=True`` it also has the attribute ``next_action_masks``, ``(n, n_actions)``.

    :param discounts: What to multiply the next value by, or ``None`` if the buffer has no ``gamma``.
    :param weights: ``(n, 1)``: what to multiply each row's loss by.
    :param handles: For ``update_priorities``. Always a NumPy array.
    :param partitions: Each row's position in ``buffer.labels``. Always a NumPy array.
    """

    observations: Array | dict[str, Array]
    actions: Array
    next_observations: Array | dict[str, Array]
    dones: Array
    rewards: Array
    discounts: Array | None
    weights: Array
    handles: np.ndarray
    partitions: np.ndarray


class SequenceBatch[Array: (th.Tensor, np.ndarray)](NamedTuple):
    """``n`` sequences, time first. With B burn-in steps and L learning steps, T = B + L + n_steps - 1.

    With ``action_masks=True`` it also has the attribute ``next_action_masks``, ``(T, n, n_actions)``: the
    legal actions at ``observations[1:]``.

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

    observations: Array | dict[str, Array]
    actions: Array
    step_rewards: Array
    states: Array
    burned_in: Array
    rewards: Array
    dones: Array
    discounts: Array
    mask: Array
    next_steps: Array
    weights: Array
    handles: np.ndarray
    partitions: np.ndarray


def gather(
    engine: Engine,
    choice: Choice,
    env: VecNormalize | None,
    gamma: float | None,
    handle_timeouts: bool,
    convert: Convert,
    trim: bool = False,
) -> Any:
    """A :class:`Batch` or a :class:`SequenceBatch`, with ``convert`` applied to its arrays.

    :param trim: Leave out the last steps, as far as they are padding in every sequence.
    """
    records, work, weights, handles, partitions = choice
    layout, rows = engine.layout, len(handles)
    if trim:
        layout, work = _up_to(records[work.slots, LENGTH].max().item(), layout, work)
    actions = np.empty((layout.action_count * rows, engine.action_bytes), np.uint8)
    unpack(layout, records, work, actions)
    actions = actions.view(engine.columns[0].dtype)
    ids, repeats = _without_padding(layout, work) if layout.is_sequence else (work.ids, None)
    observations = engine.pool.take(ids)
    if env is not None:
        observations = env.normalize_obs(observations)
        # Step by step, before summing, because normalizing also clips.
        rewards = work.rewards.reshape(-1, 1)
        rewards[...] = env.normalize_reward(rewards)
    returns = np.empty((3, layout.stride * rows, 1), np.float32)
    done_flags = TERMINATED if handle_timeouts else TERMINATED | TRUNCATED
    n_step_returns(layout, work, 1.0 if gamma is None else gamma, done_flags, returns)

    if layout.is_sequence:
        if repeats is not None:
            observations = map_observations(lambda part: part.take(repeats, 0), observations)
        steps = np.arange(layout.stride)[:, None]
        by_step = returns.reshape(3, layout.stride, rows)
        batch: Any = SequenceBatch(
            map_observations(
                lambda part: convert(part.reshape(layout.id_count, rows, *part.shape[1:])), observations
            ),
            convert(actions.reshape(layout.action_count, rows, actions.shape[1])),
            convert(work.rewards.copy()),
            convert(records.view(engine.record_dtype)["states"][work.slots, 0]),
            convert(work.flags & BURNED_IN != 0),
            convert(by_step[0]),
            convert(by_step[1]),
            convert(by_step[2]),
            convert(steps < work.lengths),
            convert(np.minimum(steps + layout.n_steps, work.lengths)),
            convert(weights),
            handles,
            partitions,
        )
        return with_masks(batch, convert(_masks(engine, layout, choice))) if engine.mask_size else batch
    if isinstance(observations, dict):
        first = {key: convert(part[:rows]) for key, part in observations.items()}
        last = {key: convert(part[rows:]) for key, part in observations.items()}
    else:
        first, last = convert(observations[:rows]), convert(observations[rows:])
    rewards, dones = convert(returns[0]), convert(returns[1])
    discounts = None if gamma is None else convert(returns[2])
    fields = first, convert(actions), last, dones, rewards, discounts, convert(weights), handles, partitions
    batch = tuple.__new__(Batch, fields)  # Twice as quick as Batch(*fields).
    return with_masks(batch, convert(_masks(engine, layout, choice))) if engine.mask_size else batch


def _masks(engine: Engine, layout: Layout, choice: Choice) -> np.ndarray:
    records, slots = choice[0].view(engine.record_dtype)[:, 0], choice[1].slots
    if layout.is_sequence:
        stored = np.ascontiguousarray(records[AFTER_STEP][slots, : layout.action_count].swapaxes(0, 1))
    else:
        stored = records[AFTER_WINDOW][slots] if layout.n_steps > 1 else records[AFTER_STEP][slots, 0]
    return unpacked_masks(stored, engine.mask_size)


def _up_to(span: int, layout: Layout, work: Workspace) -> tuple[Layout, Workspace]:
    """What reads only the burn-in and ``span`` more steps of each sequence."""
    steps, rows = layout.burn_in + span, len(work.slots)
    return (
        layout._replace(stride=min(layout.stride, span), span=span, id_count=steps + 1, action_count=steps),
        work._replace(ids=work.ids[: (steps + 1) * rows], rewards=work.rewards[:steps]),
    )


def _without_padding(layout: Layout, work: Workspace) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids to decode and, if there is padding, which of them each step has. Padding repeats an id."""
    by_step = work.ids.reshape(layout.id_count, len(work.slots))
    is_new = np.ones(by_step.shape, bool)
    is_new[1:] = by_step[1:] != by_step[:-1]
    if is_new.all():
        return work.ids, None
    positions = is_new.cumsum().reshape(by_step.shape) - 1
    return by_step[is_new], np.maximum.accumulate(positions * is_new).ravel()


def map_observations(function: Convert, observations: Arrays) -> Arrays:
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def to_array(values: ArrayLike | th.Tensor) -> np.ndarray:
    if type(values) is np.ndarray:  # Far quicker to ask than whether it is a tensor.
        return values
    if isinstance(values, th.Tensor):
        values = values.data if values.is_cpu else values.data.cpu()  # Quicker than numpy(force=True).
        return (values.float() if values.dtype is th.bfloat16 else values).numpy()
    return np.asarray(values)
