"""Terms in which each element touches a few sites: a table for each set of sites."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import as_log_weight
from pymc_allocations.kernels.state import Floats, Ints, Ints2, State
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
    strides: Ints2  # by element and colour
    labels: Ints  # by colour


@kernel
def _store(part: _Round) -> None:
    strides, labels = part.strides, part.labels
    for j in range(len(part.elements)):
        position, counts = part.starts[j], True
        for colour in range(len(labels)):
            position += labels[colour] * strides[j, colour]
            # A factor meets each of its states again under every label of a colour that it lacks.
            counts &= strides[j, colour] > 0 or labels[colour] == 0
        if counts:
            part.table[position] += as_log_weight(part.values[part.elements[j]])


def _scopes_by_element(sites: Sites, summand: Summand, arity: int) -> np.ndarray:
    dependence = summand.dependence
    ids = np.broadcast_to(dependence.ids, sites.facts.dimensions(summand.tensor)).ravel()
    sets = dependence.sets.sorted_indices()
    places = sets.indptr[ids, None] + np.arange(arity)
    inside = places < sets.indptr[ids + 1, None]
    return np.where(inside, sets.indices.take(places, mode="clip"), -1).astype(np.int64)


class FactorsTerm(Term):
    """Raises `Unreadable` if the tables would be too large, or take too many evaluations."""

    kind = "factors"
    state: Factors

    def __init__(
        self, sites: Sites, summands: Sequence[Summand], compile_kwargs: Mapping[str, Any]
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
        padded = np.concatenate([_scopes_by_element(sites, x, arity) for x in summands])
        factor_of, columns = classify(list(padded.T + 1))
        scopes = np.column_stack(columns) - 1
        rounds = colourings(scopes, sites.count, evaluations // size)
        if rounds is None:
            raise Unreadable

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

        self._rounds, values = [], np.zeros(len(padded))
        for colours, served in rounds:
            elements = np.flatnonzero(np.isin(factor_of, served))
            by_colour = np.zeros((len(elements), arity), np.int64)
            rows, places = np.nonzero(padded[elements] >= 0)
            by_colour[rows, colours[padded[elements[rows], places]]] = strides[places]
            labels = np.zeros(arity, np.int64)
            self._rounds.append(
                (
                    colours,
                    _Round(table, values, elements, factor_of[elements] * size, by_colour, labels),
                )
            )
        self._evaluate = sites.graph.function([tensor], compile_kwargs, [sites.labels])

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
