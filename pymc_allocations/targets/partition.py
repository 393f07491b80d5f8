"""The prior of a partition, inside kernels.

Clusters sit in slots, the labels that moves see. With `t` clusters of sizes `n`, a partition has
the mass `prod(opening[:t]) * prod(Gamma(n + offset) / Gamma(1 + offset))`, which the ways to give
it usable slots share equally. Under stick-breaking, each slot has a position among the sticks
instead, and moves change positions without touching labels or parameters.
"""

import math

from pymc_allocations.families.additive import add_constant
from pymc_allocations.kernels.compile import helper, inlined, kernel, view
from pymc_allocations.kernels.numerics import (
    IMPOSSIBLE,
    as_log_weight,
    below,
    draw_log_gamma,
    log_add,
    log_rising,
    log_uniform,
    next_log_gamma,
)
from pymc_allocations.kernels.state import Floats, Floats2, Generator, Ints, Ints2, State
from pymc_allocations.targets import interface

# Entries of `Partition.tally` and of `Partition.numbers`.
OCCUPIED, USABLE, ROWS, COMPONENTS = range(4)
OFFSET, BONUS, LEFTOVER = range(3)


class Partition(State):
    sizes: Ints  # by slot
    saved: Ints
    order: Ints  # the slots: occupied, then usable and empty, then the rest
    rank: Ints  # of each slot in `order`
    tally: Ints
    # BONUS multiplies the mass for each cluster, and makes up for a window of usable slots.
    # LEFTOVER counts imaginary rows that no stick took, which normalised sticks amount to.
    numbers: Floats
    opening: Floats
    muted: int  # 1 while a move answers for the prior itself
    # Stick-breaking, by position; empty under the other priors.
    sticks: Floats2  # the two Beta parameters, and the chance to stop from here on without rows
    slot_at: Ints
    position: Ints  # by slot
    # A random number of components; empty if it is not ours. Row K - 1 holds the concentration,
    # and the log of the prior times Gamma(K c) / Gamma(K c + n).
    by_count: Floats2
    relabels: int  # whether slots are interchangeable, so that any of them can be among the K
    count_is_summed: int  # whether `opening` has K summed out
    # For a vectorised sweep.
    log_weights: Floats2  # by slot: the log weight, and the Gamma draws behind it
    anchors: Ints2  # by slot: the site that keeps it occupied or -1, and room to find that site


@view
def occupied(prior: Partition) -> Ints:
    return prior.order[: prior.tally[OCCUPIED]]


@inlined
def has_sticks(prior: Partition) -> bool:
    return len(prior.sticks) > 0


@inlined
def exchange(items: Ints, places: Ints, first: int, second: int) -> None:
    """Let two items of a permutation trade places, and keep its inverse."""
    places[first], places[second] = places[second], places[first]
    items[places[first]], items[places[second]] = first, second


@inlined
def resize(prior: Partition, slot: int, size: int) -> None:
    before, tally = prior.sizes[slot], prior.tally
    prior.sizes[slot] = size
    tally[ROWS] += size - before
    if prior.rank[slot] >= tally[USABLE]:  # Only a proposal that will be undone gets here.
        return
    if before == 0 and size > 0:
        exchange(prior.order, prior.rank, slot, prior.order[tally[OCCUPIED]])
        tally[OCCUPIED] += 1
    elif before > 0 and size == 0:
        tally[OCCUPIED] -= 1
        exchange(prior.order, prior.rank, slot, prior.order[tally[OCCUPIED]])


@inlined
def spare_slot(prior: Partition, rng: Generator) -> int:
    """A uniform choice among the usable empty slots, or -1."""
    spare = prior.tally[USABLE] - prior.tally[OCCUPIED]
    return prior.order[prior.tally[OCCUPIED] + below(rng, spare)] if spare > 0 else -1


