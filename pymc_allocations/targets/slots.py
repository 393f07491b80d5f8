"""The parameters of interchangeable components, as one row of numbers for each slot."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs

from pymc_allocations.kernels.numerics import LOG_LIMIT
from pymc_allocations.structure.components import are_interchangeable, find_components
from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.ops import bare
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand, split_densities
from pymc_allocations.structure.traversal import substitute

_MAX_HYPERPARAMETERS = 12  # Beyond it, NUTS is quicker than one slice for each.


class Slots:
    """Variables that hold an independent draw from one prior for each label.

    Attributes
    ----------
    axes
        Each variable's axis of slots, parents first.
    spans
        The columns that each variable's transformed values have in a row.
    cost, calls
        Rough nanoseconds for `evaluate`, and how often it has been called.
    is_seeded
        Whether `redraw` has taken a seed from the current chain.
    """

    def __init__(
        self,
        sites: Sites,
        axes: Mapping[Variable, int],
        rows: Sequence[Summand],
        absorbed: Collection[Variable],
        compile_kwargs: Mapping[str, Any],
    ) -> None:
        self._sites, self._rows, self._compile_kwargs = sites, rows, compile_kwargs
        self._absorbed, inputs = absorbed, sites.graph.inputs
        self.axes = {rv: axes[rv] for rv in inputs if rv in axes}
        self._layout, self.spans, self.width = [], [], 0
        for rv, axis in self.axes.items():
            shape = list(sites.facts.dimensions(inputs[rv]))
            shape.insert(0, shape.pop(axis))
            self.spans.append(slice(self.width, self.width + int(np.prod(shape[1:]))))
            self._layout.append((inputs[rv], axis, shape, self.spans[-1]))
            self.width = self.spans[-1].stop
        elements = sum(sites.facts.size(x.tensor) or 0 for x in rows)
        self.cost = 40_000 + 10 * (elements + sites.label_count * self.width)
        self.count, self.calls, self.is_seeded = sites.label_count, 0, False
        self.is_transformed = np.zeros(self.width, bool)
        for rv, span in zip(self.axes, self.spans, strict=True):
            self.is_transformed[span] = sites.graph.model.rvs_to_transforms[rv] is not None

    def pack(self, point: Point) -> np.ndarray:
        rows = np.empty((self.count, self.width))
        for tensor, axis, _, span in self._layout:
            rows[:, span] = np.moveaxis(point[tensor.name], axis, 0).reshape(len(rows), -1)
        return rows

    def unpack(self, rows: np.ndarray, point: dict[str, np.ndarray]) -> None:
        for tensor, axis, shape, span in self._layout:
            value = np.moveaxis(rows[:, span].reshape(shape), 0, axis)
            point[tensor.name] = np.array(value, tensor.dtype, order="C")

    def permute(self, point: dict[str, np.ndarray], slot_of: np.ndarray) -> None:
        for tensor, axis, _, _ in self._layout:
            point[tensor.name] = point[tensor.name].take(slot_of, axis)

    def hyperparameters(self, free: Collection[Variable]) -> list[Variable]:
        """Those of the `free` variables that reach the data through the slots' priors alone."""
        sites, facts = self._sites, self._sites.facts
        in_priors = facts.inputs(self.log_priors)
        direct = [y for x, y in sites.densities.items() if sites.touches(y) or x in self._absorbed]
        found = {rv: sites.graph.inputs[rv] for rv in free if rv not in self.axes}
        found = {rv: x for rv, x in found.items() if x in in_priors}
        found = {rv: x for rv, x in found.items() if not any(x in facts.inputs(y) for y in direct)}
        few = sum(facts.size(x) or 0 for x in found.values()) <= _MAX_HYPERPARAMETERS
        return list(found) if few else []

    @cached_property
    def log_priors(self) -> Variable:
        """By slot, with the transforms' Jacobians."""
        count = self._sites.label_count
        parts = [pt.moveaxis(self._sites.densities[rv], axis, 0) for rv, axis in self.axes.items()]
        return pt.add(pt.zeros(count), *(x.reshape((count, -1)).sum(1) for x in parts))

    def _log_likelihoods(self) -> Variable:
        sites, total = self._sites, pt.zeros(self._sites.count)
        for summand in self._rows:
            shape = sites.facts.dimensions(summand.tensor)
            owners = np.broadcast_to(summand.dependence.owners(), shape).ravel()
            if np.array_equal(owners, np.arange(sites.count).repeat(len(owners) // sites.count)):
                total += summand.tensor.reshape((sites.count, -1)).sum(1)
            else:
                [kept] = np.nonzero(owners >= 0)
                total = total[owners[kept]].inc(summand.tensor.ravel()[kept])
        return total

    @cached_property
    def compiled(self) -> Callable[..., list[np.ndarray]]:
        rows = pt.tensor("rows", dtype="float64", shape=(self._sites.label_count, self.width))
        values = {
            tensor: pt.moveaxis(rows[:, span].reshape(shape), 0, axis).astype(tensor.dtype)
            for tensor, axis, shape, span in self._layout
        }
        outputs = substitute([self._log_likelihoods(), self.log_priors], values)
        outputs = pm.pytensorf.rewrite_pregrad(clone_replace(outputs))
        outputs = [*outputs, pytensor.grad(outputs[0].sum() + outputs[1].sum(), rows)]
        return self._sites.graph.function(outputs, self._compile_kwargs, [rows, self._sites.labels])

    def evaluate(self, point: Point, rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """The log likelihood by site, the log prior by slot, and the gradient of their sum."""
        self.calls += 1
        return self.compiled(point, rows, labels)

    def density_of(self, rvs: Collection[Variable]) -> Callable[[Point, np.ndarray], float]:
        """Of hyperparameters given the slots that a mask marks, with the others integrated out."""
        sites, mask = self._sites, pt.vector(dtype="bool")
        inputs = {sites.graph.inputs[rv] for rv in rvs}
        others = [y for x, y in sites.densities.items() if x not in self.axes]
        total = pt.switch(mask, self.log_priors, 0.0).sum()
        total += pt.add(0.0, *(x.sum() for x in others if inputs & sites.facts.inputs(x)))
        evaluate = sites.graph.function([total], self._compile_kwargs, [mask])
        return lambda point, is_occupied: float(evaluate(point, is_occupied)[0])

    @cached_property
    def prior_sampler(self) -> tuple[Any, list[Variable], list[Variable]]:
        """A function that draws all slots, its inputs, and its generators."""
        draws, known = self.prior_draws(), set(self._sites.graph.inputs.values())
        inputs = [x for x in graph_inputs(draws) if x in known]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numba will use object mode")
            function = pm.pytensorf.compile(inputs, draws, random_seed=0, **self._compile_kwargs)
        function.trust_input = True
        return function, inputs, pm.pytensorf.find_rng_nodes(draws)

    def redraw(
        self, point: dict[str, np.ndarray], is_kept: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Draw the slots that are not kept from their prior."""
        function, inputs, generators = self.prior_sampler
        if not self.is_seeded:
            pm.pytensorf.reseed_rngs(generators, int(rng.integers(2**62)))
            self.is_seeded = True
        draws = function(*(point[x.name] for x in inputs))
        for (tensor, axis, _, _), draw in zip(self._layout, draws, strict=True):
            # Under a tiny shape, all parts of a draw can underflow.
            mask = is_kept.reshape((-1,) + (1,) * (draw.ndim - axis - 1)) | np.isnan(draw)
            point[tensor.name] = np.where(mask, point[tensor.name], draw)

    def prior_draws(self) -> list[Variable]:
        """Transformed draws of all slots given the hyperparameters, with new generators."""
        sites, drawn = self._sites, dict[Variable, Variable]()
        for rv in self.axes:
            [draw] = substitute([sites.draws[rv]], drawn)
            tensor, transform = sites.graph.inputs[rv], sites.graph.model.rvs_to_transforms[rv]
            if transform is not None:
                inputs = bare(draw).owner.inputs
                if type(transform).__name__ == "SimplexTransform":  # One zero would spoil all.
                    draw = pt.maximum(draw.astype("float64"), np.exp(-LOG_LIMIT))
                draw = transform.forward(draw, *inputs).clip(-LOG_LIMIT, LOG_LIMIT)
            drawn[tensor] = draw.astype(tensor.dtype)
        return pm.pytensorf.replace_rng_nodes(clone_replace(list(drawn.values())))


def _has_default_transform(model: pm.Model, rv: Variable) -> bool:
    """Any other transform changes the prior, or ties the slots together."""
    found, default = model.rvs_to_transforms[rv], _default_transform(rv.owner.op, rv)
    codes = [getattr(getattr(x, "args_fn", None), "__code__", None) for x in (found, default)]
    return type(found).__name__ == type(default).__name__ and codes[0] is codes[1]


def find_slots(
    sites: Sites,
    absorbed: Collection[Variable],
    available: Collection[Variable],
    point: Point,
    compile_kwargs: Mapping[str, Any],
) -> Slots | None:
    """The slots, if they are provably interchangeable but for the `absorbed` densities."""
    components, model = find_components(sites, without=absorbed), sites.graph.model
    if not are_interchangeable(sites, components, absorbed):
        return None
    if not all(rv in available and _has_default_transform(model, rv) for rv in components.axes):
        return None
    densities = [item for item in sites.densities.items() if item[0] not in absorbed]
    rows = split_densities(sites, Dependences(sites), densities)
    if any(summand.dependence.widest > 1 for summand in rows):
        return None
    slots = Slots(sites, components.axes, rows, absorbed, compile_kwargs)
    try:
        values = sites.graph.interpreter_inputs(point)
        for draw in slots.prior_draws():
            shared = [x for x in graph_inputs([draw]) if hasattr(x, "get_value")]
            sites.facts.evaluate(draw, values | {x: x.get_value() for x in shared})
    except (NotImplementedError, RuntimeError):  # Such as pm.Flat, which cannot be drawn from.
        return None
    return slots
