"""Locally balanced proposals (Zanella 2020) on any neighbourhood, and how many to make.

A neighbour y of x is proposed with weight g(p(y) / p(x)), and accepted with probability
Z(x) / Z(y), the ratio of the total weights. A neighbourhood numbers its moves, and is a state with
a `walk` and the address `make` of a kernel `(state, target, move)`. That makes the move, calls
`weigh` for every move whose ratio may have changed, and returns the move that leads back.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_allocations.kernels.compile import call, helper, inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE, copy_into, fill, possible
from pymc_allocations.kernels.state import Floats, Ints, State
from pymc_allocations.kernels.sum_tree import SumTree, add_up, draw_leaf, set_leaf
from pymc_allocations.moves.balancing import BARKER, Balancing, balanced_weight
from pymc_allocations.moves.move import SAMPLING, SEARCHING, Move, Runner
from pymc_allocations.targets.changes import finish, propose, settle
from pymc_allocations.targets.interface import Target

# Rough nanoseconds to draw a move, and to turn a new ratio into a weight in the tree.
PICK_COST, WEIGHT_COST = 60.0, 20.0
# A sweep is long enough once only this share of its changes is left standing at its end.
_LASTING_SHARE = 0.4
_MOST_PASSES = 10  # The most work in a sweep, in evaluations of the whole neighbourhood.
_RESCUE_SHARE = 0.1  # Of the sweeps, those that use Barker's function in place of one that sticks.


class Walk(State):
    tree: SumTree
    log_ratios: Floats  # by move
    chosen_kind: int
    kind: int  # of this sweep
    address: int
    can_stick: int
    length: Floats  # one entry: the mean number of proposals in a sweep
    least_length: float
    least_work: float
    most_work: float
    before: Ints  # the labels as the sweep began
    unit_work: float = 0.0  # the running mean for a proposal
    tuned_sweeps: int = 0
    move_size: int = 1  # the sites that the latest move changed
    # Counts within a sweep.
    proposals: int = 0
    accepted: float = 0.0
    changes: float = 0.0
    work: float = 0.0


@inlined
def weigh(walk: Walk, move: int, log_ratio: float) -> None:
    log_ratio = log_ratio if possible(log_ratio) else IMPOSSIBLE
    if log_ratio != walk.log_ratios[move]:
        walk.log_ratios[move] = log_ratio
        walk.work += WEIGHT_COST
        set_leaf(walk.tree, move, balanced_weight(walk.kind, walk.address, log_ratio))


@helper
def informed_moves(state: Any, target: Target, count: int) -> None:
    """Make `count` proposals in a neighbourhood whose moves have all been weighed."""
    walk, rng = state.walk, target.rng
    here = add_up(walk.tree)
    walk.proposals += count
    walk.work += count * PICK_COST
    for _ in range(count if here > 0 else 0):
        move, level = draw_leaf(walk.tree, rng), rng.random()
        # Z(y) includes the way back, which alone rejects most departures from a mode.
        if level * balanced_weight(walk.kind, walk.address, -walk.log_ratios[move]) > here:
            continue
        back = int(call(state.make, (state, target, move)))
        there = add_up(walk.tree)
        if level * there < here:
            here = there
            count_accepted(walk, walk.move_size)
        else:
            call(state.make, (state, target, back))
            here = add_up(walk.tree)


@inlined
def count_accepted(walk: Walk, size: int) -> None:
    walk.accepted += 1
    walk.changes += size


@helper
def try_change(walk: Walk, target: Target, size: int, keep: bool) -> float:
    """The log ratio of the change of `size` sites that `target` holds; none is `IMPOSSIBLE`."""
    if size == 0:
        return IMPOSSIBLE
    log_ratio = propose(target, size)
    finish(target, size, keep)
    walk.move_size = size
    return log_ratio


@helper
def uninformed_move(walk: Walk, target: Target, size: int) -> None:
    """Accept or reject that change by Metropolis' rule."""
    walk.proposals += 1
    if size and settle(target, size, propose(target, size)):
        count_accepted(walk, size)


@helper
def begin_sweep(walk: Walk, target: Target, phase: int) -> int:
    """Returns how many proposals to make: a random number, lest the chain be periodic."""
    share = 0.5 if phase == SEARCHING else _RESCUE_SHARE
    kind = BARKER if walk.can_stick and target.rng.random() < share else walk.chosen_kind
    if kind != walk.kind:
        walk.kind = kind
        fill(walk.log_ratios, math.nan)
    if phase != SAMPLING:
        copy_into(walk.before, target.z)
    walk.proposals, walk.accepted, walk.changes, walk.work = 0, 0.0, 0.0, 0.0
    return 1 + int(walk.length[0] * (0.75 + 0.5 * target.rng.random()) + target.rng.random())


@helper
def end_sweep(walk: Walk, target: Target, phase: int) -> float:
    """Tune the length of a sweep, and return the share of proposals that were accepted."""
    if phase != SAMPLING:
        z, before, lasting = target.z, walk.before, 0
        for site in range(len(z)):
            lasting += z[site] != before[site]
        walk.tuned_sweeps += 1
        gain = walk.tuned_sweeps**-0.5
        walk.unit_work += gain * (walk.work / walk.proposals - walk.unit_work)
        error = lasting / walk.changes - _LASTING_SHARE if walk.changes else 0.0
        length = min(walk.length[0] * math.exp(2 * gain * error), walk.most_work / walk.unit_work)
        walk.length[0] = max(length, walk.least_work / walk.unit_work, walk.least_length)
    return walk.accepted / walk.proposals


@dataclass
class Informed(Move):
    """A sweep of proposals that is tuned to cost at least `least_work` nanoseconds."""

    balancing: Balancing
    least_work: float
    name = "balanced"

    @cached_property
    def _compiled(self) -> tuple[int, Any]:
        return self.balancing.compile()

    def _walk(
        self,
        sites: int,
        moves: int,
        pass_work: float,
        move_work: float,
        least_length: float = 2,
        setup_work: float = 0,
    ) -> Walk:
        """The work of weighing all neighbours, of a proposal (a guess), and of opening a sweep."""
        least_work = self.least_work + setup_work
        return Walk(
            tree=SumTree.of(moves),
            log_ratios=np.full(moves, IMPOSSIBLE),
            chosen_kind=self.balancing.kind,
            kind=self.balancing.kind,
            address=self._compiled[0],
            can_stick=self.balancing.can_stick,
            length=np.array([max(sites, least_length, least_work / move_work)], float),
            least_length=least_length,
            least_work=least_work,
            most_work=least_work + _MOST_PASSES * pass_work,
            before=np.zeros(sites, np.int64),
        )

    def _runner(self, sweep: kernel, state: Any) -> Runner:
        return Runner(sweep, state, stats={"moves": lambda: state.walk.length[0]})

    def _describe(self, moves: str, how: str) -> str:
        return f"{moves} with {self.balancing.name} weights ({how}; their number is tuned)"
