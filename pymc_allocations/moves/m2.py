"""Move M2 of Nobile and Fearnside (2007)."""

import math
from dataclasses import dataclass

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import below, fill, log_rising, shuffle_front
from pymc_allocations.moves.move import Runner, Stateless
from pymc_allocations.moves.pairs import BetweenComponents, pick_pair
from pymc_allocations.targets.changes import gather, propose, settle
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target


@kernel
def _attempt(_: Stateless, target: Target, phase: int) -> float:
    source, destination = pick_pair(target)
    giving = gather(target, 0, source)
    receiving = gather(target, giving, destination) - giving
    if giving == 0:
        return 0.0
    count = 1 + below(target.rng, giving)
    shuffle_front(target.rng, target.sites[:giving], count)
    fill(target.proposed[:count], destination)
    subsets = log_rising(giving - count + 1.0, float(count)) - log_rising(
        receiving + 1.0, float(count)
    )
    hastings = math.log(giving / (receiving + count)) + subsets
    return settle(target, count, propose(target, count) + hastings)


@dataclass
class M2(BetweenComponents):
    """Move a random number of random rows from one component to another.

    It ignores the data, so it is rarely accepted once components hold many rows.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.M2(weight=5)])
    """

    name = "m2"

    def start(self, conditional: Conditional) -> Runner:
        return Runner(_attempt)
