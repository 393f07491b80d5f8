"""Metropolis-Hastings from a multivariate t that was fitted to the posterior.

Where the fit is good, one evaluation with no gradient buys an independent draw.

One uniform number sets a level, and the first proposal above it is taken. Each proposal has its
sign chosen to face away from the one before, which lowers the error of means at no cost to that of
variances. Both keep the posterior: the chain of proposals is reversible under the t, and read
backwards it passes over the same refused points.
"""

import math

from pymc_allocations.families.additive import dot
from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import copy_into, log_uniform
from pymc_allocations.kernels.state import Floats2
from pymc_allocations.moves.walker import (
    COORDINATES,
    DENSITY,
    HAS_GRADIENT,
    HAS_TABLES,
    MOMENTUM,
    Walker,
    copy_state,
    evaluate,
)


@helper
def _log_weight(state: Floats2, freedom: float) -> float:
    """The target's log density less the proposal's."""
    u = state[COORDINATES]
    return state[DENSITY, 0] + 0.5 * (freedom + len(u)) * math.log1p(dot(u, u) / freedom)


@kernel
def jump(walker: Walker, tries: int) -> float:
    """Returns 1 if it moved."""
    rng, trial, current = walker.rng, walker.trial, walker.current
    proposal, last = trial[COORDINATES], trial[MOMENTUM]
    # The radius of a t varies more than a normal's by a share that this keeps the same in any size.
    freedom = 4.0 + 2.0 * len(proposal)
    level = _log_weight(current, freedom) + log_uniform(rng)
    copy_into(last, current[COORDINATES])
    for _ in range(tries):
        for i in range(len(proposal)):
            proposal[i] = rng.standard_normal()
        spread = math.sqrt(0.5 * freedom / rng.standard_gamma(0.5 * freedom))
        spread = math.copysign(spread, -dot(proposal, last))
        for i in range(len(proposal)):
            last[i] = proposal[i] = spread * proposal[i]
        evaluate(walker, trial, 0)
        if _log_weight(trial, freedom) > level:
            copy_state(current, trial)
            walker.known[HAS_GRADIENT], walker.known[HAS_TABLES] = 0, 1
            return 1.0
    return 0.0
