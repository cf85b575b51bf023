"""Ten million mixed adds, draws and updates, checking the invariants and the memory on the way.

Run with ``python -m benchmarks.soak``.
"""

import runpy
from collections.abc import Iterator

import numpy as np
import psutil

from benchmarks.contenders import SPACES, ours
from benchmarks.timing import print_table

# By its path, since sb3-extra-buffers installs a package named `tests`.
assert_references_add_up = runpy.run_path("tests/buffers/streams.py")["assert_references_add_up"]
SIZE, OPERATIONS, CHECKS = 100_000, 10**7, 5


def rows() -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    filled = ours(SIZE, SPACES["8 floats"], alpha=0.6, bias_correction=0.5, n_steps=3)
    buffer = filled.buffer
    handles, errors = buffer.draw(8).handles, 10 ** random.uniform(-8, 8, (1000, 8))
    for check in range(1, CHECKS + 1):
        buffer.set_quotas(random.exponential(size=len(buffer.labels)))
        for count, operation in enumerate(random.integers(3, size=OPERATIONS // CHECKS, dtype=np.uint8).data):
            if operation == 0:
                filled.add()
            elif operation == 1:
                handles = buffer.draw(8).handles
            else:
                buffer.update_priorities(handles, errors[count % len(errors)])
        assert sum(stats["stored"] for stats in buffer.stats().values()) == SIZE
        assert_references_add_up(buffer)
        queues = buffer._engine.queues
        sums, partitions = queues.arrays.page_trees.sums, range(len(buffer.labels))
        totals = [sums[queues._leaves(queues.slots(partition))].sum() for partition in partitions]
        np.testing.assert_allclose(
            queues.arrays.ring_trees.sums[queues.arrays.rings["root"]], totals, rtol=1e-12
        )
        yield [f"{check * OPERATIONS // CHECKS:,}", f"{psutil.Process().memory_info().rss / 1e6:.0f}"]


if __name__ == "__main__":
    print_table(["Operations", "Resident MB"], rows())
