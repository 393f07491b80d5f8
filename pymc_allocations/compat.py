"""What differs between PyTensor 2 (PyMC 5) and PyTensor 3 (PyMC 6)."""

import importlib
from collections.abc import Sequence
from typing import Any

import pytensor
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor

_PYTENSOR_2 = pytensor.__version__.startswith("2.")

# The graph that an OpFromGraph node stands for.
_inlining = "pytensor.tensor.rewriting.ofg" if _PYTENSOR_2 else "pytensor.compile.rewriting"
inline = importlib.import_module(_inlining).inline_ofg_node


def infer_shape(node: Apply, input_shapes: Sequence[Any]) -> Sequence[Any]:
    """The symbolic shapes of a node's outputs."""
    fgraph = (None,) if _PYTENSOR_2 else ()
    return node.op.infer_shape(*fgraph, node, input_shapes)


def numpy_index(op: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Arrange the index operands of an indexing Op as NumPy takes them."""
    if _PYTENSOR_2 and not isinstance(op, subtensor.Subtensor | subtensor.IncSubtensor):
        return tuple(operands)
    return tuple(subtensor.indices_from_subtensor(operands, op.idx_list))
