"""A model as a prior and a likelihood over particles, with every constant that the evidence needs.

A particle is a vector of labels and a vector of numbers: the continuous variables that are not
integrated out, on their transformed scales. Potentials belong to the likelihood.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import CircularTransform
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable
from scipy import special

from pymc_allocations.kernels.numerics import possible
from pymc_allocations.samplers.smc.prior import Prior
from pymc_allocations.steps.diagnosis import check_model, is_finite
from pymc_allocations.structure.graph import ModelGraph, Point
from pymc_allocations.structure.groups import as_one_group
from pymc_allocations.structure.sites import Sites, Support, read_codings
from pymc_allocations.structure.support import is_pairing
from pymc_allocations.targets.collapsed import CollapsedTerm
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Term
from pymc_allocations.targets.regression import RegressionTerm
from pymc_allocations.targets.tempered import Sides, weigh

NO_DENSITY = (-math.inf, -math.inf)


class SplitModel:
    """All the discrete variables of a model as one vector of labels, and the rest of it.

    Attributes
    ----------
    moving, dimension
        The continuous variables inside a particle, and how many numbers they hold.
    """

    def __init__(
        self,
        model: pm.Model,
        collapse: bool,
        support: Support | None,
        compile_kwargs: Mapping[str, Any],
    ) -> None:
        self._arguments, self._model = (model, collapse, support, compile_kwargs), model
        self.start = point = model.initial_point(0)
        graph = ModelGraph(model, point)
        discrete = [rv for rv in model.free_RVs if rv.dtype in discrete_types]
        continuous = [rv for rv in model.free_RVs if rv not in discrete]
        self.sites = sites = _read_sites(graph, discrete, support)
        check_model(sites, point)
        self.conditional = conditional = Conditional(
            sites,
            point,
            continuous if collapse else [],
            compile_kwargs,
            False,
            apart=model.free_RVs,
        )
        self.moving = [rv for rv in continuous if rv not in conditional.collapsed]
        self.prior = Prior(model, [*discrete, *self.moving])
        self._empty = {
            x.name: point[x.name] for x in graph.inputs.values() if not point[x.name].size
        }
        self._layout, self.dimension = [], 0
        for x in (graph.inputs[rv] for rv in self.moving):
            span = slice(self.dimension, self.dimension + point[x.name].size)
            self._layout.append((x.name, span, point[x.name].shape, x.dtype))
            self.dimension = span.stop

        # Other terms give only ratios, so what is not integrated out is read from the graph.
        self._collapsed = [term for term in conditional.terms if term.collapsed]
        self.uncollapsed = [term for term in conditional.terms if not term.collapsed]
        self._regressions = [x for x in self._collapsed if isinstance(x, RegressionTerm)]
        families = [x for x in conditional.families if x not in conditional.weights]
        self._omitted = sum(term.omitted(point) for term in families)
        self._evaluate = graph.function(self._remaining_densities(), compile_kwargs, [sites.labels])
        self._marginals = Sides.of(
            *self.divide(self._collapsed),
            conditional.target(np.random.default_rng(0), without=conditional.terms),
        )

    def __reduce__(self) -> Any:
        # Compiled terms hold addresses, so another process reads the model again.
        return SplitModel, self._arguments

    def divide(self, terms: Sequence[Term]) -> tuple[list[Term], list[Term]]:
        """The terms of the prior, and those of the likelihood."""
        prior = [term for term in terms if term.origins[0] in self._model.free_RVs]
        return prior, [term for term in terms if term not in prior]

    def _remaining_densities(self) -> list[Variable]:
        model, sites = self._model, self.sites
        gone = {rv for term in self._collapsed for rv in (*term.origins, *term.collapsed)}
        densities = {rv: x for rv, x in sites.densities.items() if rv not in gone}
        prior = [x for rv, x in densities.items() if rv in model.free_RVs]
        likelihood = [x for rv, x in densities.items() if rv not in model.free_RVs]
        # An angle's density repeats for ever, and its draws are of one turn.
        for rv in self.moving:
            if isinstance(model.rvs_to_transforms[rv], CircularTransform):
                prior.append(pt.switch(abs(sites.graph.inputs[rv]) <= np.pi, 0.0, -np.inf))
        return [
            pt.add(pt.zeros((), "float64"), *(x.sum(dtype="float64") for x in side))
            for side in ([*prior, *sites.limits.values()], likelihood)
        ]

    def point_of(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """The continuous variables of a particle."""
        return self._empty | {
            name: numbers[span].reshape(shape).astype(dtype)
            for name, span, shape, dtype in self._layout
        }

    def numbers_of(self, point: Point) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(point[name].ravel() for name, *_ in self._layout)])

    def owners(self, chosen: np.ndarray) -> list[str]:
        """The continuous variables that hold any of some chosen numbers."""
        pairs = zip(self.moving, self._layout, strict=True)
        return [rv.name for rv, (_, span, *_) in pairs if chosen[span].any()]

    def densities(self, labels: np.ndarray, point: Point) -> tuple[float, float]:
        """The log prior and log likelihood, or `NO_DENSITY`. It refreshes the collapsed terms."""
        prior, likelihood = map(float, self._evaluate(point, labels))
        if not (possible(prior) and possible(likelihood)):
            return NO_DENSITY
        if self._collapsed:
            try:
                self.refresh_collapsed(point)
            except ValueError:  # A scale or a hyperparameter is out of range.
                return NO_DENSITY
            self._marginals.prior.z[:] = labels
            weigh(self._marginals)
            of_prior, of_likelihood = self._marginals.weighed.tolist()
            prior += of_prior + sum(map(_normalisation, self.conditional.weights))
            likelihood += of_likelihood + self._omitted
            likelihood += sum(term.omitted() for term in self._regressions)
        if prior + likelihood == math.inf:
            raise ValueError(
                f"The log density of {self.culprits(labels, point)} is +inf at a particle, so the "
                "model has no evidence. Check its Potentials and its data."
            )
        return (prior, likelihood) if possible(prior) and possible(likelihood) else NO_DENSITY

    def refresh_collapsed(self, point: Point) -> None:
        for term in self._collapsed:
            term.refresh(point)

    def culprits(self, labels: np.ndarray, point: Point) -> str:
        """The names of what has no finite density at a particle."""
        sites, labels = self.sites, labels.clip(0, self.sites.label_count - 1)
        names = [
            f"'{origin.name}'"
            for origin in sites.densities
            if not is_finite(sites, origin, {**self.start, **point}, labels)
        ]
        return " and ".join(names) or "the model"


def _normalisation(weights: CollapsedTerm) -> float:
    """What the scores of the weights leave out: the totals that their counts are divided by."""
    prior, counts = weights.state.prior.sum(0), weights.state.stats.sum(0)
    return (special.gammaln(prior) - special.gammaln(prior + counts)).sum()


def _read_sites(graph: ModelGraph, discrete: Sequence[Variable], support: Support | None) -> Sites:
    for rv in filter(is_pairing, discrete):
        raise ValueError(
            f"'{rv.name}' is a {rv.owner.op.name}, and the moves of sample_smc would not keep its "
            "entries distinct. Give it to LocallyBalancedStep."
        )
    if not (codings := [x for x in read_codings(graph, discrete, support) if x.size]):
        raise ValueError("The model has no free discrete variable. Use pm.sample_smc.")
    return Sites(graph, as_one_group(codings))
