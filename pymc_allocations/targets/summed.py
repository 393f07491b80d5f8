"""Sum the labels out of a table of log weights, and draw them from it.

A tape's outputs are a table for the sites that stand alone, one for those that are linked in
chains or trees, and last the label-free part of the log density. Linked sites come after their
parents; passing messages from the last to the first is the forward algorithm.
"""

import math

import numpy as np

from pymc_allocations.families.additive import dot
from pymc_allocations.kernels.compile import helper, kernel, run
from pymc_allocations.kernels.elementary import log
from pymc_allocations.kernels.numerics import (
    IMPOSSIBLE,
    as_log_weight,
    choose,
    exp_below_one,
    fill,
    possible,
    stream_uniform,
)
from pymc_allocations.kernels.state import Floats, Floats2, Floats3, Generator, Ints, State
from pymc_allocations.kernels.tape import Tape


class Lone(State):
    """Sites with the same log weights form a class, and are summed once."""

    sites: Ints
    classes: Ints  # by entry of `sites`
    sizes: Floats  # by class
    table: Floats2  # by label and class; the tape's outputs
    seeds: Floats2
    weights: Floats2
    top: Floats  # by class
    total: Floats


class Linked(State):
    sites: Ints
    parents: Ints  # positions in `sites`; -1 for a root, whose table has equal rows
    table: Floats3  # by position, the parent's label and its own; the tape's outputs
    seeds: Floats3
    given_parent: Floats3  # probabilities
    # By position and label: the log weight of the descendants, and later the probability. The
    # last row stands for the parent of the roots.
    beliefs: Floats2


class Summed(State):
    tape: Tape
    forward: int
    backward: int
    lone: Lone
    linked: Linked
    labels: Ints


class Randomness(State):
    rng: Generator


@helper
def _sum_lone(lone: Lone) -> float:
    top, total = lone.top, lone.total
    fill(top, IMPOSSIBLE)
    fill(total, 0.0)
    for label in range(len(lone.table)):
        scores = lone.table[label]
        for i in range(len(top)):
            top[i] = np.fmax(top[i], scores[i])
    for label in range(len(lone.table)):
        scores, weights = lone.table[label], lone.weights[label]
        for i in range(len(top)):
            weight = exp_below_one(scores[i] - top[i])  # Zero for a NaN.
            weights[i] = weight
            total[i] += weight
    for i in range(len(top)):
        top[i] += log(total[i])
    return dot(lone.sizes, top)


@helper
def _sum_linked(linked: Linked) -> float:
    table, given, beliefs = linked.table, linked.given_parent, linked.beliefs
    labels = table.shape[1]
    for position in range(len(beliefs)):
        fill(beliefs[position], 0.0)
    for position in range(len(table) - 1, -1, -1):
        below, above = beliefs[position], beliefs[linked.parents[position]]
        for parent in range(labels):
            scores, weights = table[position, parent], given[position, parent]
            top, total = IMPOSSIBLE, 0.0
            for label in range(labels):
                weights[label] = as_log_weight(scores[label] + below[label])
                top = max(top, weights[label])
            for label in range(labels):
                weights[label] = exp_below_one(weights[label] - top)
                total += weights[label]
            for label in range(labels):
                weights[label] *= 1.0 / total
            above[parent] += top + math.log(total)
    return beliefs[-1, 0]


@helper
def _seed(lone: Lone, linked: Linked) -> None:
    """The slope by each log weight is the probability of its labels."""
    shares = lone.top
    for i in range(len(shares)):
        shares[i] = lone.sizes[i] / lone.total[i]
    for label in range(len(lone.table)):
        seeds, weights = lone.seeds[label], lone.weights[label]
        for i in range(len(shares)):
            seeds[i] = weights[i] * shares[i]
    beliefs, labels = linked.beliefs, linked.table.shape[1]
    fill(beliefs[-1], 1.0 / labels)
    for position in range(len(linked.table)):
        own, above = beliefs[position], beliefs[linked.parents[position]]
        fill(own, 0.0)
        for parent in range(labels):
            for label in range(labels):
                both = above[parent] * linked.given_parent[position, parent, label]
                linked.seeds[position, parent, label] = both
                own[label] += both


@kernel
def log_density(summed: Summed, with_gradient: int) -> float:
    """At the tape's inputs; -inf for anything but a finite number."""
    run(summed.forward, (summed.tape,))
    total = summed.tape.outputs[-1] + _sum_lone(summed.lone) + _sum_linked(summed.linked)
    if not (possible(total) and total < math.inf):
        return -math.inf
    if with_gradient:
        summed.tape.seeds[-1] = 1.0
        _seed(summed.lone, summed.linked)
        run(summed.backward, (summed.tape,))
    return total


@kernel
def draw_labels(summed: Summed, randomness: Randomness) -> None:
    """Given the inputs at which `log_density` was last found, and was finite."""
    lone, linked, labels, rng = summed.lone, summed.linked, summed.labels, randomness.rng
    seed, weights = int(rng.random() * 2.0**53), lone.weights
    for i in range(len(lone.sites)):
        kind = np.uint64(lone.classes[i])
        level, bound, chosen = stream_uniform(seed, i) * lone.total[kind], 0.0, 0
        for label in range(len(weights) - 1):
            bound += weights[label, kind]
            chosen += bound <= level
        labels[np.uint64(lone.sites[i])] = chosen
    for position in range(len(linked.sites)):
        parent = linked.parents[position]
        above = labels[linked.sites[parent]] if parent >= 0 else 0
        labels[linked.sites[position]] = choose(rng, linked.given_parent[position, above], 1.0)
