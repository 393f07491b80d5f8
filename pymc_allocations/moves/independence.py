"""Metropolis-Hastings from a multivariate t that was fitted to the posterior.

Where the fit is good, one evaluation with no gradient buys an independent draw.
"""

import math

from pymc_allocations.families.additive import dot
from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import log_uniform
from pymc_allocations.kernels.state import Floats2
from pymc_allocations.moves.walker import (
    COORDINATES,
    DENSITY,
    HAS_GRADIENT,
    HAS_TABLES,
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
def jump(walker: Walker, attempts: int) -> float:
    """Returns the share of the attempts that were accepted."""
    rng, trial, accepted = walker.rng, walker.trial, 0
    # The radius of a t varies more than a normal's by a share that this keeps the same in any size.
    freedom = 4.0 + 2.0 * trial.shape[1]
    for _ in range(attempts):
        spread = math.sqrt(0.5 * freedom / rng.standard_gamma(0.5 * freedom))
        for i in range(trial.shape[1]):
            trial[COORDINATES, i] = spread * rng.standard_normal()
        evaluate(walker, trial, 0)
        if log_uniform(rng) < _log_weight(trial, freedom) - _log_weight(walker.current, freedom):
            copy_state(walker.current, trial)
            walker.known[HAS_GRADIENT], walker.known[HAS_TABLES] = 0, 1
            accepted += 1
    return accepted / attempts
