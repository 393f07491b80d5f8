"""Informed flips among all sites at once, where a flip changes few other sites' conditionals."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE, copy_into
from pymc_allocations.kernels.state import Floats2, Ints, State
from pymc_allocations.moves.informed import (
    PICK_COST,
    WEIGHT_COST,
    Informed,
    Walk,
    begin_sweep,
    end_sweep,
    informed_moves,
    weigh,
)
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.changes import recount, relabel
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import ALTERNATIVES, DRAW, TILE, Target, each
from pymc_allocations.targets.rows import check_size
from pymc_allocations.targets.tiles import score_run


class _Flips(State):
    """Move `site * label_count + label` gives a site a label."""

    walk: Walk
    make: int
    scores: Floats2  # by site and label, of the separable terms
    first_affected: Ints  # by site, into the next
    affected: Ints
    site_work: float
    is_collapsed: int


@helper
def weigh_flips(walk: Walk, target: Target, first_move: int, current: int) -> None:
    """Weigh the flips of one site, whose labels' log weights are in `target.weights`."""
    weights = target.weights
    for label in range(len(weights)):
        log_ratio = IMPOSSIBLE if label == current else weights[label] - weights[current]
        weigh(walk, first_move + label, log_ratio)


@helper
def _weigh_site(state: _Flips, target: Target, site: int) -> None:
    copy_into(target.weights, state.scores[site])
    each(target, ALTERNATIVES, (target.z, site, target.weights))
    weigh_flips(state.walk, target, site * target.label_count, target.z[site])
    state.walk.work += state.site_work


@kernel
def _make(state: _Flips, target: Target, move: int) -> float:
    site, label = divmod(move, target.label_count)
    back = move - label + target.z[site]
    relabel(target, site, label)
    for other in state.affected[state.first_affected[site] : state.first_affected[site + 1]]:
        _weigh_site(state, target, other)
    return back


@kernel
def _sweep(state: _Flips, target: Target, phase: int) -> float:
    count, scores = begin_sweep(state.walk, target, phase), state.scores
    # Given a draw of what was integrated out, the separable terms are a table.
    each(target, DRAW, (target.rng, 0, target.labels))
    for start in range(0, len(scores), TILE):
        run = min(TILE, len(scores) - start)
        score_run(target, start, run)
        for i in range(run):
            for label in range(target.label_count):
                scores[start + i, label] = target.tile[label, i]
            _weigh_site(state, target, start + i)
    state.walk.work = 0.0
    informed_moves(state, target, count)
    if state.is_collapsed:
        recount(target)
    return end_sweep(state.walk, target, phase)


@dataclass
class InformedFlips(Informed):
    """Row `s` of `affected` holds the sites whose conditionals involve site `s`, itself too."""

    affected: sparse.csr_array

    def start(self, conditional: Conditional) -> Runner:
        count, labels = conditional.sites.count, conditional.sites.label_count
        check_size(conditional.sites, 4 * count * labels)
        site_work = labels * (5 + sum(term.cost for term in conditional.coupled))
        weighing = site_work + labels * WEIGHT_COST
        move_work = PICK_COST + weighing * self.affected.nnz / count
        walk = self._walk(
            count, count * labels, count * weighing, move_work, setup_work=count * site_work
        )
        state = _Flips(
            walk,
            _make.address,
            np.zeros((count, labels)),
            self.affected.indptr.astype(np.int64),
            self.affected.indices.astype(np.int64),
            site_work,
            bool(conditional.families),
        )
        return self._runner(_sweep, state)

    def describe(self, conditional: Conditional) -> str:
        sites = self.affected.nnz / self.affected.shape[0]
        return self._describe("flips", f"in one sum tree, where a move reweighs {sites:.2g} sites")
