"""How many components are in use."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_allocations.analysis.fit import Fit
from pymc_allocations.analysis.results import Result


def n_occupied(
    idata: Result, var_name: str | None = None, model: pm.Model | None = None
) -> xr.DataArray:
    """Count the components that hold at least one row, by chain and draw."""
    fit = Fit(idata, var_name, model)
    counts = [np.count_nonzero(np.bincount(fit.stored_labels(draw))) for draw in fit.kept]
    return fit.by_draw(np.array(counts), [], "n_occupied")
