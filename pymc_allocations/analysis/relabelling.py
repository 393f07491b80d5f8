"""Undo label switching in a whole result."""

import pymc as pm

from pymc_allocations.analysis.alignment import RELABELLED, align
from pymc_allocations.analysis.fit import SAMPLE_DIMS, Fit
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.results import Result, result_like

# These groups describe the components as they were sampled.
_STALE_GROUPS = ("unconstrained_posterior", "log_prior")


def relabel(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    method: str | None = None,
    progressbar: bool = True,
) -> Result:
    """Undo label switching, within and across chains.

    The labels, the weights, every per-component parameter and the Deterministics move together,
    so each draw keeps its density and its ``mu[z]``. Component 0 is the largest on average,
    except under ``"nobile_fearnside"``, which numbers components in order of appearance.

    Parameters
    ----------
    idata, var_name, model, progressbar
        As for `n_occupied`.
    method : {"ecr", "stephens", "nobile_fearnside"}, optional
        By default ``"nobile_fearnside"`` for `DirichletCategorical` and `ChineseRestaurant`, else
        ``"ecr"``, or ``"stephens"`` if the labels were left out of the trace.

    Returns
    -------
    InferenceData or DataTree
        A new result of the same kind, without transformed variables or a ``log_prior`` group.

    Raises
    ------
    ValueError
        If the model tells the labels apart, so that permuted draws would not be posterior draws.

    Examples
    --------
    >>> az.summary(pa.relabel(idata, model=model), var_names=["mu", "w"])
    """
    fit = Fit(idata, var_name, model, progressbar=progressbar)
    alignment = align(Labels(fit), method)
    transformed = {x.name for x in fit.model.value_vars} - set(fit.model.named_vars)
    posterior = fit.posterior.drop_vars(transformed, errors="ignore")
    names = [str(name) for name, x in posterior.data_vars.items() if x.dims[:2] == SAMPLE_DIMS]
    arrays = alignment.arrays(names)
    posterior = posterior.assign(
        {
            x: posterior[x].copy(deep=False, data=arrays[x].reshape(posterior[x].shape))
            for x in names
        }
    )
    earlier = str(posterior.attrs.get(RELABELLED, "")).split(",")
    posterior = posterior.assign_attrs({RELABELLED: ",".join(sorted({*earlier, fit.name} - {""}))})
    groups = {name: group for name, group in fit.groups.items() if name not in _STALE_GROUPS}
    return result_like(idata, groups | {"posterior": posterior})