@helper
def make_usable(prior: Partition, count: int) -> None:
    """Let the first `count` slots be the usable ones; all that are occupied are among them."""
    usable = prior.tally[OCCUPIED]
    for slot in range(count):
        if prior.sizes[slot] == 0:
            exchange(prior.order, prior.rank, slot, prior.order[usable])
            usable += 1
    prior.tally[USABLE] = usable


@kernel
def use_first(prior: Partition, count: int) -> None:
    make_usable(prior, count)


@kernel
def choose_window(prior: Partition, target: interface.Target, growth: float) -> None:
    """Keep a geometric number of the empty slots usable, chosen uniformly.

    Given such a window, a partition with one more cluster is likelier by `1 / growth`.
    """
    order, tally, usable = prior.order, prior.tally, prior.tally[OCCUPIED]
    while usable < tally[USABLE] and target.rng.random() < growth:
        chosen = order[usable + below(target.rng, tally[USABLE] - usable)]
        exchange(order, prior.rank, chosen, order[usable])
        usable += 1
    tally[USABLE], prior.numbers[BONUS] = usable, 1 / growth


@inlined
def stick_factor(prior: Partition, position: int, size: int, beyond: float) -> float:
    """The log probability that `size` given rows stop at a stick and `beyond` others pass it."""
    stop, go = prior.sticks[position, 0], prior.sticks[position, 1]
    together = log_rising(stop + go, size + beyond)
    return log_rising(stop, float(size)) + log_rising(go, beyond) - together


@inlined
def all_rows(prior: Partition) -> float:
    return prior.tally[ROWS] + prior.numbers[LEFTOVER]


@helper
def log_mass(prior: Partition) -> float:
    """Of the partition, with its positions if it has any."""
    result = prior.tally[OCCUPIED] * math.log(prior.numbers[BONUS])
    if has_sticks(prior):
        beyond, position = all_rows(prior), 0
        while beyond > 0 and position < len(prior.sticks):
            size = prior.sizes[prior.slot_at[position]]
            beyond -= size
            result += stick_factor(prior, position, size, beyond)
            position += 1
        return result
    for earlier in range(prior.tally[OCCUPIED]):
        result += as_log_weight(math.log(prior.opening[earlier]))
        result += log_rising(1 + prior.numbers[OFFSET], prior.sizes[prior.order[earlier]] - 1.0)
    return result


@inlined
def break_stick(prior: Partition, position: int, rows: float) -> tuple[float, float, float]:
    """The chances that one more row stops at a stick and passes it, and the rows beyond it."""
    size, stop, go = (
        prior.sizes[prior.slot_at[position]],
        prior.sticks[position, 0],
        prior.sticks[position, 1],
    )
    unit = 1 / (stop + go + rows)
    return (stop + size) * unit, (go + (rows - size)) * unit, rows - size


@helper
def joining(prior: Partition, shares: Floats) -> None:
    """An absent site's weight for each of the `occupied` slots, and then for a new cluster."""
    count, new = prior.tally[OCCUPIED], 0.0
    if has_sticks(prior):
        rows, reach, position = all_rows(prior), 1.0, 0
        while rows > 0 and position < len(prior.sticks):
            stops, passes, rows = break_stick(prior, position, rows)
            slot = prior.slot_at[position]
            if prior.sizes[slot]:
                shares[prior.rank[slot]] = reach * stops
            else:
                new += reach * stops
            reach, position = reach * passes, position + 1
        new += reach * prior.sticks[position, 2] if position < len(prior.sticks) else 0.0
    else:
        for j in range(count):
            shares[j] = prior.sizes[prior.order[j]] + prior.numbers[OFFSET]
        new = prior.opening[count]
    shares[count] = new * prior.numbers[BONUS]


@kernel
def _score(prior: Partition, site: int, slot: int) -> float:
    size, count, usable = prior.sizes[slot], prior.tally[OCCUPIED], prior.tally[USABLE]
    if prior.muted:
        return 0.0
    if prior.rank[slot] >= usable:
        return IMPOSSIBLE
    if has_sticks(prior):
        rows, reach = all_rows(prior), 1.0
        for position in range(prior.position[slot]):
            _, passes, rows = break_stick(prior, position, rows)
            reach *= passes
        return math.log(max(reach * break_stick(prior, prior.position[slot], rows)[0], 1e-300))
    if size:
        return math.log(size + prior.numbers[OFFSET])
    return as_log_weight(math.log(prior.opening[count] * prior.numbers[BONUS] / (usable - count)))


