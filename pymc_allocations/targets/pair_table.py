"""The rows term of a permutation or a matching, which has about as many labels as sites.

Refilling so large a table for every draw would cost more than the moves. What involves no other
variable is therefore tabulated once, and the rest once for each class of labels that it cannot
tell apart: a weight for each link has two classes, linked or not.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import basic as scalar

from pymc_allocations.kernels.compile import inlined, kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.kernels.state import Floats2, Ints, State
from pymc_allocations.structure import ops
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.compiled import ByLabel, hoist
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import SCORE, Term
from pymc_allocations.targets.rows import check_size


class PairTable(State):
    fixed: Floats2  # by site and label
    varying: Floats2  # by class and site
    classes: Ints  # by label


@inlined
def pair_score(table: PairTable, site: int, label: int) -> float:
    return table.fixed[site, label] + table.varying[table.classes[label], site]


@kernel
def _score(table: PairTable, site: int, label: int) -> float:
    return pair_score(table, site, label)


def _is_fixed(sites: Sites, tensor: Variable) -> bool:
    return sites.facts.inputs(tensor) <= {sites.labels}


def _addends(sites: Sites, tensor: Variable) -> Iterator[Variable]:
    """Tensors that add up to this one, as many as possible of them free of other variables."""
    op, operands = ops.scalar_op(tensor), tensor.owner.inputs if tensor.owner else []
    if _is_fixed(sites, tensor) or not sites.touches(tensor):
        yield tensor
    elif isinstance(op, scalar.Add):
        for operand in operands:
            yield from _addends(sites, operand)
    elif isinstance(op, scalar.Switch):
        yield from (pt.switch(operands[0], x, 0) for x in _addends(sites, operands[1]))
        yield from (pt.switch(operands[0], 0, x) for x in _addends(sites, operands[2]))
    elif isinstance(ops.op_of(tensor), ops.INDEXING) and (shift := _shifted(sites, operands[0])):
        yield from (tensor.owner.op(shift[0], *operands[1:]), shift[1])
    else:
        yield tensor


def _shifted(sites: Sites, table: Variable) -> tuple[Variable, Variable] | None:
    """A table as fixed data plus one number, if it is that."""
    table = ops.bare(table)
    if not isinstance(ops.scalar_op(table), scalar.Add) or sites.touches(table):
        return None
    data = [x for x in table.owner.inputs if sites.facts.fixed(x)]
    shifts = [x for x in table.owner.inputs if not sites.facts.fixed(x)]
    if not data or not shifts or any(sites.facts.size(x) != 1 for x in shifts):
        return None
    return pt.add(*data), pt.add(*(x.sum() for x in shifts))


def _label_classes(
    sites: Sites, vector: Variable, compile_kwargs: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """One label of each class, and the class of each label.

    Labels are alike if they agree in all that `vector` computes from the labels alone.
    """
    mixed = [x for x in ancestors([vector]) if x.owner and not _is_fixed(sites, x)]
    operands = dict.fromkeys(x for y in mixed for x in y.owner.inputs)
    seen = [x for x in operands if sites.touches(x) and _is_fixed(sites, x)]
    if not seen:
        return np.zeros(1, np.int64), np.zeros(sites.label_count, np.int64)
    if not all(isinstance(x.type, pt.TensorType) for x in seen):
        return np.arange(sites.label_count), np.arange(sites.label_count)
    joined = pt.concatenate([x.ravel().astype("float64") for x in seen])
    by_label = ByLabel(sites, joined, compile_kwargs).changed({})
    digests = [hashlib.sha256(values.tobytes()).hexdigest() for _, values in by_label]
    return np.unique(digests, return_index=True, return_inverse=True)[1:]


class PairTableTerm(Term):
    kind = "rows"
    cost = 5.0
    state: PairTable

    def __init__(
        self, sites: Sites, summands: Sequence[Summand], compile_kwargs: Mapping[str, Any]
    ) -> None:
        check_size(sites, 2 * sites.count * sites.label_count)
        self.origins, self.kernels = [x.origin for x in summands], {SCORE: _score}
        vectors, owners = {True: [], False: []}, []  # type: ignore[var-annotated]
        for summand in summands:
            shape = sites.facts.dimensions(summand.tensor)
            owners.append(np.broadcast_to(summand.dependence.owners(), shape).ravel())
            addends = list(_addends(sites, summand.tensor))
            for is_fixed, parts in vectors.items():
                alike = [x for x in addends if _is_fixed(sites, x) == is_fixed]
                parts.append(pt.add(np.zeros(shape), *alike).ravel())
        self._bins, self._labels = np.concatenate(owners) + 1, np.zeros(sites.count, np.int64)
        fixed, varying = pt.concatenate(vectors[True]), pt.concatenate(vectors[False])

        table = np.zeros((sites.count, sites.label_count))
        for label, values in ByLabel(sites, fixed, compile_kwargs).changed({}):
            table[:, label] = self._by_site(values)
        self.varies = not _is_fixed(sites, varying)
        self._examples, classes = _label_classes(sites, varying, compile_kwargs)
        self.state = PairTable(table, np.zeros((len(self._examples), sites.count)), classes)
        if self.varies:
            floats = pt.dvector("floats")
            varying, self._hoisted = hoist(sites, varying, sites.labels, floats, compile_kwargs)
            self._evaluate = sites.graph.function([varying], compile_kwargs, [sites.labels, floats])

    @property
    def refresh_cost(self) -> float:
        """Rough nanoseconds."""
        return self.varies * len(self._examples) * (15_000 + 10 * len(self._bins))

    def _by_site(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._bins, np.fmax(values, IMPOSSIBLE), len(self._labels) + 1)[1:]

    def refresh(self, point: Point) -> None:
        if not self.varies:
            return
        self._hoisted.refresh(point)
        for scores, label in zip(self.state.varying, self._examples, strict=True):
            self._labels.fill(label)
            scores[:] = self._by_site(self._evaluate(point, self._labels, self._hoisted.values)[0])

    def scores(self) -> np.ndarray:
        """The whole table, by site and label."""
        return self.state.fixed + self.state.varying.T[:, self.state.classes]

    def describe(self) -> str:
        refilled = f", evaluated for {len(self._examples):,} of the labels in every draw"
        return super().describe() + (refilled if self.varies else ", tabulated once")


class PairingConditional(Conditional):
    """The conditional of a permutation or a matching. Its moves keep the variable's constraint."""

    rows_term = PairTableTerm

    @property
    def table(self) -> PairTableTerm | None:
        return next((x for x in self.terms if isinstance(x, PairTableTerm)), None)

    @property
    def is_partial(self) -> bool:
        return bool(self.sites.codings[0].low < 0)
