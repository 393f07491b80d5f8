"""What the moves that trade sites between components share."""

import math
from typing import ClassVar

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import below, exp_below_one, other_than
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
def allocate(
    target: Target, start: int, stop: int, pair: tuple[int, int], anchor: int, replay: bool
) -> float:
    """Empty two components, and let `target.sites[start:stop]` join them one by one.

    Each site chooses by its predictive, and its label goes to `target.proposed`; with `replay`
    it returns to its previous label instead. The result is the log of the separable terms'
    density of the allocation, over the probability of choosing it.

    With `anchor`, the second site tosses a coin. Under a vague prior it would otherwise join the
    first, however far off, and so would all the others.
    """
    first, second = pair
    clear(target, first)
    clear(target, second)
    log_weight, factor = 0.0, 1.0
    for j in range(start, stop):
        site, label = target.sites[j], target.previous[j]
        in_first, in_second = score(target, site, first), score(target, site, second)
        is_blind = anchor and j == start + 1
        odds = 1.0 if is_blind else exp_below_one(-abs(in_first - in_second))  # of the worse label
        if not replay:
            takes_better = target.rng.random() * (1 + odds) < 1
            label = first if takes_better == (in_first > in_second) else second
            target.proposed[j] = label
        join(target, site, label)
        log_weight += (
            (in_first if label == first else in_second) if is_blind else max(in_first, in_second)
        )
        factor *= 1 + odds
        if factor > 1e300:
            log_weight, factor = log_weight + math.log(factor), 1.0
    return log_weight + math.log(factor)
