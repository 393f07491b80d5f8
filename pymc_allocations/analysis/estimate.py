"""One partition that stands for the posterior, and how far the draws lie from it."""

import math

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import xlogy

from pymc_allocations.analysis.fit import Fit
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.results import Result
from pymc_allocations.analysis.search import Partitions
from pymc_allocations.memory import check_memory

_MAX_DRAWS, _MIN_DRAWS, _MAX_LABELS = 4000, 100, 2 * 10**6
_RUNS, _FEWEST_RUNS = 16, 3


def _by_size(labels: np.ndarray) -> np.ndarray:
    """The same partition, with the largest cluster numbered 0 and no gaps."""
    return np.argsort(-np.bincount(labels), kind="stable").argsort().astype(labels.dtype)[labels]


def point_partition(
    idata: Result,
    var_name: str | None = None,
    model: pm.Model | None = None,
    *,
    loss: str = "vi",
    prob: float = 0.95,
    max_clusters: int | None = None,
    thin: int | None = None,
    random_seed: int | np.random.Generator | None = 0,
    progressbar: bool = True,
) -> xr.Dataset:
    """Search for the partition with the least expected loss, and give its credible ball.

    Parameters
    ----------
    idata, var_name, model, progressbar
        As for `n_occupied`.
    loss : {"vi", "binder"}
        The variation of information in bits, or the share of ordered pairs of rows on which two
        partitions disagree. Binder's loss tends to give more small clusters.
    prob : float, default 0.95
        The posterior probability of the ball.
    max_clusters : int, optional
        By default 8 more than twice the most in any draw.
    thin : int, optional
        Use every `thin`-th draw. By default between 100 and 4,000 are used, fewer for more rows.
    random_seed : int or Generator, default 0
        For the starts of the search, which is greedy and may miss the optimum.

    Returns
    -------
    xarray.Dataset
        ``labels``, with the largest cluster numbered 0; ``expected_loss``; and the ball of Wade and
        Ghahramani (2018): its ``radius``, and the farthest draw inside it among all
        (``horizontal``), those with the fewest clusters (``upper``) and the most (``lower``).

    Examples
    --------
    >>> pa.point_partition(idata, model=model).labels
    """
    if loss not in ("vi", "binder"):
        raise ValueError(f"loss must be 'vi' or 'binder', not {loss!r}.")
    if not 0 < prob <= 1:
        raise ValueError(f"prob must be above 0 and at most 1, not {prob}.")
    if max_clusters is not None and max_clusters < 1:
        raise ValueError(f"max_clusters must be at least 1, not {max_clusters}.")
    fit = Fit(idata, var_name, model, 1 if thin is None else thin, progressbar)
    rows, used = fit.row_count, fit.kept
    if thin is None:
        used = fit.spread(int(np.clip(_MAX_LABELS // rows, _MIN_DRAWS, _MAX_DRAWS)))
    what = f"The search over {len(used):,} draws of {rows:,} rows of '{fit.name}'"
    check_memory(6 * len(used) * rows, what, "Use fewer draws, with a larger thin=.")
    draws = Labels(fit).stacked(used)
    for draw in draws:
        draw[:] = _by_size(draw)
    most = int(draws.max()) + 1
    cap = min(rows, max_clusters or 2 * most + 8)
    check_memory(12 * len(used) * most * cap, what, "Lower max_clusters=, or raise thin=.")

    sizes = np.arange(rows + 2.0)
    f = xlogy(sizes, sizes) / (rows * math.log(2)) if loss == "vi" else (sizes / rows) ** 2
    partitions, rng = Partitions(draws, f, cap), np.random.default_rng(random_seed)
    count = int(np.clip(_RUNS * _MAX_LABELS // (4 * draws.size), _FEWEST_RUNS, _RUNS))
    runs = (partitions.descend(run, rng) for run in fit.track(range(count), count, "Searching"))
    _, best = min(runs, key=lambda run: run[0])

    distances = partitions.losses(best).round(12).clip(0)  # Rounding must not break ties.
    radius = np.quantile(distances, prob, method="inverted_cdf")
    inside = np.flatnonzero(distances <= radius)
    counts = partitions.cluster_counts[inside]
    among = {
        "horizontal": inside,
        "upper": inside[counts == counts.min()],
        "lower": inside[counts == counts.max()],
    }
    found = {"labels": _by_size(best)}
    found |= {name: draws[x[distances[x].argmax()]].astype(np.int64) for name, x in among.items()}
    arrays = {
        name: fit.labelled(x.reshape(fit.coding.shape), fit.row_dims, name)
        for name, x in found.items()
    }
    return xr.Dataset(
        {**arrays, "expected_loss": distances.mean(), "radius": radius},
        attrs={"loss": loss, "prob": prob, "draws": len(used)},
    )
