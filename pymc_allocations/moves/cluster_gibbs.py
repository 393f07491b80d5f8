"""Gibbs sampling of labels whose number of clusters is open.

Vectorised sweeps trade sites among the occupied slots, each of which keeps one anchor. Between
them, single sites open and close clusters. Only one empty slot is ever scored for a site, as in
Neal's (2000) algorithm 8, so unused slots cost nothing.
"""

import math

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import below, choose, exponentiate
from pymc_allocations.kernels.state import Ints, State
from pymc_allocations.moves.clusters import Workspace, begin_attempt, charge, end_attempt
from pymc_allocations.moves.move import WORK, Runner
from pymc_allocations.targets.changes import leave, put_back, score
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import OCCUPIED, Partition, joining, occupied, spare_slot
from pymc_allocations.targets.positions import release, take_gap, trade_neighbours
from pymc_allocations.targets.tiles import sweep_among

RUN = 4  # Vectorised sweeps in an overrelaxed attempt.
BIRTHS = 20  # Attempts to open or close a cluster of one, before them.


class _Options(State):
    space: Workspace
    among: Ints
    run: int
    label_cost: float  # of a vectorised sweep, for each cluster
    period: int  # attempts from one sweep in turn to the next
    attempts: int


@helper
def _weigh(space: Workspace, target: Target, site: int, spare: int) -> tuple[float, float]:
    """Weigh the occupied slots for an absent site. Returns their sum, and the weight of `spare`."""
    prior, shares, weights = space.prior, space.shares, target.weights
    count = prior.tally[OCCUPIED]
    joining(prior, shares)
    for j in range(count):
        weights[j] = score(target, site, prior.order[j])
    opens = spare >= 0 and shares[count] > 0
    if opens:
        weights[count] = score(target, site, spare)
    exponentiate(weights[: count + opens])
    total = 0.0
    for j in range(count):
        weights[j] *= shares[j]
        total += weights[j]
    charge(space, count + 2)
    return total, weights[count] * shares[count] if opens else 0.0


@inlined
def _join_old(prior: Partition, target: Target, site: int, total: float) -> None:
    position = choose(target.rng, target.weights[: prior.tally[OCCUPIED]], total)
    put_back(target, site, prior.order[position])


@inlined
def _join_new(prior: Partition, target: Target, site: int, slot: int) -> None:
    take_gap(prior, target.rng, slot, target.weights)
    put_back(target, site, slot)


@helper
def _sweep_in_turn(space: Workspace, target: Target) -> None:
    prior, rng = space.prior, target.rng
    for site in range(len(target.z)):
        spare = target.z[site]
        leave(target, site, spare)
        if prior.sizes[spare]:
            spare = spare_slot(prior, rng)
        else:
            release(prior, rng, spare)
        old, new = _weigh(space, target, site, spare)
        if rng.random() * (old + new) < old:
            _join_old(prior, target, site, old)
        else:
            _join_new(prior, target, site, spare)


@inlined
def _singletons(prior: Partition) -> int:
    count = 0
    for slot in occupied(prior):
        count += prior.sizes[slot] == 1
    return count


@helper
def birth(space: Workspace, target: Target, site: int, rows: int) -> None:
    """Offer a cluster of its own to a `site` that is uniform among so many `rows`."""
    prior, rng = space.prior, target.rng
    slot, spare = target.z[site], spare_slot(prior, rng)
    if spare < 0 or prior.sizes[slot] == 1:
        return
    leave(target, site, slot)
    old, new = _weigh(space, target, site, spare)
    if rng.random() * (_singletons(prior) + 1) * old < rows * new:
        _join_new(prior, target, site, spare)
    else:
        put_back(target, site, slot)


@helper
def death(space: Workspace, target: Target, rows: int) -> None:
    prior, rng, z = space.prior, target.rng, target.z
    singletons, slot, site = _singletons(prior), -1, 0
    skipped = below(rng, singletons)
    for candidate in occupied(prior):
        if prior.sizes[candidate] == 1:
            slot, skipped = candidate if skipped == 0 else slot, skipped - 1
    if slot < 0:
        return
    for i in range(len(z)):  # A sum vectorises, where a search would not.
        site += i if z[i] == slot else 0
    leave(target, site, slot)
    old, new = _weigh(space, target, site, slot)
    if rng.random() * rows * new < singletons * old:
        release(prior, rng, slot)
        _join_old(prior, target, site, old)
    else:
        put_back(target, site, slot)


@helper
def _choose_anchors(prior: Partition, target: Target, among: Ints) -> int:
    """Pick a uniform site of each cluster, list the occupied slots, and return their number."""
    count, anchors = 0, prior.anchors
    for slot in range(len(prior.sizes)):
        if prior.sizes[slot]:
            anchors[slot, 1] = below(target.rng, prior.sizes[slot])
            among[count], count = slot, count + 1
    for site in range(len(target.z)):
        slot = target.z[site]
        if anchors[slot, 1] == 0:
            anchors[slot, 0] = site
        anchors[slot, 1] -= 1
    return count


@kernel
def _attempt(options: _Options, target: Target, phase: int) -> float:
    space, prior = options.space, options.space.prior
    begin_attempt(space)
    options.attempts += 1
    if options.attempts % options.period == 1:
        _sweep_in_turn(space, target)
    for _ in range(BIRTHS):
        if target.rng.random() < 0.5:
            birth(space, target, below(target.rng, len(target.z)), len(target.z))
        else:
            death(space, target, len(target.z))
    count = _choose_anchors(prior, target, options.among)
    for sweep in range(options.run if count > 1 else 0):
        sweep_among(target, options.among[:count], int(sweep > 0))
    space.ledger[WORK] += options.run * count * options.label_cost
    if len(prior.sticks):
        trade_neighbours(prior, target.rng)
    return end_attempt(space, 1.0)


def cluster_runner(clusters: Clusters, overrelax: bool, label_cost: float) -> Runner:
    """`label_cost` is that of a vectorised sweep, for each cluster."""
    space, run = Workspace.of(clusters), RUN if overrelax else 1
    # Drawn parameters hold on to their rows, the more so the fewer rows each of them has.
    parameters = sum(term.family.work for term in clusters.families)
    period = math.ceil(min(clusters.sites.count / (1 + 4 * parameters), 64) / run) + 1
    among = np.zeros(clusters.sites.label_count, np.int64)
    return Runner(_attempt, _Options(space, among, run, label_cost, period, 0), ledger=space.ledger)
