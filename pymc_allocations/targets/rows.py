"""Terms in which each element touches one site: a table of log weights by label and site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import as_log_weight, fill
from pymc_allocations.kernels.state import Floats, Floats2, Ints, State
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.compiled import ByLabel
from pymc_allocations.targets.interface import ADD_SCORES, SCORE, Term

MAX_TABLE_BYTES = 4 * 2**30


def check_size(sites: Sites, entries: int) -> None:
    if 8 * entries > MAX_TABLE_BYTES:
        raise ValueError(
            f"{sites.names} has {sites.count:,} sites with {sites.label_count:,} values each. "
            f"Their table of {8 * entries / 2**30:,.1f} GiB is too large for memory (the limit is "
            f"{MAX_TABLE_BYTES // 2**30} GiB). Use fewer values, or split the variable."
        )


class Table(State):
    table: Floats2
    owners: Ints  # each element's site, or -1
    values: Floats  # the elements under one label


@kernel
def _score(rows: Table, site: int, label: int) -> float:
    return rows.table[label, site]


@kernel
def _add_scores(rows: Table, start: int, count: int, tile: Floats2, among: Ints) -> None:
    for label in among:
        scores, values = tile[label], rows.table[label, start:]
        for i in range(count):
            scores[i] += values[i]


@kernel
def _store(rows: Table, label: int) -> None:
    scores, owners, values = rows.table[label], rows.owners, rows.values
    fill(scores, 0.0)
    for element in range(len(owners)):
        if owners[element] >= 0:
            scores[owners[element]] += as_log_weight(values[element])


TABLE_KERNELS = {SCORE: _score, ADD_SCORES: _add_scores}


class RowsTerm(Term):
    """Fills its table with one evaluation for each label, at which all sites have that label."""

    kind = "rows"
    cost = 3.0
    state: Table

    def __init__(
        self, sites: Sites, summands: Sequence[Summand], compile_kwargs: Mapping[str, Any]
    ) -> None:
        check_size(sites, sites.count * sites.label_count)
        self.origins = [summand.origin for summand in summands]
        self.kernels = TABLE_KERNELS
        owners = np.concatenate(
            [
                np.broadcast_to(x.dependence.owners(), sites.facts.dimensions(x.tensor)).ravel()
                for x in summands
            ]
        )
        table = np.zeros((sites.label_count, sites.count))
        self.state = Table(table, owners, np.zeros(len(owners)))
        elements = pt.concatenate([summand.tensor.ravel() for summand in summands])
        self._elements = ByLabel(sites, elements, compile_kwargs)
        self.is_fixed = self._elements.is_fixed

    def refresh(self, point: Point, among: Iterable[int] | None = None) -> None:
        for label, values in self._elements.changed(point, among):
            self.state.values[:] = values
            _store(self.state, label)
