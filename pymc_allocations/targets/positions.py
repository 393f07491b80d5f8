"""Where clusters stand among the sticks of a stick-breaking prior."""

import math

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import IMPOSSIBLE, below, choose, log_uniform
from pymc_allocations.kernels.state import Floats, Generator
from pymc_allocations.targets.partition import (
    OCCUPIED,
    Partition,
    all_rows,
    break_stick,
    exchange,
    has_sticks,
    stick_factor,
)


@inlined
def _trade(prior: Partition, first: int, second: int) -> None:
    exchange(prior.slot_at, prior.position, first, second)


@helper
def take_gap(prior: Partition, rng: Generator, slot: int, weights: Floats) -> None:
    """Draw the empty position at which one absent site opens the empty `slot`."""
    if not has_sticks(prior):
        return
    rows, reach, total = all_rows(prior), 1.0, 0.0
    for position in range(len(weights)):
        stops, passes, rows = break_stick(prior, position, rows)
        weights[position] = 0.0 if prior.sizes[prior.slot_at[position]] else reach * stops
        reach, total = reach * passes, total + weights[position]
    _trade(prior, slot, prior.slot_at[choose(rng, weights, total)])


@helper
def release(prior: Partition, rng: Generator, slot: int) -> None:
    """Give an emptied slot a random empty position, which is the reverse of taking one."""
    if has_sticks(prior):
        empty = len(prior.order) - prior.tally[OCCUPIED]
        _trade(prior, slot, prior.order[prior.tally[OCCUPIED] + below(rng, empty)])


@helper
def _weigh_insertions(prior: Partition, weights: Floats) -> float:
    """Weigh the positions before which the last cluster could stand, and return their sum.

    Under a Dirichlet process, this is its conditional distribution.
    """
    size = prior.sizes[prior.slot_at[-1]]
    rows, total = all_rows(prior) - size, 1.0
    weights[0] = 1.0
    for position in range(1, len(weights)):
        go = prior.sticks[position - 1, 1]
        beyond = rows - prior.sizes[prior.slot_at[position - 1]]
        weights[position] = weights[position - 1] * (go + rows) / (go + beyond + size)
        rows, total = beyond, total + weights[position]
    return total


@helper
def insert(prior: Partition, rng: Generator, slot: int, weights: Floats) -> float:
    """Stand a new cluster between others, which move back. Returns the log of 1 / its chance."""
    if not has_sticks(prior):
        return 0.0
    if prior.sizes[prior.slot_at[-1]] and prior.slot_at[-1] != slot:
        return IMPOSSIBLE
    _trade(prior, slot, prior.slot_at[-1])
    total = _weigh_insertions(prior, weights)
    chosen = choose(rng, weights, total)
    while prior.position[slot] > chosen:
        _trade(prior, slot, prior.slot_at[prior.position[slot] - 1])
    return math.log(total / weights[chosen])


@helper
def extract(prior: Partition, slot: int, weights: Floats) -> float:
    """Send a cluster that is about to empty to the end. Returns the log chance of the way back."""
    if not has_sticks(prior):
        return 0.0
    position = prior.position[slot]
    while prior.slot_at[-1] != slot:
        _trade(prior, slot, prior.slot_at[prior.position[slot] + 1])
    total = _weigh_insertions(prior, weights)
    return math.log(weights[position] / total)


@helper
def trade_neighbours(prior: Partition, rng: Generator) -> float:
    """Offer each pair of neighbouring positions an exchange. Returns the share accepted."""
    rows, left, position, accepted = all_rows(prior), prior.tally[OCCUPIED], 0, 0
    while left and position < len(prior.sticks) - 1:
        first, second = prior.slot_at[position], prior.slot_at[position + 1]
        a, b = prior.sizes[first], prior.sizes[second]
        beyond = rows - a - b
        now = stick_factor(prior, position, a, beyond + b)
        now += stick_factor(prior, position + 1, b, beyond)
        then = stick_factor(prior, position, b, beyond + a)
        then += stick_factor(prior, position + 1, a, beyond)
        # Half of the ties stay, or a run of them would turn in step for ever.
        if log_uniform(rng) < then - now and (a != b or rng.random() < 0.5):
            _trade(prior, first, second)
            a, accepted = b, accepted + 1
        rows, left, position = rows - a, left - (a > 0), position + 1
    return accepted / max(position, 1)
