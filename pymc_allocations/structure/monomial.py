"""Read a parameter as a product of powers of looked-up values.

`sqrt(var)[z]`, `sqrt(var[z])` and `tau[z] ** -0.5` all come out as one factor: a source, a
power, and for each element and label the entry of the source that is used.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle

from pymc_allocations.structure import ops
from pymc_allocations.structure.indexing import Indexing, classify, compact, read_indexing
from pymc_allocations.structure.sites import Sites

_MAX_TABLE = 4 * 10**6
_POWERS = {scalar.Sqrt: 0.5, scalar.Sqr: 2.0, scalar.Reciprocal: -1.0}


class Unreadable(Exception):
    """The graph does not have the form that was asked for."""


@dataclass(frozen=True, eq=False)
class Factor:
    """Element `e` under label `k` is `source[table[column[e], k]] ** power`.

    `source` is free of labels, with all but its core axes flattened. `column` broadcasts against
    the elements. `table` has a single column if the label does not matter.
    """

    source: Variable
    power: float
    column: np.ndarray
    table: np.ndarray

    @property
    def by_label(self) -> bool:
        return self.table.shape[1] > 1

    def entries(self, shape: Sequence[int]) -> np.ndarray:
        """For a factor free of labels, the entry of the source that each element uses."""
        return np.broadcast_to(self.table[self.column, 0], shape)


@dataclass(frozen=True, eq=False)
class Monomial:
    """A product of factors. `site` names each element's site, unless it is free of labels."""

    factors: tuple[Factor, ...]
    site: np.ndarray | None = None

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Monomial":
        factors = tuple(replace(x, column=move(x.column)) for x in self.factors)
        return Monomial(factors, None if self.site is None else move(self.site))

    def __pow__(self, power: float) -> "Monomial":
        return Monomial(tuple(replace(x, power=x.power * power) for x in self.factors), self.site)

    def __mul__(self, other: "Monomial") -> "Monomial":
        return Monomial(self.factors + other.factors, common_site([self, other]))

    def partition(self, test: Callable[[Factor], bool]) -> tuple["Monomial", "Monomial"]:
        """The factors that pass `test`, and the others."""
        passed = tuple(filter(test, self.factors))
        others = tuple(x for x in self.factors if x not in passed)
        return Monomial(passed, self.site), Monomial(others, self.site)


def common_site(monomials: Iterable[Monomial]) -> np.ndarray | None:
    sites = [x.site for x in monomials if x.site is not None]
    if any(np.any(site != sites[0]) for site in sites[1:]):
        raise Unreadable
    return sites[0] if sites else None


def align(monomials: Sequence[Monomial]) -> tuple[np.ndarray, list[Monomial]]:
    """Find columns common to all factors: each element's column, and tables by that column."""
    factors = [x for monomial in monomials for x in monomial.factors]
    column, rows = classify([np.zeros((), int), *(x.column for x in factors)])
    aligned = iter(
        [
            replace(x, column=column, table=x.table[r])
            for x, r in zip(factors, rows[1:], strict=True)
        ]
    )
    return column, [Monomial(tuple(next(aligned) for _ in x.factors), x.site) for x in monomials]


