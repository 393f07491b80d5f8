"""Colour sites so that a few evaluations of a vectorised term visit every state of every factor."""

import numpy as np
from scipy import sparse

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import fill
from pymc_allocations.kernels.state import Ints, Ints2, State


class _Problem(State):
    scopes: Ints2  # sites by factor, padded with -1
    first_factor: Ints  # by site
    factors: Ints
    colours: Ints  # by site; -1 until chosen
    clashes: Ints  # by colour


@kernel
def _colour_greedily(problem: _Problem) -> None:
    colours, clashes = problem.colours, problem.clashes
    for site in range(len(colours)):
        if colours[site] >= 0:
            continue
        fill(clashes, 0)
        for factor in problem.factors[problem.first_factor[site] : problem.first_factor[site + 1]]:
            for other in problem.scopes[factor]:
                if other >= 0 and colours[other] >= 0:
                    clashes[colours[other]] += 1
        best = 0
        for colour in range(len(clashes)):
            best = colour if clashes[colour] < clashes[best] else best
        colours[site] = best


def by_site(scopes: np.ndarray, site_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each site's factors begin, those factors, and the site's place in each."""
    factors, places = np.nonzero(scopes >= 0)
    shape = (site_count, len(scopes))
    incidence = sparse.csr_array((places + 1, (scopes[factors, places], factors)), shape=shape)
    return incidence.indptr.astype(np.int64), incidence.indices.astype(np.int64), incidence.data - 1


def colourings(
    scopes: np.ndarray, site_count: int, limit: int
) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """Colours by site, each with the factors whose sites all differ in colour under it.

    There are as many colours as the largest scope has sites. One colouring serves a chain or a
    grid, and about log2(sites) serve all pairs. None if it takes more than `limit`.
    """
    remaining, found = np.arange(len(scopes)), list[tuple[np.ndarray, np.ndarray]]()
    while len(remaining):
        if len(found) >= limit:
            return None
        left, colours = scopes[remaining], np.full(site_count, -1)
        first = left[0][left[0] >= 0]
        colours[first] = np.arange(len(first))  # So that every round makes progress.
        clashes = np.zeros(scopes.shape[1], np.int64)
        _colour_greedily(_Problem(left, *by_site(left, site_count)[:2], colours, clashes))
        seen = np.sort(np.where(left >= 0, colours[left], -1 - np.arange(left.shape[1])), axis=1)
        distinct = (np.diff(seen, axis=1) != 0).all(1)
        found.append((colours, remaining[distinct]))
        remaining = remaining[~distinct]
    return found
