"""Which sites each element of a tensor depends on, proved Op by Op.

An Op without a rule makes all its elements depend on all the sites of its inputs.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Argmax
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy import sparse

from pymc_allocations import compat
from pymc_allocations.structure import ops
from pymc_allocations.structure.indexing import classify, compact, read_indexing
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold

# Sets of sites may hold this many entries per element, before they count as dense.
_ENTRIES_PER_ELEMENT, _SPARE_ENTRIES = 32, 10**6


@dataclass(frozen=True)
class Dependence:
    """Element `e` depends on the sites in row `ids[e]` of `sets`, whose row 0 is empty.

    `ids` broadcasts against the tensor, so a dense dependence is a single row.
    """

    ids: np.ndarray
    sets: sparse.csr_array

    @property
    def widths(self) -> np.ndarray:
        return np.diff(self.sets.indptr)[self.ids]

    @property
    def widest(self) -> int:
        return int(self.widths.max(initial=0))

    def owners(self) -> np.ndarray:
        """The first site of each element, or -1 where it has none."""
        first = np.append(self.sets.indices, -1)[self.sets.indptr[self.ids]]
        return np.where(self.widths > 0, first, -1).astype(np.int64)

    def sites(self) -> np.ndarray:
        return np.unique(self.sets[np.unique(self.ids)].indices)

    def at(self, ids: np.ndarray) -> "Dependence":
        return Dependence(np.asarray(ids), self.sets)

    def everywhere(self) -> "Dependence":
        """The dependence of anything that is computed from the whole tensor."""
        sites = self.sites()
        row = (np.ones(len(sites), bool), sites, [0, 0, len(sites)])
        return Dependence(np.array(1), sparse.csr_array(row, shape=(2, self.sets.shape[1])))

    def merged(
        self, results: np.ndarray, members: np.ndarray, shape: Sequence[int]
    ) -> "Dependence":
        """Give result element `results[j]` the sites of set `members[j]`, for every j."""
        count = int(np.prod(shape))
        pairs = (np.ones(len(members), bool), (results + 1, members))
        incidence = sparse.csr_array(pairs, shape=(count + 1, self.sets.shape[0]))
        entries = np.diff(self.sets.indptr)[incidence.indices].sum()
        if entries > _ENTRIES_PER_ELEMENT * (len(members) + self.sets.shape[1]) + _SPARE_ENTRIES:
            return self.everywhere()
        return Dependence(np.arange(1, count + 1).reshape(shape), incidence @ self.sets)

    def across(self, axes: Iterable[int]) -> "Dependence":
        """Unite the sites along `axes`, which are left with length 1."""
        ids, axes = compact(self.ids), set(axes)
        shape = [1 if axis in axes else length for axis, length in enumerate(ids.shape)]
        if tuple(shape) == ids.shape:
            return self.at(ids)
        results = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), ids.shape)
        return self.at(ids).merged(results.ravel(), ids.ravel(), shape)


def _pooled(parts: Sequence[Dependence]) -> list[Dependence]:
    """The same dependences over one matrix of sets."""
    distinct = list({id(part.sets): part.sets for part in parts}.values())
    if len(distinct) == 1:
        return list(parts)
    starts = np.cumsum([0, *(sets.shape[0] for sets in distinct)])
    offsets = dict(zip(map(id, distinct), starts, strict=False))
    pool = sparse.vstack(distinct, format="csr")
    return [Dependence(np.where(x.ids > 0, x.ids + offsets[id(x.sets)], 0), pool) for x in parts]


def union(first: Dependence, second: Dependence) -> Dependence:
    """The dependence of an elementwise function of two tensors."""
    first, second = _pooled([first, second])
    either = np.maximum(first.ids, second.ids)
    if np.all((first.ids == second.ids) | (np.minimum(first.ids, second.ids) == 0)):
        return first.at(either)
    classes, members = classify([first.ids, second.ids])
    count, both = len(members[0]), np.concatenate(members)
    united = first.at(both).merged(np.tile(np.arange(count), 2), both, (count,))
    return united.at(united.ids[classes]) if united.ids.ndim else united


class Dependences:
    """The dependence of any tensor on the labels of `sites`; None for a tensor that has none."""

    def __init__(self, sites: Sites) -> None:
        self._sites, self._facts = sites, sites.facts
        own = sparse.eye_array(sites.count + 1, sites.count, k=-1, dtype=bool, format="csr")
        self._known = {sites.labels: Dependence(np.arange(1, sites.count + 1), own)}

    def __call__(self, variable: Variable) -> Dependence:
        """The dependence of a tensor that the labels touch."""
        return fold(variable, self._known, self._derive, self._touched_operands)

    def _touched_operands(self, variable: Variable) -> list[Variable]:
        return [x for x in self._facts.operands(variable) if self._sites.touches(x)]

    def _derive(self, variable: Variable) -> Dependence:
        touched = self._touched_operands(variable)
        shapes = map(self._facts.shape, [variable, *self._facts.operands(variable)])
        found = None if None in shapes else self._by_rule(variable, touched)
        if found is None:
            found = functools.reduce(union, (self._known[x].everywhere() for x in touched))
        missing = getattr(variable.type, "ndim", 0) - found.ids.ndim
        return found.at(found.ids.reshape((1,) * missing + found.ids.shape))

    def _by_rule(self, variable: Variable, touched: list[Variable]) -> Dependence | None:
        node, op, first = variable.owner, variable.owner.op, self._known[touched[0]]
        if ops.is_macro(op) or touched == [ops.unchanged_input(variable)]:
            return first
        if isinstance(op, Elemwise):
            return self._elementwise(variable, touched)
        if isinstance(op, DimShuffle):
            return first.at(ops.perform(node, [first.ids])[0])
        if isinstance(op, CAReduce | Argmax | Softmax | LogSoftmax):
            axes = range(first.ids.ndim) if op.axis is None else np.atleast_1d(op.axis).tolist()
            axes = tuple(axis % first.ids.ndim for axis in axes)
            united = first.across(axes)
            reduces = united.ids.ndim > variable.ndim
            return united.at(united.ids.squeeze(axes)) if reduces else united
        if ops.is_product(op):
            return functools.reduce(
                union,
                (self._factor(variable, side) for side in (0, 1) if node.inputs[side] in touched),
            )
        if isinstance(op, Blockwise):
            return self._blockwise(variable, touched)
        if isinstance(op, ops.SCATTERING):
            return self._scattered(variable, touched)
        if ops.moved_inputs(node):
            if all(map(self._facts.fixed, ops.steering_inputs(node))):
                return self._moved(variable, touched)
            if isinstance(op, ops.INDEXING):
                return self._looked_up(variable)
        return None

    def _elementwise(self, variable: Variable, touched: list[Variable]) -> Dependence:
        operands, op = variable.owner.inputs, ops.scalar_op(variable)
        parts = [self._known[x] for x in touched]
        # A lone row keeps its site even where data rule it out, so that this is noticed.
        is_row = len(parts) == 1 and parts[0].widest <= 1
        if isinstance(op, scalar.Switch) and self._facts.fixed(operands[0]) and not is_row:
            taken = np.asarray(self._facts.value(operands[0]), bool)
            branches = zip(operands[1:], (taken, ~taken), strict=True)
            parts = [_masked(self._known[x], where) for x, where in branches if x in touched]
        found = functools.reduce(union, parts)
        if isinstance(op, scalar.Mul):
            for factor in filter(self._facts.fixed, operands):
                found = _masked(found, self._facts.value(factor) != 0)
        return found

    def _factor(self, product: Variable, side: int) -> Dependence:
        """What one factor of a matrix product contributes."""
        factor, other = product.owner.inputs[side], product.owner.inputs[1 - side]
        found = self._known[factor]
        axis = max(factor.ndim - 1 - side, 0)
        if self._facts.fixed(other) and other.ndim == 2 and factor.ndim <= 2:
            pattern = self._facts.value(other) != 0
            if pattern.mean() < 0.5:
                # Arrange it as pattern @ ids.
                ids = np.broadcast_to(found.ids, self._facts.dimensions(factor))
                ids = np.moveaxis(ids, axis, 0).reshape(ids.shape[axis], -1)
                pattern = pattern if side else pattern.T
                rows, inner = pattern.nonzero()
                results = rows[:, None] * ids.shape[1] + np.arange(ids.shape[1])
                found = found.merged(
                    results.ravel(), ids[inner].ravel(), (len(pattern), ids.shape[1])
                )
                if found.ids.ndim == 0:
                    return found
                ids = found.ids if side else found.ids.T
                return found.at(ids.reshape(self._facts.dimensions(product)))
        found = found.across([axis])
        keeps_axis = other.ndim > 1 or found.ids.ndim == 0
        return found if keeps_axis else found.at(found.ids.squeeze(axis))

    def _blockwise(self, variable: Variable, touched: list[Variable]) -> Dependence:
        batch, parts = variable.owner.op.batch_ndim(variable.owner), []
        for operand in touched:
            part = self._known[operand].across(range(batch, operand.ndim))
            shape = part.ids.shape[:batch] + (1,) * (variable.ndim - batch)
            parts.append(part.at(part.ids.reshape(shape)))
        return functools.reduce(union, parts)

    def _moved(self, variable: Variable, touched: list[Variable]) -> Dependence:
        """Move the ids as the Op moves the elements."""
        node, moved = variable.owner, ops.moved_inputs(variable.owner)
        parts = dict(zip(touched, _pooled([self._known[x] for x in touched]), strict=True))
        pool = parts[touched[0]]
        if isinstance(node.op, Alloc):
            return pool
        ids = {
            x: np.broadcast_to(parts[x].ids if x in parts else 0, self._facts.dimensions(x))
            for x in moved
        }
        return pool.at(compact(ops.move(variable, ids, self._facts.value)))

    def _looked_up(self, variable: Variable) -> Dependence | None:
        indexed = variable.owner.inputs[0]
        indexing = read_indexing(variable.owner, self._facts)
        if indexing is None:
            return None
        parts = [
            self._known[index].at(indexing.place(position, self._known[index].ids))
            for position in indexing.axes
            if self._sites.touches(index := indexing.entries[position])
        ]
        if self._sites.touches(indexed):
            reachable = self._known[indexed].across(indexing.axes.values())
            ids = np.broadcast_to(reachable.ids, indexing.shape).ravel()
            parts.append(reachable.at(ids[indexing.origin()]))
        return functools.reduce(union, parts)

    def _scattered(self, variable: Variable, touched: list[Variable]) -> Dependence | None:
        node, shape = variable.owner, self._facts.dimensions(variable)
        base, update, *operands = node.inputs
        if not all(map(self._facts.fixed, operands)):
            return None
        index = compat.numpy_index(node.op, [self._facts.value(x) for x in operands])
        written = np.asarray(np.arange(np.prod(shape, dtype=int)).reshape(shape)[index])
        parts = []
        if base in touched:
            ids = np.broadcast_to(self._known[base].ids, shape).copy()
            if node.op.set_instead_of_inc:
                ids[index] = 0
            parts.append(self._known[base].at(ids))
        if update in touched:
            members = np.broadcast_to(self._known[update].ids, written.shape)
            parts.append(self._known[update].merged(written.ravel(), members.ravel(), shape))
        return functools.reduce(union, parts)


def _masked(found: Dependence, kept: np.ndarray) -> Dependence:
    return found if np.all(kept) else found.at(np.where(kept, found.ids, 0))
