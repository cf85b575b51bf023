"""Chooses which rows of a batch get a goal in hindsight, and which goal each gets."""

from typing import NamedTuple

import numpy as np
from stable_baselines3.her import GoalSelectionStrategy

from sb3_mrm.buffers.engine import Engine
from sb3_mrm.buffers.her_goals import PLACE, GoalArrays, episode_of, is_running
from sb3_mrm.buffers.records import WORD, Workspace
from sb3_mrm.buffers.rings import QueueArrays
from sb3_mrm.buffers.sampling.sampler import Choice, SamplerArrays, choose_again, random_fraction, weigh
from sb3_mrm.jit import entry_kernel, kernel

_FUTURE, _FINAL = GoalSelectionStrategy.FUTURE.value, GoalSelectionStrategy.FINAL.value
_MOST_TRIES = 1000  # After these, a partition is taken to hold nothing but running episodes.


class Hindsight(NamedTuple):
    rows: np.ndarray  # Those of the batch that get another goal.
    places: np.ndarray  # Of their own steps.
    goal_places: np.ndarray  # Of the steps that achieved their new goals.


def choose_with_hindsight(
    engine: Engine,
    table: GoalArrays,
    batch_size: int,
    batches: int,
    share: float,
    strategy: GoalSelectionStrategy,
) -> tuple[Choice, Hindsight]:
    """The engine's choice among the finished episodes, with new goals for this share of each batch."""
    choice = records, work, weights, handles, partitions = engine.choose(batch_size, batches)
    batch_size, batches = engine._request  # As checked.
    sampler, queues = engine.sampler.arrays, engine.queues.arrays
    word = engine.record_dtype.fields[PLACE.name][1] // WORD  # type: ignore[index]
    _replace_running(sampler, queues, table, word, work, batch_size, weights, handles, partitions)
    count = int(share * batch_size)  # Rounded as SB3 rounds it.
    hindsight = Hindsight(*np.empty((3, count * batches), np.int64))
    chosen = records, word, work.slots, batch_size
    _choose_goals(sampler.random_state, table, *chosen, count, strategy.value, hindsight)
    return choice, hindsight


@kernel
def _place_in(records: np.ndarray, slot: int, word: int) -> int:
    """A record's ``PLACE``, which takes two words, the low one first."""
    return int(np.int64(records[slot, word]) & 0xFFFFFFFF | np.int64(records[slot, word + 1]) << 32)


@entry_kernel
def _replace_running(
    sampler: SamplerArrays,
    queues: QueueArrays,
    table: GoalArrays,
    word: int,
    work: Workspace,
    batch_size: int,
    weights: np.ndarray,
    handles: np.ndarray,
    partitions: np.ndarray,
) -> None:
    """Draw each row of a running episode again, from its partition."""
    slots, given_up, has_replaced = work.slots, -1, False
    for row, partition in enumerate(partitions):
        tries = 0
        while partition != given_up and is_running(table, _place_in(queues.records, slots[row], word)):
            choose_again(sampler, queues, work, row, partition, handles)
            tries, has_replaced = tries + 1, True
            if tries == _MOST_TRIES:
                given_up = partition
    if has_replaced:
        weigh(sampler, queues, work, batch_size, partitions, weights)


@entry_kernel
def _choose_goals(
    random_state: np.ndarray,
    table: GoalArrays,
    records: np.ndarray,
    word: int,
    slots: np.ndarray,
    batch_size: int,
    count: int,
    strategy: int,
    out: Hindsight,
) -> None:
    # A batch comes sorted, so evenly spaced rows from a random start give each row the same chance, and
    # each partition its share.
    taken = 0
    for start in range(0, len(slots), batch_size):
        credit = int(random_fraction(random_state) * batch_size)
        for row in range(start, start + batch_size):
            credit += count
            if credit >= batch_size:
                credit -= batch_size
                out.rows[taken], out.places[taken] = row, _place_in(records, slots[row], word)
                taken += 1
    for index, place in enumerate(out.places):
        first, last = episode_of(table, place)
        earliest = place if strategy == _FUTURE else last if strategy == _FINAL else first
        out.goal_places[index] = earliest + int(random_fraction(random_state) * (last + 1 - earliest))
