"""Splits a batch between partitions, and weighs rows to undo that split."""

import numpy as np

from sb3_mrm.buffers.rings import STORED, QueueArrays
from sb3_mrm.jit import kernel


@kernel
def expected_rows(
    queues: QueueArrays, batch_size: int, rate_limit: float, quotas: np.ndarray, expected: np.ndarray
) -> None:
    """The mean number of rows from each partition: its quota, as far as what it holds allows.

    ``quotas`` is work space.
    """
    count, demonstrated = queues.rule_partitions, 0.0
    if count < len(queues.rings):  # Demonstrations keep their share however few they are.
        demonstrated = batch_size * (queues.quotas[count] if queues.totals[STORED] else 1.0)
        expected[count] = demonstrated
    if demonstrated < batch_size:
        _share_out(queues, batch_size - demonstrated, rate_limit, quotas, expected)
    else:
        expected[:count] = 0.0


@kernel
def _share_out(
    queues: QueueArrays, batch_size: float, rate_limit: float, quotas: np.ndarray, expected: np.ndarray
) -> None:
    rings = queues.rings[: queues.rule_partitions]
    held = drawable = 0
    for partition in range(len(rings)):
        # Halfway between equal shares and none, so that a partition left behind by the agent fades.
        size = max(rings[partition].recency, 1.0) ** 0.5 if queues.follows_stream else 1.0
        quotas[partition], expected[partition] = queues.quotas[partition] * size, 0.0
        held += rings[partition].count
        drawable += rings[partition].count if quotas[partition] > 0 else 0
    if drawable == 0:  # Only partitions with no quota hold anything yet, and a batch must be full.
        for partition in range(len(rings)):
            expected[partition] = batch_size * rings[partition].count / held
        return

    most_per_record = min(rate_limit * batch_size / drawable, 1.0 if drawable >= batch_size else np.inf)
    # Fix each partition that its quota would overdraw at its most, and share out the rest again.
    remaining, settled = batch_size, False
    while not settled:
        open_quota = 0.0
        for partition in range(len(rings)):
            if rings[partition].count and expected[partition] == 0:
                open_quota += quotas[partition]
        scale, settled = remaining / open_quota if open_quota else 0.0, True
        for partition in range(len(rings)):
            most = rings[partition].count * most_per_record
            if rings[partition].count and expected[partition] == 0 and quotas[partition] * scale > most:
                expected[partition] = most
                remaining -= most
                settled = False
    for partition in range(len(rings)):
        if rings[partition].count and expected[partition] == 0:
            expected[partition] = max(quotas[partition] * scale, 0.0)


@kernel
def round_rows(expected: np.ndarray, batch_size: int, offset: float, rows: np.ndarray) -> None:
    """Round to whole rows. One random ``offset`` keeps the total exact and each mean right."""
    running, given, last = offset, 0, 0
    for partition in range(len(expected)):
        running += expected[partition]
        rows[partition] = min(int(running), batch_size) - given
        given += rows[partition]
        last = partition if expected[partition] > 0 else last
    rows[last] += batch_size - given


@kernel
def correction_weights(
    queues: QueueArrays, expected: np.ndarray, exponent: float, weights: np.ndarray
) -> None:
    """Each partition's (share of recent arrivals / share of the batch) ** exponent, with mean 1.

    Demonstrations are no part of the stream, and keep the weight 1.
    """
    mean, expected = 0.0, expected[: queues.rule_partitions]
    rows = expected.sum()
    for partition in range(len(expected)):
        if expected[partition] > 0:
            # At least one arrival, so that a batch never has only zero weights.
            weights[partition] = (max(queues.rings[partition].recent, 1) / expected[partition]) ** exponent
            mean += weights[partition] * expected[partition] / rows
    for partition in range(len(expected)):
        weights[partition] /= mean or 1.0
