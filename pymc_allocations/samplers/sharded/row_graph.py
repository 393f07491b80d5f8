"""Rebuild the likelihood so that it takes any of the rows, with their data as inputs."""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import Alloc
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.indexing import compact
from pymc_allocations.structure.ops import is_macro, op_of
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand
from pymc_allocations.structure.traversal import fold, parents

_CHECKED_ROWS = 500


class RowGraph:
    """Any fixed tensor with an axis as long as the labels is taken to be data, which is checked.

    Attributes
    ----------
    labels, inputs
        The labels of some rows, and their data, each with the rows first.
    data
        The values of `inputs` for all rows.
    are_outcomes
        Whether each of them comes from an observed variable, as against a covariate.
    """

    def __init__(self, sites: Sites, point: Point) -> None:
        self._sites, self._point = sites, point
        self.labels = pt.vector("labels", dtype="int64")
        self.inputs: list[Variable] = []
        self.data: list[np.ndarray] = []
        self.are_outcomes: list[bool] = []
        observed = graph_inputs([sites.values[rv] for rv in sites.graph.model.observed_RVs])
        self._observed = {x for x in observed if sites.count in (sites.facts.shape(x) or ())}
        self._rebuilt = {sites.labels: self.labels}
        self._cut = {sites.labels}  # The tensors that have only some of the rows.

    def by_row(self, summands: Sequence[Summand]) -> Variable:
        """Their total for each row."""
        total = pt.zeros(self.labels.shape, "float64")
        for summand in summands:
            try:
                total += self._checked(self._summed(summand))
            except (AssertionError, IndexError, TypeError, ValueError) as error:
                raise ValueError(
                    f"The density of '{summand.origin.name}' cannot be cut into shards. It needs "
                    f"one axis that runs over the rows of {self._sites.names}, and on each row it "
                    "may use only that row's label and data, and parameters that no row owns."
                ) from error
        return total

    def _summed(self, summand: Summand) -> Variable:
        owners, count = compact(summand.dependence.owners()), self._sites.count
        if not np.array_equal(owners.ravel(), np.arange(count)):
            raise ValueError("its elements do not belong to the rows in order")
        tensor = fold(summand.tensor, self._rebuilt, self._rebuild, self._needs)
        axis = owners.shape.index(count) - owners.ndim
        return pt.moveaxis(tensor, axis, 0).sum(tuple(range(1, tensor.ndim)))

    def _checked(self, by_row: Variable) -> Variable:
        """A row's value must not depend on which other rows are there, nor on their order."""
        sites, rng = self._sites, np.random.default_rng(0)
        rows = rng.choice(sites.count, min(sites.count, _CHECKED_ROWS), replace=False)
        labels = rng.integers(sites.label_count, size=len(rows))
        values = sites.graph.interpreter_inputs(self._point)
        for tensor, value in values.items():
            if value.dtype.kind == "f":
                values[tensor] = (value + rng.normal(0, 0.3, value.shape)).astype(value.dtype)

        def at(chosen: slice) -> np.ndarray:
            data = {x: y[rows[chosen]] for x, y in zip(self.inputs, self.data, strict=True)}
            return sites.facts.evaluate(by_row, values | data | {self.labels: labels[chosen]})

        np.testing.assert_allclose(at(slice(None, 0, -1)), at(slice(None))[:0:-1], rtol=1e-6)
        return by_row

    def _needs(self, variable: Variable) -> Sequence[Variable]:
        facts = self._sites.facts
        if facts.fixed(variable):
            return ()
        return facts.operands(variable) if is_macro(op_of(variable)) else parents(variable)

    def _rebuild(self, variable: Variable) -> Variable:
        if self._sites.facts.fixed(variable):
            return self._fixed(variable)
        op, inputs = op_of(variable), [self._rebuilt[x] for x in self._needs(variable)]
        if not self._cut.isdisjoint(self._needs(variable)):
            self._check_keeps_rows(variable)
            self._cut.add(variable)
        if is_macro(op):
            return inputs[0]
        if all(new is old for new, old in zip(inputs, parents(variable), strict=True)):
            return variable
        if isinstance(op, SpecifyShape):
            return inputs[0]
        if isinstance(op, Reshape):
            return inputs[0].reshape(self._resized(variable))
        if isinstance(op, Alloc):
            return pt.alloc(inputs[0], *self._resized(variable))
        if isinstance(op, AdvancedSubtensor) and parents(variable)[0] in self._cut:
            inputs[1:] = map(self._renumbered, parents(variable)[1:])
        return op.make_node(*inputs).outputs[variable.index]

    def _renumbered(self, index: Variable) -> Variable:
        """An index that counts the rows, as in a Categorical's density, counts those at hand."""
        facts, count = self._sites.facts, self._sites.count
        is_data = index in self._cut and facts.fixed(index)
        if is_data and np.array_equal(np.ravel(facts.value(index)), np.arange(count)):
            return pt.arange(self.labels.shape[0]).reshape(self._resized(index))
        return self._rebuilt[index]

    def _check_keeps_rows(self, variable: Variable) -> None:
        """A few rows need not show a sum or a maximum over all. Checks of parameters may stay."""
        shape, count = self._sites.facts.shape(variable), self._sites.count
        if shape is not None and variable.dtype.startswith("float") and math.prod(shape) % count:
            raise ValueError("it reduces over the rows")

    def _resized(self, variable: Variable) -> list[Variable | int]:
        count, shape = self._sites.count, self._sites.facts.dimensions(variable)
        if count in shape:
            return [self.labels.shape[0] if x == count else x for x in shape]
        return [x if x % count else x // count * self.labels.shape[0] for x in shape]

    def _fixed(self, variable: Variable) -> Variable:
        facts, count = self._sites.facts, self._sites.count
        if not isinstance(variable.type, pt.TensorType):
            is_ready = isinstance(variable, Constant)
            return variable if is_ready else variable.type.make_constant(facts.value(variable))
        value = np.asarray(facts.value(variable), variable.dtype)
        if count not in value.shape:
            return pt.constant(value, dtype=variable.dtype)
        axis = value.shape.index(count)
        if (short := compact(value)).shape[axis] == 1:
            return pt.alloc(pt.constant(short, dtype=variable.dtype), *self._resized(variable))
        self._cut.add(variable)
        self.are_outcomes.append(not self._observed.isdisjoint(graph_inputs([variable])))
        self.data.append(np.moveaxis(value, axis, 0))
        self.inputs.append(pt.tensor(dtype=variable.dtype, shape=(None, *self.data[-1].shape[1:])))
        return pt.moveaxis(self.inputs[-1], 0, axis)
