"""Each row's prior and likelihood under each label, where rows are independent given the rest."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar

from pymc_allocations.analysis.fit import Fit, quoted
from pymc_allocations.analysis.graph import TraceGraph
from pymc_allocations.analysis.uniform import at_one_label
from pymc_allocations.analysis.urn import Urn
from pymc_allocations.memory import check_memory
from pymc_allocations.structure.dependence import Dependence, Dependences, union
from pymc_allocations.structure.ops import scalar_op
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.support import is_partition
from pymc_allocations.structure.terms import Summand, split_densities


def log_sum(table: np.ndarray) -> np.ndarray:
    """The logsumexp over labels, several times as fast as SciPy's."""
    top = table.max(0)
    top[np.isinf(top)] = 0
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(table - top).sum(0))


def normalised(table: np.ndarray) -> np.ndarray:
    """The softmax over labels."""
    weights = np.exp(table - table.max(0))
    weights /= weights.sum(0)
    return weights


def pick(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a label for each row."""
    left, labels = rng.random(probabilities.shape[1]), np.zeros(probabilities.shape[1], np.int64)
    for share in probabilities[:-1]:
        left -= share
        labels += left >= 0
    return labels


class _AsWritten(Dependences):
    """Here `slope[z] * x` depends on a row's label even where x is 0."""

    def _elementwise(self, variable: Variable, touched: list[Variable]) -> Dependence:
        if isinstance(scalar_op(variable), scalar.Mul):
            return functools.reduce(union, map(self, touched))
        return super()._elementwise(variable, touched)


def _whole_rows(owners: np.ndarray, count: int) -> np.ndarray:
    """If an axis runs over the rows, also the elements that no label touches get their row."""
    for axis in np.flatnonzero(np.equal(owners.shape, count)):
        positions = np.arange(count).reshape(-1, *[1] * (owners.ndim - 1 - axis))
        if ((owners < 0) | (owners == positions)).all():
            return np.broadcast_to(positions, owners.shape)
    return owners


class RowTerms:
    """The summands that touch the labels: the observed variables' are the likelihood, and all
    others the prior, except for that of a partition, which is an `Urn`.

    Attributes
    ----------
    coupling
        The variables of the model in whose density an element depends on several rows.
    """

    def __init__(self, graph: TraceGraph, sites: Sites) -> None:
        self.graph, self.sites, self.dependences = graph, sites, Dependences(sites)
        rv = sites.codings[0].rv
        densities = [x for x in sites.densities.items() if not (x[0] is rv and is_partition(rv))]
        summands = split_densities(sites, self.dependences, [*densities, *sites.limits.items()])
        observed = set(graph.model.observed_RVs)
        self.likelihood = [x for x in summands if x.origin in observed]
        self.prior = [x for x in summands if x.origin not in observed]
        self.coupling = [x.origin for x in summands if x.dependence.widest > 1]

    def owners(self, tensor: Variable) -> np.ndarray:
        """The row of each element of a tensor that does not couple rows, or -1."""
        owners = self.dependences(tensor).owners()
        if (owners < 0).any():
            written = _AsWritten(self.sites)(tensor)
            owners = np.where(written.widths == 1, written.owners(), owners)
        return np.broadcast_to(owners, self.sites.facts.dimensions(tensor))

    def check_independent(self, consequence: str) -> None:
        if self.coupling:
            in_likelihood = [x for x in self.coupling if x in self.graph.model.observed_RVs]
            names = quoted(x.name for x in in_likelihood or self.coupling)
            raise ValueError(
                f"The {'likelihood' if in_likelihood else 'prior'} couples the rows of "
                f"{self.sites.names}: a term of {names} depends on several labels at once. "
                + consequence
            )


class Tables:
    """Evaluates `RowTerms`. `seen` marks the elements of an observed variable that count."""

    def __init__(
        self, terms: RowTerms, draws: int, seen: Mapping[Variable, np.ndarray] | None = None
    ) -> None:
        graph, sites = terms.graph, terms.sites
        self._terms, self._sites, self._seen = terms, sites, seen or {}
        check_memory(
            8 * sites.count * sites.label_count,
            f"A table of the {sites.count:,} rows of {sites.names} by {sites.label_count:,} labels",
            "Use fewer rows or fewer labels.",
        )
        label = pt.lscalar("label")
        totals = graph.folded([self._by_row(terms.prior), self._by_row(terms.likelihood)])
        totals = at_one_label(sites, totals, label)
        self.needs = graph.needs(totals)
        self._evaluate = graph.evaluator(totals, draws * sites.label_count, [label])

    def _by_row(self, summands: Sequence[Summand]) -> Variable:
        count = self._sites.count
        parts = []
        for summand in summands:
            shape = self._sites.facts.dimensions(summand.tensor)
            owners = self._terms.owners(summand.tensor)
            if summand.origin in self._seen and self._seen[summand.origin].shape == shape:
                owners = np.where(self._seen[summand.origin], _whole_rows(owners, count), -1)
            if shape[:1] == (count,) and (np.arange(count) == owners.T).all():
                parts.append(summand.tensor.sum(tuple(range(1, len(shape)))))
            elif (owned := np.flatnonzero(owners >= 0)).size:
                elements = summand.tensor.ravel()[owned]
                parts.append(pt.zeros(count, "float64")[owners.ravel()[owned]].inc(elements))
        return sum(parts[1:], parts[0]) if parts else pt.zeros(count, "float64")

    def __call__(
        self, point: dict[str, np.ndarray], urn: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log prior, not normalised, and the log likelihood, both by label and row."""
        both = np.empty((2, self._sites.label_count, self._sites.count))
        possible = np.ones(both.shape[1], bool) if urn is None else np.isfinite(urn).any(1)
        both[:, ~possible] = 0
        for label in np.flatnonzero(possible):
            both[0, label], both[1, label] = self._evaluate(point, np.array(label))
        both[np.isnan(both)] = -np.inf
        if urn is not None:
            both[0] += urn
        return both[0], both[1]


class Conditionals:
    """The tables of a fit's own rows, draw by draw."""

    def __init__(self, fit: Fit, terms: RowTerms, draws: int) -> None:
        self._fit, self._tables = fit, Tables(terms, draws)
        self._urn = Urn(fit) if is_partition(fit.coding.rv) else None

    def tables(self, draw: int) -> tuple[np.ndarray, np.ndarray]:
        urn = self._urn.for_each_row(draw) if self._urn else None
        return self._tables(self._fit.point(draw, self._tables.needs), urn)

    def probabilities(self, draw: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The probability of each label for some rows, given everything else in a draw."""
        prior, likelihood = self.tables(draw)
        with np.errstate(invalid="ignore"):
            probabilities = normalised(prior[:, rows] + likelihood[:, rows])
        if np.isnan(probabilities[0]).any():
            raise ValueError(
                f"In a draw of the result, no label is possible for a row of '{self._fit.name}'. "
                "Pass the model with the data that it was sampled on."
            )
        return probabilities
