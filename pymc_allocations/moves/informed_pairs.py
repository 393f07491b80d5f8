"""Informed moves of a permutation or a matching whose log density is a table of pairs.

Most pairs of a peaked table are hopeless, and reweighing them would be nearly all the work. So
informed moves make and break only the pairs of a shortlist, which is read from the table and never
from the labels, and is fixed after tuning. A random walk over all pairs reaches the others.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.kernels.state import Floats, Ints, Ints2, State
from pymc_allocations.moves.balancing import UNIFORM
from pymc_allocations.moves.informed import (
    WEIGHT_COST,
    Walk,
    begin_sweep,
    count_accepted,
    end_sweep,
    informed_moves,
    weigh,
)
from pymc_allocations.moves.informed_links import (
    FREE,
    InformedLinks,
    Links,
    find_holders,
    hand_over,
    position_of,
    random_pair,
    spell_link,
    way_back,
)
from pymc_allocations.moves.move import SAMPLING, SEARCHING, Runner
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.pair_table import PairTable, PairTableTerm, pair_score

_PAIRS_PER_ROW = 32  # The most on the shortlist, on average.
_LEFT_OFF = 0.2  # The expected number of links that the shortlist may miss.
_SCALINGS = 30
_RELISTING_DRAWS = (20, 150)  # Of tuning, by which the table's parameters have settled.
_PAIR_COST, _BLIND_COST = 4.0, 20.0  # Rough nanoseconds for a ratio, and for a blind proposal.
_BLIND_SHARE = 0.15  # Of the work.


class _Pairs(State):
    """Move `m` is the pair of `rows[m]` and `columns[m]`, in the order of rows."""

    walk: Walk
    make: int
    links: Links
    table: PairTable
    rows: Ints
    columns: Ints
    first_of_row: Ints
    by_column: Ints  # moves
    first_of_column: Ints
    listed: Ints2  # by row, a bit for each label
    scores: Floats  # by move
    held: Floats  # by row, the score of its label
    stakes: Floats  # the same, or -IMPOSSIBLE off the shortlist, which rules out moving the row


@inlined
def _is_listed(state: _Pairs, row: int, label: int) -> bool:
    return (state.listed[row, label >> 6] >> (label & 63)) & 1 != 0


@inlined
def _take_up(state: _Pairs, row: int, label: int) -> None:
    state.held[row] = pair_score(state.table, row, label)
    state.stakes[row] = state.held[row] if _is_listed(state, row, label) else -IMPOSSIBLE


@inlined
def _weigh_pair(state: _Pairs, z: Ints, move: int) -> None:
    row, stakes = state.rows[move], state.stakes
    holder, log_ratio = state.links.holders[state.columns[move]], IMPOSSIBLE
    if holder == FREE:
        log_ratio = state.scores[move] - stakes[row]
    elif holder == row:
        if state.links.first_column:
            log_ratio = pair_score(state.table, row, 0) - stakes[row]
    elif _is_listed(state, holder, z[row]):
        theirs = pair_score(state.table, holder, z[row]) - stakes[holder]
        log_ratio = state.scores[move] - stakes[row] + theirs
    weigh(state.walk, move, log_ratio)


@helper
def _relink(state: _Pairs, target: Target, row: int, column: int) -> int:
    size = spell_link(state.links, target, row, column)
    for j in range(size):
        site, label = target.sites[j], target.proposed[j]
        target.previous[j], target.z[site] = target.z[site], label
        _take_up(state, site, label)
    hand_over(state.links, target, size)
    return size


@kernel
def _make(state: _Pairs, target: Target, move: int) -> float:
    z, walk, row, column = target.z, state.walk, state.rows[move], state.columns[move]
    back_row, back_column = way_back(state.links, z, row, column)
    vacated, weighed = z[row], 0
    walk.move_size = _relink(state, target, row, column)
    for site in target.sites[: walk.move_size]:
        for other in range(state.first_of_row[site], state.first_of_row[site + 1]):
            _weigh_pair(state, z, other)
            weighed += 1
    for j in range(1 if vacated == column else 2):
        label = vacated if j else column
        for k in range(state.first_of_column[label], state.first_of_column[label + 1]):
            _weigh_pair(state, z, state.by_column[k])
            weighed += 1
    walk.work += weighed * _PAIR_COST
    start = state.first_of_row[back_row]
    return start + position_of(state.columns[start:], back_column)


@helper
def _begin(state: _Pairs, target: Target, phase: int) -> int:
    find_holders(state.links, target.z)
    for row in range(len(target.z)):
        _take_up(state, row, target.z[row])
    return begin_sweep(state.walk, target, phase)


@helper
def _blind_moves(state: _Pairs, target: Target, count: int) -> None:
    z, table, held, links = target.z, state.table, state.held, state.links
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
            count_accepted(state.walk, _relink(state, target, row, column))


@kernel
def _random_walk(state: _Pairs, target: Target, phase: int) -> float:
    walk, count = state.walk, _begin(state, target, phase)
    _blind_moves(state, target, count)
    walk.proposals, walk.work = count, count * _BLIND_COST
    return end_sweep(walk, target, phase)


@kernel
def _sweep(state: _Pairs, target: Target, phase: int) -> float:
    walk, count, strays = state.walk, _begin(state, target, phase), 0
    for move in range(state.first_of_row[-1]):
        state.scores[move] = pair_score(state.table, state.rows[move], state.columns[move])
        _weigh_pair(state, target.z, move)
    for move in range(state.first_of_row[-1], len(state.rows)):
        weigh(walk, move, IMPOSSIBLE)
    walk.work = 0.0
    informed_moves(state, target, count)
    acceptance = end_sweep(walk, target, phase)

    blind = _BLIND_SHARE * count * max(walk.unit_work, _BLIND_COST) / _BLIND_COST
    if phase == SEARCHING:  # Only the random walk can undo a start that is off the shortlist.
        for stake in state.stakes:
            strays += stake == -IMPOSSIBLE
        blind += min(strays / 200, 1.0) * len(target.z) * target.label_count * (strays > 2)
    _blind_moves(state, target, 1 + int(blind))
    return acceptance


def _rough_marginals(scores: np.ndarray, first_column: int) -> np.ndarray:
    """Sinkhorn's scaling: rows sum to 1, and columns to 1 or, in a matching, to no more."""
    weights = scores - scores.max(1, keepdims=True)
    if not first_column:
        weights -= weights.max(0)
    weights = np.exp(weights.clip(-200, None, out=weights), out=weights)
    columns = np.ones(weights.shape[1])
    for _ in range(_SCALINGS):
        rows = 1 / (weights @ columns)
        # A free column competes with weight 1.
        columns = 1 / (first_column + rows @ weights)
        columns[:first_column] = 1
    weights *= columns
    weights /= weights.sum(1, keepdims=True)
    return weights[:, first_column:]


