"""Eight-way trees of sums and maxima. Many share two flat arrays, each from its own ``root``.

Node ``k`` has the children ``8k + 1`` to ``8k + 8``, which fill one cache line. Parents are always
recomputed from their children, never adjusted, so rounding errors cannot build up.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_mrm.jit import entry_kernel, kernel, pointer_to

FAN = 8
_CACHE_LINE = 64


class Forest(NamedTuple):
    sums: np.ndarray
    maxima: np.ndarray  # Its leaves are values of their own, which the sums never see.


def allocate(leaf_counts: np.ndarray) -> tuple[Forest, np.ndarray, np.ndarray]:
    """Empty trees. Also returns each one's root, and its first leaf counted from that root."""
    first_leaves = np.ones_like(leaf_counts)
    while (too_shallow := first_leaves * (FAN - 1) + 1 < leaf_counts).any():
        first_leaves[too_shallow] = first_leaves[too_shallow] * FAN + 1
    sizes = FAN - 1 + first_leaves + -(-leaf_counts // FAN) * FAN
    roots = np.cumsum(sizes) - sizes + FAN - 1
    return zeros(sizes.sum()), roots, first_leaves


def zeros(nodes: int) -> Forest:
    return Forest(_aligned_zeros(nodes), _aligned_zeros(nodes))


def _aligned_zeros(size: int) -> np.ndarray:
    padded = np.zeros(size + FAN)
    return padded[-padded.ctypes.data % _CACHE_LINE // padded.itemsize :][:size]


@kernel
def _children(values: np.ndarray, root: int, node: int) -> Any:
    # A pointer, because a slice would check its bounds and each index its sign.
    return pointer_to(values, root + FAN * node + 1)


@kernel
def refresh(forest: Forest, root: int, node: int) -> None:
    """Recompute an inner node from its children."""
    s, m = _children(forest.sums, root, node), _children(forest.maxima, root, node)
    at = np.uintp(root + node)
    # Paired up so that the operations need not wait for each other.
    forest.sums[at] = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]))
    forest.maxima[at] = _larger(
        _larger(_larger(m[0], m[1]), _larger(m[2], m[3])), _larger(_larger(m[4], m[5]), _larger(m[6], m[7]))
    )


@kernel
def _larger(a: float, b: float) -> float:
    return a if a > b else b  # One instruction, where max() also looks for NaN.


@kernel
def refresh_above(forest: Forest, root: int, node: int) -> None:
    while node > 0:
        node = (node - 1) // FAN
        refresh(forest, root, node)


@kernel
def refresh_above_all(forest: Forest, roots: np.ndarray, nodes: np.ndarray) -> None:
    """A level at a time, using both arrays up. Neighbours with the same parent merge."""
    live = len(nodes)
    while live:
        kept = 0
        for row in range(live):
            root, parent = roots[row], (nodes[row] - 1) // FAN
            roots[kept], nodes[kept] = root, parent
            is_repeat = kept > 0 and (roots[kept - 1] == root) & (nodes[kept - 1] == parent)
            kept += (parent >= 0) & (not is_repeat)
        live = kept
        for row in range(live):
            refresh(forest, roots[row], nodes[row])


@entry_kernel
def rebuild(forest: Forest, roots: np.ndarray, first_leaves: np.ndarray, leaf_counts: np.ndarray) -> None:
    for tree in range(len(roots)):
        for node in range((first_leaves[tree] + leaf_counts[tree] - 2) // FAN, -1, -1):
            refresh(forest, roots[tree], node)


@kernel
def descend(
    sums: np.ndarray,
    roots: np.ndarray,
    first_leaf: int,
    masses: np.ndarray,
    nodes: np.ndarray,
    mass_before: np.ndarray,
) -> None:
    """Find the leaf at each cumulative mass, and leave the rest of that mass.

    Rows move a level at a time, to overlap cache misses. ``mass_before`` is work space, at first zeros.
    """
    for row in range(len(nodes)):
        nodes[row] = 0
    while nodes[0] < first_leaf:
        for row in range(len(nodes)):
            children, mass = _children(sums, roots[row], nodes[row]), masses[row]
            # Counted and looked up, never chosen: the compiler turns a choice into a mispredicted branch.
            running, child = 0.0, 0
            for index in range(FAN - 1):
                running += children[index]
                mass_before[index + 1] = running
                child += running <= mass
            while children[child] == 0 and child > 0:  # Rounding carried the mass past the last leaf.
                child -= 1
            masses[row] = mass - mass_before[np.uintp(child)]
            nodes[row] = FAN * nodes[row] + 1 + child
