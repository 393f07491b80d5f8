"""Merge one pair of components and split a third, in one proposal.

The donor's rows go to the keeper, and the freed label takes part of the third component. The
reverse is the same move with the keeper and the third exchanged.
"""

import math
from dataclasses import dataclass

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import below, choose, exponentiate, shuffle_front
from pymc_allocations.moves.move import Runner, Stateless
from pymc_allocations.moves.pairs import BetweenComponents, allocate
from pymc_allocations.targets.changes import (
    begin,
    clear,
    gather,
    join,
    relabel_all,
    save,
    score,
    settle,
)
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

_BLIND_SHARE = 0.1  # Keeps every keeper possible, and so every reverse move.


@helper
def _weigh_keepers(target: Target, donor: int) -> None:
    """Put the probability of each keeper in `target.weights`: where the donor's first site fits."""
    weights, site = target.weights, 0
    while site < len(target.z) and target.z[site] != donor:
        site += 1
    for label in range(len(weights)):
        weights[label] = score(target, site, label) if site < len(target.z) else 0.0
    weights[donor] = -math.inf
    informed = (1 - _BLIND_SHARE) / exponentiate(weights)
    for label in range(len(weights)):
        weights[label] = informed * weights[label] + _BLIND_SHARE / (len(weights) - 1)
    weights[donor] = 0.0


@helper
def _fill(target: Target, start: int, stop: int, label: int) -> float:
    """The separable terms' log density of a component of `target.sites[start:stop]`."""
    clear(target, label)
    log_density = 0.0
    for site in target.sites[start:stop]:
        log_density += score(target, site, label)
        join(target, site, label)
    return log_density


@kernel
def _attempt(_: Stateless, target: Target, phase: int) -> float:
    rng = target.rng
    donor = below(rng, target.label_count)
    _weigh_keepers(target, donor)
    keeper = choose(rng, target.weights, 1.0)
    log_ratio = -math.log(target.weights[keeper])
    third = below(rng, target.label_count - 2)
    third += third >= min(donor, keeper)
    third += third >= max(donor, keeper)

    merged = gather(target, gather(target, 0, keeper), donor)
    count = gather(target, merged, third)
    shuffle_front(rng, target.sites[:merged], merged)
    shuffle_front(rng, target.sites[merged:count], count - merged)
    begin(target, count)
    for label in (donor, keeper, third):
        save(target, label)
    log_ratio -= allocate(target, 0, merged, (keeper, donor), 1, True) + _fill(
        target, merged, count, third
    )
    log_ratio += _fill(target, 0, merged, keeper) + allocate(
        target, merged, count, (third, donor), 1, False
    )
    for j in range(merged):
        target.proposed[j] = keeper
    log_ratio += relabel_all(target, count)
    _weigh_keepers(target, donor)
    return settle(target, count, log_ratio + math.log(target.weights[third]))


@dataclass
class MergeAndSplit(BetweenComponents):
    """Merge two components, and split a third with the label that this frees.

    It leaves the mode in which two clusters share a label while a third is spread over two.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.MergeAndSplit(weight=0.5)])
    """

    name = "merge_and_split"
    labels_needed = 3

    def start(self, conditional: Conditional) -> Runner:
        return Runner(_attempt)
