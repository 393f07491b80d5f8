"""Choose two sites whose clusters are merged, or split if they are one."""

import math

from pymc_allocations.kernels.compile import helper, inlined, summing
from pymc_allocations.kernels.numerics import below, other_than
from pymc_allocations.kernels.state import Floats
from pymc_allocations.moves.clusters import Workspace, gather_sides
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import OCCUPIED


@summing
def _distance(first: Floats, second: Floats) -> float:
    total = 0.0
    for j in range(len(first)):
        total += (first[j] - second[j]) ** 2
    return total


@inlined
def log_chance(rows: int, clusters: int, size: int) -> float:
    """Of a first anchor in a cluster of `size`, less a constant."""
    return math.log(1 / rows + 1 / (clusters * size))


@inlined
def bring_forward(space: Workspace, position: int, to: int) -> None:
    space.rows[position], space.rows[to] = space.rows[to], space.rows[position]
    space.sides[position], space.sides[to] = space.sides[to], space.sides[position]


@helper
def pick_anchors(space: Workspace, target: Target) -> int:
    """List the sites of the anchors' clusters, the anchors first. Returns how many they are.

    The first anchor is a uniform site or a uniform site of a uniform cluster, so that small
    clusters have their turn. The second ignores the labels, and tends to have similar data.
    """
    prior, rng, z = space.prior, target.rng, target.z
    first = below(rng, len(z))
    if rng.random() < 0.5:
        slot = prior.order[below(rng, prior.tally[OCCUPIED])]
        first = space.rows[below(rng, gather_sides(space, target, slot, slot))]
    second, nearest = 0, math.inf
    for _ in range(4 ** below(rng, 3)):
        candidate = other_than(rng, len(z), first)
        distance = _distance(space.features[first], space.features[candidate])
        if distance < nearest:
            second, nearest = candidate, distance
    count = gather_sides(space, target, z[second], z[first])
    for to, anchor in ((0, first), (1, second)):
        for position in range(to, count):
            if space.rows[position] == anchor:
                bring_forward(space, position, to)
                break
    return count
