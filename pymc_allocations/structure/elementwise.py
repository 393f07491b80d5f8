"""Rewrite a summand as a function of its running sums: element by element, or as a whole."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar

from pymc_allocations.structure import ops
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sums import SumReader, Total, positions_of
from pymc_allocations.structure.traversal import fold, parents, substitute

_STEPS = (
    scalar.Floor,
    scalar.Ceil,
    scalar.Trunc,
    scalar.Mod,
    scalar.IntDiv,
    scalar.RoundHalfToEven,
    scalar.RoundHalfAwayFromZero,
)


@dataclass
class OfSums:
    """`output` as a function of `inputs`, which stand for the `sums` and then the `constants`.

    Element by element, the inputs are scalars, and each is read at the given positions of its
    tensor. As a whole, the one input is the vector of all sums.
    """

    output: Variable
    inputs: list[Variable]
    sums: list[tuple[Total, np.ndarray]]
    constants: list[tuple[Variable, np.ndarray]] = field(default_factory=list)

    def has_threshold(self) -> bool:
        """Whether the output jumps where a sum crosses some value other than zero."""
        follows: dict[Variable, bool] = dict.fromkeys(self.inputs[: len(self.sums)], True)
        fold(self.output, follows, lambda x: any(follows[parent] for parent in parents(x)))
        for variable in (x for x, found in follows.items() if found and x.owner):
            operands = variable.owner.inputs
            reads_float = any(
                follows[x] and "float" in getattr(x.type, "dtype", "") for x in operands
            )
            jumps = "float" not in getattr(variable.type, "dtype", "") or isinstance(
                ops.scalar_op(variable), _STEPS
            )
            if reads_float and jumps and not any(map(_is_zero, operands)):
                return True
        return False


def _is_zero(variable: Variable) -> bool:
    value = pt.get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return not isinstance(value, Variable) and value == 0


def by_element(reader: SumReader, tensor: Variable) -> OfSums:
    """Raises `Unreadable` if anything but elementwise Ops lies between the sums and `tensor`."""
    facts, built = reader.sites.facts, {}
    sums: dict[Variable, tuple[Total, np.ndarray]] = {}
    constants: dict[Variable, tuple[Variable, np.ndarray]] = {}

    def lower(variable: Variable, positions: np.ndarray) -> Variable:
        variable, positions = reader.source(variable, positions)
        if (key := (variable, positions.tobytes())) not in built:
            built[key] = build(variable, positions)
        return built[key]

    def build(variable: Variable, positions: np.ndarray) -> Variable:
        if facts.fixed(variable):
            values = np.ravel(facts.value(variable))
            if (values == values[0]).all():
                return pt.constant(values[0], dtype=variable.dtype)
        argument = pt.dscalar()
        if not reader.sites.touches(variable):
            constants[argument] = variable, positions
        elif total := reader.total(variable):
            sums[argument] = total, positions
        elif ops.scalar_op(variable) is not None:
            operands = [
                lower(x, reader.broadcast(x, variable, positions)) for x in facts.operands(variable)
            ]
            if ops.scalar_op(variable) == scalar.second:
                return operands[-1]
            return variable.owner.op.make_node(*operands).outputs[variable.index]
        else:
            raise Unreadable
        return argument.astype(variable.dtype)

    output = lower(tensor, positions_of(facts.dimensions(tensor)).ravel())
    return OfSums(output, [*sums, *constants], list(sums.values()), list(constants.values()))


def as_whole(reader: SumReader, tensor: Variable) -> OfSums:
    """Every tensor has this form, though its sums may be no fewer than the sites."""
    sites, vector = reader.sites, pt.dvector("sums")
    sums: list[tuple[Total, np.ndarray]] = []
    rebuilt: dict[Variable, Variable] = {}

    def needs(variable: Variable) -> list[Variable]:
        if not sites.touches(variable) or reader.total(variable):
            return []
        respelled = reader.respelled(variable)
        return list(parents(variable)) if respelled is None else [respelled]

    def rebuild(variable: Variable) -> Variable:
        if not sites.touches(variable):
            return variable
        if total := reader.total(variable):
            shape, start = sites.facts.dimensions(variable), sum(len(x) for _, x in sums)
            sums.append((total, np.arange(math.prod(shape))))
            return vector[start : start + math.prod(shape)].reshape(shape).astype(variable.dtype)
        if (respelled := reader.respelled(variable)) is not None:
            return rebuilt[respelled]
        return substitute([variable], {x: rebuilt[x] for x in parents(variable)})[0]

    output = fold(tensor, rebuilt, rebuild, needs)
    sites.facts.declare(vector, (sum(len(x) for _, x in sums),))
    return OfSums(output, [vector], sums)
