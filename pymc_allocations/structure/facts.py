"""What is known of a tensor before sampling: its shape, what it varies with, a fixed value."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import Shape, Shape_i

from pymc_allocations import compat
from pymc_allocations.structure.ops import is_macro, op_of, perform, scalar_op
from pymc_allocations.structure.traversal import fold, parents

Dimensions = tuple[int, ...]


class _Known(NamedTuple):
    inputs: frozenset[Variable]
    shape: Dimensions | None


class Facts:
    """Facts about any graph over inputs of known shape, worked out on demand."""

    def __init__(self) -> None:
        self._known: dict[Variable, _Known] = {}
        self._values: dict[Variable, Any] = {}
        self._expanded: dict[Apply, list[Variable]] = {}

    def declare(self, variable: Variable, shape: Dimensions) -> None:
        self._known[variable] = _Known(frozenset([variable]), shape)

    def inputs(self, variable: Variable) -> frozenset[Variable]:
        """The inputs whose values, not just shapes, can change `variable`."""
        return fold(variable, self._known, self._learn).inputs

    def fixed(self, variable: Variable) -> bool:
        return not self.inputs(variable)

    def shape(self, variable: Variable) -> Dimensions | None:
        """The shape, or None if it may change with the inputs' values."""
        return fold(variable, self._known, self._learn).shape

    def dimensions(self, variable: Variable) -> Dimensions:
        """The shape, where the caller has established that there is one."""
        shape = self.shape(variable)
        assert shape is not None
        return shape

    def size(self, variable: Variable) -> int | None:
        shape = self.shape(variable)
        return None if shape is None else math.prod(shape)

    def value(self, variable: Variable) -> Any:
        """The value of a fixed variable."""
        return self.evaluate(variable, self._values)

    def evaluate(self, variable: Variable, values: dict[Variable, Any]) -> Any:
        """Interpret a graph. `values` holds the inputs, and gains the intermediate results."""

        def compute(current: Variable) -> Any:
            if isinstance(current, Constant):
                return current.data
            node, operands = current.owner, [values[x] for x in self.operands(current)]
            if is_macro(node.op):
                return operands[0]
            if len(operands) < len(node.inputs):
                hollow = np.zeros((), node.inputs[0].dtype)
                operands.insert(0, np.broadcast_to(hollow, self.dimensions(node.inputs[0])))
            return perform(node, operands)[current.index]

        return fold(variable, values, compute, self.operands)

    def operands(self, variable: Variable) -> Sequence[Variable]:
        """The variables whose values it takes to compute `variable`."""
        op, operands = op_of(variable), parents(variable)
        if is_macro(op):
            return [self.expand(variable)]
        reads_shape = isinstance(op, Shape | Shape_i) or scalar_op(variable) == scalar.second
        return operands[1:] if reads_shape and self.shape(operands[0]) is not None else operands

    def expand(self, variable: Variable) -> Variable:
        """The graph that a macro Op stands for."""
        node = variable.owner
        if node not in self._expanded:
            self._expanded[node] = compat.inline(node)
        return self._expanded[node][variable.index]

    def _learn(self, variable: Variable) -> _Known:
        if variable.owner is None and not isinstance(variable, Constant):
            return _Known(frozenset([variable]), None)
        inputs = frozenset().union(*map(self.inputs, self.operands(variable)))
        # An Op may state its shape in terms of its own output.
        self._known[variable] = _Known(inputs, None)
        return _Known(inputs, self._find_shape(variable, fixed=not inputs))

    def _find_shape(self, variable: Variable, fixed: bool) -> Dimensions | None:
        static = getattr(variable.type, "shape", ())
        if None not in static:
            return tuple(static)
        node = variable.owner
        if is_macro(op_of(variable)):
            return self.shape(self.expand(variable))
        shapes: list[Any] = [self.shape(parent) for parent in parents(variable)]
        if node and None not in shapes:
            if isinstance(node.op, Elemwise):
                return np.broadcast_shapes(*shapes)
            symbolic = [tuple(pt.constant(n, dtype="int64") for n in shape) for shape in shapes]
            try:
                lengths = list(
                    map(pt.as_tensor, compat.infer_shape(node, symbolic)[variable.index])
                )
            except (AttributeError, NotImplementedError, ShapeError, TypeError):
                pass  # The Op does not say, or needs a FunctionGraph to say.
            else:
                if all(map(self.fixed, lengths)):
                    return tuple(int(self.value(length)) for length in lengths)
        return np.shape(self.value(variable)) if fixed else None
