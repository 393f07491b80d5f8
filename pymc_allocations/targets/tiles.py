"""The vectorised sweep, for targets whose sites are independent given their parameters.

It works through runs of sites label by label, so that every inner loop is a plain pass over
short arrays.
"""

import math

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import exp_below_one, fill, stream_uniform
from pymc_allocations.kernels.state import Floats2, Ints
from pymc_allocations.targets.changes import clear
from pymc_allocations.targets.interface import (
    ADD_SCORES,
    DRAW,
    SPARE_ROWS,
    TALLY,
    TILE,
    Target,
    each,
)


@inlined
def _choose(tile: Floats2, chosen: Ints, seed: int, start: int, reflect: int) -> None:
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
    for label in range(labels):
        scores = tile[label]
        for i in range(count):
            top[i] = np.fmax(top[i], scores[i])
    for label in range(labels):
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
    fill(chosen, 0)
    for label in range(labels - 1):
        bounds = tile[label]
        for i in range(count):
            chosen[i] += bounds[i] <= below[i]


@helper
def sweep_tiles(target: Target, reflect: int) -> None:
    """Draw what was integrated out, then all sites given that; or reflect both."""
    z, tile, labels = target.z, target.tile, target.label_count
    each(target, DRAW, (target.rng, reflect))
    for label in range(labels):
        clear(target, label)
    seed = int(target.rng.random() * 2.0**53)
    for start in range(0, len(z), TILE):
        chosen = z[start : start + TILE]
        for label in range(labels):
            fill(tile[label, : len(chosen)], 0.0)
        each(target, ADD_SCORES, (start, len(chosen), tile))
        _choose(tile, chosen, seed, start, reflect)
        each(target, TALLY, (start, chosen))
    target.drawn = 1
