"""Slice-sample the random hyperparameters of conjugate priors, with the parameters integrated out.

Under a small concentration, the weight of an empty component is below the smallest float. A
sampler that conditioned on the drawn weights would therefore never let the concentration be small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_allocations.families.family import InvalidPrior
from pymc_allocations.moves.move import Move, Point, Runner
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

_WIDTH, _MAX_WIDTHS = 2.0, 20


def _slice_step(density: Callable[[float], float], start: float, rng: np.random.Generator) -> float:
    """Stepping out and shrinking (Neal 2003)."""
    level = density(start) - rng.exponential()
    low, left = start - _WIDTH * rng.random(), int(_MAX_WIDTHS * rng.random())
    high, right = low + _WIDTH, _MAX_WIDTHS - 1 - left
    while left and density(low) > level:
        low, left = low - _WIDTH, left - 1
    while right and density(high) > level:
        high, right = high + _WIDTH, right - 1
    while (value := rng.uniform(low, high)) != start and not density(value) > level:
        low, high = (value, high) if value < start else (low, value)
    return value


@dataclass
class Concentration(Move):
    name = "concentration"

    def start(self, conditional: Conditional) -> Runner:
        terms = [term for term in conditional.families if term.random_shapes]
        names = [conditional.sites.graph.inputs[rv].name for rv in conditional.concentrations]
        rest = conditional.density_of_concentrations

        def density(point: Point, name: str, position: int, value: float) -> float:
            point[name].flat[position] = value
            try:
                with np.errstate(all="ignore"):
                    return rest(point) + sum(term.log_marginal(point) for term in terms)
            except InvalidPrior:
                return -math.inf

        def update(point: Point, target: Target, phase: int) -> float:
            conditional.enter(point, target)
            for name in names:
                point[name] = point[name].copy()
                for position, start in enumerate(point[name].ravel().tolist()):
                    along = partial(density, point, name, position)
                    point[name].flat[position] = _slice_step(along, start, target.rng)
            conditional.enter(point, target)
            conditional.record(target, point)
            return 1.0

        return Runner(on_point=update)
