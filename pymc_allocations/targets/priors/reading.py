"""The tools with which a prior on partitions recognises itself in a model."""

import numpy as np
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import Repeat

from pymc_allocations.families.conjugacy import used_elsewhere
from pymc_allocations.families.reading import Reading, require
from pymc_allocations.structure import ops
from pymc_allocations.structure.monomial import Unreadable


def _is_one_vector(reading: Reading, weights: Variable) -> bool:
    shape = reading.sites.facts.shape(weights)
    return shape is not None and np.prod(shape) == shape[-1] == reading.sites.label_count


def probabilities(reading: Reading, rv: Variable) -> Variable:
    """The one vector from which all of the labels `rv` are drawn."""
    draw = ops.bare(reading.sites.draws[rv])
    weights = draw.owner.inputs[-1]
    require(_is_one_vector(reading, weights))
    return weights.reshape((reading.sites.label_count,))


def own_weights(reading: Reading, rv: Variable, kind: type) -> Variable:
    """The variable of that `kind` which is the labels' weights, and nothing else."""
    weights = ops.bare(reading.sites.draws[rv]).owner.inputs[-1]
    require(_is_one_vector(reading, weights))
    source, _ = reading.only(weights, kind, core=1)
    require(reading.shape(source) == (reading.sites.label_count,))
    require(not used_elsewhere(reading.sites, [source], [rv]))
    return source


def common_value(reading: Reading, tensor: Variable) -> Variable:
    """The value that all elements of a tensor provably share."""
    facts = reading.sites.facts

    def is_uniform(x: Variable) -> bool:
        x, op = ops.bare(x), ops.op_of(ops.bare(x))
        if facts.size(x) == 1 or facts.fixed(x):
            return facts.size(x) == 1 or np.ptp(facts.value(x)) == 0
        if isinstance(op, (Alloc, Repeat, *ops.REARRANGING)):
            return is_uniform(x.owner.inputs[0])
        return (isinstance(op, Elemwise) or ops.is_macro(op)) and all(
            map(is_uniform, facts.operands(x))
        )

    require(is_uniform(tensor))
    return tensor.ravel()[0].astype("float64")


def affine_count(reading: Reading, count: Variable) -> tuple[Variable, int, int]:
    """The discrete variable `v`, and the integers in `count = offset + slope * v`."""
    facts, inputs = reading.sites.facts, reading.sites.graph.inputs
    sources = [rv for rv, x in inputs.items() if {x} == facts.inputs(count)]
    require(sources and sources[0].dtype in discrete_types and sources[0].ndim == 0)
    tensor, x = inputs[sources[0]], ops.bare(count)
    while x is not tensor:
        varying = [operand for operand in facts.operands(x) if not facts.fixed(operand)]
        is_linear = isinstance(
            ops.scalar_op(x), scalar.Add | scalar.Sub | scalar.Mul | scalar.Cast
        ) or isinstance(ops.op_of(x), ops.REARRANGING)
        if not (is_linear and len(varying) == 1 and x.dtype != "bool"):
            raise Unreadable
        x = ops.bare(varying[0])
    at = [facts.evaluate(count, {tensor: np.asarray(v, tensor.dtype)}).item() for v in range(4)]
    steps = np.diff(at)
    require(steps[0] and np.ptp(steps) == 0 and not np.any(np.mod(at, 1)))
    return sources[0], int(at[0]), int(steps[0])
