"""Informed flips and swaps within random blocks of sites, for any target.

Blocks are packed from cliques in a random order that never depends on the labels.
"""

from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE, below, other_than, shuffle_front
from pymc_allocations.kernels.state import Ints, Ints2, State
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
from pymc_allocations.moves.informed_flips import weigh_flips
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.changes import put_back, take_out
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

BLOCK_SIZE = 8
MOVES_IN_BLOCK = 7  # On average. In a block that is not in doubt, they cost next to nothing.


class _Blocks(State):
    """The moves are the swaps of `pairs`, and then the flips by place and label."""

    walk: Walk
    make: int
    flips: int
    pairs: Ints2  # of places in the block; those of a smaller block come first
    sites: Ints  # by clique
    first_site: Ints
    order: Ints  # of the cliques
    position: int  # in that order
    block: Ints
    size: int
    label_work: float


@helper
def _next_block(state: _Blocks, target: Target) -> None:
    order, size, taken = state.order, 0, 0
    if state.position == len(order):
        shuffle_front(target.rng, order, len(order))
        state.position = 0
    for clique in order[state.position :]:
        members = state.sites[state.first_site[clique] : state.first_site[clique + 1]]
        # Any two cliques must be able to meet, or no swap would ever pass between them.
        if taken >= 2 and size + len(members) > BLOCK_SIZE:
            break
        for site in members:
            state.block[size] = site
            size += 1
        taken += 1
    state.size, state.position = size, state.position + taken


@inlined
def _goes_on(state: _Blocks, count: int) -> bool:
    """A sweep is made of whole rounds, so that it misses no site."""
    made = state.walk.proposals
    in_round = state.position < len(state.order)
    return made == 0 or in_round or made + state.walk.least_length / 2 < count


@inlined
def _spell(state: _Blocks, target: Target, move: int) -> int:
    """Put a move's change in `target`, and return how many sites it changes."""
    z, block, pairs = target.z, state.block, state.pairs
    if move >= len(pairs):
        place, label = divmod(move - len(pairs), target.label_count)
        target.sites[0], target.proposed[0] = block[place], label
        state.walk.work += 2 * state.label_work
        return 1
    first, second = block[pairs[move, 0]], block[pairs[move, 1]]
    if pairs[move, 0] >= state.size or z[first] == z[second]:
        return 0
    target.sites[0], target.proposed[0] = first, z[second]
    target.sites[1], target.proposed[1] = second, z[first]
    state.walk.work += 4 * state.label_work
    return 2


@helper
def _weigh_block(state: _Blocks, target: Target) -> None:
    walk, swaps, labels = state.walk, len(state.pairs), target.label_count
    for move in range(swaps):
        size = _spell(state, target, move)
        weigh(walk, move, try_change(walk, target, size, False) if size else IMPOSSIBLE)
    for place in range(state.size if state.flips else 0):
        site = state.block[place]
        take_out(target, site)
        put_back(target, site, target.z[site])
        weigh_flips(walk, target, swaps + place * labels, target.z[site])
        walk.work += labels * state.label_work
    for move in range(swaps + state.size * labels, len(walk.log_ratios)):
        weigh(walk, move, IMPOSSIBLE)


@kernel
def _make(state: _Blocks, target: Target, move: int) -> float:
    size = _spell(state, target, move)
    back = move - target.proposed[0] + target.z[target.sites[0]] if size == 1 else move
    try_change(state.walk, target, size, True)
    _weigh_block(state, target)
    state.walk.move_size = size
    return back


@kernel
def _sweep(state: _Blocks, target: Target, phase: int) -> float:
    walk = state.walk
    count = begin_sweep(walk, target, phase)
    while _goes_on(state, count):
        _next_block(state, target)
        _weigh_block(state, target)
        informed_moves(state, target, MOVES_IN_BLOCK - 1 + below(target.rng, 3))
    return end_sweep(walk, target, phase)


@kernel
def _random_walk(state: _Blocks, target: Target, phase: int) -> float:
    walk, rng, labels, swaps = state.walk, target.rng, target.label_count, len(state.pairs)
    count = begin_sweep(walk, target, phase)
    while _goes_on(state, count):
        _next_block(state, target)
        for _ in range(state.size + below(rng, 2)):
            if state.flips and (swaps == 0 or rng.random() < 0.5):
                place = below(rng, state.size)
                label = other_than(rng, labels, target.z[state.block[place]])
                move = swaps + place * labels + label
            else:
                move = below(rng, state.size * (state.size - 1) // 2)
            walk.work += 10
            uninformed_move(walk, target, _spell(state, target, move))
    return end_sweep(walk, target, phase)


@dataclass
class InformedBlocks(Informed):
    """`cliques` numbers the sites; those that share a number always share a block."""

    cliques: np.ndarray
    flips: bool
    swaps: bool

    def start(self, conditional: Conditional) -> Runner:
        count, labels = conditional.sites.count, conditional.sites.label_count
        members, is_uniform = np.bincount(self.cliques), self.balancing.kind == UNIFORM
        size = min(count, max(BLOCK_SIZE, int(np.sort(members)[-2:].sum())))
        pairs = np.column_stack(np.tril_indices(size if self.swaps else 0, -1))
        moves, label_work = len(pairs) + self.flips * size * labels, 15 + conditional.cost
        move_work = label_work * (2 if is_uniform else moves)
        one_round = count if is_uniform else MOVES_IN_BLOCK * count / BLOCK_SIZE
        walk = self._walk(count, moves, label_work * moves * count / size, move_work, one_round)
        first_site = np.cumsum([0, *members])
        state = _Blocks(
            walk=walk,
            make=0 if is_uniform else _make.address,
            flips=self.flips,
            pairs=pairs,
            sites=np.argsort(self.cliques, kind="stable"),
            first_site=first_site,
            order=np.arange(len(first_site) - 1),
            position=len(first_site) - 1,
            block=np.zeros(size, np.int64),
            size=0,
            label_work=label_work,
        )
        return self._runner(_random_walk if is_uniform else _sweep, state)

    def describe(self, conditional: Conditional) -> str:
        moves = " and ".join(["flips"] * self.flips + ["swaps"] * self.swaps)
        kept = ", related sites together" * bool(np.bincount(self.cliques).max() > 1)
        return self._describe(moves, f"in random blocks of about {BLOCK_SIZE} sites{kept}")


class InformedSwaps(InformedBlocks):
    """The same under a name of its own in `sample_stats`, to go beside `InformedFlips`."""

    name = "balanced_swap"
