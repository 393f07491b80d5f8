"""Split log densities into the smallest terms that the graph shows to be summed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import Any, Sum

from pymc_allocations.structure import ops
from pymc_allocations.structure.dependence import Dependence, Dependences
from pymc_allocations.structure.graph import conjuncts
from pymc_allocations.structure.sites import Sites

# A tensor, and a scalar free of labels that multiplies it; None stands for 1.
_Part = tuple[Variable, Variable | None]


@dataclass(frozen=True, eq=False)
class Summand:
    """A tensor whose elements add to the log density of `origin`, a variable of the model."""

    origin: Variable
    tensor: Variable
    dependence: Dependence


def split_densities(
    sites: Sites,
    dependences: Dependences,
    densities: Iterable[tuple[Variable, Variable]],
    untouched: list[Variable] | None = None,
) -> list[Summand]:
    """Summands whose total is that of `densities`, less what the labels do not touch.

    That remainder is added to `untouched`.
    """
    summands = []
    for origin, density in densities:
        pending: list[_Part] = [(density, None)]
        while pending:
            tensor, weight = pending.pop()
            if not sites.touches(tensor) or sites.facts.size(tensor) == 0:
                if untouched is not None and not sites.touches(tensor):
                    untouched.append(_times(tensor.astype("float64"), weight))
                continue
            parts = _parts(tensor, sites, dependences)
            if parts is not None:
                pending.extend((part, _times(weight, factor)) for part, factor in parts)
                continue
            tensor = _times(tensor.astype("float64"), weight)
            if sites.facts.shape(tensor) is None:
                tensor = tensor.sum()
            summands.append(Summand(origin, tensor, dependences(tensor)))
    return summands


def _times(first: Variable | None, second: Variable | None) -> Variable:
    return first if second is None else second if first is None else first * second


def _parts(tensor: Variable, sites: Sites, dependences: Dependences) -> list[_Part] | None:
    facts, op, elementwise = sites.facts, ops.op_of(tensor), ops.scalar_op(tensor)
    if op is None or facts.shape(tensor) is None:
        return None
    operands = tensor.owner.inputs
    if any(facts.shape(operand) is None for operand in operands):
        return None

    def broadcast(operand: Variable, sign: int = 1) -> _Part:
        repeats = sign * np.prod(facts.dimensions(tensor)) / np.prod(facts.dimensions(operand))
        return operand, None if repeats == 1 else pt.constant(repeats, dtype="float64")

    to_float = isinstance(elementwise, scalar.Cast) and tensor.dtype.startswith("float")
    if ops.is_macro(op) or elementwise == scalar.second:
        return [broadcast(facts.operands(tensor)[-1])]
    if (
        ops.unchanged_input(tensor) is not None
        or to_float
        or isinstance(op, (Sum, *ops.REARRANGING))
    ):
        return [(operands[0], None)] if isinstance(operands[0].type, pt.TensorType) else None
    if isinstance(op, (Alloc, *ops.JOINING)):
        parts = ops.moved_inputs(tensor.owner)
        return [broadcast(x) if isinstance(op, Alloc) else (x, None) for x in parts]
    if isinstance(elementwise, scalar.Switch) and facts.size(operands[0]) == 1:
        for allowed, forbidden, holds in ((*operands[1:], True), (*operands[:0:-1], False)):
            if facts.fixed(forbidden) and np.all(facts.value(forbidden) == -np.inf):
                barriers = list(_barriers(operands[0], holds))
                is_barrier = [x.owner.inputs[0] for x in barriers] == operands[:1]
                if sites.touches(allowed) or not is_barrier:
                    return [broadcast(allowed), *((barrier, None) for barrier in barriers)]
    # Local terms are cheaper whole. Booleans add as "or", and short integers wrap.
    if dependences(tensor).widest <= 1 or not tensor.dtype.startswith(("float", "int64")):
        return None
    if isinstance(elementwise, scalar.Add):
        return [broadcast(operand) for operand in operands]
    if isinstance(elementwise, scalar.Sub | scalar.Neg):
        return [*map(broadcast, operands[:-1]), broadcast(operands[-1], -1)]
    if isinstance(elementwise, scalar.Mul | scalar.TrueDiv):
        touched = [operand for operand in operands if sites.touches(operand)]
        others = [operand for operand in operands if not sites.touches(operand)]
        if len(touched) == 1 and all(facts.size(other) == 1 for other in others):
            factor = pt.prod([other.astype("float64").sum() for other in others])
            if isinstance(elementwise, scalar.Mul):
                return [(touched[0], factor)]
            if touched[0] is operands[0]:
                return [(touched[0], 1 / factor)]
    if ops.is_product(op) and facts.size(tensor) == 1:
        return [(operands[0].ravel().astype("float64") * operands[1].ravel(), None)]
    return None


def _barriers(condition: Variable, holds: bool) -> Iterator[Variable]:
    """Log weights that sum to 0 if a single condition has the value `holds`, and else to -inf."""
    if holds:
        yield from (pt.switch(part, 0.0, -np.inf) for part in conjuncts(condition))
        return
    while isinstance(ops.op_of(condition), (Any, *ops.REARRANGING)):
        condition = condition.owner.inputs[0]
    yield pt.switch(condition, -np.inf, 0.0)
