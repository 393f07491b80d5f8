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

# A sum that falls below this share of its largest part has lost its digits, and is added up again.
_CANCELLED = 1e-6


class Sums(State):
    """An entry adds `weights[entry] * values[label, members[entry]]` to `sums[slots[entry]]`."""

    address: int
    is_whole: int
    sums: Floats  # by element: its sums, then its constants
    is_exact: int  # whether the parts add without rounding, so that the next three are not needed
    scales: Floats  # like `sums`: the largest part since it was added up
    parts: Ints  # like `sums`: how many are not zero
    by_slot: Ints2  # the entries in the order of their slots, each with its site
    first_of_slot: Ints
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
def _add_up(state: Sums, z: Ints, slot: int) -> None:
    total, scale, parts = 0.0, 0.0, 0
    for position in range(state.first_of_slot[slot], state.first_of_slot[slot + 1]):
        j, site = state.by_slot[position, 0], state.by_slot[position, 1]
        part = state.weights[j] * state.values[z[site] if site >= 0 else 0, state.members[j]]
        total, scale, parts = total + part, max(scale, abs(part)), parts + (part != 0)
    state.sums[slot], state.scales[slot], state.parts[slot] = total, scale, parts


@inlined
def _shift(state: Sums, z: Ints, site: int, label: int) -> None:
    """Give a site a label, in `z` and in the sums."""
    sums, scales, parts, slots = state.sums, state.scales, state.parts, state.slots
    first, last, weights, members = (
        state.first_entry[site + 1],
        state.first_entry[site + 2],
        state.weights,
        state.members,
    )
    old, new, is_sound = state.values[z[site]], state.values[label], True
    z[site] = label
    if state.is_exact:
        for j in range(first, last):
            sums[slots[j]] += weights[j] * (new[members[j]] - old[members[j]])
        return
    for j in range(first, last):
        slot, gone, come = slots[j], weights[j] * old[members[j]], weights[j] * new[members[j]]
        parts[slot] += int(come != 0) - int(gone != 0)
        sums[slot] = sums[slot] + (come - gone) if parts[slot] else 0.0
        scales[slot] = max(scales[slot], abs(come)) if parts[slot] else 0.0
        is_sound &= _is_sound(sums[slot], scales[slot])
    for j in range(first, first if is_sound else last):
        if not _is_sound(sums[slots[j]], scales[slots[j]]):
            _add_up(state, z, slots[j])


@inlined
def _is_sound(total: float, scale: float) -> bool:
    return (abs(total) >= _CANCELLED * scale) & (abs(total) < math.inf)


@inlined
def _evaluate(state: Sums, elements: Ints) -> float:
    if len(elements) == 0:
        return 0.0
    if state.is_whole:
        return call(state.address, (state.sums, state.floats))
    return call(state.address, (state.sums, elements))


@kernel
def _reset(state: Sums, z: Ints) -> None:
    for slot in range(len(state.sums)):
        if state.first_of_slot[slot] < state.first_of_slot[slot + 1]:
            _add_up(state, z, slot)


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
    """One summand in the given `form`. Raises `Unreadable` if it is too large or fragile."""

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

        exactness = [reader.is_exact(total) for total, _ in form.sums]
        if False in exactness and form.has_threshold():
            raise Unreadable  # Ties would round in another way than in the model's own density.

        entries = sparse.block_diag([x.matrix[at] for x, at in form.sums], format="coo")
        count = 1 if is_whole else len(form.sums[0][1])
        width = entries.shape[0] if is_whole else len(form.inputs)
        element = entries.row.astype(np.int64) % count
        slots = element * width + entries.row // count
        owners = np.broadcast_to(reader.dependences(members).owners(), member_count)[entries.col]
        order, owned = np.argsort(owners, kind="stable"), owners >= 0
        touching = (np.ones(owned.sum(), bool), (owners[owned], element[owned]))
        touched = sparse.csr_array(touching, shape=(sites.count, count))

        by_slot = np.argsort(slots[order], kind="stable")
        is_exact = all(exact is True for exact in exactness)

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
            is_exact=is_exact,
            scales=np.zeros(count * width),
            parts=np.zeros(count * width, np.int64),
            by_slot=np.column_stack([by_slot, owners[order][by_slot]]),
            first_of_slot=np.searchsorted(slots[order][by_slot], np.arange(count * width + 1)),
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
