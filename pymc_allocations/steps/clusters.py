"""Plans for labels whose number of clusters is open."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.moves import Gibbs, Move, Pruned, SequentialSplitMerge, SplitMerge
from pymc_allocations.moves.cluster_gibbs import RUN
from pymc_allocations.moves.gibbs import sweep_cost
from pymc_allocations.moves.parameters import Parameters, Precisions
from pymc_allocations.steps.chain import Plan
from pymc_allocations.steps.start import find_start
from pymc_allocations.steps.watch import find_trouble
from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.clusters import TYPICAL_CLUSTERS, Clusters
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.priors import LabelPrior

_SHARE = 0.1  # Of a draw's work, for each other move until warm-up has measured it.
_SEARCH_ATTEMPTS = {"sequential_split_merge": 3, "pruned": 2, "split_merge": 1}  # In a draw.
_FEW = 4  # So few precisions can come from their prior when a cluster splits.
_BINDING = 0.01  # The share of draws at the cap that is reported.


def cluster_plan(clusters: Clusters, moves: Sequence[Move], sweeps: int, **options: Any) -> Plan:
    """A plan with `moves`, and what the variables that were taken over need beside them."""
    clusters.has_window &= all(move.keeps_to_window for move in moves)
    moves = [*moves, *map(Precisions, range(len(clusters.variances)))]
    if clusters.fitted or clusters.hyperparameters:
        moves = [*moves, Parameters()]
    return Plan(clusters, moves, sweeps, find_start=_find_start, find_trouble=_trouble, **options)


def default_plan(clusters: Clusters, sweeps: int | None, overhead: float, is_alone: bool) -> Plan:
    """`overhead` is the cost of a draw apart from the moves."""
    gibbs = RUN * sweep_cost(clusters)
    one_pass = 3 * clusters.sites.count / TYPICAL_CLUSTERS * clusters.cost + clusters.sites.count
    costs: dict[type[Move], float] = {SequentialSplitMerge: 3 * one_pass, Pruned: one_pass}
    if clusters.slots and (clusters.fitted or (clusters.held and clusters.slots.width > _FEW)):
        costs[SplitMerge] = 60 * clusters.slots.cost
        overhead += 25 * clusters.slots.cost * bool(clusters.fitted)
    sweeps = sweeps or min(math.ceil(3 * overhead / gibbs), 16)
    budget = _SHARE * (gibbs + overhead / sweeps)
    moves = [kind(weight=budget / (cost + 500)) for kind, cost in costs.items()]
    moves = [move for move in moves if not move.obstacle(clusters)]
    return cluster_plan(
        clusters,
        [*moves, Gibbs(overrelax=True)],
        sweeps,
        searching=[_SEARCH_ATTEMPTS[move.name] for move in moves],
        settles_quickly=is_alone and not (clusters.fitted or clusters.is_coupled),
        overhead=overhead,
    )


def _find_start(
    clusters: Clusters, target: Target, point: Point, dispersed: Collection[Variable]
) -> None:
    """Disperse by giving each site the nearest of a few random ones."""
    point = dict(point)
    clusters.reset()
    clusters.enter(point, target)
    if dispersed:
        most = min(clusters.prior.capacity, clusters.sites.count, TYPICAL_CLUSTERS)
        seeds = target.rng.choice(clusters.features, target.rng.integers(most) + 1, replace=False)
        nearest = (clusters.features @ seeds.T - 0.5 * (seeds**2).sum(1)).argmax(1)
        clusters.sites.decode(np.unique(nearest, return_inverse=True)[1], point)
    find_start(clusters, target, point, ())


def _trouble(
    clusters: Clusters, target: Target, changes: np.ndarray, draws: int, moves_jointly: bool
) -> str | None:
    pressure, clusters.cap_pressure = clusters.cap_pressure, 0.0
    message = binding_cap(clusters.prior, pressure, draws)
    # Unused slots may be out of date, and a site that is alone fits any of them.
    if message or clusters.has_window or (clusters.prior.state.sizes == 1).any():
        return message
    return find_trouble(clusters, target, changes, draws, moves_jointly)


def binding_cap(prior: LabelPrior, pressure: float, draws: int) -> str | None:
    """A warning, if the total of `cap_pressure` over some draws calls for one."""
    if pressure <= max(_BINDING * draws, 2):
        return None
    return (
        f"{prior.sites.names} used all its components in about {pressure / draws:.0%} of "
        f"{draws} draws, so the cap on them shapes the posterior. {prior.cap_advice()}"
    )
