"""The moves of permutations and matchings, and informed ones within random blocks of rows.

Each pair of a row and a column names one move: link them if both are free, unlink them if they
are linked, switch if one is taken, and exchange partners if both are. In a permutation all are
taken, which leaves the exchanges. Columns are labels; in a matching, label 0 stands for no link.
"""

from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE, below, fill, shuffle_front
from pymc_allocations.kernels.state import Ints, State
from pymc_allocations.moves.balancing import UNIFORM
from pymc_allocations.moves.informed import (
    Informed,
    Walk,
    begin_sweep,
    end_sweep,
    informed_moves,
    try_change,
    uninformed_move,
    weigh,
)
from pymc_allocations.moves.informed_blocks import MOVES_IN_BLOCK
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

_BLOCK_ROWS = 4
FREE = -1


class Links(State):
    holders: Ints  # by label, the row that has it, or `FREE`
    first_column: int  # 1 in a matching, 0 in a permutation


@helper
def find_holders(links: Links, z: Ints) -> None:
    fill(links.holders, FREE)
    for row in range(len(z)):
        links.holders[z[row]] = row


@inlined
def spell_link(links: Links, target: Target, row: int, column: int) -> int:
    """Put the change that a pair names in `target`, and return how many rows it changes."""
    holder = links.holders[column]
    target.sites[0], target.proposed[0] = row, 0 if holder == row else column
    if holder == row:
        return links.first_column
    if holder == FREE:
        return 1
    target.sites[1], target.proposed[1] = holder, target.z[row]
    return 2


@inlined
def way_back(links: Links, z: Ints, row: int, column: int) -> tuple[int, int]:
    """The pair that will undo the move of this one."""
    if z[row] >= links.first_column:
        return row, z[row]
    return row if links.holders[column] == FREE else links.holders[column], column


@inlined
def hand_over(links: Links, target: Target, size: int) -> None:
    """Update the holders after a change was made, from `target.previous`."""
    for j in range(size):
        links.holders[target.previous[j]] = FREE
    for j in range(size):
        links.holders[target.proposed[j]] = target.sites[j]


class _Block(State):
    """Move `c * size + r` is the pair of `rows[r]` and `columns[c]`.

    The columns are all that no row outside the block holds, a set which no move changes.
    """

    walk: Walk
    make: int
    links: Links
    rows: Ints  # the first `size` form the block
    size: int
    columns: Ints
    width: int
    move_work: float


@helper
def _next_block(state: _Block, target: Target) -> None:
    links, width = state.links, 0
    shuffle_front(target.rng, state.rows, state.size)
    for row in state.rows[: state.size]:
        if target.z[row] >= links.first_column:
            state.columns[width] = target.z[row]
            width += 1
    for column in range(1, len(links.holders) if links.first_column else 0):
        if links.holders[column] == FREE:
            state.columns[width] = column
            width += 1
    state.width = width
    state.walk.work += 30 + links.first_column * len(links.holders)


@inlined
def _spell(state: _Block, target: Target, move: int) -> int:
    state.walk.work += state.move_work
    column, row = divmod(move, state.size)
    return spell_link(state.links, target, state.rows[row], state.columns[column])


@helper
def _weigh_block(state: _Block, target: Target) -> None:
    walk = state.walk
    for move in range(state.size * state.width):
        weigh(walk, move, try_change(walk, target, _spell(state, target, move), False))
    for move in range(state.size * state.width, len(walk.log_ratios)):
        weigh(walk, move, IMPOSSIBLE)


@inlined
def position_of(items: Ints, item: int) -> int:
    position = 0
    while items[position] != item:
        position += 1
    return position


@kernel
def _make(state: _Block, target: Target, move: int) -> float:
    size, rows, columns = _spell(state, target, move), state.rows, state.columns
    row, column = way_back(state.links, target.z, target.sites[0], columns[move // state.size])
    try_change(state.walk, target, size, True)
    hand_over(state.links, target, size)
    _weigh_block(state, target)
    state.walk.move_size = size
    return position_of(columns, column) * state.size + position_of(rows, row)


@kernel
def _sweep(state: _Block, target: Target, phase: int) -> float:
    walk = state.walk
    count = begin_sweep(walk, target, phase)
    find_holders(state.links, target.z)
    while walk.proposals < count:
        _next_block(state, target)
        _weigh_block(state, target)
        informed_moves(state, target, MOVES_IN_BLOCK - 1 + below(target.rng, 3))
    return end_sweep(walk, target, phase)


@inlined
def random_pair(links: Links, target: Target) -> tuple[int, int]:
    first, rng = links.first_column, target.rng
    return below(rng, len(target.z)), first + below(rng, target.label_count - first)


@kernel
def _random_walk(state: _Block, target: Target, phase: int) -> float:
    walk, links = state.walk, state.links
    count = begin_sweep(walk, target, phase)
    find_holders(links, target.z)
    for _ in range(count):
        row, column = random_pair(links, target)
        size, accepted = spell_link(links, target, row, column), walk.accepted
        uninformed_move(walk, target, size)
        hand_over(links, target, size if walk.accepted > accepted else 0)
    walk.work = count * state.move_work
    return end_sweep(walk, target, phase)


@dataclass
class InformedLinks(Informed):
    """Moves a matching or, unless `is_partial`, a permutation, under any terms."""

    is_partial: bool

    def _links(self, conditional: Conditional) -> Links:
        return Links(np.zeros(conditional.sites.label_count, np.int64), self.is_partial)

    @property
    def _moves(self) -> str:
        return "links, unlinks, switches and exchanges" if self.is_partial else "transpositions"

    def start(self, conditional: Conditional) -> Runner:
        count, labels = conditional.sites.count, conditional.sites.label_count
        size, is_uniform = min(_BLOCK_ROWS, count), self.balancing.kind == UNIFORM
        moves = size * (labels if self.is_partial else size)
        work = 50 + labels + 4 * conditional.cost
        walk = self._walk(count, moves, count * labels * work, work * (1 if is_uniform else moves))
        make, columns = 0 if is_uniform else _make.address, np.zeros(labels, np.int64)
        links = self._links(conditional)
        state = _Block(walk, make, links, np.arange(count), size, columns, 0, work)
        return self._runner(_random_walk if is_uniform else _sweep, state)

    def describe(self, conditional: Conditional) -> str:
        blocks = f"in random blocks of {_BLOCK_ROWS} rows"
        return self._describe(
            self._moves, "among all pairs" if self.balancing.kind == UNIFORM else blocks
        )
