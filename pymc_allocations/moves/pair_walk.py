"""The random walk of a permutation or a matching whose log density is a table of pairs.

It is the uninformed baseline, and it makes the rare moves that the informed sweeps leave out.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.state import Floats, State
from pymc_allocations.moves.informed import Walk, begin_sweep, count_accepted, end_sweep
from pymc_allocations.moves.informed_links import (
    FREE,
    InformedLinks,
    Links,
    find_holders,
    hand_over,
    random_pair,
    spell_link,
)
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.pair_table import PairTable, PairTableTerm, pair_score

BLIND_COST = 20.0  # Rough nanoseconds for a proposal.
_BLIND_SHARE = 0.1  # Of the work of an informed sweep.


class Pairing(State):
    walk: Walk
    links: Links
    table: PairTable
    held: Floats  # by row, the score of its label


@helper
def begin_pairing(pairing: Pairing, target: Target, phase: int) -> int:
    """As `begin_sweep`."""
    find_holders(pairing.links, target.z)
    for row in range(len(target.z)):
        pairing.held[row] = pair_score(pairing.table, row, target.z[row])
    return begin_sweep(pairing.walk, target, phase)


@helper
def relink(pairing: Pairing, target: Target, row: int, column: int) -> int:
    """Make the move that a pair names. Returns how many rows changed: `target.sites` has them."""
    size = spell_link(pairing.links, target, row, column)
    for j in range(size):
        site, label = target.sites[j], target.proposed[j]
        target.previous[j], target.z[site] = target.z[site], label
        pairing.held[site] = pair_score(pairing.table, site, label)
    hand_over(pairing.links, target, size)
    return size


@helper
def blind_moves(pairing: Pairing, target: Target, count: int) -> None:
    z, table, held, links = target.z, pairing.table, pairing.held, pairing.links
    for _ in range(count):
        row, column = random_pair(links, target)
        holder = links.holders[column]
        if holder == row and not links.first_column:
            continue
        log_ratio = pair_score(table, row, 0 if holder == row else column) - held[row]
        if holder != FREE and holder != row:
            log_ratio += pair_score(table, holder, z[row]) - held[holder]
        # A uniform draw cannot resolve less than exp(-40).
        if log_ratio >= 0 or (log_ratio > -40 and target.rng.random() < math.exp(log_ratio)):
            count_accepted(pairing.walk, relink(pairing, target, row, column))


@helper
def end_informed(pairing: Pairing, target: Target, phase: int) -> float:
    """As `end_sweep`, followed by blind moves."""
    walk = pairing.walk
    acceptance = end_sweep(walk, target, phase)
    work = max(walk.least_work, walk.proposals * max(walk.unit_work, BLIND_COST))
    blind_moves(pairing, target, int(_BLIND_SHARE * work / BLIND_COST + 2 * target.rng.random()))
    return acceptance


@kernel
def _sweep(pairing: Pairing, target: Target, phase: int) -> float:
    walk, count = pairing.walk, begin_pairing(pairing, target, phase)
    blind_moves(pairing, target, count)
    walk.proposals, walk.work = count, count * BLIND_COST
    return end_sweep(walk, target, phase)


@dataclass
class PairWalk(InformedLinks):
    """`term` must be the only one."""

    term: PairTableTerm

    def _pairing(
        self, conditional: Conditional, moves: int, move_work: float, setup_work: float = 0
    ) -> Pairing:
        count, labels = conditional.sites.count, conditional.sites.label_count
        pass_work = count * labels * BLIND_COST
        walk = self._walk(count, moves, pass_work, move_work, setup_work=setup_work)
        return Pairing(walk, self._links(conditional), self.term.state, np.zeros(count))

    def start(self, conditional: Conditional) -> Runner:
        return self._runner(_sweep, self._pairing(conditional, 0, BLIND_COST))
