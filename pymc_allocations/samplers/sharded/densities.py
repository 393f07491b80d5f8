"""The densities and gradients that parameters need if they are not integrated out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_allocations.families.normal import COUNT, MEAN, SQUARES, WEIGHT, NormalMean
from pymc_allocations.samplers.sharded.portable import Portable
from pymc_allocations.samplers.sharded.row_graph import RowGraph
from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.slots import Slots

# The log likelihood by slot, and its gradient by variable.
Likelihood = tuple[np.ndarray, list[np.ndarray]]


def _with_gradient(outputs: list[Variable], tensors: Sequence[Variable]) -> list[Variable]:
    outputs = pm.pytensorf.rewrite_pregrad(clone_replace(outputs))
    total = pt.add(0.0, *(x.sum() for x in outputs))
    return [*outputs, *pytensor.grad(total, list(tensors), disconnected_inputs="ignore")]


def _from_statistics(family: NormalMean, stats: Variable) -> Variable:
    """The log likelihood by slot, less a constant."""
    [means], [sigma], reading = family.use.parameters, family.use.given, family.reading
    mu = reading.at_cells(means, reading.sites.values[means], family.use.cells)
    count, weight, mean, squares = (stats[..., x].T for x in (COUNT, WEIGHT, MEAN, SQUARES))
    misfit = (squares + weight * (mean - mu) ** 2) / sigma**2
    return pt.switch(sigma > 0, -count * pt.log(sigma) - 0.5 * misfit, -np.inf).sum(0)


def _seeded(function: Any, generators: list[Variable], seed: int, *values: np.ndarray) -> Any:
    pm.pytensorf.reseed_rngs(generators, seed)
    return function(*values)


class Shared:
    """The variables that belong to no component, laid out like one slot of `Slots`."""

    def __init__(self, tensors: Sequence[Variable], point: Point, transformed: list[bool]) -> None:
        self.names = [x.name for x in tensors]
        sizes = [point[name].size for name in self.names]
        self.width, self._ends = sum(sizes), np.cumsum(sizes)[:-1]
        self.spans = [slice(j, j + 1) for j in range(self.width)]
        self.is_transformed = np.repeat(np.array(transformed, bool), sizes)

    def pack(self, point: Point) -> np.ndarray:
        return np.concatenate([np.ravel(point[name]) for name in self.names], dtype=float)[None]

    def unpack(self, rows: np.ndarray, point: dict[str, np.ndarray]) -> None:
        for name, values in zip(self.names, np.split(rows[0], self._ends), strict=True):
            point[name] = values.reshape(point[name].shape).astype(point[name].dtype)


class Densities(Slots):
    """`Slots` that can be pickled, for any rows, with gradients for the `shared` variables too.

    If `summarised` families make up the whole likelihood, their statistics can replace the rows.

    Attributes
    ----------
    names
        The entries of a point that gradients are for, in their order.
    are_held
        Whether the slots have parameters that are not integrated out.
    rows
        The data on which `evaluate` works.
    """

    def __init__(
        self,
        slots: Slots,
        graph: RowGraph,
        summarised: Sequence[NormalMean],
        shared: Sequence[Variable],
        are_held: bool,
        point: Point,
        compile_kwargs: Mapping[str, Any],
    ) -> None:
        self._layout, self.spans, self.width = slots._layout, slots.spans, slots.width
        self.count, self.is_transformed = slots.count, slots.is_transformed
        self.cost, self.calls, self.are_held = slots.cost, 0, are_held
        self.rows: Sequence[np.ndarray] = ()
        sites, model = slots._sites, slots._sites.graph.model
        tensors = [sites.graph.inputs[rv] for rv in shared]
        self.shared = Shared(tensors, point, [bool(model.rvs_to_transforms[rv]) for rv in shared])
        rest = [
            density.sum()
            for rv, density in sites.densities.items()
            if rv not in slots.axes
            and not sites.touches(density)
            and set(tensors) & sites.facts.inputs(density)
        ]
        tensors = [*(sites.graph.inputs[rv] for rv in slots.axes), *tensors]
        self.names = [x.name for x in tensors]

        def compiled(outputs: list[Variable], leading: list[Variable]) -> Portable:
            with_gradient = _with_gradient(outputs, tensors)
            return Portable.of(sites.graph.function(with_gradient, compile_kwargs, leading))

        self._by_row = compiled([graph.by_row(slots._rows)], [graph.labels, *graph.inputs])
        self._by_slot = None
        if summarised:
            stats = [pt.tensor3(dtype="float64") for _ in summarised]
            self._by_slot = compiled(
                [pt.add(0.0, *map(_from_statistics, summarised, stats))], stats
            )
        mask = pt.vector(dtype="bool")
        self._prior = compiled([pt.switch(mask, slots.log_priors, 0.0), pt.add(0.0, *rest)], [mask])
        if are_held:
            function, inputs, generators = slots.prior_sampler
            self.prior_sampler = Portable.of(partial(_seeded, function, generators)), inputs, []
        self.compiled: Callable[..., list[np.ndarray]] = self._by_row

    def likelihood(
        self, point: Point, labels: np.ndarray, rows: Sequence[np.ndarray]
    ) -> Likelihood:
        by_row, *gradient = self._by_row(point, labels, *rows)
        return np.bincount(labels, by_row, self.count), gradient

    @property
    def needs_rows(self) -> bool:
        return self._by_slot is None

    def from_statistics(self, point: Point, stats: Sequence[np.ndarray]) -> Likelihood:
        """The `likelihood`, unless it `needs_rows`."""
        assert self._by_slot
        by_slot, *gradient = self._by_slot(point, *stats)
        return by_slot, gradient

    def posterior(
        self, point: Point, likelihood: Likelihood, mask: np.ndarray
    ) -> tuple[np.ndarray, float, Point]:
        """The log density of the slots that `mask` marks, that of the rest, and the gradient."""
        by_slot, rest, *gradient = self._prior(point, mask)
        total = dict(zip(self.names, map(np.add, gradient, likelihood[1]), strict=True))
        return by_slot + likelihood[0], float(rest), total

    def evaluate(self, point: Point, rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        self.unpack(rows, point := dict(point))
        by_row, *gradient = self._by_row(point, labels, *self.rows)
        by_slot, _, total = self.posterior(point, (np.zeros(1), gradient), np.ones(len(rows), bool))
        return [by_row, by_slot, self.pack(total)]

    def redraw(
        self, point: dict[str, np.ndarray], is_kept: np.ndarray, rng: np.random.Generator
    ) -> None:
        function, inputs, _ = self.prior_sampler
        draws = function(int(rng.integers(2**62)), *(point[x.name] for x in inputs))
        drawn = self.pack(dict(zip(self.names, draws, strict=False)))
        self.unpack(np.where(is_kept[:, None] | np.isnan(drawn), self.pack(point), drawn), point)