def _shortlist(state: _Pairs, scores: np.ndarray) -> None:
    first, (count, labels) = state.links.first_column, scores.shape
    marginals = _rough_marginals(scores, first).ravel()
    kept = np.arange(len(marginals))
    if len(marginals) > len(state.rows):
        kept = np.argpartition(-marginals, len(state.rows))[: len(state.rows)]
        kept = kept[np.argsort(marginals[kept])]
        missed = marginals.sum() - marginals[kept].sum() + marginals[kept].cumsum()
        kept = np.sort(kept[missed > _LEFT_OFF])
    rows, columns = np.divmod(kept, labels - first)
    columns += first
    state.rows[: len(kept)], state.columns[: len(kept)] = rows, columns
    state.by_column[: len(kept)] = order = np.argsort(columns, kind="stable")
    state.first_of_row[:] = np.searchsorted(rows, np.arange(count + 1))
    state.first_of_column[:] = np.searchsorted(columns[order], np.arange(labels + 1))
    state.listed[:] = 0
    state.listed[:, 0] = first  # Any row may go without a link.
    np.bitwise_or.at(state.listed, (rows, columns >> 6), 1 << (columns & 63))


@dataclass
class InformedPairs(InformedLinks):
    """`term` must be the only one."""

    term: PairTableTerm

    def start(self, conditional: Conditional) -> Runner:
        count, labels = conditional.sites.count, conditional.sites.label_count
        pairs, is_uniform = count * (labels - self.is_partial), self.balancing.kind == UNIFORM
        room = 0 if is_uniform else min(pairs, _PAIRS_PER_ROW * max(count, labels))
        move_work = _BLIND_COST if is_uniform else 4 * room / count * _PAIR_COST + 10 * WEIGHT_COST
        rows, columns, by_column = np.zeros((3, room), np.int64)
        state = _Pairs(
            walk=self._walk(count, room, pairs * _BLIND_COST, move_work),
            make=0 if is_uniform else _make.address,
            links=self._links(conditional),
            table=self.term.state,
            rows=rows,
            columns=columns,
            first_of_row=np.zeros(count + 1, np.int64),
            by_column=by_column,
            first_of_column=np.zeros(labels + 1, np.int64),
            listed=np.zeros((count, labels // 64 + 1), np.int64),
            scores=np.zeros(room),
            held=np.zeros(count),
            stakes=np.zeros(count),
        )
        if is_uniform:
            return self._runner(_random_walk, state)
        draws = itertools.count()

        def prepare(phase: int) -> None:
            draw = next(draws)
            if draw == 0 or (draw in _RELISTING_DRAWS and phase != SAMPLING and self.term.varies):
                _shortlist(state, self.term.scores())

        return replace(self._runner(_sweep, state), prepare=prepare)

    def describe(self) -> str:
        if self.balancing.kind == UNIFORM:
            return super().describe()
        return self._describe(
            self._moves, "in a sum tree of the plausible pairs, with a random walk over all"
        )
