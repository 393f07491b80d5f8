"""Weights that can be changed and drawn from in logarithmic time.

Node `p` is the sum of nodes `8p` to `8p + 7`, which share a cache line; the root is node 1. Sums
are always taken afresh from the children, so a huge weight leaves no rounding behind.
"""

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import choose
from pymc_allocations.kernels.state import Floats, Generator, Ints, State, aligned_zeros


class SumTree(State):
    nodes: Floats
    first_leaf: int
    stale: Ints  # parents of the leaves that were set since the last `add_up`
    stale_count: int

    @classmethod
    def of(cls, leaves: int) -> "SumTree":
        """Each leaf may be set twice between calls of `add_up`."""
        first = 8
        while first < leaves:
            first *= 8
        return cls(aligned_zeros(first + leaves + 8), first, np.zeros(2 * leaves + 1, np.int64), 0)


@inlined
def set_leaf(tree: SumTree, leaf: int, weight: float) -> None:
    node, count = tree.first_leaf + leaf, tree.stale_count
    tree.nodes[node] = weight
    if count == 0 or tree.stale[count - 1] != node >> 3:
        tree.stale[count], tree.stale_count = node >> 3, count + 1


@helper
def add_up(tree: SumTree) -> float:
    """Bring the sums up to date, level by level, and return the total."""
    nodes, stale, count = tree.nodes, tree.stale, tree.stale_count
    while count:
        parents, last = 0, 0
        for j in range(count):
            node = stale[j]
            x = nodes[8 * node :]
            nodes[node] = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))
            if node >> 3 != last:
                last = stale[parents] = node >> 3
                parents += 1
        count = parents
    tree.stale_count = 0
    return nodes[1]


@helper
def draw_leaf(tree: SumTree, rng: Generator) -> int:
    """Draw in proportion to the weights, whose total must be positive and up to date."""
    nodes, node = tree.nodes, 1
    while node < tree.first_leaf:
        node = 8 * node + choose(rng, nodes[8 * node : 8 * node + 8], nodes[node])
    return node - tree.first_leaf
