"""What the moves that trade sites between components share."""

from typing import ClassVar

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import below, log_add, log_uniform, other_than
from pymc_allocations.moves.move import Move
from pymc_allocations.targets.changes import clear, join, score
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target


class BetweenComponents(Move):
    """A move that needs several labels."""

    labels_needed: ClassVar[int] = 2

    def obstacle(self, conditional: Conditional) -> str | None:
        count = conditional.sites.label_count
        if count < self.labels_needed:
            return f"it needs at least {self.labels_needed} labels, and there are {count}"
        return None


@inlined
def pick_pair(target: Target) -> tuple[int, int]:
    first = below(target.rng, target.label_count)
    return first, other_than(target.rng, target.label_count, first)


@helper
def allocate(target: Target, start: int, stop: int, first: int, second: int, replay: bool) -> float:
    """Empty two components, and let `target.sites[start:stop]` join them one by one.

    Each site chooses by its predictive, and its label goes to `target.proposed`; with `replay`
    it returns to its previous label instead. The result is the log of the separable terms'
    density of the allocation, over the probability of choosing it.
    """
    clear(target, first)
    clear(target, second)
    log_weight = 0.0
    for j in range(start, stop):
        site, label = target.sites[j], target.previous[j]
        in_first = score(target, site, first)
        in_either = log_add(in_first, score(target, site, second))
        if not replay:
            label = first if log_uniform(target.rng) <= in_first - in_either else second
            target.proposed[j] = label
        join(target, site, label)
        log_weight += in_either
    return log_weight
