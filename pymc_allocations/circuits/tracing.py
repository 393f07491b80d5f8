"""Follow a tensor graph Op by Op, with the labels known and the parameters as nodes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogSoftmax, Softmax

from pymc_allocations import compat
from pymc_allocations.circuits import matrices
from pymc_allocations.circuits.circuit import ONE, ZERO, Circuit, Nodes
from pymc_allocations.circuits.functions import FUNCTIONS, LOGICAL, log_sum_exp
from pymc_allocations.kernels import tape
from pymc_allocations.structure import ops
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold


@dataclass(frozen=True)
class _Traced:
    """A tensor that varies with the parameters. Any other is held as its value."""

    nodes: Nodes


class Tracer:
    """Gives the nodes of tensors, under one labelling of the sites after another."""

    def __init__(
        self, sites: Sites, circuit: Circuit, parameters: Mapping[Variable, Nodes]
    ) -> None:
        self._sites, self._facts, self._circuit = sites, sites.facts, circuit
        self._known: dict[Variable, Any] = {x: _Traced(nodes) for x, nodes in parameters.items()}

    def label(self, labels: np.ndarray) -> None:
        self._known = {x: y for x, y in self._known.items() if not self._sites.touches(x)}
        self._known[self._sites.labels] = labels

    def __call__(self, variable: Variable) -> Nodes:
        """Raises `Unreadable` for an Op that has no rule."""
        fold(variable, self._known, self._derive, self._operands)
        return self._nodes(variable)

    def _operands(self, variable: Variable) -> Sequence[Variable]:
        if self._facts.fixed(variable):
            return ()
        if variable.owner is None:
            raise Unreadable(f"it depends on '{variable.name or variable}'")
        return self._facts.operands(variable)

    def _nodes(self, variable: Variable) -> Nodes:
        found = self._known[variable]
        return found.nodes if isinstance(found, _Traced) else self._circuit.constant(found)

    def _value(self, variable: Variable) -> Any:
        if isinstance(self._known[variable], _Traced):
            raise Unreadable("an index or a shape depends on a continuous variable")
        return self._known[variable]

    def _derive(self, variable: Variable) -> Any:
        if self._facts.fixed(variable):
            return self._facts.value(variable)
        operands = {x: self._known[x] for x in self._operands(variable)}
        if not any(isinstance(x, _Traced) for x in operands.values()):
            return self._facts.evaluate(variable, operands)
        if (nodes := self._by_rule(variable)) is None:
            raise Unreadable(f"it uses {ops.scalar_op(variable) or variable.owner.op}")
        return _Traced(np.asarray(nodes))

    def _by_rule(self, variable: Variable) -> Nodes | None:
        node, op, c = variable.owner, variable.owner.op, self._circuit
        if ops.is_macro(op) or ops.scalar_op(variable) == scalar.second:
            nodes, shape = self._nodes(self._operands(variable)[-1]), self._facts.shape(variable)
            return None if shape is None else np.broadcast_to(nodes, shape)
        if isinstance(op, CheckAndRaise):
            holds = functools.reduce(c.multiply, map(self._nodes, node.inputs[1:]))
            return c.select(holds, self._nodes(node.inputs[0]), c.constant(math.nan))
        if (source := ops.unchanged_input(variable)) is not None:
            return self._nodes(source)
        if moved := ops.moved_inputs(node):
            return ops.move(variable, {x: self._nodes(x) for x in moved}, self._value)
        if isinstance(op, ops.SCATTERING):
            return self._scattered(variable)
        operands = [self._nodes(x) for x in node.inputs]
        if isinstance(op, Elemwise | scalar.ScalarOp):
            if (stable := self._log_of_exponentials(variable)) is not None:
                return stable
            function = _function(getattr(op, "scalar_op", op), variable)
            return function and function(c, *operands)
        if isinstance(op, CAReduce):
            function = _function(op.scalar_op, variable)
            if variable.dtype == "bool" and node.inputs[0].dtype != "bool":
                operands = [LOGICAL[scalar.Cast](c, operands[0])]
            empty = c.constant(getattr(op.scalar_op, "identity", 0) != 0)
            front = _to_front(operands[0], op.axis)
            return function and c.reduce(functools.partial(function, c), front, empty)
        if isinstance(op, Softmax | LogSoftmax):
            total = log_sum_exp(c, _to_front(operands[0], op.axis))
            logs = c.subtract(operands[0], np.expand_dims(total, _axes(operands[0], op.axis)))
            return c.apply(tape.EXP, logs) if isinstance(op, Softmax) else logs
        if isinstance(op, CumOp):
            return _accumulated(c, op, operands[0])
        return _of_matrices(c, op.core_op if isinstance(op, Blockwise) else op, operands)

    def _scattered(self, variable: Variable) -> Nodes:
        op, (base, update, *indices) = variable.owner.op, variable.owner.inputs
        index = compat.numpy_index(op, [self._value(x) for x in indices])
        result = self._nodes(base).copy()
        if op.set_instead_of_inc:
            result[index] = self._nodes(update)
            return result
        written = np.asarray(np.arange(result.size).reshape(result.shape)[index])
        added = np.broadcast_to(self._nodes(update), written.shape)
        sums = self._circuit.sum_by(added.ravel(), written.ravel(), result.size)
        return self._circuit.add(result, sums.reshape(result.shape))

    def _log_of_exponentials(self, variable: Variable) -> Nodes | None:
        """`logsumexp` and `logaddexp` are spelled naively, and rely on a rewrite."""
        if not isinstance(ops.scalar_op(variable), scalar.Log):
            return None
        total = variable.owner.inputs[0]
        if getattr(op := ops.op_of(total), "is_expand_dims", False):
            total = total.owner.inputs[0]
        op, c = ops.op_of(total), self._circuit
        if not (isinstance(op, Sum) or isinstance(ops.scalar_op(total), scalar.Add)):
            return None
        if not all(isinstance(ops.scalar_op(x), scalar.Exp) for x in total.owner.inputs):
            return None
        logs = [self(x.owner.inputs[0]) for x in total.owner.inputs]
        is_sum = isinstance(op, Sum)
        stack = _to_front(logs[0], op.axis) if is_sum else np.stack(np.broadcast_arrays(*logs))
        return log_sum_exp(c, stack).reshape(self._nodes(variable.owner.inputs[0]).shape)


def _function(op: Any, result: Variable) -> Callable[..., Nodes] | None:
    if result.dtype == "bool" and type(op) in LOGICAL:
        return LOGICAL[type(op)]
    if isinstance(op, scalar.Cast):
        truncates = "float" in result.owner.inputs[0].dtype and "float" not in result.dtype
        return None if truncates else lambda _, x: x
    return FUNCTIONS.get(type(op))


def _axes(nodes: Nodes, axis: Any) -> tuple[int, ...]:
    return tuple(range(nodes.ndim) if axis is None else np.atleast_1d(axis).tolist())


def _to_front(nodes: Nodes, axis: Any) -> Nodes:
    """With the given axes joined as the first."""
    axes = _axes(nodes, axis)
    moved = np.moveaxis(nodes, axes, range(len(axes)))
    return moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])


def _accumulated(c: Circuit, op: CumOp, nodes: Nodes) -> Nodes:
    """By doubling, which takes few instructions even along a long axis."""
    axis, nodes = op.axis or 0, nodes.ravel() if op.axis is None else nodes
    combine, neutral = (c.add, ZERO) if op.mode == "add" else (c.multiply, ONE)
    nodes, reach = np.moveaxis(nodes, axis, 0), 1
    while reach < len(nodes):
        earlier = np.concatenate([np.full_like(nodes[:reach], neutral), nodes[:-reach]])
        nodes, reach = combine(nodes, earlier), 2 * reach
    return np.moveaxis(nodes, 0, axis)


def _of_matrices(c: Circuit, op: Any, operands: list[Nodes]) -> Nodes | None:
    # By name, as the releases of PyTensor keep these Ops in different modules.
    name, a, b = type(op).__name__, operands[0], operands[-1]
    if ops.is_product(op):
        return matrices.product(c, a, b) if min(a.ndim, b.ndim) > 1 else None
    if name == "Cholesky":
        return matrices.cholesky(c, a) if op.lower else matrices.cholesky(c, a.mT).mT
    if name == "MatrixInverse":
        return matrices.inverse(c, a)
    if name == "SolveTriangular":
        columns = b[..., None] if op.b_ndim == 1 else b
        solved = matrices.solve_triangular(c, a, columns, op.lower, op.unit_diagonal)
        return solved[..., 0] if op.b_ndim == 1 else solved
    return None
