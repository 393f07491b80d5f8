"""Move M1 of Nobile and Fearnside (2007)."""

import math
from dataclasses import dataclass

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import draw_log_gamma, log_rising
from pymc_allocations.moves.move import Runner, Stateless
from pymc_allocations.moves.pairs import BetweenComponents, pick_pair
from pymc_allocations.targets.changes import gather, propose, settle
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target


@kernel
def _attempt(_: Stateless, target: Target, phase: int) -> float:
    first, second = pick_pair(target)
    before = gather(target, 0, first)
    count, after = gather(target, before, second), 0
    a, b = target.concentration[first], target.concentration[second]
    share = 1 / (1 + math.exp(draw_log_gamma(target.rng, b) - draw_log_gamma(target.rng, a)))
    for j in range(count):
        to_first = target.rng.random() < share
        target.proposed[j] = first if to_first else second
        after += to_first
    back = log_rising(a, float(before)) + log_rising(b, float(count - before))
    forth = log_rising(a, float(after)) + log_rising(b, float(count - after))
    return settle(target, count, propose(target, count) + back - forth)


@dataclass
class M1(BetweenComponents):
    """Deal the rows of two components between them afresh, at a rate drawn from the prior.

    It ignores the data, so it is rarely accepted once components hold many rows.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.M1(weight=5)])
    """

    name = "m1"

    def start(self, conditional: Conditional) -> Runner:
        return Runner(_attempt)
