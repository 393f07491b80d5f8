"""Assemble the density of some labels given the rest of a model, from the cheapest terms."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_allocations.families import Weights
from pymc_allocations.families.conjugacy import collapse
from pymc_allocations.families.family import Family
from pymc_allocations.families.reading import Reading, require
from pymc_allocations.families.regression import read_regression
from pymc_allocations.structure.components import Components, find_components
from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.sums import SumReader
from pymc_allocations.structure.terms import split_densities
from pymc_allocations.targets.changes import draw_collapsed, load
from pymc_allocations.targets.collapsed import CollapsedTerm
from pymc_allocations.targets.coupled import coupled_terms
from pymc_allocations.targets.interface import COUPLING, Target, Term
from pymc_allocations.targets.regression import RegressionTerm
from pymc_allocations.targets.rows import RowsTerm

MAX_CONCENTRATIONS = 100


class Conditional:
    """The terms that touch `sites`, with as many of `available` integrated out as is provable.

    With `may_write`, moves may also change variables that other steps sample. A move will
    change the `moving` variables while it holds draws of the collapsed ones, which therefore
    must not depend on them. No term mixes the origins that are kept `apart` with the others.
    The `first` terms are ready made.
    """

    rows_term: Callable[..., Term] = RowsTerm

    def __init__(
        self,
        sites: Sites,
        point: Point,
        available: Collection[Variable],
        compile_kwargs: Mapping[str, Any],
        may_write: bool,
        moving: Collection[Variable] = (),
        apart: Collection[Variable] = (),
        first: Sequence[Term] = (),
    ) -> None:
        self.sites, self.compile_kwargs, self.may_write = sites, compile_kwargs, may_write

        def checked(family: Family, users: list[Variable]) -> CollapsedTerm:
            given = frozenset().union(*map(sites.facts.inputs, family.hyperparameters()))
            require(not any(sites.graph.inputs[rv] in given for rv in moving))
            term = CollapsedTerm(family, users, compile_kwargs)
            require(term.agrees_with_model(point))
            return term

        self.families = collapse(sites, available, checked) if available else []
        self.weights = [term for term in self.families if isinstance(term.family, Weights)]
        self.terms: list[Term] = [*first, *self.families]
        dependences = Dependences(sites)
        sums = SumReader(sites, dependences)
        for rv in sites.draws if available and not moving else ():
            with contextlib.suppress(Unreadable):
                require(sites.touches(sites.densities[rv]) and rv not in self._replaced())
                regression = read_regression(Reading(sites, available), sums, rv)
                self.terms.append(RegressionTerm(sites, regression, compile_kwargs))
        replaced = self._replaced()
        densities = [item for item in sites.densities.items() if item[0] not in replaced]
        summands = split_densities(sites, dependences, [*densities, *sites.limits.items()])
        for side in (False, True):
            own = [x for x in summands if (x.origin in apart) == side]
            if rows := [x for x in own if x.dependence.widest == 1]:
                self.terms.append(self.rows_term(sites, rows, compile_kwargs))
            coupled = [x for x in own if x.dependence.widest > 1]
            self.terms += coupled_terms(sums, coupled, compile_kwargs)

        self.collapsed = [rv for term in self.terms for rv in term.collapsed]
        shapes = frozenset().union(*(term.random_shapes for term in self.terms))
        inputs = {rv: x for rv, x in sites.graph.inputs.items() if x in shapes and rv in available}
        inputs = {rv: x for rv, x in inputs.items() if rv not in self.collapsed}
        few = sum(sites.facts.size(x) or 0 for x in inputs.values()) <= MAX_CONCENTRATIONS
        self.concentrations = list(inputs) if few else []
        self.taken_over = self.collapsed + self.concentrations
        self.coupled = [term for term in self.terms if COUPLING in term.kernels]
        self.is_coupled = bool(self.coupled)
        self.cost = sum(term.cost for term in self.terms)

    def _replaced(self) -> set[Variable]:
        return {rv for term in self.terms for rv in term.origins}

    @cached_property
    def components(self) -> Components:
        return find_components(self.sites)

    @cached_property
    def joint_density(self) -> Callable[[Point], float]:
        """The whole model's log density at a point."""
        return self._sum_of(self.sites.graph.densities.values())

    @cached_property
    def density_of_concentrations(self) -> Callable[[Point], float]:
        """All that depends on the `concentrations`, but for the priors that are integrated out."""
        graph = self.sites.graph
        inputs = {graph.inputs[rv] for rv in self.concentrations}
        priors = {rv for term in self.terms if term.random_shapes for rv in term.absorbed}
        others = (x for rv, x in graph.densities.items() if rv not in priors)
        return self._sum_of([x for x in others if inputs & graph.facts.inputs(x)])

    def _sum_of(self, densities: Collection[Variable]) -> Callable[[Point], float]:
        total = pt.add(0.0, *(density.sum() for density in densities))
        evaluate = self.sites.graph.function([total], self.compile_kwargs)
        return lambda point: float(evaluate(point)[0])

    def target(self, rng: np.random.Generator, without: Sequence[Term] = ()) -> Target:
        terms = [term for term in self.terms if term not in without]
        return Target.of(terms, self.sites.count, self.sites.label_count, rng)

    def refresh(self, point: Point, target: Target) -> None:
        """Condition on a point's other variables."""
        for term in self.terms:
            term.refresh(point)
        if self.weights:
            target.concentration[:] = self.weights[0].state.prior[:, 0, 0]

    def enter(self, point: Point, target: Target) -> None:
        """Take up a point's labels, given its other variables."""
        self.refresh(point, target)
        self.sites.encode(point, target.z)
        if not load(target):
            self.sites.check_range(point, target.z)

    def begin(self, point: Point, target: Target) -> None:
        """`enter`, at the start of a draw."""
        self.enter(point, target)

    def recall(self, point: Point, target: Target) -> None:
        """`enter` again within a draw, at least for the terms that integrate something out."""
        self.enter(point, target)

    def finish(self, target: Target, point: dict[str, np.ndarray], tuning: bool) -> bool:
        """Complete a draw. Returns False if the model rejects it, and the chain must go on."""
        return True

    def record(self, target: Target, point: dict[str, np.ndarray]) -> None:
        """Write the labels to a point, with fresh draws of what was integrated out."""
        self.sites.decode(target.z, point)
        if self.collapsed:
            draw_collapsed(target)
            for term in self.terms:
                term.record(point)