@kernel
def _join(prior: Partition, site: int, slot: int) -> None:
    resize(prior, slot, prior.sizes[slot] + 1)


@kernel
def _leave(prior: Partition, site: int, slot: int) -> None:
    resize(prior, slot, prior.sizes[slot] - 1)


@kernel
def _clear(prior: Partition, slot: int) -> None:
    resize(prior, slot, 0)


@kernel
def _save(prior: Partition, slot: int) -> None:
    prior.saved[slot] = prior.sizes[slot]


@kernel
def _restore(prior: Partition, slot: int) -> None:
    resize(prior, slot, prior.saved[slot])


@inlined
def count_of(slot: int, labels: Ints) -> int:
    count = 0
    for i in range(len(labels)):
        count += labels[i] == slot
    return count


@kernel
def _tally(prior: Partition, start: int, labels: Ints, among: Ints) -> None:
    if len(among) > 32:
        for slot in labels:
            resize(prior, slot, prior.sizes[slot] + 1)
    else:
        for slot in among:
            resize(prior, slot, prior.sizes[slot] + count_of(slot, labels))


@helper
def _draw_sticks(prior: Partition, rng: Generator, reflect: int) -> None:
    beyond, position, log_reach = all_rows(prior), 0, 0.0
    while beyond > prior.numbers[LEFTOVER]:
        slot = prior.slot_at[position]
        logs, beyond = prior.log_weights[slot], beyond - prior.sizes[slot]
        stop, go = prior.sticks[position, 0] + prior.sizes[slot], prior.sticks[position, 1] + beyond
        # Times an independent total, the last two parts are independent Gamma variables.
        log_total = draw_log_gamma(rng, stop + go) if reflect else 0.0
        log_stop = next_log_gamma(rng, stop, logs[1] + log_total, reflect)
        log_go = next_log_gamma(rng, go, logs[2] + log_total, reflect) if go else IMPOSSIBLE
        log_total = log_add(log_stop, log_go)
        logs[1], logs[2] = log_stop - log_total, log_go - log_total
        logs[0] = log_reach + logs[1]
        log_reach, position = log_reach + logs[2], position + 1


@kernel
def _draw(prior: Partition, rng: Generator, reflect: int, among: Ints) -> None:
    if prior.muted == 0:  # Only the moves that know the prior sweep with drawn weights.
        return
    if has_sticks(prior):
        _draw_sticks(prior, rng, reflect)
    for slot in among:
        logs, size = prior.log_weights[slot], prior.sizes[slot]
        if not has_sticks(prior):
            logs[0] = logs[1] = next_log_gamma(rng, size + prior.numbers[OFFSET], logs[1], reflect)
        if prior.anchors[slot, 0] >= 0:
            # The anchor had the chance 1 / size, which is the integral of u ** (size - 1).
            logs[0] += log_uniform(rng) / size


@kernel
def _add_scores(prior: Partition, start: int, count: int, tile: Floats2, among: Ints) -> None:
    for slot in among:
        add_constant(tile[slot, :count], prior.log_weights[slot, 0])
        if start <= prior.anchors[slot, 0] < start + count:
            for other in among:
                if other != slot:
                    tile[other, prior.anchors[slot, 0] - start] = IMPOSSIBLE


KERNELS = {
    interface.SCORE: _score,
    interface.JOIN: _join,
    interface.LEAVE: _leave,
    interface.CLEAR: _clear,
    interface.SAVE: _save,
    interface.RESTORE: _restore,
    interface.TALLY: _tally,
    interface.DRAW: _draw,
    interface.ADD_SCORES: _add_scores,
}
