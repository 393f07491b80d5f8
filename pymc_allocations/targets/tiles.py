"""The vectorised sweep: parameters are drawn, and then sites are scored a run at a time.

It works label by label, so that every inner loop is a plain pass over short arrays. Only sites
that coupled terms link choose their labels in turn.
"""

import math

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import (
    choose,
    exp_below_one,
    exponentiate,
    fill,
    stream_uniform,
)
from pymc_allocations.kernels.state import Floats2, Ints
from pymc_allocations.targets.changes import clear, relabel
from pymc_allocations.targets.interface import (
    ADD_SCORES,
    ALTERNATIVES,
    DRAW,
    SPARE_ROWS,
    TALLY,
    TILE,
    Target,
    each,
    is_coupled,
)


@inlined
def _choose(tile: Floats2, among: Ints, chosen: Ints, seed: int, start: int, reflect: int) -> None:
    """Pick labels from their log weights, by a level among the cumulative weights.

    The level is uniform or, with `reflect`, as far from the top as a uniform point within the
    current label's weight is from the bottom. No loop writes one label's row while it reads
    another's: LLVM would suspect an overlap, and not vectorise it.
    """
    count, labels = len(chosen), len(tile) - SPARE_ROWS
    top, total, uniform, below = tile[labels], tile[labels + 1], tile[labels + 2], tile[labels + 3]
    for i in range(count):
        uniform[i] = stream_uniform(seed, start + i)
    fill(top[:count], -math.inf)
    fill(total[:count], 0.0)
    fill(below[:count], 0.0)
    for label in among:
        scores = tile[label]
        for i in range(count):
            top[i] = np.fmax(top[i], scores[i])
    for label in among:
        scores = tile[label]
        for i in range(count):
            weight = exp_below_one(scores[i] - top[i])
            total[i] += weight
            scores[i] = total[i]
            share = uniform[i] if chosen[i] == label else 1.0
            below[i] += weight * (share if chosen[i] >= label else 0.0)
    for i in range(count):
        level = total[i] - below[i] if reflect else total[i] * uniform[i]
        below[i] = min(max(level, 0.0), total[i] * (1 - 2.0**-52))
    fill(chosen, among[0])
    for j in range(len(among) - 1):
        bounds, stride = tile[among[j]], among[j + 1] - among[j]
        for i in range(count):
            chosen[i] += stride if bounds[i] <= below[i] else 0


@helper
def _choose_in_turn(target: Target, among: Ints, start: int, count: int) -> None:
    tile, weights = target.tile, target.weights
    for i in range(count):
        fill(weights, -math.inf)
        for label in among:
            weights[label] = tile[label, i]
        each(target, ALTERNATIVES, (target.z, start + i, weights))
        relabel(target, start + i, choose(target.rng, weights, exponentiate(weights)))


@inlined
def _score_among(target: Target, among: Ints, start: int, count: int) -> None:
    for label in among:
        fill(target.tile[label, :count], 0.0)
    each(target, ADD_SCORES, (start, count, target.tile, among))


@inlined
def score_run(target: Target, start: int, count: int) -> None:
    """Fill the tile with the separable terms' log weights, given what was drawn."""
    _score_among(target, target.labels, start, count)


@helper
def sweep_tiles(target: Target, reflect: int) -> None:
    """Draw what was integrated out, then all sites given that; or reflect both."""
    sweep_among(target, target.labels, reflect)


@helper
def sweep_among(target: Target, among: Ints, reflect: int) -> None:
    """`sweep_tiles` within some labels: an ascending list that has all those in use."""
    each(target, DRAW, (target.rng, reflect, among))
    choose_among(target, among, reflect)


@helper
def choose_among(target: Target, among: Ints, reflect: int) -> None:
    """The second half of `sweep_among`: all sites, given what was drawn."""
    z, tile = target.z, target.tile
    for label in among:
        clear(target, label)
    seed = int(target.rng.random() * 2.0**53)
    for start in range(0, len(z), TILE):
        chosen = z[start : start + TILE]
        _score_among(target, among, start, len(chosen))
        if is_coupled(target):
            _choose_in_turn(target, among, start, len(chosen))
        else:
            _choose(tile, among, chosen, seed, start, reflect)
        each(target, TALLY, (start, chosen, among))
