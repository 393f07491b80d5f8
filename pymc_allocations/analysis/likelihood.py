"""The pointwise log likelihood with each row's label summed out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Alloc

from pymc_allocations.analysis.fit import Fit
from pymc_allocations.analysis.results import Result, result_like
from pymc_allocations.analysis.rows import Conditionals, RowTerms, log_sum
from pymc_allocations.analysis.uniform import at_one_label
from pymc_allocations.structure.ops import bare, op_of, scalar_op

_NO_ROW = "So no row can be left out with its label summed out."


def _unchecked(fit: Fit, density: Variable) -> Variable:
    """A density without the checks of its parameters, which look at all rows at once."""
    facts, density = fit.graph.facts, bare(density)
    inner = density.owner.inputs if density.owner else []
    if isinstance(op_of(density), Alloc):
        valid = inner[0]
    elif isinstance(scalar_op(density), scalar.Switch) and facts.size(inner[0]) == 1:
        valid = inner[1]
        if not (facts.fixed(inner[2]) and np.all(facts.value(inner[2]) == -np.inf)):
            return density
    else:
        return density
    is_whole = facts.shape(valid) == facts.shape(density) and facts.size(density) != 1
    return _unchecked(fit, valid) if is_whole else density


def _owners(fit: Fit, terms: RowTerms, rv: Variable, density: Variable) -> np.ndarray:
    """The row of each element of an observed variable's density, or -1."""
    shape = fit.graph.facts.dimensions(density)
    if not fit.sites.touches(density):
        return np.full(shape, -1)
    if terms.dependences(density).widest > 1:
        raise ValueError(
            f"The likelihood couples the rows of '{fit.name}': the density of '{rv.name}' adds "
            f"them up, instead of giving one value for each. {_NO_ROW}"
        )
    return terms.owners(density)


def compute_log_likelihood(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    thin: int = 1,
    progressbar: bool = True,
) -> Result:
    """Add a ``log_likelihood`` group in which each row's label is summed out.

    Given its own label, a row predicts itself too well for `az.loo`. Here all the observations of
    a row form one point. Under `DirichletCategorical` and `ChineseRestaurant` a label is summed
    out against its prior given the other labels, so the trace must hold them.

    Parameters
    ----------
    idata, var_name, model, thin, progressbar
        As for `n_occupied`.

    Returns
    -------
    InferenceData or DataTree
        A new result, with all its groups thinned alike.

    Raises
    ------
    ValueError
        If the likelihood, or any other prior than those two, couples rows.

    Examples
    --------
    >>> az.loo(pa.compute_log_likelihood(idata, model=model))
    """
    fit = Fit(idata, var_name, model, thin, progressbar)
    terms = RowTerms(fit.graph, fit.sites)
    terms.check_independent(_NO_ROW)
    if not terms.likelihood:
        raise ValueError(
            f"No observed variable depends directly on '{fit.name}'. A Potential counts as part "
            "of the prior: write the likelihood with observed=, if need be as a pm.CustomDist."
        )
    observed = list(dict.fromkeys(fit.model.observed_RVs))
    for rv in (x for x in observed if isinstance(op_of(x), PartialObservedRV)):
        raise ValueError(
            f"The density of '{rv.name}' includes its imputed entries, so it is not that of the "
            "data. Give the model only the observed entries, with their marginal distribution."
        )
    densities = {rv.name: _unchecked(fit, fit.sites.densities[rv]) for rv in observed}
    owners = {rv.name: _owners(fit, terms, rv, densities[rv.name]) for rv in observed}
    labelled = [name for name, x in owners.items() if (x >= 0).any()]
    plain = [name for name, x in owners.items() if (x < 0).any()]
    counts = np.bincount(np.concatenate([x[x >= 0] for x in owners.values()]), None, fit.row_count)
    rows = np.flatnonzero(counts)
    fit.check_draws_fit(
        8 * (len(rows) + sum(owners[name].size for name in plain)),
        f"The log likelihood of {len(rows):,} rows of '{fit.name}'",
    )

    conditionals, label = Conditionals(fit, terms, len(fit.kept)), pt.lscalar("label")
    graphs = at_one_label(fit.sites, fit.graph.folded([densities[x] for x in plain]), label)
    evaluate, needs = fit.graph.evaluator(graphs, len(fit.kept), [label]), fit.graph.needs(graphs)
    summed = np.empty((len(fit.kept), fit.row_count))
    arrays = {name: np.empty((len(fit.kept), *owners[name].shape)) for name in plain}
    for i, draw in enumerate(fit.track(fit.kept, len(fit.kept), "Log likelihood")):
        prior, likelihood = conditionals.tables(draw)
        summed[i] = log_sum(prior + likelihood) - log_sum(prior)
        if plain:
            values = evaluate(fit.point(draw, needs), np.array(0))
            for array, value in zip(arrays.values(), values, strict=True):
                array[i] = value

    group = {}
    if len(labelled) == 1 and counts.max() == 1:  # The points are the variable's own elements.
        [name], owner = labelled, owners[labelled[0]]
        if name in arrays:
            arrays[name][:, owner >= 0] = summed[:, owner[owner >= 0]]
        else:
            is_in_order = np.array_equal(owner.ravel(), np.arange(fit.row_count))
            arrays[name] = summed.reshape(-1, *owner.shape) if is_in_order else summed[:, owner]
    else:
        name = "_and_".join(labelled)
        group[name] = fit.by_draw(summed.reshape(-1, *fit.coding.shape), fit.row_dims, name)
        if len(rows) < fit.row_count and len(fit.row_dims) == 1:
            group[name] = group[name][..., rows]  # A row without data is no point.
        for name in set(labelled) & set(plain):
            arrays[f"{name}_unlabelled"] = arrays.pop(name)[:, owners[name] < 0]
    for name, array in arrays.items():
        group[name] = fit.by_draw(array, fit.dims_of(name, array.ndim - 1), name)
    return result_like(idata, fit.thinned_groups() | {"log_likelihood": xr.Dataset(group)})
