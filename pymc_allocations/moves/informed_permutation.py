"""Informed transpositions of a permutation whose log density is a table of pairs.

A transposition changes the ratios of 2n others. Vectorised, those are cheap, and only the few
that lie within a bound either way get a weight. The bound treats a move and its reverse alike,
so the neighbourhood stays symmetric; the random walk makes the moves beyond it.
"""

from dataclasses import replace

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.kernels.state import Floats, Floats2, Ints2, State, aligned_zeros
from pymc_allocations.moves.informed import WEIGHT_COST, Walk, informed_moves, weigh
from pymc_allocations.moves.move import Runner
from pymc_allocations.moves.pair_walk import Pairing, PairWalk, begin_pairing, end_informed, relink
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.rows import check_size

# No round number, which a table could hit exactly and rounding then decide differently each way.
_LOG_BOUND = 2.2 * np.pi
_ROUNDS = 10  # The least work in a sweep, against that of weighing every row as it opens.
_RATIO_COST = 1.0  # Rough nanoseconds.


class _Transpositions(State):
    """Move `a * n + b`, for a < b, trades the labels of rows a and b."""

    walk: Walk
    make: int
    pairing: Pairing
    by_row: Floats2
    by_label: Floats2  # the same table, transposed
    within: Ints2  # by row, a bit for each row with which its move is within the bound
    log_ratios: Floats  # of one row's moves; padded to whole words of `within`


@helper
def _weigh_row(state: _Transpositions, target: Target, row: int) -> None:
    z, held, log_ratios, within = target.z, state.pairing.held, state.log_ratios, state.within
    mine, theirs, own, count = state.by_row[row], state.by_label[z[row]], held[row], len(z)
    for other in range(count):
        log_ratios[other] = (mine[np.uint64(z[other])] - own) + (theirs[other] - held[other])
    log_ratios[row] = IMPOSSIBLE
    for word in range(within.shape[1]):
        part, now = log_ratios[64 * word :], 0
        for bit in range(64):
            now |= int(abs(part[bit]) < _LOG_BOUND) << bit
        pending, changed = now | within[row, word], now ^ within[row, word]
        within[row, word] = now
        while pending:
            bit = trailing_zeros(pending)
            pending &= pending - 1
            other = 64 * word + bit
            within[other, row >> 6] ^= ((changed >> bit) & 1) << (row & 63)
            move = min(row, other) * count + max(row, other)
            weigh(state.walk, move, part[bit] if (now >> bit) & 1 else IMPOSSIBLE)
    state.walk.work += count * _RATIO_COST


@kernel
def _make(state: _Transpositions, target: Target, move: int) -> float:
    first, second = divmod(move, len(target.z))
    state.walk.move_size = relink(state.pairing, target, first, target.z[second])
    _weigh_row(state, target, first)
    _weigh_row(state, target, second)
    return move


@kernel
def _sweep(state: _Transpositions, target: Target, phase: int) -> float:
    count = begin_pairing(state.pairing, target, phase)
    for row in range(len(target.z)):
        _weigh_row(state, target, row)
    state.walk.work = 0.0
    informed_moves(state, target, count)
    return end_informed(state.pairing, target, phase)


class InformedTranspositions(PairWalk):
    def start(self, conditional: Conditional) -> Runner:
        count = conditional.sites.count
        check_size(conditional.sites, 6 * count**2)
        row_work, words = count * _RATIO_COST + 10 * WEIGHT_COST, -(-count // 64)
        pairing = self._pairing(conditional, count**2, 2 * row_work, _ROUNDS * count * row_work)
        log_ratios = aligned_zeros(64 * words)
        log_ratios[:] = IMPOSSIBLE
        by_row, by_label = np.zeros((2, count, count))
        within = np.zeros((count, words), np.int64)
        state = _Transpositions(
            pairing.walk, _make.address, pairing, by_row, by_label, within, log_ratios
        )
        is_stale = True

        def prepare(phase: int) -> None:
            nonlocal is_stale
            if is_stale:
                by_row[:] = self.term.scores()
                by_label[:], is_stale = by_row.T, self.term.varies

        return replace(self._runner(_sweep, state), prepare=prepare)

    def describe(self, conditional: Conditional) -> str:
        return self._describe(
            self._moves, "in a sum tree of the plausible ones, with a random walk over all"
        )
