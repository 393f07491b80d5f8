"""Pictures of a fit. Each function draws on `ax`, or on new axes, and returns them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
from pymc.vartypes import discrete_types
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from pymc_allocations.analysis.fit import Fit, evenly
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.new_rows import NewRows, outcomes
from pymc_allocations.analysis.occupancy import n_occupied
from pymc_allocations.analysis.prediction import new_row_tables
from pymc_allocations.analysis.probabilities import membership, similarity_of
from pymc_allocations.analysis.results import Result, groups_of
from pymc_allocations.analysis.rows import log_sum
from pymc_allocations.analysis.urn import Urn
from pymc_allocations.structure.support import is_partition

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A picture shows no more than it has pixels for.
_MAX_ROWS, _MAX_DRAWS, _GRID, _MAX_NAMES = 500, 1000, 300, 30


def _axes(ax: Axes | None, size: tuple[float, float] = (7, 3)) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # Slow to load, and most runs draw nothing.

    return plt.subplots(figsize=size, layout="constrained")[1]


def _colours(count: int) -> np.ndarray:
    from matplotlib import colormaps

    paired = np.array(colormaps["tab20"](np.arange(20)))
    return np.resize(np.concatenate([paired[::2], paired[1::2]]), (count, 4))


def _name_ticks(axis: Any, names: np.ndarray, title: str) -> None:
    """Name the rows if there is room; they are not in their own order, so never number them."""
    few = len(names) <= _MAX_NAMES
    axis.set_ticks(range(len(names)) if few else [], names.astype(str) if few else [])
    axis.set_label_text(title)
    if axis.axis_name == "x" and few:
        axis.set_tick_params(rotation=90)


def _rows_title(shown: int, total: int) -> str:
    return "rows" if shown == total else f"{shown:,} of {total:,} rows"


def _thin(idata: Result) -> int:
    sizes = groups_of(idata)["posterior"].sizes
    return math.ceil(sizes["chain"] * sizes["draw"] / _MAX_DRAWS)


def plot_density(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    prob: float = 0.9,
    grid: np.ndarray | None = None,
    bins: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the data of a univariate mixture, the predictive density and a pointwise band.

    Parameters
    ----------
    idata, var_name, model
        As for `n_occupied`.
    prob : float, default 0.9
        The share of draws inside the band.
    grid : array, optional
        Where to evaluate the density; by default a little beyond the data.
    bins : optional
        For the histogram, as Matplotlib takes them.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> pa.plot_density(idata, model=model).set_xlabel("velocity")
    """
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not be {prob}.")
    fit = Fit(idata, var_name, model, _thin(idata))
    rv, *others = outcomes(fit, Labels(fit).terms)
    data = np.asarray(fit.graph.facts.value(fit.graph.values[rv]))
    if others or data.shape != (fit.row_count,):
        raise ValueError(
            f"plot_density needs one observed number for each row of '{fit.name}'. "
            "For other data, draw the log_density that pa.predict gives."
        )
    low, high = data.min(), data.max()
    is_count = rv.dtype in discrete_types
    if is_count:
        default_grid = low + evenly(int(high - low) + 1, _GRID)
        default_bins = np.arange(low, high + 2) - 0.5 if high - low < _GRID else 100
    else:
        margin = 0.08 * (high - low)
        default_grid = np.linspace(low - margin, high + margin, _GRID)
        default_bins = int(np.clip(4 * np.sqrt(len(data)), 10, 100))
    grid = default_grid if grid is None else np.asarray(grid)
    new = NewRows(fit, [rv], {rv.name: grid}, None)
    densities = np.exp([log_sum(joint) for _, _, joint in new_row_tables(fit, new)])

    ax = _axes(ax)
    bins = default_bins if bins is None else bins
    ax.hist(data, bins, density=True, color="0.82", label="data")
    band = np.quantile(densities, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    [line] = ax.plot(grid, densities.mean(0), ".-" if is_count else "-", label="predictive")
    ax.fill_between(grid, *band, color=line.get_color(), alpha=0.3, lw=0, label=f"{prob:.0%} band")
    ax.set(xlabel=rv.name, ylabel="probability" if is_count else "density")
    ax.legend(frameon=False)
    return ax


def plot_similarity(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the co-clustering matrix of up to 500 rows, with similar rows side by side.

    Parameters
    ----------
    idata, var_name, model, ax
        As for `plot_density`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> pa.plot_similarity(idata, model=model)
    """
    fit = Fit(idata, var_name, model, _thin(idata))
    matrix = similarity_of(Labels(fit), fit.some_rows(_MAX_ROWS))
    if len(matrix) > 1:
        distances = squareform(1 - matrix.values, checks=False)
        order = hierarchy.leaves_list(
            hierarchy.linkage(distances, "average", optimal_ordering=True)
        )
        matrix = matrix[order, order]
    ax = _axes(ax, (5, 4))
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    for axis in (ax.xaxis, ax.yaxis):
        _name_ticks(axis, matrix[matrix.dims[0]].values, _rows_title(len(matrix), fit.row_count))
    ax.figure.colorbar(image, ax=ax, label="probability of sharing a label")
    return ax


def plot_membership(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the label probabilities of up to 500 rows as stacked bars, sorted by likeliest label.

    Parameters
    ----------
    idata, var_name, model, ax
        As for `plot_density`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> pa.plot_membership(idata, model=model)
    """
    found = membership(idata, var_name, model, thin=_thin(idata))
    table = found.values.reshape(-1, found.shape[-1])
    order = np.lexsort((-table.max(1), table.argmax(1)))[evenly(len(table), _MAX_ROWS)]
    ax, edges, floor = _axes(ax), np.arange(len(order) + 1) - 0.5, np.zeros(len(order))
    components = found[found.dims[-1]]
    for name, shares, colour in zip(
        components.values, table[order].T, _colours(len(components)), strict=True
    ):
        label = str(name) if shares.max() >= 0.1 else None
        ax.stairs(floor + shares, edges, baseline=floor, fill=True, color=colour, label=label)
        floor = floor + shares
    names = found[found.dims[0]].values if found.ndim == 2 else np.arange(len(table))
    _name_ticks(ax.xaxis, names[order], _rows_title(len(order), len(table)))
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, 1), ylabel="probability")
    ax.legend(title=str(components.name), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def plot_n_components(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the posterior of the number of occupied components, with a dot for each chain.

    If `DirichletCategorical` has a random number of components, that is drawn beside it.

    Parameters
    ----------
    idata, var_name, model, ax
        As for `plot_density`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> pa.plot_n_components(idata, model=model)
    """
    from matplotlib.ticker import MaxNLocator

    fit = Fit(idata, var_name, model)
    series = {"occupied": n_occupied(idata, fit.name, model).values}
    if is_partition(fit.coding.rv):
        available = np.array([*map(Urn(fit).available, fit.kept)]).reshape(fit.chain_count, -1)
        if np.ptp(available):
            series["empty ones included"] = available
    ax, width = _axes(ax), 0.8 / len(series)
    values = np.arange(min(map(np.min, series.values())), max(map(np.max, series.values())) + 1)
    for i, (name, counts) in enumerate(series.items()):
        shares = (counts[..., None] == values).mean(1)
        positions = values + width * (i - (len(series) - 1) / 2)
        ax.bar(positions, shares.mean(0), width, label=name)
        dots = ax.plot(positions, shares.T, ".", color="0.15", markersize=3)
    dots[0].set_label("one chain")
    ax.xaxis.set_major_locator(MaxNLocator(20, integer=True))
    ax.set(
        xlabel="number of components", ylabel="probability", xlim=(values[0] - 1, values[-1] + 1)
    )
    ax.legend(frameon=False)
    return ax


def plot_allocations(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the labels of up to 500 rows over the draws, chain after chain.

    A stuck chain is a set of unbroken stripes. Labels are shown as they are in the result; pass
    that of `relabel` to see the partitions without label switching.

    Parameters
    ----------
    idata, var_name, model, ax
        As for `plot_density`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> pa.plot_allocations(pa.relabel(idata, model=model), model=model)
    """
    fit = Fit(idata, var_name, model, _thin(idata))
    rows = fit.some_rows(_MAX_ROWS)
    draws = Labels(fit).stacked(fit.kept, rows)
    by_chain = draws.reshape(fit.chain_count, -1, len(rows))
    # By each chain's most frequent label, so that every chain's partition shows as blocks.
    modes = np.apply_along_axis(lambda x: np.bincount(x).argmax(), 1, by_chain)
    order = np.lexsort([draws.mean(0), *modes[::-1]])
    ax, length = _axes(ax), by_chain.shape[1]
    ax.imshow(_colours(fit.label_count)[draws.T[order]], aspect="auto", interpolation="nearest")
    for chain in range(1, fit.chain_count):
        ax.axvline(chain * length - 0.5, color="white", lw=3)
    chains = [f"chain {chain}" for chain in fit.posterior["chain"].values]
    ax.set_xticks((np.arange(fit.chain_count) + 0.5) * length - 0.5, chains)
    ax.set_xlabel("draws")
    _name_ticks(ax.yaxis, fit.row_names()[rows[order]], _rows_title(len(rows), fit.row_count))
    return ax


def plot_inclusion(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    top: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability that each binary indicator is on, with a dot for each chain.

    Parameters
    ----------
    idata, var_name, model, ax
        As for `plot_density`.
    top : int, default 30
        How many to show, the most probable first.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> pa.plot_inclusion(idata, "gamma", model, top=10)
    """
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}.")
    fit = Fit(idata, var_name, model)
    if fit.label_count != 2:
        raise ValueError(
            f"'{fit.name}' takes {fit.label_count} values, and plot_inclusion needs two. "
            "Use plot_membership."
        )
    shares, length = np.zeros((fit.chain_count, fit.row_count)), fit.total // fit.chain_count
    for draw, labels in enumerate(Labels(fit).each(fit.kept, "Counting")):
        shares[draw // length] += labels / length
    order = np.argsort(-shares.mean(0), kind="stable")[:top]
    ax, positions = _axes(ax), np.arange(len(order))
    ax.bar(positions, shares.mean(0)[order], label="all chains")
    ax.plot(positions, shares.T[order], ".", color="0.15", markersize=3)[0].set_label("one chain")
    ax.set_xticks(positions, fit.row_names()[order].astype(str), rotation=90)
    shown = "" if len(order) == fit.row_count else f" (the top {top} of {fit.row_count:,})"
    ax.set(xlabel=fit.name + shown, ylabel="inclusion probability", ylim=(0, 1.03))
    ax.legend(frameon=False)
    return ax
