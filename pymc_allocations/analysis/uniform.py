"""Evaluate a graph with every row at one label, computing what the rows then share only once.

`cholesky(cov[z])` becomes one factorisation instead of one for each row.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape

from pymc_allocations.structure import ops
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import substitute


def at_one_label(sites: Sites, outputs: Sequence[Variable], label: Variable) -> list[Variable]:
    """`outputs`, with the scalar `label` for all of the labels."""
    facts = sites.facts
    facts.declare(label, ())
    shared: dict[Variable, Variable] = {}  # For a broadcast tensor, what it repeats.

    def broadcast(small: Variable, shape: tuple[int, ...]) -> Variable:
        small = pt.specify_shape(small, facts.dimensions(small)) if shape else small
        if facts.shape(small) == shape:
            return small
        full = pt.broadcast_to(small, shape)
        shared[full] = small
        return full

    def shrunk(variable: Variable) -> Variable | None:
        op, operands = variable.owner.op, variable.owner.inputs
        small = [shared.get(x, x) for x in operands]
        first, whole = facts.shape(small[0]), facts.shape(operands[0])
        if first is None or whole is None:
            return None
        repeated = {axis for axis, length in enumerate(first) if length != whole[axis]}
        if isinstance(op, SpecifyShape):
            return small[0]
        if repeated and isinstance(op, ops.INDEXING + ops.REARRANGING) and set(first) == {1}:
            return small[0].reshape((1,) * variable.ndim)
        if isinstance(op, Blockwise):
            batch = op.batch_ndim(variable.owner)
            commutes = all(
                x is y or facts.dimensions(x)[batch:] == facts.dimensions(y)[batch:]
                for x, y in zip(small, operands, strict=True)
            )
        elif isinstance(op, CAReduce):
            commutes = op.axis is not None and not repeated & {x % len(first) for x in op.axis}
        elif isinstance(op, ops.INDEXING):
            commutes = not repeated and all(x.dtype != "bool" for x in operands[1:] if x in shared)
        else:
            commutes = isinstance(op, Elemwise | DimShuffle)
        return op.make_node(*small).outputs[variable.index] if commutes else None

    def rewrite(variable: Variable) -> Variable | None:
        if not (variable.owner and any(x in shared for x in variable.owner.inputs)):
            return None
        shape = facts.shape(variable)
        small = None if shape is None else shrunk(variable)
        return None if small is None or shape is None else broadcast(small, shape)

    return substitute(outputs, {sites.labels: broadcast(label[None], (sites.count,))}, rewrite)
