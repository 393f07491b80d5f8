"""Terms of any form: compiled whole, and evaluated for every change."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_allocations.kernels.compile import call, kernel
from pymc_allocations.kernels.state import Floats, Ints, State
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.compiled import compile_callable, hoist, log_weight_sum
from pymc_allocations.targets.interface import ALTERNATIVES, COUPLING, Term


class _Function(State):
    address: int
    floats: Floats
    touches: Ints  # by site


@kernel
def _coupling(function: _Function, z: Ints, sites: Ints) -> float:
    for site in sites:
        if function.touches[site]:
            return call(function.address, (z, function.floats))
    return 0.0


@kernel
def _alternatives(function: _Function, z: Ints, site: int, weights: Floats) -> None:
    current = z[site]
    for label in range(len(weights) if function.touches[site] else 0):
        z[site] = label
        weights[label] += call(function.address, (z, function.floats))
    z[site] = current


class GeneralTerm(Term):
    kind = "general"

    def __init__(
        self, sites: Sites, summands: Sequence[Summand], compile_kwargs: Mapping[str, Any]
    ) -> None:
        self.summands, self.origins = summands, [summand.origin for summand in summands]
        self.kernels = {COUPLING: _coupling, ALTERNATIVES: _alternatives}
        total, floats = log_weight_sum([x.tensor for x in summands]), pt.dvector("floats")
        touched = filter(sites.touches, ancestors([total]))
        self.cost = 500.0 + sum(sites.facts.size(x) or sites.count for x in touched)
        total, self._hoisted = hoist(sites, total, sites.labels, floats, compile_kwargs)
        self._function = compile_callable(sites.labels, floats, total)
        touches = np.zeros(sites.count, np.int64)
        for summand in summands:
            touches[summand.dependence.sites()] = 1
        self.state = _Function(self._function.address, self._hoisted.values, touches)

    def refresh(self, point: Point) -> None:
        self._hoisted.refresh(point)
