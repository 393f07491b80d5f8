"""A position on a marginal density, in coordinates that make it roughly a standard normal.

With coordinates `u`, the model's values are `centre + scales * (root @ u)`, after which the
components may change places (see `reordering.py`).
"""

import numpy as np

from pymc_allocations.families.additive import dot
from pymc_allocations.kernels.compile import call, helper, kernel
from pymc_allocations.kernels.numerics import copy_into, fill
from pymc_allocations.kernels.state import Floats, Floats2, Generator, Ints, State
from pymc_allocations.targets.summed import Summed, log_density

# A state is a matrix with these rows; the last holds one number.
COORDINATES, GRADIENT, MOMENTUM, DENSITY, ROWS = range(5)
# What is up to date for the current state: its gradient, and the tables that labels are drawn from.
HAS_GRADIENT, HAS_TABLES = range(2)


class Walker(State):
    summed: Summed
    log_density: int
    rng: Generator
    centre: Floats
    scales: Floats
    root: Floats2  # symmetric; empty for the identity
    # The values are extended by the entry that each simplex leaves out: minus the others' sum.
    left_out: Ints  # by coordinate, that entry's place, or a spare one
    order: Ints  # by place, where its value comes from
    extended: Floats
    current: Floats2
    trial: Floats2
    known: Ints

    @classmethod
    def of(
        cls,
        summed: Summed,
        rng: np.random.Generator,
        frame: tuple[np.ndarray, np.ndarray, np.ndarray],
        left_out: np.ndarray,
        order: np.ndarray,
    ) -> "Walker":
        current, trial = np.zeros((2, ROWS, len(left_out)))
        room = np.zeros(len(order)), current, trial, np.zeros(2, np.int64)
        return cls(summed, log_density.address, rng, *frame, left_out, order, *room)


@helper
def evaluate(walker: Walker, state: Floats2, with_gradient: int) -> float:
    """Fill in the density at the coordinates of a state."""
    tape, root, extended, left_out = (
        walker.summed.tape,
        walker.root,
        walker.extended,
        walker.left_out,
    )
    coordinates, size = state[COORDINATES], len(left_out)
    fill(extended, 0.0)
    for i in range(size):
        turned = dot(root[i], coordinates) if len(root) else coordinates[i]
        extended[i] = walker.centre[i] + walker.scales[i] * turned
        extended[left_out[i]] -= extended[i]
    for i in range(size):
        tape.inputs[i] = extended[walker.order[i]]
    state[DENSITY, 0] = call(walker.log_density, (walker.summed, with_gradient))
    walker.known[HAS_TABLES] = 0
    if with_gradient:
        fill(extended, 0.0)
        for i in range(size):
            extended[walker.order[i]] = tape.gradient[i]
        for i in range(size):
            extended[i] = walker.scales[i] * (extended[i] - extended[left_out[i]])
        for i in range(size):
            state[GRADIENT, i] = dot(root[i], extended) if len(root) else extended[i]
    return state[DENSITY, 0]


@helper
def copy_state(destination: Floats2, source: Floats2) -> None:
    for row in range(DENSITY):
        copy_into(destination[row], source[row])
    destination[DENSITY, 0] = source[DENSITY, 0]


@kernel
def settle(walker: Walker, with_gradient: int) -> float:
    """Bring the tape to the current state, and return its log density."""
    known = walker.known
    if not known[HAS_TABLES] or with_gradient > known[HAS_GRADIENT]:
        evaluate(walker, walker.current, with_gradient)
        known[HAS_TABLES], known[HAS_GRADIENT] = 1, max(known[HAS_GRADIENT], with_gradient)
    return walker.current[DENSITY, 0]
