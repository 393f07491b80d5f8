"""The Hamming ball sampler of Titsias and Yau (2017).

A centre is drawn uniformly within a radius of a block's labels, and then the block from its
conditional within that radius of the centre. Every ball has the same size, so both are Gibbs steps.
"""

from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import choose, exponentiate, shuffle_front
from pymc_allocations.kernels.state import Floats, Ints, State
from pymc_allocations.moves.ball_paths import Paths, path_cost, path_runner
from pymc_allocations.moves.balls import Balls, ball_size, draw_ball, label_in
from pymc_allocations.moves.move import Move, Runner
from pymc_allocations.targets.changes import coupling, join, leave, relabel, score
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import RESTORE, SAVE, Target, each
from pymc_allocations.targets.layout import Rows


@dataclass(frozen=True, eq=False)
class Pools:
    """Blocks are packed afresh in each sweep from the units of each pool, in random order.

    Unit `u` is `sites[first_site[u]:first_site[u + 1]]`; `first_unit` divides the units likewise.
    """

    sites: np.ndarray
    first_site: np.ndarray
    first_unit: np.ndarray

    def block_sizes(self, block_size: int) -> set[int]:
        """The sizes that packing can give. A unit is never split."""
        if (largest := int(np.diff(self.first_site).max())) > 1:
            return set(range(1, max(block_size, largest) + 1))
        lengths = np.unique(np.diff(self.first_unit)).tolist()
        return {size for n in lengths for size in (min(n, block_size), n % block_size) if size}


class _Blocks(State):
    balls: Balls
    sites: Ints
    first_site: Ints
    first_unit: Ints
    order: Ints  # of the units
    block_size: int
    weights: Floats


@inlined
def _enter(state: _Blocks, target: Target, block: Ints, row: int) -> float:
    """Give a block the labels of one candidate, and return the separable terms' log weight."""
    log_weight = 0.0
    for place in range(len(block)):
        site, label = block[place], label_in(state.balls, row, place, target.proposed[place])
        log_weight += score(target, site, label)
        if not target.touched[label]:
            target.touched[label] = 1
            each(target, SAVE, (label,))
        join(target, site, label)
        relabel(target, site, label)
    return log_weight


@helper
def _update(state: _Blocks, target: Target, block: Ints) -> None:
    z, touched = target.z, target.touched
    first, size = draw_ball(state.balls, target.rng, z, block, target.proposed)
    for site in block:
        leave(target, site, z[site])
    weights = state.weights[:size]
    for candidate in range(size):
        weights[candidate] = _enter(state, target, block, first + candidate) + coupling(
            target, block
        )
        # Going back by copy, since subtracting a distant site again would leave rounding behind.
        for site in block:
            each(target, RESTORE, (z[site],))
    _enter(state, target, block, first + choose(target.rng, weights, exponentiate(weights)))
    for label in range(len(touched)):
        touched[label] = 0


@kernel
def _sweep(state: _Blocks, target: Target, phase: int) -> float:
    block = target.sites
    for pool in range(len(state.first_unit) - 1):
        units, count = state.order[state.first_unit[pool] : state.first_unit[pool + 1]], 0
        shuffle_front(target.rng, units, len(units))
        for unit in units:
            members = state.sites[state.first_site[unit] : state.first_site[unit + 1]]
            if count + len(members) > state.block_size and count:
                _update(state, target, block[:count])
                count = 0
            for site in members:
                block[count] = site
                count += 1
        _update(state, target, block[:count])
    return 1.0


@dataclass
class HammingBall(Move):
    """Update blocks in turn or, if `blocks` are rows that form a chain, all of them jointly."""

    blocks: Pools | Rows
    block_size: int
    radii: range
    origin: str  # Where the blocks come from, for `describe`.
    name = "ball"

    def start(self, conditional: Conditional) -> Runner:
        if isinstance(self.blocks, Rows):
            return path_runner(Paths.of(conditional, self.blocks, self.block_size, self.radii))
        pools = self.blocks
        balls = Balls.of(
            pools.block_sizes(self.block_size), self.radii, conditional.sites.label_count
        )
        order, weights = np.arange(pools.first_unit[-1]), np.zeros(balls.sizes.max())
        state = _Blocks(
            balls, pools.sites, pools.first_site, pools.first_unit, order, self.block_size, weights
        )
        return Runner(_sweep, state)

    def cost(self, conditional: Conditional) -> float:
        """Rough nanoseconds for a sweep."""
        if isinstance(self.blocks, Rows):
            return path_cost(conditional, self.blocks, self.block_size, self.radii[-1])
        size = ball_size(self.block_size, self.radii[-1], conditional.sites.label_count)
        return len(self.blocks.sites) * size * (10 + conditional.cost / min(self.block_size, 2))

    def describe(self, conditional: Conditional) -> str:
        radius = f"{self.radii[0]} to " * (len(self.radii) > 1) + str(self.radii[-1])
        how = "by forward-backward" if isinstance(self.blocks, Rows) else "in turn"
        sizes = (
            {self.block_size}
            if isinstance(self.blocks, Rows)
            else self.blocks.block_sizes(self.block_size)
        )
        size = f"{self.block_size}" + f" to {max(sizes)}" * (max(sizes) > self.block_size)
        return f"balls of radius {radius} on blocks of {size} ({self.origin}, {how})"
