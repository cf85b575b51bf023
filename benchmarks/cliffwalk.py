"""Blind Cliffwalk (Schaul et al., 2016): updates until tabular Q-learning has the right values.

A chain of n states has one rewarded action sequence; a wrong action ends the episode. The buffer holds
the steps of all 2**n sequences in random order, and each update replays one. Run with
``python -m benchmarks.cliffwalk``, which also writes the figure.
"""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from matplotlib.figure import Figure

from benchmarks.timing import print_table
from sb3_mrm import PartitionedReplayBuffer

LENGTHS, SEEDS = (4, 6, 8, 10, 12), 10
STEP_SIZE, TOLERANCE = 0.25, 1e-3  # The paper's step size and bound on the mean squared error.
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "cliffwalk.png"
BY_REWARD = {"rule": lambda t: t.reward > 0, "quotas": {True: 1, False: 15}}
ARMS = {
    "uniform": {"rule": "uniform"},
    "prioritized, alpha 1": {"rule": "uniform", "alpha": 1, "priority_offset": 1e-4},
    "prioritized, defaults": {"rule": "uniform", "alpha": 0.6},
    "reward partition of steps": BY_REWARD,
    "reward partition of episodes": {**BY_REWARD, "sequence_length": max(LENGTHS), "gamma": 1},
    'partitions by state ("signs")': {"rule": "signs"},
    "the default buffer": {},
}


def filled_buffer(length: int, keywords: dict, random: np.random.Generator) -> PartitionedReplayBuffer:
    """The right action in state s is s % 2. Bit s of a sequence is its action there."""
    buffer = PartitionedReplayBuffer(
        2 ** (length + 1), spaces.Discrete(length + 1), spaces.Discrete(2), "cpu", **keywords
    )
    for sequence in random.permutation(2**length).tolist():
        for state in range(length):
            action = sequence >> state & 1
            is_right, is_last = action == state % 2, state == length - 1
            buffer.add(state, state + 1, action, is_right and is_last, is_last or not is_right, [{}])
            if not is_right:
                break
    return buffer


def steps_of(*columns: Any) -> Iterator[tuple]:
    return zip(*(column.ravel().tolist() for column in columns), strict=True)


def replay(buffer: PartitionedReplayBuffer) -> Generator[tuple, float, None]:
    """Yield one step at a time, and take its TD error back. Each step of an episode counts as an update."""
    while buffer.prioritized:
        batch = buffer.draw(1)
        buffer.update_priorities(batch.handles, [(yield next(steps_of(*batch[:5])))])
    while True:  # These draws do not depend on each other, so many are made at once.
        if buffer.sequence_length:
            episodes = buffer.draw_sequences(1, batches=1000)
            states = episodes.observations[..., 0]
            columns = states[:-1], episodes.actions[..., 0], states[1:], episodes.dones, episodes.rewards
            steps = steps_of(*(column.T[episodes.mask.T] for column in columns))
        else:
            steps = steps_of(*buffer.draw(1, batches=1000)[:5])
        for step in steps:  # noqa: UP028 (yield from would pass the TD errors on to zip)
            yield step


def updates_to_learn(length: int, keywords: dict, seed: int) -> int:
    np.random.seed(seed)
    random = np.random.default_rng(seed)
    buffer, gamma = filled_buffer(length, keywords, random), 1 - 1 / length
    truth = [
        [gamma ** (length - 1 - state) * (action == state % 2) for action in (0, 1)]
        for state in range(length)
    ]
    values = random.normal(0, 0.1, (length + 1, 2)).tolist()
    squared_error, updates = np.square(np.subtract(values[:-1], truth)).sum(), 0
    steps, td_error = replay(buffer), None
    while squared_error >= TOLERANCE * 2 * length:
        state, action, next_state, done, reward = steps.send(td_error)
        td_error = reward + (1 - done) * gamma * max(values[next_state]) - values[state][action]
        squared_error -= (values[state][action] - truth[state][action]) ** 2
        values[state][action] += STEP_SIZE * td_error
        squared_error += (values[state][action] - truth[state][action]) ** 2
        updates += 1
    return updates


def main() -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    rows = []
    for name, keywords in ARMS.items():
        counts = np.array([[updates_to_learn(n, keywords, seed) for seed in range(SEEDS)] for n in LENGTHS])
        axes.plot(LENGTHS, np.median(counts, axis=1), marker="o", label=name)
        axes.fill_between(LENGTHS, counts.min(axis=1), counts.max(axis=1), alpha=0.15)
        rows.append([name, *(f"{median:,.0f}" for median in np.median(counts, axis=1))])
    print_table(["Replay", *(f"n = {length}" for length in LENGTHS)], rows)
    axes.set(yscale="log", xticks=LENGTHS, xlabel="States in the chain", ylabel="Updates needed")
    axes.legend()
    figure.savefig(FIGURE, dpi=110)


if __name__ == "__main__":
    main()
