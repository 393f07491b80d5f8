"""The kinds of Op that the analyses tell apart, and how to apply one to arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.type import tensor

INDEXING = (
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
    getattr(subtensor, "AdvancedSubtensor1", subtensor.AdvancedSubtensor),
)
SCATTERING = (
    subtensor.IncSubtensor,
    subtensor.AdvancedIncSubtensor,
    getattr(subtensor, "AdvancedIncSubtensor1", subtensor.AdvancedIncSubtensor),
)
# These keep every element of their first input exactly once.
REARRANGING = (DimShuffle, Reshape, JoinDims, SplitDims)
JOINING = (basic.Join, basic.MakeVector)
_COPYING = (*INDEXING, *REARRANGING, basic.Alloc, basic.ExtractDiag, basic.Split, extra_ops.Repeat)
_TRANSPARENT = (
    TypeCastingOp,
    CheckAndRaise,
    SpecifyShape,
    basic.ScalarFromTensor,
    basic.TensorFromScalar,
)


def op_of(variable: Variable) -> Any:
    return variable.owner.op if variable.owner else None


def scalar_op(variable: Variable) -> Any:
    """The operation that an elementwise node applies, or None."""
    op = op_of(variable)
    return op.scalar_op if isinstance(op, Elemwise) else None


def unchanged_input(variable: Variable) -> Variable | None:
    """The input that `variable` equals, if its Op only annotates, asserts or copies."""
    if isinstance(op_of(variable), _TRANSPARENT) or scalar_op(variable) == scalar.identity:
        return variable.owner.inputs[0]
    return None


def bare(variable: Variable) -> Variable:
    """Look through annotations, assertions and copies."""
    while (source := unchanged_input(variable)) is not None:
        variable = source
    return variable


def moved_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs whose elements an Op only moves about; empty if it computes anything."""
    if isinstance(node.op, _COPYING):
        return node.inputs[:1]
    if isinstance(node.op, JOINING):
        # PyTensor 2 passes the axis of a Join as its first input.
        joins_arrays = isinstance(node.op, basic.Join)
        return [part for part in node.inputs if part.ndim > 0 or not joins_arrays]
    return ()


def steering_inputs(node: Apply) -> Sequence[Variable]:
    """The other inputs of such an Op: indices, shapes and axes."""
    if isinstance(node.op, JOINING):
        return node.inputs[: len(node.inputs) - len(moved_inputs(node))]
    return node.inputs[1:]


def is_product(op: Any) -> bool:
    """Whether an Op is a matrix product."""
    return isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot)


def is_macro(op: Any) -> bool:
    """Whether an Op stands for a deterministic graph of other Ops."""
    return isinstance(op, OpFromGraph) and not isinstance(op, RNGConsumerOp)


def perform(node: Apply, values: Sequence[Any]) -> list[Any]:
    """Apply a node's Op to arrays, with nothing compiled."""
    fresh = Apply(node.op, [x.type() for x in node.inputs], [x.type() for x in node.outputs])
    storage = {x: [value] for x, value in zip(fresh.inputs, values, strict=True)}
    computed = {x: [True] for x in storage} | {x: [False] for x in fresh.outputs}
    storage |= {x: [None] for x in fresh.outputs}
    with np.errstate(all="ignore"):
        node.op.make_thunk(fresh, storage, computed, [], impl="py")()
    return [storage[x][0] for x in fresh.outputs]


def move(
    variable: Variable, ids: Mapping[Variable, np.ndarray], value: Callable[[Variable], Any]
) -> np.ndarray:
    """Move integer stand-ins for the `moved_inputs` of a variable as its Op moves elements."""
    node = variable.owner
    if isinstance(node.op, basic.MakeVector):
        return np.array([ids[x] for x in node.inputs])
    inputs = [tensor(dtype="int64", shape=x.type.shape) if x in ids else x for x in node.inputs]
    arrays = [ids[x] if x in ids else value(x) for x in node.inputs]
    return np.asarray(perform(node.op.make_node(*inputs), arrays)[variable.index])
