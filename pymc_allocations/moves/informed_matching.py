"""Informed moves of a matching whose log density is a table of pairs.

Most pairs of records are hopeless, and reweighing them would be nearly all the work. So informed
moves make and break only the pairs of a shortlist, which is read from the table and never from
the labels, and is fixed after tuning. The random walk reaches the others.
"""

import itertools
from dataclasses import replace

import numpy as np

from pymc_allocations.kernels.compile import inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.kernels.state import Floats, Ints, Ints2, State
from pymc_allocations.moves.informed import WEIGHT_COST, Walk, informed_moves, weigh
from pymc_allocations.moves.informed_links import FREE, position_of, way_back
from pymc_allocations.moves.move import SAMPLING, SEARCHING, Runner
from pymc_allocations.moves.pair_walk import (
    Pairing,
    PairWalk,
    begin_pairing,
    blind_moves,
    end_informed,
    relink,
)
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.pair_table import pair_score

_PAIRS_PER_ROW = 32  # The most on the shortlist, on average.
_LEFT_OFF = 0.2  # The expected number of links that the shortlist may miss.
_MAX_SCALINGS = 300
_RELISTING_DRAWS = (20, 150)  # Of tuning, by which the table's parameters have settled.
_PAIR_COST = 6.0  # Rough nanoseconds for a ratio.


class _Shortlist(State):
    """Move `m` is the pair of `rows[m]` and `columns[m]`, in the order of rows."""

    walk: Walk
    make: int
    pairing: Pairing
    rows: Ints
    columns: Ints
    first_of_row: Ints
    by_column: Ints  # moves
    first_of_column: Ints
    listed: Ints2  # by row, a bit for each label
    scores: Floats  # by move
    stakes: Floats  # by row, its score; -IMPOSSIBLE off the shortlist, which rules out moving it


@inlined
def _is_listed(state: _Shortlist, row: int, label: int) -> bool:
    return (state.listed[row, label >> 6] >> (label & 63)) & 1 != 0


@inlined
def _set_stake(state: _Shortlist, z: Ints, row: int) -> None:
    state.stakes[row] = state.pairing.held[row] if _is_listed(state, row, z[row]) else -IMPOSSIBLE


@inlined
def _weigh_pair(state: _Shortlist, z: Ints, move: int) -> None:
    row, stakes, table = state.rows[move], state.stakes, state.pairing.table
    holder, log_ratio = state.pairing.links.holders[state.columns[move]], IMPOSSIBLE
    if holder == FREE:
        log_ratio = state.scores[move] - stakes[row]
    elif holder == row:
        log_ratio = pair_score(table, row, 0) - stakes[row]
    elif _is_listed(state, holder, z[row]):
        theirs = pair_score(table, holder, z[row]) - stakes[holder]
        log_ratio = state.scores[move] - stakes[row] + theirs
    weigh(state.walk, move, log_ratio)


@kernel
def _make(state: _Shortlist, target: Target, move: int) -> float:
    z, walk, row, column = target.z, state.walk, state.rows[move], state.columns[move]
    back_row, back_column = way_back(state.pairing.links, z, row, column)
    vacated, weighed = z[row], 0
    walk.move_size = relink(state.pairing, target, row, column)
    for site in target.sites[: walk.move_size]:
        _set_stake(state, z, site)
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


@kernel
def _sweep(state: _Shortlist, target: Target, phase: int) -> float:
    z, pairing, strays = target.z, state.pairing, 0
    count = begin_pairing(pairing, target, phase)
    for row in range(len(z)):
        _set_stake(state, z, row)
        strays += not _is_listed(state, row, z[row])
    for move in range(state.first_of_row[-1]):
        state.scores[move] = pair_score(pairing.table, state.rows[move], state.columns[move])
        _weigh_pair(state, z, move)
    for move in range(state.first_of_row[-1], len(state.rows)):
        weigh(state.walk, move, IMPOSSIBLE)
    state.walk.work = 0.0
    informed_moves(state, target, count)
    acceptance = end_informed(pairing, target, phase)
    if phase == SEARCHING and strays > 2:  # Only the random walk can undo a start off the list.
        blind_moves(pairing, target, int(min(strays / 50, 1.0) * len(z) * target.label_count))
    return acceptance


def _rough_marginals(scores: np.ndarray) -> np.ndarray:
    """By row and column, from Sinkhorn's scaling; staying free has weight 1 for a column."""
    weights = scores - scores.max(1, keepdims=True)
    weights = np.exp(weights.clip(-200, None, out=weights), out=weights)
    columns = np.ones(weights.shape[1])
    for _ in range(_MAX_SCALINGS):
        before = columns.copy()
        columns[1:] = 1 / (1 + (1 / (weights @ columns)) @ weights)[1:]
        if np.all(columns > 0.9 * before):  # A contested column halves until it is settled.
            break
    weights *= columns
    return weights[:, 1:] / weights.sum(1, keepdims=True)


def _choose_pairs(state: _Shortlist, scores: np.ndarray) -> None:
    (count, labels), marginals = scores.shape, _rough_marginals(scores).ravel()
    kept = np.arange(len(marginals))
    if len(marginals) > len(state.rows):
        kept = np.argpartition(-marginals, len(state.rows))[: len(state.rows)]
        kept = kept[np.argsort(marginals[kept])]
        missed = marginals.sum() - marginals[kept].sum() + marginals[kept].cumsum()
        kept = np.sort(
            kept[(missed > min(_LEFT_OFF, 0.01 * marginals.sum())) | (marginals[kept] > 1e-3)]
        )
    rows, columns = kept // (labels - 1), kept % (labels - 1) + 1
    state.rows[: len(kept)], state.columns[: len(kept)] = rows, columns
    state.by_column[: len(kept)] = order = np.argsort(columns, kind="stable")
    state.first_of_row[:] = np.searchsorted(rows, np.arange(count + 1))
    state.first_of_column[:] = np.searchsorted(columns[order], np.arange(labels + 1))
    state.listed[:] = 0
    state.listed[:, 0] = 1  # Any row may go without a link.
    np.bitwise_or.at(state.listed, (rows, columns >> 6), 1 << (columns & 63))


class InformedMatching(PairWalk):
    def start(self, conditional: Conditional) -> Runner:
        count, labels = conditional.sites.count, conditional.sites.label_count
        room = min(count * (labels - 1), _PAIRS_PER_ROW * max(count, labels))
        move_work = 4 * room / count * _PAIR_COST + 10 * WEIGHT_COST
        pairing = self._pairing(conditional, room, move_work, setup_work=room * _PAIR_COST)
        rows, columns, by_column = np.zeros((3, room), np.int64)
        state = _Shortlist(
            walk=pairing.walk,
            make=_make.address,
            pairing=pairing,
            rows=rows,
            columns=columns,
            first_of_row=np.zeros(count + 1, np.int64),
            by_column=by_column,
            first_of_column=np.zeros(labels + 1, np.int64),
            listed=np.zeros((count, labels // 64 + 1), np.int64),
            scores=np.zeros(room),
            stakes=np.zeros(count),
        )
        draws = itertools.count()

        def prepare(phase: int) -> None:
            draw = next(draws)
            if draw == 0 or (draw in _RELISTING_DRAWS and phase != SAMPLING and self.term.varies):
                _choose_pairs(state, self.term.scores())

        return replace(self._runner(_sweep, state), prepare=prepare)

    def describe(self, conditional: Conditional) -> str:
        return self._describe(
            self._moves, "in a sum tree of the plausible pairs, with a random walk over all"
        )
