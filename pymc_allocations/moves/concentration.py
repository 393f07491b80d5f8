"""Slice-sample the random hyperparameters of conjugate priors, with the parameters integrated out.

Under a small concentration, the weight of an empty component is below the smallest float. A
sampler that conditioned on the drawn weights would therefore never let the concentration be small.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pymc_allocations.families.family import InvalidPrior
from pymc_allocations.moves.move import Move, Point, Runner
from pymc_allocations.moves.slicing import Slicer
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target, Term


def marginal_density(
    rest: Callable[[Point], float], terms: Sequence[Term]
) -> Callable[[Point], float]:
    def density(point: Point) -> float:
        try:
            return rest(point) + sum(x.log_marginal(point) for x in terms if x.random_shapes)
        except InvalidPrior:
            return -math.inf

    return density


@dataclass
class Concentration(Move):
    name = "concentration"

    def start(self, conditional: Conditional) -> Runner:
        terms = [term for term in conditional.terms if term.random_shapes]
        inputs = conditional.sites.graph.inputs
        slicer = Slicer([inputs[rv].name for rv in conditional.concentrations])
        density = marginal_density(conditional.density_of_concentrations, terms)
        redraws = any(term.collapsed for term in terms)

        def update(point: Point, target: Target, phase: int) -> float:
            if redraws:
                conditional.recall(point, target)
            slicer.update(point, density, target.rng, phase)
            if redraws:
                conditional.recall(point, target)
                conditional.record(target, point)
            return 1.0

        return Runner(on_point=update)