class MonomialReader:
    """Reads tensors as monomials whose elements are scalars, vectors or matrices (`core` axes)."""

    def __init__(self, sites: Sites) -> None:
        self.sites, self._facts = sites, sites.facts
        # Each free variable, by the tensor that holds its value.
        self.variables = {ops.bare(sites.graph.values[rv]): rv for rv in sites.graph.inputs}

    def read(self, variable: Variable, core: int = 0) -> Monomial:
        variable = ops.bare(variable)
        shape = self._facts.shape(variable)
        if shape is None or len(shape) < core:
            raise Unreadable
        if variable is self.sites.labels and core == 0:
            labels = np.arange(self.sites.label_count)
            factor = Factor(pt.as_tensor(labels), 1, np.zeros(1, int), labels[None])
            return Monomial((factor,), np.arange(self.sites.count))
        if self.sites.touches(variable):
            return self._by_rule(variable, core)
        if self._facts.fixed(variable):
            value = np.asarray(self._facts.value(variable))
            return self._leaf(pt.constant(value if core else compact(value)), core)
        if variable not in self.variables:
            try:
                return self._by_rule(variable, core)
            except Unreadable:
                pass
        return self._leaf(variable, core)

    def tabulate(self, monomial: Monomial, core: int = 0) -> Variable:
        """An aligned monomial as a tensor that broadcasts to (columns, labels, *core)."""
        terms = []
        for factor in monomial.factors:
            shape = self._facts.dimensions(factor.source)
            term = factor.source.reshape((-1, *shape[len(shape) - core :]))[factor.table]
            terms.append(term if factor.power == 1 else term.astype("float64") ** factor.power)
        return functools.reduce(operator.mul, terms) if terms else pt.ones((1,) * (2 + core))

    def _leaf(self, source: Variable, core: int) -> Monomial:
        batch = self._batch(source, core)
        entries = np.arange(math.prod(batch))
        return Monomial((Factor(source, 1, entries.reshape(batch), entries[:, None]),))

    def _batch(self, variable: Variable, core: int) -> tuple[int, ...]:
        shape = self._facts.shape(variable)
        if shape is None or len(shape) < core:
            raise Unreadable
        return shape[: len(shape) - core]

    def _by_rule(self, variable: Variable, core: int) -> Monomial:
        op, operands = ops.op_of(variable), self._facts.operands(variable)
        ndim = len(self._batch(variable, core))
        if ops.is_macro(op) or isinstance(op, Alloc):
            inner = self.read(operands[0], core)
            return inner.moved(lambda x: x.reshape((1,) * (ndim - x.ndim) + x.shape))
        if ops.scalar_op(variable) is not None:
            return self._elementwise(variable, core)
        if isinstance(op, DimShuffle):
            return self._shuffled(variable, core)
        if isinstance(op, ops.INDEXING):
            return self._indexed(variable, core)
        if isinstance(op, ops.REARRANGING):
            before, after = self._batch(operands[0], core), self._batch(variable, core)
            if (
                self._facts.dimensions(operands[0])[len(before) :]
                == self._facts.dimensions(variable)[ndim:]
            ):
                inner = self.read(operands[0], core)
                return inner.moved(lambda x: compact(np.broadcast_to(x, before).reshape(after)))
        if isinstance(op, Blockwise) and op.batch_ndim(variable.owner) == ndim:
            cores = [x.ndim - ndim for x in operands]
            parts = list(map(self.read, operands, cores))
            return self._computed(
                parts, cores, lambda *xs: op.make_node(*xs).outputs[variable.index]
            )
        raise Unreadable

    def _computed(
        self, parts: Sequence[Monomial], cores: Sequence[int], function: Callable[..., Variable]
    ) -> Monomial:
        """Any function of monomials, as one factor whose source is its table."""
        site, (column, parts) = common_site(parts), align(parts)
        shape = (int(column.max(initial=0)) + 1, 1 if site is None else self.sites.label_count)
        if math.prod(shape) > _MAX_TABLE:
            raise Unreadable
        source = function(*map(self.tabulate, parts, cores))
        held = self._facts.dimensions(source)[:2]
        table = np.broadcast_to(np.arange(math.prod(held)).reshape(held), shape)
        return Monomial((Factor(source, 1, column, table),), site)

    def _elementwise(self, variable: Variable, core: int) -> Monomial:
        op, operands = ops.scalar_op(variable), self._facts.operands(variable)
        parts = [self.read(operand, core) for operand in operands]
        if len(parts) == 1 and (op == scalar.second or _casts_to_float64(variable)):
            return parts[0]
        if isinstance(op, scalar.Mul):
            return functools.reduce(operator.mul, parts)
        if isinstance(op, scalar.Switch) and self._is_zero(operands[2]):
            return (
                self._computed(parts[:1], [core], lambda x: pt.neq(x, 0).astype("int8")) * parts[1]
            )
        if isinstance(op, scalar.Switch) and (chosen := self._chosen(parts, core)):
            return chosen
        if isinstance(op, scalar.TrueDiv):
            return parts[0] * parts[1] ** -1
        power = _POWERS.get(type(op))
        if isinstance(op, scalar.Pow) and self._facts.fixed(operands[1]):
            exponent = compact(np.asarray(self._facts.value(operands[1])))
            power = float(exponent.item()) if exponent.size == 1 else None
        if power is not None and power % 1 == 0:
            return parts[0] ** power
        if power is None and not isinstance(op, scalar.Abs | scalar.Sign):
            return self._computed(parts, [core] * len(parts), variable.owner.op)
        # These distribute over positive factors only: sqrt(x**2) is not x.
        positive, others = parts[0].partition(lambda x: self.sites.graph.bounds.positive(x.source))
        if isinstance(op, scalar.Sign):
            positive = Monomial((), positive.site)
        elif power is not None:
            positive = positive**power
        if not others.factors:
            return positive
        if not any(x.by_label for x in others.factors):
            others = Monomial(others.factors)
        return positive * self._computed(
            [others],
            [core],
            variable.owner.op if power is None else lambda x: x ** np.float64(power),
        )

    def _chosen(self, parts: Sequence[Monomial], core: int) -> Monomial | None:
        """A switch by the label between entries of one source."""
        site, (_, (condition, *branches)) = common_site(parts), align(parts)
        factors = [x for branch in branches for x in branch.factors]
        alike = (
            all(len(x.factors) == 1 for x in branches)
            and len({(x.source, x.power) for x in factors}) == 1
        )
        if core or not alike or not self._facts.fixed(taken := self.tabulate(condition)):
            return None
        table = np.where(self._facts.value(taken), factors[0].table, factors[1].table)
        return Monomial((replace(factors[0], table=table),), site)

    def _is_zero(self, variable: Variable) -> bool:
        return self._facts.fixed(variable) and not np.any(self._facts.value(variable))

    def _shuffled(self, variable: Variable, core: int) -> Monomial:
        [operand], order = variable.owner.inputs, list(variable.owner.op.new_order)
        outer, inner = order[: len(order) - core], order[len(order) - core :]
        first = operand.ndim - sum(axis != "x" for axis in inner)
        if any(axis != "x" and axis < first for axis in inner):
            raise Unreadable
        part = self.read(operand, operand.ndim - first)
        if inner != list(range(first, operand.ndim)):
            pattern = [0, 1, *(axis if axis == "x" else axis - first + 2 for axis in inner)]
            part = self._computed([part], [operand.ndim - first], lambda x: x.dimshuffle(pattern))

        def shuffle(array: np.ndarray) -> np.ndarray:
            array = array.reshape((1,) * (first - array.ndim) + array.shape)
            shape = [1 if axis == "x" else array.shape[axis] for axis in outer]
            kept = [axis for axis in outer if axis != "x"]
            return array.transpose(kept + sorted(set(range(first)) - set(kept))).reshape(shape)

        return part.moved(shuffle)

    def _indexed(self, variable: Variable, core: int) -> Monomial:
        indexing = read_indexing(variable.owner, self._facts)
        if indexing is None or (indexing := indexing.without_trailing(core)) is None:
            raise Unreadable
        indexed, origin, shape = (
            self.read(variable.owner.inputs[0], core),
            indexing.origin(),
            indexing.shape,
        )
        if not indexing.axes:
            return indexed.moved(lambda x: compact(np.broadcast_to(x, shape).ravel()[origin]))

        indices = [
            self.read(index).moved(functools.partial(_place, indexing, position, index.ndim))
            for position in indexing.axes
            for index in [indexing.entries[position]]
        ]
        sources = [x.source for index in indices for x in index.factors]
        if indexed.site is not None or not all(map(self._facts.fixed, sources)):
            raise Unreadable
        starts, start_of = np.unique(origin, return_inverse=True)
        anchor = Factor(sources[0], 1, start_of.reshape(origin.shape), starts[:, None])
        column, (start, *indices) = align([Monomial((anchor,)), *indices])
        positions = start.factors[0].table
        if len(positions) * self.sites.label_count > _MAX_TABLE:
            raise Unreadable
        for index, axis in zip(indices, indexing.axes.values(), strict=True):
            entries = self._facts.value(self.tabulate(index)).astype(int)
            if np.any((entries < -shape[axis]) | (entries >= shape[axis])):
                raise Unreadable
            positions = positions + entries % shape[axis] * math.prod(shape[axis + 1 :])
        factors = (
            replace(x, column=column, table=_by_label(x.entries(shape).ravel()[positions]))
            for x in indexed.factors
        )
        return Monomial(tuple(factors), common_site(indices))


def _by_label(table: np.ndarray) -> np.ndarray:
    """A table with one column, if all its labels use the same entry."""
    return table[:, :1] if (table == table[:, :1]).all() else table


def _place(indexing: Indexing, position: int, ndim: int, array: np.ndarray) -> np.ndarray:
    return indexing.place(position, array.reshape((1,) * (ndim - array.ndim) + array.shape))


def _casts_to_float64(variable: Variable) -> bool:
    return isinstance(ops.scalar_op(variable), scalar.Cast) and variable.dtype == "float64"
