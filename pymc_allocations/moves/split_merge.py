"""Split one cluster in two, or merge two, around a pair of anchor sites."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import below, exp_below_one, log_uniform, possible
from pymc_allocations.kernels.state import Ints, State
from pymc_allocations.moves.anchors import bring_forward, log_chance, pick_anchors
from pymc_allocations.moves.clusters import (
    OnClusters,
    Workspace,
    begin_attempt,
    charge,
    conclude,
    end_attempt,
    stage,
    transfer,
    try_transfer,
)
from pymc_allocations.moves.fitted_split_merge import fitted_runner
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.changes import clear, finish, join, leave, save, score
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import OCCUPIED, OFFSET, spare_slot

_SEQUENTIAL = -1


class _Options(State):
    space: Workspace
    scans: int  # after a random launch, or `_SEQUENTIAL` for no launch
    placed: Ints  # each row's side as the scans go, or -1


@helper
def _scan(
    options: _Options, target: Target, count: int, pair: tuple[int, int], replay: bool
) -> float:
    """Let each row but the anchors choose a side, or take its own. Returns the log probability."""
    space, placed, sizes = options.space, options.placed, options.space.prior.sizes
    log_chosen, product, offset = 0.0, 1.0, space.prior.numbers[OFFSET]
    for j in range(2, count):
        site = space.rows[j]
        if placed[j] >= 0:
            leave(target, site, pair[placed[j]])
        gap = score(target, site, pair[1]) - score(target, site, pair[0])
        stays = (sizes[pair[0]] + offset) * exp_below_one(-max(gap, 0.0))
        moves = (sizes[pair[1]] + offset) * exp_below_one(min(gap, 0.0))
        placed[j] = space.sides[j] if replay else target.rng.random() * (stays + moves) < moves
        join(target, site, pair[placed[j]])
        log_chosen += min(gap if placed[j] else -gap, 0.0)
        product *= (sizes[pair[placed[j]]] - 1 + offset) / (stays + moves)
        if not 1e-200 < product < 1e200:
            log_chosen, product = log_chosen + math.log(product), 1.0
    charge(space, 3 * count)
    return log_chosen + math.log(product)


@helper
def _divide(
    options: _Options, target: Target, count: int, pair: tuple[int, int], replay: bool
) -> float:
    """Draw `space.sides`, or keep them, and return their log probability. Nothing else changes."""
    space, placed = options.space, options.placed
    for j in range(2, count):
        bring_forward(space, j + below(target.rng, count - j), j)
    for slot in pair:
        save(target, slot)
        clear(target, slot)
    for j in range(count):
        launched = -1 if options.scans == _SEQUENTIAL else below(target.rng, 2)
        placed[j] = 1 - j if j < 2 else launched
        if placed[j] >= 0:
            join(target, space.rows[j], pair[placed[j]])
    for _ in range(options.scans):
        _scan(options, target, count, pair, False)
    log_chosen = _scan(options, target, count, pair, replay)
    finish(target, 0, False)
    for j in range(count):
        space.sides[j] = placed[j]
    return log_chosen


@helper
def _split(options: _Options, target: Target, count: int, slot: int) -> float:
    space, rows = options.space, len(target.z)
    spare, clusters = spare_slot(space.prior, target.rng), space.prior.tally[OCCUPIED]
    if spare < 0:
        return 0.0
    log_ratio = -_divide(options, target, count, (slot, spare), False)
    moved = stage(space, target, count, spare)
    log_ratio += log_chance(rows, clusters + 1, moved) - log_chance(rows, clusters, count)
    return try_transfer(space, target, moved, log_ratio)


@helper
def _merge(options: _Options, target: Target, count: int, pair: tuple[int, int]) -> float:
    space, rows, clusters = options.space, len(target.z), options.space.prior.tally[OCCUPIED]
    moved = stage(space, target, count, pair[0])
    margin = log_chance(rows, clusters - 1, count) - log_chance(rows, clusters, moved)
    margin += transfer(space, target, moved) - log_uniform(target.rng)
    conclude(space, target, moved, False)
    # The way back has a probability of at most 1, so most merges fail before it is worked out.
    if not possible(margin) or margin < 0 or margin < -_divide(options, target, count, pair, True):
        return 0.0
    transfer(space, target, stage(space, target, count, pair[0]))
    conclude(space, target, moved, True)
    return 1.0


@kernel
def _attempt(options: _Options, target: Target, phase: int) -> float:
    space = options.space
    begin_attempt(space)
    count = pick_anchors(space, target)
    first, second = target.z[space.rows[0]], target.z[space.rows[1]]
    if first == second:
        return end_attempt(space, _split(options, target, count, first))
    return end_attempt(space, _merge(options, target, count, (second, first)))


class _Anchored(OnClusters):
    def obstacle(self, conditional: Conditional) -> str | None:
        return (
            "it needs two sites" if conditional.sites.count < 2 else super().obstacle(conditional)
        )

    def _runner(self, clusters: Clusters, scans: int) -> Runner:
        space = Workspace.of(clusters, with_features=True)
        options = _Options(space, scans, np.zeros(clusters.sites.count, np.int64))
        return Runner(_attempt, options, ledger=space.ledger)


@dataclass
class SequentialSplitMerge(_Anchored):
    """Split a cluster by letting its rows join two anchors one by one, or merge two (Dahl 2003).

    Parameters that are not integrated out stay in their slots, so a new cluster takes a draw from
    their prior.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", "sequential_split_merge"])
    """

    name = "sequential_split_merge"

    def start_on(self, clusters: Clusters) -> Runner:
        return self._runner(clusters, _SEQUENTIAL)


@dataclass
class SplitMerge(_Anchored):
    """Split or merge from a launch state that restricted scans refine (Jain and Neal 2004).

    Where components have parameters that are not integrated out, it proposes those too (Jain and
    Neal 2007), from a Laplace approximation, which needs no conditional conjugacy.

    Parameters
    ----------
    scans : int, optional
        Scans that refine the launch state: by default 5, or 2 if parameters are proposed.
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.SplitMerge(scans=3)])
    """

    scans: int | None = None
    name = "split_merge"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (
            self.scans is None or (isinstance(self.scans, numbers.Integral) and self.scans >= 0)
        ):
            raise ValueError(f"scans must be an integer of at least 0, not {self.scans!r}.")

    def start_on(self, clusters: Clusters) -> Runner:
        if clusters.held:
            return fitted_runner(clusters, 2 if self.scans is None else self.scans)
        return self._runner(clusters, 5 if self.scans is None else self.scans)
