"""Read a model once, into a `Program` and its `Rows`, or say why it cannot be cut into shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pymc as pm
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable

from pymc_allocations.families.normal import NormalMean
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.samplers.sharded.densities import Densities
from pymc_allocations.samplers.sharded.portable import Portable, PortableTerm
from pymc_allocations.samplers.sharded.program import Program, Rows
from pymc_allocations.samplers.sharded.row_graph import RowGraph
from pymc_allocations.steps.diagnosis import check_model
from pymc_allocations.structure.graph import ModelGraph, Point
from pymc_allocations.structure.sites import Sites, read_codings
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.clusters import read_label_prior
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.count import take_count
from pymc_allocations.targets.interface import MAX_TILED_LABELS, Term
from pymc_allocations.targets.partition import OFFSET
from pymc_allocations.targets.slots import find_slots


class _Untabled(Term):
    """The summands of a `RowsTerm`, whose table only the workers will fill."""

    def __init__(self, sites: Sites, summands: Sequence[Summand], _: Any) -> None:
        self.summands, self.origins = summands, [x.origin for x in summands]
        self.kernels, self.cost = {}, 0.0

    def refresh(self, point: Point) -> None:
        """It has no state."""


class Mixture(Conditional):
    """The terms of one vector of labels, and who updates each of the other variables.

    Attributes
    ----------
    start
        The model's initial point, without the labels.
    hyperparameters
        Those that reach the data through the slots' priors alone.
    """

    rows_term = _Untabled

    def __init__(
        self, model: pm.Model, rv: Variable, point: Point, compile_kwargs: Mapping[str, Any]
    ) -> None:
        self.name, self.start = rv.name, {x: y for x, y in point.items() if x != rv.name}
        if rv.ndim != 1 or point[rv.name].size < 2:
            self._refuse("it must be a vector, with one label for each of at least two rows")
        graph = ModelGraph(model, point)
        sites = Sites(graph, read_codings(graph, [rv], None))
        if sites.label_count > MAX_TILED_LABELS:
            self._refuse(f"it has more than {MAX_TILED_LABELS:,} components")
        check_model(sites, point)
        available = [x for x in model.free_RVs if x.dtype not in discrete_types]
        if (prior := read_label_prior(sites, available, True)) is None:
            self._refuse(
                "it must be DirichletCategorical, ChineseRestaurant, or Categorical under "
                "symmetric Dirichlet or stick-breaking weights that nothing else uses"
            )
        if (slots := find_slots(sites, prior.absorbed, available, point, compile_kwargs)) is None:
            self._refuse(
                "shards number their clusters independently, so all components must have the same "
                "proper prior, with no ordering or other tie between them, and a row's density may "
                "use its label only to pick one component"
            )
        self.prior, self.slots = prior, slots
        prior.build(True, compile_kwargs)
        available = [x for x in available if x not in prior.written]
        super().__init__(sites, point, available, compile_kwargs, True, first=[prior])
        self.concentrations = [x for x in self.concentrations if x not in slots.axes]
        taken = {rv, *prior.written, *slots.axes, *self.collapsed, *self.concentrations}
        self.hyperparameters = slots.hyperparameters([x for x in available if x not in taken])
        shared = [x for x in model.free_RVs if x not in {*taken, *self.hyperparameters}]
        self._check_the_rest(shared)
        self._divide(point, shared)

    @cached_property
    def density_of_hyperparameters(self) -> Callable[[Point, np.ndarray], float]:
        """Given the slots that a mask marks."""
        return self.slots.density_of(self.hyperparameters)

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"sample_sharded cannot sample '{self.name}': {cause}. pm.sample with "
            "AllocationSamplerStep has no such limit."
        )

    def _check_the_rest(self, shared: Sequence[Variable]) -> None:
        sites, inputs = self.sites, self.sites.graph.inputs
        in_prior, in_rows = set[Variable](), set[Variable]()
        for origin, density in sites.densities.items():
            if origin in self.prior.absorbed:
                in_prior |= sites.facts.inputs(density)
            elif sites.touches(density):
                in_rows |= sites.facts.inputs(density)
        for rv in shared:
            if rv.dtype in discrete_types:
                self._refuse(f"'{rv.name}' is discrete too")
            if sites.touches(sites.densities[rv]):
                self._refuse(f"'{rv.name}' depends on it and is not observed")
            if inputs[rv] in in_prior:
                self._refuse(f"'{rv.name}' enters its prior, and cannot be sampled there")
        for rv in (x for x in self.concentrations if inputs[x] in in_rows):
            self._refuse(f"'{rv.name}' is both a concentration and in the likelihood")
        for term in self.terms[1 + len(self.families) :]:
            if not isinstance(term, _Untabled):
                self._refuse(f"'{term.origins[0].name}' ties its rows together")

    def _divide(self, point: Point, shared: Sequence[Variable]) -> None:
        """Set `program` and `rows`."""
        sites, options = self.sites, self.compile_kwargs
        graph, densities, table = RowGraph(sites, point), None, None
        summands = [x for term in self.terms if isinstance(term, _Untabled) for x in term.summands]
        by_row = graph.by_row(summands)
        are_held = any(rv not in self.collapsed for rv in self.slots.axes)
        if are_held or shared:
            normals = [x.family for x in self.families if isinstance(x.family, NormalMean)]
            normals = normals if len(normals) == len(self.terms) - 1 else []
            densities = Densities(self.slots, graph, normals, shared, are_held, point, options)
        if summands:
            table = sites.graph.function([by_row], options, [graph.labels, *graph.inputs])
        features = [x.state.data[*x.state.varying.T] for x in self.families]
        self.rows = Rows(sites.count, features, graph.data)
        self.program = Program(
            sites.label_count,
            self._widest_partition(point),
            [PortableTerm(term) for term in self.families],
            table and Portable.of(table),
            densities,
            graph.are_outcomes,
        )
        if self.concentrations:
            assert self.density_of_concentrations is not None  # It needs the terms as they are.
        self.terms, self.families = [self.prior], []  # That frees their copy of the rows.

    def _widest_partition(self, point: Point) -> dict[str, Any]:
        """The prior that SIGN uses. It has the largest K, and a Dirichlet process for sticks."""
        prior, state = self.prior, self.prior.state
        prior.refresh(point)
        if prior.takes_count:
            take_count(state, int(np.flatnonzero(state.by_count[:, 1] > IMPOSSIBLE)[-1]) + 1)
        prior.open_all()
        found = {x.name: getattr(state, x.name) for x in fields(state)}  # type: ignore[arg-type]
        found = {x: y.copy() if isinstance(y, np.ndarray) else y for x, y in found.items()}
        if prior.has_sticks:
            found["numbers"][OFFSET] = 0.0
            found["opening"][:-1] = state.sticks[0, 1] / state.sticks[0, 0]
        return found | {"sticks": np.zeros((0, 3)), "by_count": np.zeros((0, 2))}
