"""How coupled sites are arranged: in rows, in a chain of rows, or in small cliques.

All of it comes from the graph and the data, never from the current labels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.factors import FactorsTerm
from pymc_allocations.targets.interface import Term

_SIMILAR = 0.6  # The cosine from which two sites' data can stand in for each other.
_MAX_COMPARED, _MAX_COMPARED_ENTRIES = 20_000, 5 * 10**7  # Comparing sites is quadratic.


@dataclass(frozen=True, eq=False)
class Rows:
    """Sites as a matrix, such that only pair factors reach out of a row, and only to the next."""

    sites: np.ndarray
    is_chain: bool  # Whether any does.
    is_joined: bool  # Whether anything couples the sites within a row.


def pair_term(conditional: Conditional) -> FactorsTerm | None:
    pairs = (x for x in conditional.coupled if isinstance(x, FactorsTerm) and x.arity == 2)
    return next(pairs, None)


def _scopes(term: Term) -> Iterator[sparse.csr_array]:
    for summand in term.summands:
        sets = summand.dependence.sets[np.unique(summand.dependence.ids)]
        yield sets[np.diff(sets.indptr) > 1]


def affected_sites(conditional: Conditional, most: float) -> sparse.csr_array | None:
    """By site, itself and those that it is coupled to; None if they average more than `most`."""
    count = conditional.sites.count
    if not all(term.summands for term in conditional.coupled):
        return None
    scopes = [x for term in conditional.coupled for x in _scopes(term)]
    # Scopes may overlap, so this only keeps the product below from being huge.
    if sum(np.square(np.diff(x.indptr), dtype=float).sum() for x in scopes) > 16 * most * count:
        return None
    joined = sparse.vstack([sparse.eye_array(count, dtype=bool), *scopes], format="csr")
    affected = sparse.csr_array(joined.T @ joined).sorted_indices()
    return affected if affected.nnz <= most * count else None


def as_rows(conditional: Conditional, matrix: np.ndarray) -> Rows | None:
    """Check that a matrix of all sites is such an arrangement."""
    row_of = np.empty(matrix.size, np.int64)
    row_of[matrix] = np.arange(len(matrix))[:, None]
    is_chain = is_joined = False
    for term in conditional.coupled:
        if not term.summands:
            return None
        for scopes in _scopes(term):
            rows, starts = row_of[scopes.indices], scopes.indptr[:-1]
            spans = np.maximum.reduceat(rows, starts) - np.minimum.reduceat(rows, starts)
            if spans.max(initial=0) > (term is pair_term(conditional)):
                return None
            is_chain, is_joined = is_chain or bool(spans.any()), is_joined or not spans.all()
    return Rows(matrix, bool(is_chain), bool(is_joined))


def along(conditional: Conditional, axis: int) -> np.ndarray | None:
    """A row of sites for each index of an axis, if all the variables have that axis alike."""
    parts = [
        np.arange(span.start, span.stop).reshape(x.shape) for x, span in conditional.sites.parts
    ]
    if any(not -x.ndim <= axis < x.ndim or x.shape[axis] != parts[0].shape[axis] for x in parts):
        return None
    return np.hstack([np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in parts])


def find_rows(conditional: Conditional) -> Rows | None:
    """The arrangement with the shortest rows, along an axis or in flat order, if there is one."""
    sites = conditional.sites
    matrices = [along(conditional, axis) for axis in range(len(sites.codings[0].shape))]
    candidates = [np.arange(sites.count)[:, None], *(x for x in matrices if x is not None)]
    found = [rows for x in candidates if len(x) > 1 and (rows := as_rows(conditional, x))]
    # Independent chains side by side also form independent rows, the other way round.
    return min(
        found, key=lambda x: (x.is_joined and not x.is_chain, x.sites.shape[1]), default=None
    )


def find_chains(conditional: Conditional) -> Rows | None:
    """Rows whose columns are chains: no site has more than two neighbours by pair factors."""
    pairs = pair_term(conditional)
    if pairs is None:
        return None
    linked = pairs.state.scopes[pairs.state.scopes[:, 1] >= 0]
    rows = find_rows(conditional) if np.bincount(linked.ravel()).max(initial=0) <= 2 else None
    return rows if rows and rows.is_chain else None


def cliques(conditional: Conditional, largest: int) -> np.ndarray:
    """Number the sites so that those that had best move together share a number."""
    count = conditional.sites.count
    local = [x for term in conditional.coupled for x in _scopes(term)]
    local = [x[np.diff(x.indptr) <= largest] for x in local]
    scopes = sparse.vstack([sparse.csr_array((0, count)), *local], format="csr")
    _, numbers = csgraph.connected_components(scopes.T @ scopes, directed=False)
    too_large = np.bincount(numbers)[numbers] > largest
    numbers = np.where(too_large, count + np.arange(count), numbers)

    members: dict[int, list[int]] = {number: [] for number in numbers.tolist()}
    for site, number in enumerate(numbers.tolist()):
        members[number].append(site)
    for first, second in _similar_pairs(conditional):
        kept, absorbed = numbers[first], numbers[second]
        if kept != absorbed and len(members[kept]) + len(members[absorbed]) <= largest:
            numbers[members[absorbed]] = kept
            members[kept] += members.pop(absorbed)
    return np.unique(numbers, return_inverse=True)[1]


def _similar_pairs(conditional: Conditional) -> list[tuple[int, int]]:
    """Each site with the one whose data are most like its own, the most alike first."""
    count, found = conditional.sites.count, list[tuple[float, int, int]]()
    for term in conditional.coupled if count <= _MAX_COMPARED else ():
        if (design := term.design()) is None:
            continue
        design = design[:, np.unique(design.indices)]
        if design.shape[1] < 10 or math.prod(design.shape) > _MAX_COMPARED_ENTRIES:
            continue  # In so few sums, all sites look alike.
        rows = design.toarray()
        rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)).astype(np.float32)
        for start in range(0, count, 512):
            cosines = np.abs(rows[start : start + 512] @ rows.T)
            np.fill_diagonal(cosines[:, start:], 0)
            found += zip(cosines.max(1), range(start, count), cosines.argmax(1), strict=False)
    return [
        (first, second)
        for cosine, first, second in sorted(found, reverse=True)
        if cosine > _SIMILAR
    ]
