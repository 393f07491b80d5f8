"""Terms in which each element touches a few sites: a table for each set of sites."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import as_log_weight
from pymc_allocations.kernels.state import Floats, Ints, Ints2, State
from pymc_allocations.structure.copies import with_copies
from pymc_allocations.structure.dependence import Dependence, Dependences
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.indexing import classify
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.colouring import by_site, colourings
from pymc_allocations.targets.interface import ALTERNATIVES, COUPLING, RELABEL, RESET, Term

_MAX_ENTRIES, _MAX_EVALUATIONS = 2 * 10**8, 65_536


class Factors(State):
    """Factor `f` has the log weight `table[f * size + sum(z[scopes[f, j]] * labels**j)]`."""

    table: Floats
    size: int
    label_count: int
    scopes: Ints2  # padded with -1
    first_factor: Ints  # by site, into the next two
    factors: Ints
    strides: Ints
    current: Ints  # by factor, the position in `table` under the current labels
    visited: Ints  # by factor, the last value of `clock` that counted it
    clock: int

    @classmethod
    def none(cls, site_count: int) -> "Factors":
        nothing, first = np.zeros(0, np.int64), np.zeros(site_count + 1, np.int64)
        return cls(np.zeros(0), 0, 0, nothing.reshape(0, 2), first, *[nothing] * 4, 0)  # type: ignore


@kernel
def _reset(state: Factors, z: Ints) -> None:
    scopes, current = state.scopes, state.current
    for factor in range(len(scopes)):
        position, stride = factor * state.size, 1
        for site in scopes[factor]:
            position += stride * z[site] if site >= 0 else 0
            stride *= state.label_count
        current[factor] = position


@kernel
def _relabel(state: Factors, z: Ints, site: int, label: int) -> None:
    for j in range(state.first_factor[site], state.first_factor[site + 1]):
        state.current[state.factors[j]] += (label - z[site]) * state.strides[j]


@kernel
def _coupling(state: Factors, z: Ints, sites: Ints) -> float:
    state.clock += 1
    total, clock, visited = 0.0, state.clock, state.visited
    for site in sites:
        for factor in state.factors[state.first_factor[site] : state.first_factor[site + 1]]:
            if visited[factor] != clock:
                visited[factor] = clock
                total += state.table[state.current[factor]]
    return total


@kernel
def _alternatives(state: Factors, z: Ints, site: int, weights: Floats) -> None:
    table, current, factors, strides = state.table, state.current, state.factors, state.strides
    for j in range(state.first_factor[site], state.first_factor[site + 1]):
        stride = strides[j]
        position = current[factors[j]] - z[site] * stride
        for label in range(len(weights)):
            weights[label] += table[position + label * stride]


class _Round(State):
    """The elements that one colouring tabulates."""

    table: Floats
    values: Floats  # all elements, at the latest evaluation
    elements: Ints
    starts: Ints  # by element, where its factor's table begins
    # By element and colour; 0 for a colour that it lacks, -1 - c for a second copy of c's site.
    strides: Ints2
    labels: Ints  # by colour


@kernel
def _store(part: _Round) -> None:
    strides, labels = part.strides, part.labels
    for j in range(len(part.elements)):
        position, counts = part.starts[j], True
        for colour in range(len(labels)):
            stride = strides[j, colour]
            if stride > 0:
                position += labels[colour] * stride
            else:  # Count each state once, and only states that one label per site can give.
                counts &= labels[colour] == (labels[-1 - stride] if stride else 0)
        if counts:
            part.table[position] += as_log_weight(part.values[part.elements[j]])


def scopes_by_element(sites: Sites, dependence: Dependence, tensor: Variable) -> np.ndarray:
    ids = np.broadcast_to(dependence.ids, sites.facts.dimensions(tensor))
    sets = dependence.sets.sorted_indices()
    places = sets.indptr[ids, None] + np.arange(dependence.widest)
    inside = places < sets.indptr[ids + 1, None]
    return np.where(inside, sets.indices.take(places, mode="clip"), -1).astype(np.int64)


class _Tabulation(NamedTuple):
    """Colourings of some sites under which a vector of elements visits all its states."""

    sites: Sites
    tensor: Variable
    scopes: np.ndarray  # by element
    rounds: list[tuple[np.ndarray, np.ndarray]] | None


def _tabulation(
    sites: Sites, dependences: Dependences, tensor: Variable, limit: int
) -> _Tabulation:
    scopes = scopes_by_element(sites, dependences(tensor), tensor)
    return _Tabulation(sites, tensor, scopes, colourings(scopes, sites.count, limit))


def _strides_by_colour(
    scopes: np.ndarray, coloured: np.ndarray, colours: np.ndarray, sites: Sites
) -> np.ndarray:
    """`_Round.strides`, for elements whose `scopes` the `coloured` sites or copies stand for."""
    by_colour, rows = np.zeros(scopes.shape, np.int64), np.arange(len(scopes))
    first_colour = np.full(scopes.shape, -1)
    for column in coloured.T:
        row, copies = rows[column >= 0], column[column >= 0]
        place = (scopes[row] == copies[:, None] % sites.count).argmax(1)
        twin = first_colour[row, place]
        by_colour[row, colours[copies]] = np.where(twin < 0, sites.label_count**place, -1 - twin)
        first_colour[row, place] = np.where(twin < 0, colours[copies], twin)
    return by_colour


class FactorsTerm(Term):
    """Raises `Unreadable` if the tables would be too large, or take too many evaluations."""

    kind = "factors"
    state: Factors

    def __init__(
        self,
        sites: Sites,
        dependences: Dependences,
        summands: Sequence[Summand],
        compile_kwargs: Mapping[str, Any],
    ) -> None:
        self.arity = arity = max(summand.dependence.widest for summand in summands)
        size, count = (
            sites.label_count**arity,
            sum(sites.facts.size(x.tensor) or 0 for x in summands),
        )
        tensor = pt.concatenate([summand.tensor.ravel() for summand in summands])
        self._is_fixed, self._filled = sites.facts.inputs(tensor) <= {sites.labels}, False
        # Tabulating must not take many more evaluations than a sweep on the general path would.
        worthwhile = max(4096 if self._is_fixed else 256, 4 * sites.count * sites.label_count)
        evaluations = min(worthwhile, _MAX_EVALUATIONS)
        if size > evaluations or size * count > _MAX_ENTRIES:
            raise Unreadable
        plan = own = _tabulation(sites, dependences, tensor, evaluations // size)
        if not self._is_fixed and (own.rounds is None or len(own.rounds) > 1):
            copies, over_copies = with_copies(sites, dependences, tensor)
            other = _tabulation(copies, Dependences(copies), over_copies, 1)
            plan = other if other.rounds and other.scopes.shape == own.scopes.shape else own
        if plan.rounds is None:
            raise Unreadable
        factor_of, columns = classify(list(own.scopes.T + 1))
        scopes = np.column_stack(columns) - 1

        self.summands, self.origins = summands, [summand.origin for summand in summands]
        self.kernels = {
            RESET: _reset,
            RELABEL: _relabel,
            COUPLING: _coupling,
            ALTERNATIVES: _alternatives,
        }
        first, factors, places = by_site(scopes, sites.count)
        table, strides = np.zeros(len(scopes) * size), sites.label_count ** np.arange(arity)
        current, visited = np.zeros((2, len(scopes)), np.int64)
        self.state = Factors(
            table,
            size,
            sites.label_count,
            scopes,
            first,
            factors,
            strides[places],
            current,
            visited,
            0,
        )
        self.cost = 3.0 + 1.5 * len(factors) / sites.count

        self._rounds, values = [], np.zeros(len(factor_of))
        for colours, elements in plan.rounds:
            by_colour = _strides_by_colour(
                own.scopes[elements], plan.scopes[elements], colours, sites
            )
            starts, labels = factor_of[elements] * size, np.zeros(arity, np.int64)
            self._rounds.append(
                (colours, _Round(table, values, elements, starts, by_colour, labels))
            )
        self._evaluate = sites.graph.function([plan.tensor], compile_kwargs, [plan.sites.labels])

    def refresh(self, point: Point) -> None:
        if self._is_fixed and self._filled:
            return
        self.state.table.fill(0)
        for colours, part in self._rounds:
            for labels in itertools.product(range(self.state.label_count), repeat=self.arity):
                part.labels[:] = labels
                part.values[:] = self._evaluate(point, part.labels[colours])[0]
                _store(part)
        self._filled = True
