"""Classify new rows, and give their predictive density and draws."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_allocations.analysis.alignment import align_if_needed
from pymc_allocations.analysis.fit import SAMPLE_DIMS, Fit, quoted
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.new_rows import NewRows, outcomes
from pymc_allocations.analysis.results import Result
from pymc_allocations.analysis.rows import Tables, log_sum, pick
from pymc_allocations.analysis.urn import Urn
from pymc_allocations.structure.support import is_partition


def new_row_tables(fit: Fit, new: NewRows) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each kept draw, with log p(label) and log p(label, data) by label and new row."""
    tables = Tables(new.terms, len(fit.kept), new.seen)
    urn = Urn(fit) if is_partition(fit.coding.rv) else None
    for draw in fit.track(fit.kept, len(fit.kept), "Predicting"):
        weights = urn.for_new_row(draw) if urn else None
        prior, likelihood = tables(fit.point(draw, tables.needs), weights)
        prior -= log_sum(prior)
        yield draw, prior, prior + likelihood


def predict(
    idata: Result,
    data: Any = None,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    rows: int | Sequence[Any] | None = None,
    thin: int = 1,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Predict new rows, each as if it were the only one.

    Parameters
    ----------
    idata, var_name, model, thin, progressbar
        As for `n_occupied`.
    data : array or dict, optional
        The new values of the observed variable, or arrays by the name of an observed variable or
        a `pm.Data`. Observations that are NaN or left out count as not seen. Every covariate that
        differs by row must be in a `pm.Data`, and be given.
    rows : int or sequence, optional
        The number of new rows, or their names. By default it follows from `data`, whose pandas
        index gives the names.
    random_seed : int or Generator, optional
        For the draws.

    Returns
    -------
    xarray.Dataset
        ``membership``: the probability of each label given the row's data, numbered as by
        `relabel`. ``new_cluster``: that of a component which holds no fitted row.
        ``log_density``: the log predictive density of the row's data. And under the name of each
        observed variable, draws for a row with the same covariates, by chain and draw.

    Examples
    --------
    >>> pa.predict(idata, [9.5, 21.0, 40.0], model=model).membership
    """
    fit = Fit(idata, var_name, model, thin, progressbar)
    labels = Labels(fit)
    observed = outcomes(fit, labels.terms)
    if not isinstance(data, Mapping):
        if data is not None and len(observed) > 1:
            raise ValueError(f"Pass data as a dict, by {quoted(x.name for x in observed)}.")
        data = {} if data is None else {observed[0].name: data}
    if isinstance(rows, int | np.integer):
        rows = range(rows)
    if rows is not None and not len(rows):
        raise ValueError("rows must be a positive number, or the names of the new rows.")
    new = NewRows(fit, observed, data, None if rows is None else len(rows))
    if rows is None:
        indexes = [x.index for x in data.values() if isinstance(x, pd.Series | pd.DataFrame)]
        rows = next((x for x in indexes if len(x) == new.count), range(new.count))

    graph, sites = new.terms.graph, new.terms.sites
    shapes = {rv: graph.facts.dimensions(graph.values[rv]) for rv in new.seen}
    fit.check_draws_fit(
        8 * sum(int(np.prod(x)) for x in shapes.values()), f"The prediction of {new.count:,} rows"
    )
    alignment, rng = align_if_needed(labels), np.random.default_rng(random_seed)
    graphs = [sites.draws[rv] for rv in shapes]
    simulate, needs = (
        graph.evaluator(graphs, len(fit.kept), [sites.labels], rng),
        graph.needs(graphs),
    )
    draws = {rv: np.empty((len(fit.kept), *shape), rv.dtype) for rv, shape in shapes.items()}
    # A row's data favour some draws over others, so sum the joint densities and divide last.
    by_label, unoccupied = (
        np.full((fit.label_count, new.count), -np.inf),
        np.full(new.count, -np.inf),
    )
    for i, (draw, prior, joint) in enumerate(new_row_tables(fit, new)):
        np.logaddexp(by_label, joint[alignment.order[draw]], out=by_label)
        empty = np.bincount(labels[draw], minlength=fit.label_count) == 0
        if empty.any():
            unoccupied = np.logaddexp(unoccupied, log_sum(joint[empty]))
        try:
            values = simulate(fit.point(draw, needs), pick(np.exp(prior), rng)) if draws else []
        except NotImplementedError:  # A CustomDist without `random` still has a density.
            draws, values = {}, []
        for array, value in zip(draws.values(), values, strict=True):
            array[i] = value

    total, components, row = log_sum(by_label), alignment.components(), fit.row_dims[0]
    with np.errstate(invalid="ignore"):  # Data of density zero have no membership.
        variables: dict[str, Any] = {
            "membership": ((row, components.name), np.exp(by_label - total).T),
            "new_cluster": (row, np.exp(unoccupied - total)),
            "log_density": (row, total - np.log(len(fit.kept))),
        }
    coords = {row: pd.Index(rows).to_numpy(), components.name: components.values}
    for rv, array in draws.items():
        labelled = fit.by_draw(array, fit.dims_of(rv.name, array.ndim - 1), rv.name)
        dims = list(labelled.dims)
        if row not in dims and (axis := new.row_axis(rv.name)) is not None:
            dims[len(SAMPLE_DIMS) + axis] = row
        variables[rv.name] = (dims, labelled.values)
        coords |= {dim: labelled[dim].values for dim in dims if dim != row}
    return xr.Dataset(variables, coords)
