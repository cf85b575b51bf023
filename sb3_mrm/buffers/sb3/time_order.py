"""Ranks the records of all partitions by when they arrived, then by env, and keeps no index for it.

Each ring is in that order already, so a search by age leads close to any rank, and merging does the rest.
"""

import numpy as np

from sb3_mrm.buffers.records import DEMONSTRATED, ENV_SHIFT, FLAGS
from sb3_mrm.buffers.rings import ADDED, QueueArrays, birth_of, slot_at
from sb3_mrm.jit import entry_kernel, kernel

_WORTH_A_SEARCH = 256  # Ranks skipped.


def slots_at(queues: QueueArrays, ranks: np.ndarray) -> np.ndarray:
    """Where the records of these ranks lie. Rank 0 is the oldest."""
    ascending, inverse = np.unique(ranks.astype(np.int64), return_inverse=True)
    _replace_ranks_by_slots(queues, ascending, np.zeros(len(queues.rings), np.int64))
    return ascending[inverse]


def ranks_of(queues: QueueArrays, slots: np.ndarray) -> np.ndarray:
    _replace_slots_by_ranks(queues, ranks := slots.copy(), np.zeros(len(queues.rings), np.int64))
    return ranks


@kernel
def _age(queues: QueueArrays, slot: int) -> int:
    return queues.totals[ADDED] - birth_of(queues, slot)


@kernel
def _skip_older(queues: QueueArrays, age: int, cursors: np.ndarray) -> int:
    """Put each ring's cursor past its records that are older than ``age``. Returns how many those are."""
    skipped = 0
    for partition, ring in enumerate(queues.rings[: queues.rule_partitions]):
        low, high = 0, ring.count
        while low < high:
            middle = (low + high) // 2
            is_older = _age(queues, slot_at(queues, ring, ring.front + middle)) > age
            low, high = (middle + 1, high) if is_older else (low, middle)
        cursors[partition] = low
        skipped += low
    return skipped


@kernel
def _next_slot(queues: QueueArrays, cursors: np.ndarray) -> int:
    """Step over the earliest record at any cursor."""
    earliest, its_partition, its_slot = (1, 0), 0, 0
    for partition, ring in enumerate(queues.rings[: queues.rule_partitions]):
        if cursors[partition] < ring.count:
            slot = slot_at(queues, ring, ring.front + cursors[partition])
            time = -_age(queues, slot), queues.records[slot, FLAGS] >> ENV_SHIFT
            if time < earliest:
                earliest, its_partition, its_slot = time, partition, slot
    cursors[its_partition] += 1
    return its_slot


@entry_kernel
def _replace_ranks_by_slots(queues: QueueArrays, values: np.ndarray, cursors: np.ndarray) -> None:
    passed = 0
    for index, rank in enumerate(values):
        if rank - passed > _WORTH_A_SEARCH:
            low, high = 0, queues.totals[ADDED]
            while low < high:
                age = (low + high) // 2
                low, high = (age + 1, high) if _skip_older(queues, age, cursors) > rank else (low, age)
            passed = _skip_older(queues, low, cursors)
        while passed <= rank:
            values[index] = _next_slot(queues, cursors)
            passed += 1


@entry_kernel
def _replace_slots_by_ranks(queues: QueueArrays, values: np.ndarray, cursors: np.ndarray) -> None:
    for index, slot in enumerate(values):
        if queues.records[slot, FLAGS] & DEMONSTRATED:  # They have no place in time.
            values[index] = 0
            continue
        values[index] = _skip_older(queues, _age(queues, slot), cursors)
        while _next_slot(queues, cursors) != slot:
            values[index] += 1
