"""A random number of components K, given the partition."""

import math

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import (
    IMPOSSIBLE,
    choose,
    copy_into,
    exponentiate,
    largest,
    log_rising,
    possible,
)
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import (
    COMPONENTS,
    OCCUPIED,
    OFFSET,
    Partition,
    make_usable,
    occupied,
)


@helper
def labelled_mass(prior: Partition, count: int) -> float:
    """The log of p(K) p(z | K), for any one way to label the clusters with `count` labels."""
    concentration, result = prior.by_count[count - 1, 0], prior.by_count[count - 1, 1]
    for slot in occupied(prior):
        result += log_rising(concentration, float(prior.sizes[slot]))
    return result


@helper
def set_count(prior: Partition, count: int) -> None:
    prior.tally[COMPONENTS] = count
    prior.numbers[OFFSET] = concentration = prior.by_count[count - 1, 0]
    for earlier in range(0 if prior.count_is_summed else len(prior.opening)):
        prior.opening[earlier] = max(count - earlier, 0) * concentration
    if not prior.relabels:
        make_usable(prior, count)


@helper
def redraw_count(prior: Partition, target: Target) -> None:
    weights, clusters, least = target.weights, prior.tally[OCCUPIED], prior.tally[OCCUPIED]
    for slot in occupied(prior):
        least = least if prior.relabels else max(least, slot + 1)
    for count in range(1, len(weights) + 1):
        weights[count - 1] = prior.by_count[count - 1, 1] if count >= least else IMPOSSIBLE
        if weights[count - 1] > IMPOSSIBLE:
            # Where K can be summed out, the sizes weigh all its values alike.
            weights[count - 1] = (
                weights[count - 1] if prior.count_is_summed else labelled_mass(prior, count)
            )
            if prior.relabels:
                weights[count - 1] += math.lgamma(count + 1) - math.lgamma(count + 1 - clusters)
    set_count(prior, 1 + choose(target.rng, weights, exponentiate(weights)))


@kernel
def draw_count(prior: Partition, target: Target) -> int:
    redraw_count(prior, target)
    return prior.tally[COMPONENTS]


@kernel
def take_count(prior: Partition, count: int) -> None:
    set_count(prior, count)


@kernel
def sum_count_out(prior: Partition) -> None:
    """Fill `opening` from Miller and Harrison's V(t), for a concentration that K leaves alone."""
    terms, shares, concentration = prior.log_weights[:, 1], prior.log_weights[:, 2], 0.0
    for k in range(len(terms)):
        terms[k] = prior.by_count[k, 1]
        concentration = prior.by_count[k, 0] if terms[k] > IMPOSSIBLE else concentration
    for clusters in range(len(terms)):
        # V(t + 1) / V(t) is the expected number of empty components, given t clusters.
        first = max(clusters - 1, 0)
        copy_into(shares[first:], terms[first:])
        is_possible = possible(largest(shares[first:]))
        total, empty = exponentiate(shares[first:]), 0.0
        for k in range(clusters, len(terms)):
            empty += shares[k] * (k + 1 - clusters)
            terms[k] += math.log(k + 1 - clusters)
        prior.opening[clusters] = concentration * empty / total if is_possible else 0.0
