"""One table of a mixture's components and of its convergence."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pymc as pm

from pymc_allocations.analysis.alignment import Alignment, align_if_needed
from pymc_allocations.analysis.fit import Fit, quoted
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.mixing import Mixing
from pymc_allocations.analysis.results import Result
from pymc_allocations.structure.support import is_partition

_log = logging.getLogger("pymc")

_MAX_ELEMENTS, _MAX_SIZES, _MAX_SORTED = 1000, 50, 5
_RARE = 0.05  # The share of draws below which a component is not listed.
_MAX_R_HAT = 1.05
_COLUMNS = ["mean", "sd", "q5", "q95", "ess_bulk", "r_hat"]

# A name, values by kept draw, and the component that they belong to, if any.
_Line = tuple[str, np.ndarray, int | None]


def summary(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    var_names: Sequence[str] | None = None,
    thin: int = 1,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Summarise the components after relabelling, and judge the chains without regard to labels.

    What is wrong with the chains is logged in words, and kept in ``attrs["notes"]``. A quantity
    that never changes has no ESS and no R-hat.

    Parameters
    ----------
    idata, var_name, model, thin, progressbar
        As for `n_occupied`.
    var_names : sequence of str, optional
        The variables to list. By default all that have neither a value for each row, nor more
        than 1,000 elements.

    Returns
    -------
    pandas.DataFrame
        The variables, the ``size`` of each component, and then ``log_density`` (of the data and
        the labels), ``n_occupied``, ``sorted_size`` and ``co_clustering``. Where the number of
        components varies, each is summarised over the share of draws in which it is ``occupied``.

    Examples
    --------
    >>> pa.summary(idata, model=model).round(2)
    """
    fit = Fit(idata, var_name, model, thin, progressbar)
    names = [var_names] if isinstance(var_names, str) else var_names
    if unknown := [name for name in names or () if name not in fit.posterior]:
        raise ValueError(f"var_names lists {quoted(unknown)}, which the posterior lacks.")
    labels = Labels(fit)
    alignment, mixing = align_if_needed(labels), Mixing.read(labels)
    sizes = np.take_along_axis(mixing.sizes, alignment.order[fit.kept], 1)
    lines = list(_variables(alignment, _small_variables(alignment) if names is None else names))
    varies = is_partition(fit.coding.rv)
    if fit.row_count > 1 and (varies or fit.label_count <= _MAX_SIZES):
        components = enumerate(alignment.components().values)
        lines += [(f"size[{name}]", sizes[:, i], i) for i, name in components]

    rows = {}
    for name, values, component in lines:
        used = sizes[:, component] > 0 if varies and component is not None else None
        if used is None or used.mean() >= _RARE:
            rows[name] = _statistics(fit, values, used)
    label_free = dict(_label_free(mixing))
    # A Deterministic may have taken one of these names.
    label_free = {f"{fit.name}_{x}" if x in rows else x: v for x, v in label_free.items()}
    rows |= {name: _statistics(fit, values) for name, values in label_free.items()}
    table = pd.DataFrame.from_dict(rows, "index", columns=[*_COLUMNS, "occupied"])

    notes = mixing.notes()
    if unmixed := [name for name in label_free if table.loc[name, "r_hat"] > _MAX_R_HAT]:
        notes.append(
            f"The chains have not converged: R-hat is above {_MAX_R_HAT} for "
            f"{', '.join(unmixed)}, which label switching cannot explain."
        )
    if alignment.refusal:
        notes.append(f"{alignment.refusal} They are summarised as they were sampled.")
    for note in notes:
        _log.warning(note)
    table = table if varies else table[_COLUMNS]
    table.attrs["notes"] = notes
    return table


def _small_variables(alignment: Alignment) -> list[str]:
    fit = alignment.labels.fit

    def is_by_row(name: str) -> bool:
        array = fit.posterior[name]
        if set(fit.row_dims) & set(array.dims):
            return True
        return array.shape[2:3] == (fit.row_count,) and fit.row_count != fit.label_count

    variables = [x.name for x in (*fit.model.free_RVs, *fit.model.deterministics)]
    return [
        name
        for name in variables
        if name in fit.posterior
        and math.prod(fit.posterior[name].shape[2:]) <= _MAX_ELEMENTS
        and not is_by_row(name)
    ]


def _variables(alignment: Alignment, names: Sequence[str]) -> Iterator[_Line]:
    fit, arrays = alignment.labels.fit, alignment.arrays(names)
    deterministics = {x.name for x in fit.model.deterministics}
    for name in names:
        array, axis = arrays[name][fit.kept], alignment.axes.get(name)
        if name in deterministics and fit.label_count in array.shape[1:]:
            axis = array.shape[1:].index(fit.label_count)
        coords = [enumerate(fit.posterior[dim].values) for dim in fit.posterior[name].dims[2:]]
        for element in itertools.product(*coords):
            index = tuple(position for position, _ in element)
            title = f"{name}[{', '.join(str(x) for _, x in element)}]" if element else name
            yield title, np.moveaxis(array, 0, -1)[index], None if axis is None else index[axis]


def _label_free(mixing: Mixing) -> Iterator[tuple[str, np.ndarray]]:
    yield "log_density", mixing.log_density
    if mixing.labels.fit.row_count > 1:
        occupied = np.count_nonzero(mixing.sizes, axis=1)
        yield "n_occupied", occupied
        largest_first = -np.sort(-mixing.sizes)
        for rank in range(min(occupied.max(), _MAX_SORTED)):
            yield f"sorted_size[{rank}]", largest_first[:, rank]
        yield "co_clustering", mixing.co_clustering()


def _statistics(fit: Fit, values: np.ndarray, used: np.ndarray | None = None) -> list[float]:
    import arviz as az  # Slow to load, and PyMC 6 does without it until it checks convergence.

    values = values.astype(float)
    by_chain = values.reshape(fit.chain_count, -1)
    ess = r_hat = np.nan
    if (used is None or used.all()) and by_chain.shape[1] >= 4 and np.ptp(values) > 0:
        with np.errstate(all="ignore"):
            # ArviZ takes chains that are each constant for well mixed, or divides by zero.
            moves = np.ptp(by_chain, axis=1).any()
            ess = float(az.ess(by_chain)) if moves else np.nan
            if fit.chain_count > 1:
                r_hat = float(az.rhat(by_chain)) if moves else np.inf
    values = values if used is None else values[used]
    share = 1.0 if used is None else float(used.mean())
    with np.errstate(invalid="ignore"):
        return [values.mean(), values.std(), *np.quantile(values, [0.05, 0.95]), ess, r_hat, share]
