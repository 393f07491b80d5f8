"""The No-U-Turn sampler (Hoffman and Gelman, 2014), with multinomial selection.

The tree is built without recursion. Its leaves are numbered in the order of integration, and the
binary digits of a leaf's number say which finished subtrees it completes.
"""

import math

import numpy as np

from pymc_allocations.families.additive import add_multiple, dot
from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import log_add, log_uniform
from pymc_allocations.kernels.state import Floats, Floats2, Floats3, State
from pymc_allocations.moves.walker import (
    COORDINATES,
    DENSITY,
    GRADIENT,
    HAS_GRADIENT,
    MOMENTUM,
    ROWS,
    Walker,
    copy_state,
    evaluate,
)

MAX_DEPTH = 10
_DIVERGENCE = 1000.0  # An error in the energy, as in PyMC.
STEPS, DIVERGED = range(2)


class Tree(State):
    ends: Floats3  # backwards and forwards
    # By depth, the first and last leaf of the subtree that waits for its sibling.
    first: Floats3
    last: Floats3
    candidate: Floats2
    report: Floats

    @classmethod
    def of(cls, size: int) -> "Tree":
        first, last = np.zeros((2, MAX_DEPTH, ROWS, size))
        return cls(np.zeros((2, ROWS, size)), first, last, np.zeros((ROWS, size)), np.zeros(2))


@helper
def _energy(state: Floats2) -> float:
    return 0.5 * dot(state[MOMENTUM], state[MOMENTUM]) - state[DENSITY, 0]


@helper
def _turned(earlier: Floats2, later: Floats2, step: float) -> bool:
    leaving = arriving = 0.0
    for i in range(later.shape[1]):
        span = step * (later[COORDINATES, i] - earlier[COORDINATES, i])
        leaving += span * earlier[MOMENTUM, i]
        arriving += span * later[MOMENTUM, i]
    return leaving < 0.0 or arriving < 0.0


@helper
def _complete_subtrees(tree: Tree, leaf: Floats2, number: int, step: float) -> int:
    """Returns the depth of the first pair of siblings that turns, or -1."""
    first, depth = leaf, 0
    while number >> depth & 1:
        # Ends alone can miss a whole revolution, so also look one leaf across the seam.
        start, seam = tree.first[depth], tree.last[depth]
        if _turned(start, leaf, step) or _turned(start, first, step) or _turned(seam, leaf, step):
            return depth
        first, depth = start, depth + 1
    if depth < MAX_DEPTH:
        copy_state(tree.first[depth], first)
        copy_state(tree.last[depth], leaf)
    return -1


@kernel
def follow_trajectory(walker: Walker, tree: Tree, step_size: float, max_depth: int) -> float:
    """Returns the mean acceptance probability of the leaves."""
    rng, current, report = walker.rng, walker.current, tree.report
    if not walker.known[HAS_GRADIENT]:
        evaluate(walker, current, 1)
        walker.known[HAS_GRADIENT] = 1
    for i in range(current.shape[1]):
        current[MOMENTUM, i] = rng.standard_normal()
    for side in range(2):
        copy_state(tree.ends[side], current)
    energy, log_total, acceptance = _energy(current), 0.0, 0.0
    report[STEPS] = report[DIVERGED] = 0.0
    for depth in range(max_depth):
        side = int(rng.random() < 0.5)
        leaf, step = tree.ends[side], step_size * (2 * side - 1)
        # The tree so far is the earlier sibling of the new subtree.
        copy_state(tree.first[depth], tree.ends[1 - side])
        copy_state(tree.last[depth], leaf)
        log_new, turned = -math.inf, -1
        for number in range(1 << depth, 2 << depth):
            add_multiple(leaf[MOMENTUM], 0.5 * step, leaf[GRADIENT])
            add_multiple(leaf[COORDINATES], step, leaf[MOMENTUM])
            evaluate(walker, leaf, 1)
            add_multiple(leaf[MOMENTUM], 0.5 * step, leaf[GRADIENT])
            log_weight = energy - _energy(leaf)
            report[STEPS] += 1
            if not log_weight > -_DIVERGENCE:
                report[DIVERGED] = 1.0
                return acceptance / report[STEPS]
            acceptance += math.exp(min(log_weight, 0.0))
            log_new = log_add(log_new, log_weight)
            if log_uniform(rng) <= log_weight - log_new:
                copy_state(tree.candidate, leaf)
            turned = _complete_subtrees(tree, leaf, number, step)
            if 0 <= turned < depth:
                return acceptance / report[STEPS]
        if log_uniform(rng) < log_new - log_total:
            copy_state(current, tree.candidate)
        log_total = log_add(log_total, log_new)
        if turned == depth:
            break
    return acceptance / report[STEPS]
