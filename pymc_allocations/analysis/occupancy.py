"""How many components are in use."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_allocations.analysis.fit import Fit
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.results import Result


def n_occupied(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    thin: int = 1,
    progressbar: bool = True,
) -> xr.DataArray:
    """Count the components that hold at least one row, in each draw.

    Parameters
    ----------
    idata : InferenceData or DataTree
        The result of `pm.sample`.
    var_name : str, optional
        The label variable, if the model has several.
    model : pymc.Model, optional
        By default the model of the context.
    thin : int, default 1
        Use every `thin`-th draw.
    progressbar : bool, default True
        Show the progress of work that takes more than two seconds.

    Returns
    -------
    xarray.DataArray
        By chain and draw.

    Examples
    --------
    >>> (pa.n_occupied(idata, model=model) == 3).mean()
    """
    fit = Fit(idata, var_name, model, thin, progressbar)
    counts = [np.count_nonzero(np.bincount(x)) for x in Labels(fit).each(fit.kept, "Counting")]
    return fit.by_draw(np.array(counts), [], "n_occupied")
