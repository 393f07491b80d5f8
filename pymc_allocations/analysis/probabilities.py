"""The probability that a row has a label, and that two rows share one."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pymc as pm
import xarray as xr

from pymc_allocations.analysis.alignment import align_if_needed
from pymc_allocations.analysis.fit import Fit
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.results import Result
from pymc_allocations.memory import check_memory


def membership(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    thin: int = 1,
    progressbar: bool = True,
) -> xr.DataArray:
    """The posterior probability of each label for each row.

    Exchangeable labels are first aligned as by `relabel`. Where rows are independent given the
    rest, each draw contributes its conditional probabilities, which is more precise than counting.

    Parameters
    ----------
    idata, var_name, model, thin, progressbar
        As for `n_occupied`.

    Returns
    -------
    xarray.DataArray
        By the dims of the label variable, and then by component.

    Examples
    --------
    >>> pa.membership(idata, model=model).to_pandas()
    """
    fit = Fit(idata, var_name, model, thin, progressbar)
    check_memory(
        8 * fit.row_count * fit.label_count,
        f"The membership of {fit.row_count:,} rows of '{fit.name}' in {fit.label_count:,} labels",
        "Use pa.point_partition for one label per row.",
    )
    labels = Labels(fit)
    alignment = align_if_needed(labels)
    total = np.zeros((fit.label_count, fit.row_count))
    for draw in fit.track(fit.kept, len(fit.kept), "Membership"):
        total += labels.probabilities(draw)[alignment.order[draw]]
    components = alignment.components()
    by_row = (total.T / len(fit.kept)).reshape(*fit.coding.shape, -1)
    found = fit.labelled(by_row, [*fit.row_dims, str(components.name)], "membership")
    return found.assign_coords({components.name: components.values})


def together(draws: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """The share of draws in which each two rows have the same label."""
    total, count, remaining = np.zeros((row_count, row_count)), 0, iter(draws)
    while batch := list(itertools.islice(remaining, 32)):
        members = np.concatenate([np.unique(x)[:, None] == x for x in batch]).astype(np.float32)
        total += members.T @ members
        count += len(batch)
    total /= count
    return total


def similarity(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    rows: Sequence[int] | np.ndarray | None = None,
    thin: int = 1,
    progressbar: bool = True,
) -> xr.DataArray:
    """The co-clustering matrix: the posterior probability that two rows share a label.

    Parameters
    ----------
    idata, var_name, model, thin, progressbar
        As for `n_occupied`.
    rows : sequence of int, optional
        The positions of the rows to compare; by default all, of which about 13,000 fit.

    Returns
    -------
    xarray.DataArray
        By the row dim, and by a copy of it whose name ends in ``_other``.

    Examples
    --------
    >>> pa.similarity(idata, model=model, rows=range(100))
    """
    return similarity_of(Labels(Fit(idata, var_name, model, thin, progressbar)), rows)


def similarity_of(labels: Labels, rows: Sequence[int] | np.ndarray | None) -> xr.DataArray:
    fit = labels.fit
    chosen = np.arange(fit.row_count) if rows is None else np.asarray(rows)
    is_integer = chosen.ndim == 1 and chosen.size and chosen.dtype.kind in "iu"
    if not (is_integer and -fit.row_count <= chosen.min() and chosen.max() < fit.row_count):
        raise ValueError(f"rows must list positions among the {fit.row_count:,} of '{fit.name}'.")
    check_memory(
        12 * len(chosen) ** 2,
        f"The similarity of {len(chosen):,} rows of '{fit.name}'",
        "Choose some with rows=, or use pa.membership or pa.point_partition, which need no matrix.",
    )
    matrix = together((x[chosen] for x in labels.each(fit.kept, "Similarity")), len(chosen))
    dim = fit.row_dims[0] if len(fit.row_dims) == 1 else f"{fit.name}_flat"
    names = fit.row_names()[chosen]
    return xr.DataArray(matrix, {dim: names, f"{dim}_other": names}, name="similarity")
