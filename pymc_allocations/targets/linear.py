"""Terms that see the labels through running sums, which a change of one site updates in place."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from pymc_allocations.kernels.compile import call, helper, inlined, kernel
from pymc_allocations.kernels.state import Floats, Floats2, Ints, Ints2, State
from pymc_allocations.structure.elementwise import OfSums
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sums import MAX_ENTRIES, SumReader
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.compiled import (
    ByLabel,
    Hoisted,
    compile_by_element,
    compile_callable,
    hoist,
    log_weight_sum,
)
from pymc_allocations.targets.interface import (
    ALTERNATIVES,
    CANDIDATES,
    COUPLING,
    RELABEL,
    RESET,
    Term,
)

# What is left of a sum whose parts cancel, relative to them. A sum of nothing must be exactly 0.
_ROUNDING = 2.0**-46


class Sums(State):
    """An entry adds `weights[entry] * values[label, members[entry]]` to `sums[slots[entry]]`."""

    address: int
    is_whole: int
    sums: Floats  # by element: its sums, then its constants
    noise: Floats  # like `sums`; 0 for a constant
    floats: Floats  # what a function of the whole reads besides
    values: Floats2
    first_entry: Ints  # by site, after the entries of no site
    slots: Ints
    members: Ints
    weights: Floats
    first_element: Ints  # by site
    elements: Ints
    visited: Ints  # by element, the last value of `clock` that listed it
    listed: Ints
    clock: int


@helper
def _add_up(state: Sums, z: Ints) -> None:
    sums, noise, slots = state.sums, state.noise, state.slots
    for slot in slots:
        sums[slot] = noise[slot] = 0.0
    for site in range(-1, len(z)):
        values = state.values[z[site] if site >= 0 else 0]
        for j in range(state.first_entry[site + 1], state.first_entry[site + 2]):
            part = state.weights[j] * values[state.members[j]]
            sums[slots[j]] += part
            noise[slots[j]] += _ROUNDING * abs(part)


@inlined
def _shift(state: Sums, z: Ints, site: int, label: int) -> None:
    """Give a site a label, in `z` and in the sums."""
    sums, noise, slots, members = state.sums, state.noise, state.slots, state.members
    old, new, check = state.values[z[site]], state.values[label], 0.0
    z[site] = label
    for j in range(state.first_entry[site + 1], state.first_entry[site + 2]):
        change, slot = state.weights[j] * (new[members[j]] - old[members[j]]), slots[j]
        noise[slot] = max(noise[slot], _ROUNDING * abs(change))
        total = sums[slot] + change
        sums[slot] = 0.0 if abs(total) < noise[slot] else total
        check += total
    if not math.isfinite(check):  # An infinite part cannot be subtracted again.
        _add_up(state, z)


@inlined
def _evaluate(state: Sums, elements: Ints) -> float:
    if len(elements) == 0:
        return 0.0
    if state.is_whole:
        return call(state.address, (state.sums, state.floats))
    return call(state.address, (state.sums, elements))


@kernel
def _reset(state: Sums, z: Ints) -> None:
    _add_up(state, z)


@kernel
def _relabel(state: Sums, z: Ints, site: int, label: int) -> None:
    current = z[site]
    _shift(state, z, site, label)
    z[site] = current


@inlined
def _list_elements(state: Sums, sites: Ints) -> int:
    """Put the elements that any of the sites touch in `listed`, and count them."""
    state.clock += 1
    count, clock, visited, listed = 0, state.clock, state.visited, state.listed
    for site in sites:
        for element in state.elements[state.first_element[site] : state.first_element[site + 1]]:
            if visited[element] != clock:
                visited[element], listed[count] = clock, element
                count += 1
        if count == len(listed):
            break
    return count


@kernel
def _coupling(state: Sums, z: Ints, sites: Ints) -> float:
    return _evaluate(state, state.listed[: _list_elements(state, sites)])


@kernel
def _candidates(state: Sums, z: Ints, sites: Ints, labels: Ints2, weights: Floats) -> None:
    """`labels` has one more column than there are candidates, with the current labels."""
    elements = state.listed[: _list_elements(state, sites)]
    for candidate in range(len(weights) + 1):
        for place in range(len(sites)):
            if z[sites[place]] != labels[place, candidate]:
                _shift(state, z, sites[place], labels[place, candidate])
        if candidate < len(weights):
            weights[candidate] += _evaluate(state, elements)


@kernel
def _alternatives(state: Sums, z: Ints, site: int, weights: Floats) -> None:
    elements = state.elements[state.first_element[site] : state.first_element[site + 1]]
    label = z[site]
    for _ in range(len(weights)):  # The last label of the round is the current one.
        label = label + 1 if label + 1 < len(weights) else 0
        _shift(state, z, site, label)
        weights[label] += _evaluate(state, elements)


class LinearTerm(Term):
    """One summand in the given `form`. Raises `Unreadable` if that has too many entries."""

    kind = "linear"
    state: Sums

    def __init__(
        self, reader: SumReader, summand: Summand, form: OfSums, compile_kwargs: Mapping[str, Any]
    ) -> None:
        self.summands, self.origins = [summand], [summand.origin]
        self.kernels = {
            RESET: _reset,
            RELABEL: _relabel,
            COUPLING: _coupling,
            ALTERNATIVES: _alternatives,
            CANDIDATES: _candidates,
        }
        sites, is_whole = reader.sites, form.inputs[0].ndim > 0
        members = pt.concatenate([x.members.ravel().astype("float64") for x, _ in form.sums])
        member_count = sites.facts.dimensions(members)[0]
        entry_count = sum(np.diff(x.matrix.indptr)[at].sum() for x, at in form.sums)
        if max(entry_count, sites.label_count * member_count) > MAX_ENTRIES:
            raise Unreadable

        entries = sparse.block_diag([x.matrix[at] for x, at in form.sums], format="coo")
        count = 1 if is_whole else len(form.sums[0][1])
        width = entries.shape[0] if is_whole else len(form.inputs)
        element = entries.row.astype(np.int64) % count
        slots = element * width + entries.row // count
        owners = np.broadcast_to(reader.dependences(members).owners(), member_count)[entries.col]
        order, owned = np.argsort(owners, kind="stable"), owners >= 0
        touching = (np.ones(owned.sum(), bool), (owners[owned], element[owned]))
        touched = sparse.csr_array(touching, shape=(sites.count, count))

        if is_whole:
            floats = pt.dvector("floats")
            output, self._hoisted = hoist(
                sites, log_weight_sum([form.output]), form.inputs[0], floats, compile_kwargs
            )
            self._function = compile_callable(form.inputs[0], floats, output)
        else:
            self._hoisted = Hoisted(sites, [x for x, _ in form.constants], compile_kwargs)
            self._function = compile_by_element(form.inputs, form.output)
        picks = [
            at + start for (_, at), start in zip(form.constants, self._hoisted.ends, strict=False)
        ]
        self._constants = np.array(picks, int).reshape(-1, count).T
        self.state = Sums(
            address=self._function.address,
            is_whole=is_whole,
            sums=np.zeros(count * width),
            noise=np.zeros(count * width),
            floats=self._hoisted.values,
            values=np.zeros((sites.label_count, member_count)),
            first_entry=np.searchsorted(owners[order], np.arange(-1, sites.count + 1)),
            slots=slots[order],
            members=entries.col[order].astype(np.int64),
            weights=entries.data[order],
            first_element=touched.indptr.astype(np.int64),
            elements=touched.indices.astype(np.int64),
            visited=np.zeros(count, np.int64),
            listed=np.zeros(count, np.int64),
            clock=0,
        )
        self._constant_slots = self.state.sums.reshape(count, width)[:, width - len(picks) :]
        self._members = ByLabel(sites, members, compile_kwargs)
        self.cost = (300.0 if is_whole else 10.0) + (
            3 * entry_count + 8 * touched.nnz
        ) / sites.count

    def refresh(self, point: Point) -> None:
        self._hoisted.refresh(point)
        self._constant_slots[:] = self._hoisted.values[self._constants]
        for label, values in self._members.changed(point):
            self.state.values[label] = values

    def design(self) -> sparse.csr_array:
        """How much each site weighs in each sum, by site, as far as the data say."""
        state, start = self.state, self.state.first_entry[1]
        rows = (state.weights[start:], state.slots[start:], state.first_entry[1:] - start)
        return sparse.csr_array(rows, shape=(len(state.first_entry) - 2, len(state.sums)))
