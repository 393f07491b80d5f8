"""Splits and merges over a short, symmetric list of neighbours.

A cluster's splits are the cuts across its first principal axis at which the variance between
the two sides has a peak. A merge is a neighbour only if it could be undone by such a split.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_allocations.families.additive import add_multiple, dot
from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import below, fill, other_than
from pymc_allocations.kernels.state import Floats, Floats2, Ints, State
from pymc_allocations.moves.clusters import (
    OnClusters,
    Workspace,
    begin_attempt,
    end_attempt,
    gather_sides,
    stage,
    try_transfer,
)
from pymc_allocations.moves.move import WORK, Runner
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import OCCUPIED, spare_slot

_BINS, _POWER_STEPS = 64, 3


class _Cuts(State):
    space: Workspace
    vectors: Floats2  # the mean, the axis, and the next axis
    along: Floats  # each row's place on the axis, and then its bin
    bins: Floats2  # by bin: the number of rows, and the sum of their places
    listed: Ints  # the last bin below each cut


@helper
def _project(cuts: _Cuts, count: int) -> None:
    """Power iteration from the farthest row, so the result depends on the set of rows alone."""
    features, rows, along = cuts.space.features, cuts.space.rows[:count], cuts.along
    mean, axis, following = cuts.vectors[0], cuts.vectors[1], cuts.vectors[2]
    fill(mean, 0.0)
    for site in rows:
        add_multiple(mean, 1 / count, features[site])
    farthest, reach = rows[0], -math.inf
    for site in rows:
        distance = dot(features[site], features[site]) - 2 * dot(features[site], mean)
        if distance > reach:
            farthest, reach = site, distance
    for k in range(len(axis)):
        following[k] = features[farthest, k] - mean[k]
    for _ in range(_POWER_STEPS + 1 if len(axis) > 1 else 1):
        length = math.sqrt(dot(following, following)) + 1e-300
        for k in range(len(axis)):
            axis[k], following[k] = following[k] / length, 0.0
        centre = dot(mean, axis)
        for j in range(count):
            along[j] = dot(features[rows[j]], axis) - centre
            add_multiple(following, along[j], features[rows[j]])
    cuts.space.ledger[WORK] += count * (25 + 2 * len(axis))


@helper
def _list_cuts(cuts: _Cuts, count: int) -> int:
    """Bin the rows along their axis, list the cuts, and return how many there are."""
    _project(cuts, count)
    along, sizes, sums = cuts.along[:count], cuts.bins[0], cuts.bins[1]
    low, high = 0.0, 1e-300
    for place in along:
        low, high = min(low, place), max(high, place)
    fill(sizes, 0.0)
    fill(sums, 0.0)
    for j in range(count):
        position = min(int(_BINS * ((along[j] - low) / (high - low))), _BINS - 1)
        sizes[position] += 1
        sums[position] += along[j]
        along[j] = position
    found, size, total, last, last_position, is_rising = 0, 0.0, 0.0, 0.0, 0, False
    for position in range(_BINS):
        if sizes[position]:
            size, total = size + sizes[position], total + sums[position]
            between = total * total / (size * (count - size)) if size < count else 0.0
            if is_rising and between <= last:
                cuts.listed[found], found = last_position, found + 1
            last, last_position, is_rising = between, position, between > last
    return found


@helper
def _split(cuts: _Cuts, target: Target, slot: int) -> float:
    space, rng = cuts.space, target.rng
    spare, count = spare_slot(space.prior, rng), gather_sides(space, target, slot, slot)
    found = _list_cuts(cuts, count) if spare >= 0 else 0
    if not found:
        return 0.0
    cut, upper = cuts.listed[below(rng, found)], rng.random() < 0.5
    for j in range(count):
        space.sides[j] = (cuts.along[j] > cut) == upper
    log_ratio = math.log(2 * found / (space.prior.tally[OCCUPIED] + 1))
    return try_transfer(space, target, stage(space, target, count, spare), log_ratio)


@helper
def _merge(cuts: _Cuts, target: Target, keeper: int, absorbed: int) -> float:
    space = cuts.space
    count = gather_sides(space, target, keeper, absorbed)
    found = _list_cuts(cuts, count)
    for cut in cuts.listed[:found]:
        agreeing = 0
        for j in range(count):
            agreeing += (cuts.along[j] > cut) == space.sides[j]
        if agreeing == 0 or agreeing == count:
            log_ratio = math.log(space.prior.tally[OCCUPIED] / (2 * found))
            return try_transfer(space, target, stage(space, target, count, keeper), log_ratio)
    return 0.0


@kernel
def _attempt(cuts: _Cuts, target: Target, phase: int) -> float:
    space, rng, order = cuts.space, target.rng, cuts.space.prior.order
    begin_attempt(space)
    clusters, accepted = space.prior.tally[OCCUPIED], 0.0
    chosen = below(rng, clusters)
    if rng.random() < 0.5:
        accepted = _split(cuts, target, order[chosen])
    elif clusters > 1:
        accepted = _merge(cuts, target, order[chosen], order[other_than(rng, clusters, chosen)])
    return end_attempt(space, accepted)


@dataclass
class Pruned(OnClusters):
    """Split a cluster at a gap along its principal axis, or undo such a split.

    The idea comes from the title of Fong, Wakefield and Rice (2012). The construction is this
    package's own, and not their published algorithm. It reaches few partitions, so it needs
    another move beside it.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", "pruned"])
    """

    name = "pruned"

    def start_on(self, clusters: Clusters) -> Runner:
        space = Workspace.of(clusters, with_features=True)
        count, width = space.features.shape
        vectors, bins = np.zeros((3, width)), np.zeros((2, _BINS))
        cuts = _Cuts(space, vectors, np.zeros(count), bins, np.zeros(_BINS, np.int64))
        return Runner(_attempt, cuts, ledger=space.ledger)
