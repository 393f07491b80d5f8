"""What differs between the releases of PyTensor under PyMC 5 and 6."""

import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

import pytensor
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor

_PYTENSOR_2 = pytensor.__version__.startswith("2.")

_INFERS_WITH_GRAPH = "fgraph" in inspect.signature(subtensor.Subtensor.infer_shape).parameters
_OLD_INLINING = "pytensor.tensor.rewriting.ofg"  # Both changed during PyTensor 3.
_inlining = (
    _OLD_INLINING if importlib.util.find_spec(_OLD_INLINING) else "pytensor.compile.rewriting"
)
# The graph that an OpFromGraph node stands for.
inline = importlib.import_module(_inlining).inline_ofg_node


def infer_shape(node: Apply, input_shapes: Sequence[Any]) -> Sequence[Any]:
    """The symbolic shapes of a node's outputs."""
    fgraph = (None,) if _INFERS_WITH_GRAPH else ()
    return node.op.infer_shape(*fgraph, node, input_shapes)


def numpy_index(op: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Arrange the index operands of an indexing Op as NumPy takes them."""
    if _PYTENSOR_2 and not isinstance(op, subtensor.Subtensor | subtensor.IncSubtensor):
        return tuple(operands)
    return tuple(subtensor.indices_from_subtensor(operands, op.idx_list))
