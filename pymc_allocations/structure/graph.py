"""A PyMC model as plain tensor graphs over its value variables, with today's data built in."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.vartypes import discrete_types
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All
from pytensor.tensor.random.op import RandomVariable

from pymc_allocations.structure.bounds import ANYTHING, Bounds, Interval
from pymc_allocations.structure.facts import Facts
from pymc_allocations.structure.ops import REARRANGING, bare, op_of, scalar_op
from pymc_allocations.structure.support import support_bounds
from pymc_allocations.structure.traversal import substitute

Point = Mapping[str, np.ndarray]


def conjuncts(condition: Variable) -> Iterator[Variable]:
    """Tensors whose elements are all true exactly when those of `condition` are."""
    condition = bare(condition)
    op = op_of(condition)
    is_and = isinstance(scalar_op(condition), scalar.AND) and condition.dtype == "bool"
    if isinstance(op, MakeVector) or is_and:
        for part in condition.owner.inputs:
            yield from conjuncts(part)
    elif isinstance(op, (All, *REARRANGING)):
        yield from conjuncts(condition.owner.inputs[0])
    else:
        yield condition


def _untransposed(draw: Variable) -> Variable:
    """Move a transposition of a scalar distribution, as `pymc.dims` makes, onto its parameters."""
    outer = op_of(bare(draw))
    if isinstance(outer, DimShuffle) and outer.is_transpose:
        node = bare(bare(draw).owner.inputs[0]).owner
        if node and isinstance(node.op, RandomVariable) and not any(node.op.ndims_params):
            parameters = [x.dimshuffle(outer.new_order) for x in node.op.dist_params(node)]
            return node.op.make_node(node.inputs[0], None, *parameters).outputs[-1]
    return draw


def _other_share(variable: Variable) -> Variable | None:
    """`1 - a / (b + a)` as `b / (b + a)`, whose sign bounds can tell.

    PyMC 5 recovers the mean of a negative binomial so, and checks its sign inside a switch.
    """
    if scalar_op(variable) != scalar.sub:
        return None
    one, share = variable.owner.inputs
    one = _unpadded(one)
    if not (isinstance(one, Constant) and one.ndim == 0 and one.data == 1):
        return None
    if scalar_op(share) != scalar.true_div:
        return None
    part, total = share.owner.inputs
    if scalar_op(total) != scalar.add or len(total.owner.inputs) != 2:
        return None
    rest, last = total.owner.inputs
    is_share = _unpadded(last) is _unpadded(part) and total.dtype.startswith("float")
    return (rest / total).astype(variable.dtype) if is_share else None


def _unpadded(variable: Variable) -> Variable:
    """Without the leading axes that broadcasting adds."""
    while isinstance(op := op_of(variable), DimShuffle) and op.is_left_expand_dims:
        variable = variable.owner.inputs[0]
    return variable


def _has_dims(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")


def _typed_like(original: Variable, tensor: Variable) -> Variable:
    if not _has_dims(original):
        return tensor
    from pytensor.xtensor import as_xtensor  # Loaded already, by whoever built such a model.

    return as_xtensor(tensor, dims=original.type.dims)


class ModelGraph:
    """The graphs of a model, keyed by the model's own variables.

    Attributes
    ----------
    inputs
        The tensor that stands for each free variable's entry in a point.
    densities
        The log density of each random variable and Potential, element by element.
    draws
        Each random variable as its distribution's Op, applied to values.
    values
        The data of each observed variable, and each free one with its transform undone.
    """

    def __init__(self, model: pm.Model, point: Point) -> None:
        self.model = model
        self.facts = Facts()
        self.bounds = Bounds(self.facts, self._bounds_of_input)
        self.inputs: dict[Variable, Variable] = {}
        for rv in model.free_RVs:
            value = model.rvs_to_values[rv]
            self.inputs[rv] = pt.TensorType(value.dtype, value.type.shape)(value.name)
            self.facts.declare(self.inputs[rv], np.shape(point[value.name]))
        self._data: dict[SharedVariable, np.ndarray] = {}

        rvs = list(dict.fromkeys(model.basic_RVs))  # PyMC 5 can list an observed variable twice.
        scored = rvs + model.potentials
        draws = [rv.owner.clone().outputs[rv.index] for rv in rvs]
        graphs = self._lower(
            model.replace_rvs_by_values(draws + rvs) + model.logp(scored, sum=False)
        )
        self.draws = dict(zip(rvs, map(_untransposed, graphs), strict=False))
        self.values = dict(zip(rvs, graphs[len(rvs) :], strict=False))
        densities = substitute(graphs[2 * len(rvs) :], {}, self._simplified)
        self.densities = dict(zip(scored, densities, strict=True))

    def is_current(self, point: Point) -> bool:
        """Whether the data and the shapes are still those that were built in."""
        return all(
            np.array_equal(shared.get_value(borrow=True), value, equal_nan=True)
            for shared, value in self._data.items()
        ) and all(np.shape(point[x.name]) == self.facts.shape(x) for x in self.inputs.values())

    def function(
        self,
        outputs: Sequence[Variable],
        compile_kwargs: Mapping[str, Any],
        leading: Sequence[Variable] = (),
    ) -> Callable[..., list[np.ndarray]]:
        """Compile `outputs` as a function of a point, then of values for `leading`."""
        leaves = [x for x in graph_inputs(outputs) if not isinstance(x, Constant)]
        inputs = [x for x in leaves if x in self._input_set]
        # Any other input is read only for its shape.
        hollow = [x for x in leaves if x not in (*inputs, *leading) and self.facts.shape(x)]
        outputs = substitute(outputs, {x: pt.zeros(self.facts.shape(x), x.dtype) for x in hollow})
        compiled = pytensor.function(
            [*leading, *inputs], outputs, on_unused_input="ignore", **compile_kwargs
        )
        compiled.trust_input = True
        names = [x.name for x in inputs]
        return lambda point, *values: compiled(*values, *(point[name] for name in names))

    def interpreter_inputs(self, point: Point) -> dict[Variable, Any]:
        """A point as `Facts.evaluate` takes it."""
        return {x: np.asarray(point[x.name]) for x in self.inputs.values()}

    @property
    def _input_set(self) -> set[Variable]:
        return set(self.inputs.values())

    def _lower(self, graphs: list[Variable]) -> list[Variable]:
        tensors = {self.model.rvs_to_values[rv]: x for rv, x in self.inputs.items()}
        leaves = list(graph_inputs(graphs))
        for leaf in leaves:
            if isinstance(leaf, SharedVariable) and isinstance(leaf.get_value(True), np.ndarray):
                self._data[leaf] = leaf.get_value()
                tensors[leaf] = pt.constant(self._data[leaf], name=leaf.name, dtype=leaf.dtype)
            elif isinstance(leaf, Constant) and _has_dims(leaf):
                tensors[leaf] = pt.constant(leaf.data, dtype=leaf.dtype)
        graphs = substitute(graphs, {old: _typed_like(old, new) for old, new in tensors.items()})
        if not any(map(_has_dims, [*leaves, *graphs])):
            return graphs
        plain = [graph.values if _has_dims(graph) else graph for graph in graphs]
        return list(rewrite_graph(plain, include=("lower_xtensor",), clone=False))

    def _simplified(self, variable: Variable) -> Variable | None:
        # Booleans add as "or", but PyTensor's numba backend can count them instead.
        if scalar_op(variable) == scalar.add and variable.dtype == "bool":
            return functools.reduce(pt.or_, variable.owner.inputs)
        # Bounds can decide a maximum, such as the length of a `bincount`.
        if scalar_op(variable) == scalar.maximum and variable.ndim == 0:
            low, high = self.bounds(variable)
            return pt.constant(low, dtype=variable.dtype) if low == high else None
        if (share := _other_share(variable)) is not None:
            return share
        return self._check_to_switch(variable)

    def _check_to_switch(self, variable: Variable) -> Variable | None:
        """Give invalid parameters probability zero, as PyMC does when it compiles."""
        if not isinstance(op_of(variable), CheckParameterValue):
            return None
        density, *checks = variable.owner.inputs
        conditions = [condition for check in checks for condition in conjuncts(check)]
        in_doubt = [pt.all(x) for x in conditions if not self.bounds.positive(x)]
        if not (in_doubt and self.model.check_bounds):
            return density
        return pt.switch(pt.all(in_doubt), density, -np.inf).astype(density.dtype)

    def _bounds_of_input(self, variable: Variable) -> Interval:
        for rv, x in self.inputs.items():
            if x is variable and x.dtype in discrete_types:
                return support_bounds(self.draws[rv], self.facts, self.bounds) or ANYTHING
        return ANYTHING
