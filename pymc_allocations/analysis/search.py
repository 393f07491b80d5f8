"""Search for the partition nearest on average to a set of draws (Dahl, Johnson and Müller 2022).

Up to a constant, the loss between two partitions is Σ f(a) + Σ f(b) - 2 Σ f(ab), over the sizes of
their clusters and of the intersections. So a table of those for each draw scores any move.
"""

from typing import NamedTuple

import numba
import numpy as np

_DISSOLUTIONS = 10
_NEGLIGIBLE = 1e-9  # A gain that may be rounding, and could go round in circles.


class _Search(NamedTuple):
    cells: np.ndarray  # by row and draw, the line of `tables` for that draw's label
    tables: np.ndarray  # by a draw's label and a cluster, the rows that they share
    sizes: np.ndarray
    clusters: np.ndarray  # by row; -1 while it has none
    steps: np.ndarray  # f(m + 1) - f(m)


@numba.njit(cache=True)
def _shift(search: _Search, row: int, cluster: int, change: int) -> None:
    search.sizes[cluster] += change
    search.clusters[row] = cluster if change > 0 else -1
    for cell in search.cells[row]:
        search.tables[cell, cluster] += change


@numba.njit(cache=True)
def _scan(search: _Search, rows: np.ndarray) -> int:
    """Give each row its best cluster, which may be new; count those that changed."""
    _, tables, sizes, clusters, steps = search
    changes = 0
    for row in rows:
        old, cells = clusters[row], search.cells[row]
        best, least, tried_empty = old, np.inf, False
        for cluster in range(len(sizes)):
            own = int(cluster == old)
            cost = steps[sizes[cluster] - own]
            if sizes[cluster] > own:
                shared = 0.0
                for cell in cells:
                    shared += steps[tables[cell, cluster] - own]
                cost -= 2 * shared / len(cells)
            elif tried_empty and not own:
                continue
            else:
                cost, tried_empty = -cost, True
            cost -= own * _NEGLIGIBLE * (1 + abs(cost))
            if cost < least:
                best, least = cluster, cost
        if best != old:
            changes += 1
            if old >= 0:
                _shift(search, row, old, -1)
            _shift(search, row, best, 1)
    return changes


@numba.njit(cache=True)
def _assign(search: _Search, clusters: np.ndarray) -> None:
    for row, new in enumerate(clusters):
        old = search.clusters[row]
        if old != new:
            if old >= 0:
                _shift(search, row, old, -1)
            if new >= 0:
                _shift(search, row, new, 1)


class Partitions:
    """Draws of a partition, by draw and row, each with labels from 0 up without gaps."""

    def __init__(self, draws: np.ndarray, f: np.ndarray, max_clusters: int) -> None:
        self._draws, self._f = draws, f
        self.cluster_counts = draws.max(1).astype(np.int64) + 1
        self._starts = np.cumsum(self.cluster_counts) - self.cluster_counts
        lines = int(self.cluster_counts.sum())
        cells = np.ascontiguousarray(draws.T, np.int32)
        cells += self._starts.astype(np.int32)
        tables, sizes = np.zeros((lines, max_clusters), np.int32), np.zeros(max_clusters, np.int64)
        self._search = _Search(cells, tables, sizes, np.full(len(cells), -1), np.diff(f))

    def losses(self, clusters: np.ndarray) -> np.ndarray:
        """From a partition to each draw."""
        _assign(self._search, clusters)
        return self._losses()

    def _losses(self) -> np.ndarray:
        f, tables = self._f, self._search.tables
        by_line = f[tables.sum(1)] - 2 * f[tables].sum(1)
        return f[self._search.sizes].sum() + np.add.reduceat(by_line, self._starts)

    def descend(self, run: int, rng: np.random.Generator) -> tuple[float, np.ndarray]:
        """One run, with its mean loss. Runs take turns to start from a draw, nothing, and noise."""
        search, (row_count, cap) = self._search, (self._draws.shape[1], len(self._search.sizes))
        if run % 3 == 0:
            start = np.minimum(rng.choice(self._draws).astype(np.int64), cap - 1)
        elif run % 3 == 1:
            start = np.full(row_count, -1)
        else:
            start = rng.integers(min(cap, int(rng.choice(self.cluster_counts))), size=row_count)
        _assign(search, start)
        self._sweeten(rng)
        best = self._losses().mean(), search.clusters.copy()
        for cluster in rng.permutation(np.flatnonzero(search.sizes))[:_DISSOLUTIONS]:
            members = search.clusters == cluster
            _assign(search, np.where(members, -1, search.clusters))
            _scan(search, rng.permutation(np.flatnonzero(members)))
            if self._losses().mean() < best[0] * (1 - _NEGLIGIBLE):
                self._sweeten(rng)
                best = self._losses().mean(), search.clusters.copy()
            _assign(search, best[1])
        return best

    def _sweeten(self, rng: np.random.Generator) -> None:
        while _scan(self._search, rng.permutation(len(self._search.clusters))):
            pass
