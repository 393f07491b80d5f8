"""Move M3 of Nobile and Fearnside (2007)."""

from dataclasses import dataclass

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import shuffle_front
from pymc_allocations.kernels.state import State
from pymc_allocations.moves.move import Runner
from pymc_allocations.moves.pairs import BetweenComponents, allocate, pick_pair
from pymc_allocations.targets.changes import begin, gather, relabel_all, save, settle
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target


class _Options(State):
    anchor: int


@kernel
def _attempt(options: _Options, target: Target, phase: int) -> float:
    first, second = pick_pair(target)
    count = gather(target, gather(target, 0, first), second)
    shuffle_front(target.rng, target.sites[:count], count)
    begin(target, count)
    save(target, first)
    save(target, second)
    back = allocate(target, 0, count, (first, second), options.anchor, True)
    forth = allocate(target, 0, count, (first, second), options.anchor, False)
    return settle(target, count, forth - back + relabel_all(target, count))


@dataclass
class M3(BetweenComponents):
    """Empty two components, and let their rows choose between them one by one.

    With the components' parameters integrated out, it can split a cluster into an empty label.

    Parameters
    ----------
    anchor : bool, default False
        Place the second row by a coin, so that a split can begin under a vague prior. The default
        schedule does.
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.M3(weight=0.1)])
    """

    anchor: bool = False
    name = "m3"

    def start(self, conditional: Conditional) -> Runner:
        return Runner(_attempt, _Options(self.anchor))
