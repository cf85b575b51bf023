"""The buffers beside SB3's, cpprb's and Tianshou's. All times are µs of CPU per call.

Run with ``python -m benchmarks.buffers [TABLE ...]``; it needs the ``bench`` extra.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.contenders import SB3, SPACES, Cpprb, Tianshou, by_first_entry, ours
from benchmarks.timing import microseconds, print_table, run_tables
from sb3_mrm import PrioritizedReplayBuffer, batched

MILLION = 10**6
PRIORITIZED = {"rule": "uniform", "alpha": 0.6}
VECTOR = SPACES["8 floats"]


def partitioned() -> None:
    """A million transitions of 8 floats from one env."""
    buffers = {
        "3 partitions, Python rule": ours(MILLION, VECTOR, **by_first_entry(3)),
        "12 partitions, Python rule": ours(MILLION, VECTOR, **by_first_entry(12)),
        '`"signs"`, 16 partitions': ours(MILLION, VECTOR, rule="signs"),
        '`"auto"`, the default': ours(MILLION, VECTOR),
        "SB3, uniform": SB3(MILLION, VECTOR),
    }
    peers = {
        "cpprb, uniform": Cpprb(MILLION, VECTOR, prioritized=False),
        "cpprb, prioritized": Cpprb(MILLION, VECTOR),
    }
    adds = microseconds({name: each.add for name, each in (buffers | peers).items()})
    samples = [
        microseconds({name: partial(each.buffer.sample, n) for name, each in buffers.items()})
        for n in (32, 256)
    ]

    def row(name: str) -> Iterator[object]:
        yield from (name, adds[name], f"{min(adds[peer] for peer in peers) / adds[name]:.1f}x")
        for times in samples:
            yield from (
                (times[name], f"{times['SB3, uniform'] / times[name]:.1f}x") if name in times else ("", "")
            )

    print_table(
        ["Buffer", "`add`", "over cpprb", "`sample(32)`", "over SB3", "`sample(256)`", "over SB3"],
        map(row, adds),
    )


def many_envs() -> None:
    """``add`` of 8 floats from many envs into a full buffer of a million, beside cpprb's faster buffer."""
    in_one_call = {"rule": batched(lambda t: t.obs[:, 0] > 0.5), "quotas": {True: 1, False: 1}}

    def rows() -> Iterator[list[object]]:
        for n_envs in (8, 16, 32, 64, 256):
            buffers = [
                *(Cpprb(MILLION, VECTOR, n_envs, prioritized) for prioritized in (False, True)),
                *(
                    ours(MILLION, VECTOR, n_envs, **keywords)
                    for keywords in ({}, in_one_call, by_first_entry(2))
                ),
            ]
            times = list(microseconds({str(at): each.add for at, each in enumerate(buffers)}).values())
            peer = min(times[:2])
            yield [n_envs, peer, *(f"{time:.1f} ({peer / time:.2f}x)" for time in times[2:])]

    print_table(["Envs", "cpprb", "The default", "A `@batched` rule", "A rule for one transition"], rows())


def prioritized() -> None:
    """Draw plus update, with results as tensors. The peers hold the same number of plain transitions."""
    cases = [
        ("8 floats", 10_000, {}, (32, 256, 1024)),
        ("8 floats", MILLION, {}, (32, 256, 1024)),
        ("8 floats", MILLION, {"n_envs": 64}, (256,)),
        ("8 floats", MILLION, {"n_envs": 64, "n_steps": 5}, (256,)),
        ("8 floats", 10 * MILLION, {"n_envs": 64}, (32, 256)),
        ("Dict", 200_000, {"n_envs": 8}, (256,)),
        ("84x84x4", 20_000, {}, (32,)),
    ]

    def rows() -> Iterator[list[object]]:
        for name, size, keywords, batch_sizes in cases:
            space = SPACES[name]
            buffers = {
                "ours": SB3(size, space, cls=PrioritizedReplayBuffer, **keywords),
                "cpprb": Cpprb(size, space),
                "Tianshou": Tianshou(size, space),
            }
            for batch_size in batch_sizes:
                td_errors = np.random.default_rng(0).exponential(size=batch_size)
                times = microseconds(
                    {key: partial(each.draw_and_update, td_errors) for key, each in buffers.items()}
                )
                case = ", ".join([name, *(f"`{key}={value}`" for key, value in keywords.items())])
                ratio = min(times["cpprb"], times["Tianshou"]) / times["ours"]
                yield [case, f"{size:,}", batch_size, *times.values(), f"{ratio:.1f}x"]

    print_table(["Transitions", "Capacity", "Batch", "Ours", "cpprb", "Tianshou", "over the faster"], rows())


def shapes() -> None:
    """Other envs, observations and settings, each beside SB3's buffer for the same job."""
    cases = [
        *((name, n_envs, '`"auto"`', {}) for name in SPACES for n_envs in (1, 8, 64)),
        *((name, 1, "2 partitions", by_first_entry(2)) for name in SPACES),
        *(("8 floats", n_envs, "256 partitions", by_first_entry(256)) for n_envs in (1, 8, 64)),
        *(("8 floats", n_envs, '`"outcome"`', {"rule": "outcome"}) for n_envs in (1, 64)),
        *((name, 1, "prioritized", PRIORITIZED) for name in SPACES),
        ("8 floats", 64, "prioritized", PRIORITIZED),
        *(("8 floats", n_envs, '`"auto"`, `n_steps=5`', {"n_steps": 5}) for n_envs in (1, 64)),
    ]

    def rows() -> Iterator[list[object]]:
        for name, n_envs, description, keywords in cases:
            space, size = SPACES[name], 10_000 if name == "84x84x4" else 100_000
            n_steps = {key: keywords[key] for key in keywords.keys() & {"n_steps"}}
            pair = {"ours": ours(size, space, n_envs, **keywords), "SB3": SB3(size, space, n_envs, **n_steps)}
            peer = Cpprb(size, space, n_envs, prioritized=False)
            adds = microseconds({key: each.add for key, each in (pair | {"cpprb": peer}).items()})
            samples = microseconds({key: partial(each.buffer.sample, 64) for key, each in pair.items()})
            ratios = f"{adds['cpprb'] / adds['ours']:.1f}x", f"{samples['SB3'] / samples['ours']:.1f}x"
            yield [
                name,
                n_envs,
                description,
                adds["ours"],
                adds["SB3"],
                ratios[0],
                samples["ours"],
                ratios[1],
            ]
        for name, n_envs in (("8 floats", 1), ("8 floats", 64), ("Dict", 8), ("84x84x4", 8)):
            sequences = ours(10_000, SPACES[name], n_envs, sequence_length=16, burn_in=4)
            times = microseconds({"add": sequences.add, "draw": partial(sequences.buffer.draw_sequences, 64)})
            yield [name, n_envs, '`"auto"`, sequences of 4 + 16', times["add"], "", "", times["draw"], ""]

    print_table(
        ["Observation", "Envs", "Settings", "`add`", "SB3's", "over cpprb", "`sample(64)`", "over SB3"],
        rows(),
    )


if __name__ == "__main__":
    run_tables(partitioned, many_envs, prioritized, shapes)
