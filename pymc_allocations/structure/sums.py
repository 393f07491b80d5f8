"""Read a tensor as a function of running sums, to which each site contributes on its own."""

import math
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum
from scipy import sparse

from pymc_allocations import compat
from pymc_allocations.structure import ops
from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites

MAX_ENTRIES = 5 * 10**7


@dataclass(frozen=True, eq=False)
class Total:
    """A tensor that is `matrix @ members`, both flat, where each member has at most one site."""

    members: Variable
    matrix: sparse.csr_array
    adds_up: bool = True  # False if it is just the members.


def positions_of(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


class SumReader:
    def __init__(self, sites: Sites, dependences: Dependences) -> None:
        self.sites, self.dependences, self._facts = sites, dependences, sites.facts
        self._totals: dict[Variable, Total | None] = {}
        self._spellings: dict[Variable, Variable | None] = {}

    def total(self, variable: Variable) -> Total | None:
        if variable not in self._totals:
            known = isinstance(variable.type, pt.TensorType) and self._has_shapes(variable)
            self._totals[variable] = self._read_total(variable) if known else None
        return self._totals[variable]

    def is_exact(self, total: Total) -> bool | None:
        """Whether its parts are data that add without rounding; None if parameters enter them."""
        sites = self.sites
        if self._facts.inputs(total.members) != {sites.labels}:
            return None
        for label in range(sites.label_count):
            members = self._facts.evaluate(
                total.members, {sites.labels: np.full(sites.count, label)}
            )
            with np.errstate(invalid="ignore"):
                parts = total.matrix.data * np.ravel(members)[total.matrix.indices] * 2.0**10
                if not (np.abs(parts).sum() < 2.0**52 and np.all(parts % 1 == 0)):
                    return False
        return True

    def respelled(self, variable: Variable) -> Variable | None:
        """An equal graph in which sums are plain to see, if this one hides them."""
        if variable not in self._spellings:
            self._spellings[variable] = (
                self._respell(variable) if self._has_shapes(variable) else None
            )
        return self._spellings[variable]

    def source(self, variable: Variable, positions: np.ndarray) -> tuple[Variable, np.ndarray]:
        """Follow flat `positions` of a tensor back through Ops that only move its elements."""
        while variable.owner and self.sites.touches(variable) and not self.total(variable):
            if not self._has_shapes(variable):
                raise Unreadable
            moved, same = ops.moved_inputs(variable.owner), ops.unchanged_input(variable)
            others = ops.steering_inputs(variable.owner)
            if same is not None or (same := self.respelled(variable)) is not None:
                variable = same
            elif len(moved) == 1 and all(map(self._facts.fixed, others)):
                ids = {moved[0]: positions_of(self._facts.dimensions(moved[0]))}
                variable, positions = (
                    moved[0],
                    ops.move(variable, ids, self._facts.value).ravel()[positions],
                )
            else:
                break
        return variable, positions

    def broadcast(self, operand: Variable, result: Variable, positions: np.ndarray) -> np.ndarray:
        """The positions in an operand of an elementwise Op, for those in its result."""
        own = positions_of(self._facts.dimensions(operand))
        return np.broadcast_to(own, self._facts.dimensions(result)).ravel()[positions]

    def _has_shapes(self, variable: Variable) -> bool:
        return all(
            self._facts.shape(x) is not None for x in [variable, *self._facts.operands(variable)]
        )

    def _is_local(self, variable: Variable) -> bool:
        return not self.sites.touches(variable) or self.dependences(variable).widest <= 1

    def _read_total(self, variable: Variable) -> Total | None:
        facts, op = self._facts, ops.op_of(variable)
        slots = positions_of(facts.dimensions(variable))
        if self._is_local(variable):
            return Total(variable, sparse.eye_array(slots.size, format="csr"), adds_up=False)
        operands = variable.owner.inputs
        if not all(map(self._is_local, operands)):
            return None
        if isinstance(op, Sum):
            axes = tuple(range(operands[0].ndim)) if op.axis is None else op.axis
            picks = positions_of(facts.dimensions(operands[0]))
            return self._entries(operands[0], np.expand_dims(slots, axes), picks, 1.0)
        if ops.is_product(op) and min(x.ndim for x in operands) >= 2:
            for side, axis in ((0, -1), (1, -3)):
                if facts.fixed(other := operands[1 - side]):
                    picks = np.expand_dims(positions_of(facts.dimensions(operands[side])), axis)
                    weights = np.expand_dims(facts.value(other), -4 - axis)
                    return self._entries(operands[side], slots[..., None, :], picks, weights)
        if self._increments(variable) and all(map(facts.fixed, operands[2:])):
            written = slots[compat.numpy_index(op, list(map(facts.value, operands[2:])))]
            added = pt.broadcast_to(operands[1], np.shape(written))
            members = pt.concatenate([operands[0].ravel(), added.ravel()])
            slots = np.append(slots, written)
            return self._entries(members, slots, np.arange(slots.size), 1.0)
        return None

    def _entries(
        self, members: Variable, slots: np.ndarray, picks: np.ndarray, weights: np.ndarray | float
    ) -> Total | None:
        arrays = np.broadcast_arrays(slots, picks, weights)
        if (kept := arrays[2] != 0).sum() > MAX_ENTRIES:
            return None
        shape = (int(slots.max()) + 1, self._facts.size(members))
        entries = (arrays[2][kept].astype(float), (arrays[0][kept], arrays[1][kept]))
        return Total(members, sparse.csr_array(entries, shape=shape))

    def _increments(self, variable: Variable) -> bool:
        op = ops.op_of(variable)
        plain = isinstance(op, ops.SCATTERING) and not getattr(op, "ignore_duplicates", False)
        return plain and not op.set_instead_of_inc

    def _respell(self, variable: Variable) -> Variable | None:
        facts, op = self._facts, ops.op_of(variable)
        if ops.is_macro(op):
            return facts.expand(variable)
        if op is None or not all(map(self._is_local, operands := variable.owner.inputs)):
            return None
        if ops.is_product(op) and min(x.ndim for x in operands) >= 2:
            products = operands[0][..., None].astype(variable.dtype) * operands[1][..., None, :, :]
            small = math.prod(facts.dimensions(products)) <= MAX_ENTRIES
            return products.sum(-2).astype(variable.dtype) if small else None
        if self._increments(variable) and variable.ndim == 1 and len(operands) == 3:
            base, added, index = operands
            [length] = facts.dimensions(base)
            if "int" in index.dtype and math.prod(facts.dimensions(index)) * length <= MAX_ENTRIES:
                hits = pt.eq(pt.as_tensor(index)[..., None] % length, np.arange(length))
                counts = (hits * added[..., None]).reshape((-1, length)).sum(0)
                return (base + counts).astype(variable.dtype)
        return None
