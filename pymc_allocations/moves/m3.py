"""Move M3 of Nobile and Fearnside (2007)."""

from dataclasses import dataclass

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import shuffle_front
from pymc_allocations.moves.move import Runner, Stateless
from pymc_allocations.moves.pairs import BetweenComponents, allocate, pick_pair
from pymc_allocations.targets.changes import begin, gather, relabel_all, save, settle
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target


@kernel
def _attempt(_: Stateless, target: Target, phase: int) -> float:
    first, second = pick_pair(target)
    count = gather(target, gather(target, 0, first), second)
    shuffle_front(target.rng, target.sites[:count], count)
    begin(target, count)
    save(target, first)
    save(target, second)
    back = allocate(target, 0, count, first, second, True)
    forth = allocate(target, 0, count, first, second, False)
    return settle(target, count, forth - back + relabel_all(target, count))


@dataclass
class M3(BetweenComponents):
    """Empty two components, and let their rows choose between them one by one.

    With the components' parameters integrated out, it can split a cluster into an empty label.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.M3(weight=0.1)])
    """

    name = "m3"

    def start(self, conditional: Conditional) -> Runner:
        return Runner(_attempt)
