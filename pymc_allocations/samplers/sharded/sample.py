"""The entry point of the sharded sampler."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator
from pytensor.graph.basic import Variable
from rich.progress import Progress

from pymc_allocations.memory import check_memory, half_of_memory
from pymc_allocations.samplers.results import Results, check_counts
from pymc_allocations.samplers.sharded.chain import Chain
from pymc_allocations.samplers.sharded.cluster import Shards, connected, require_dask
from pymc_allocations.samplers.sharded.mixture import Mixture
from pymc_allocations.samplers.sharded.sign import Sign
from pymc_allocations.steps.clusters import binding_cap
from pymc_allocations.steps.diagnosis import free_variables, require_discrete

_SHARDS, _LEAST_ROWS = 8, 500  # By default; and the rows that a shard should then have.


def sample_sharded(
    z: Variable,
    draws: int = 500,
    *,
    tune: int = 100,
    chains: int = 1,
    thin: int = 1,
    refine: bool = True,
    shards: int | None = None,
    client: Any = None,
    cores: int | None = None,
    var_names: str | Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Sample a mixture with very many rows, which are cut into shards on Dask workers.

    SIGN (Ni et al. 2020) finds the clusters: it clusters each shard, freezes those clusters into
    items, and clusters the items. Exact sweeps follow, in which workers draw the labels of their
    rows, and only statistics and parameters travel.

    Parameters
    ----------
    z : variable
        A vector of labels: `ChineseRestaurant`, `DirichletCategorical`, or ``pm.Categorical`` under
        symmetric Dirichlet or stick-breaking weights. All components must have the same prior,
        which need not be conjugate.
    draws : int, default 500
        The draws that each chain returns.
    tune : int, default 100
        Sweeps before the first draw.
    chains : int, default 1
        Independent runs, SIGN included, one after another.
    thin : int, default 1
        Sweeps from one draw to the next.
    refine : bool, default True
        If False, return the draws of SIGN's last round, in which frozen rows never part. They are
        approximate, and understate the uncertainty.
    shards : int, optional
        At least 2. By default 8, or fewer for under 4,000 rows. Give at least one to each thread
        of the cluster. The result depends on it, and not on the workers.
    client : distributed.Client, optional
        Your cluster, which is left running. By default the workers are threads of this process.
    cores : int, optional
        The threads, if there is no `client`. By default one for each core.
    var_names : list of str, optional
        The variables and Deterministics to return. By default all, with every label of every draw.
    random_seed, progressbar, model, compile_kwargs
        As for ``pm.sample``.

    Returns
    -------
    InferenceData or DataTree
        As from ``pm.sample``, with the attribute ``approximate``, 0 or 1, on ``posterior``. For
        labels named ``z``, ``sample_stats`` holds ``z_sizes`` (the rows of each label),
        ``z_clusters``, and the ``traffic`` of each draw in bytes.

    Raises
    ------
    ImportError
        If Dask is not installed.
    ValueError
        If the model cannot be cut into shards, or the result would be too large for memory.

    Examples
    --------
    >>> with pm.Model():
    ...     z = pa.ChineseRestaurant("z", 1.0, max_components=30, shape=len(y))
    ...     variance = pm.InverseGamma("variance", 2, 2, shape=(30, y.shape[1]))
    ...     mu = pm.Normal("mu", 0, 5 * variance**0.5)
    ...     pm.Normal("y", mu[z], variance[z] ** 0.5, observed=y)
    ...     idata = pa.sample_sharded(z, draws=200, random_seed=1)
    ...     membership = pa.predict(idata, new_rows).membership
    """
    check_counts(draws=draws, chains=chains, thin=thin, cores=1 if cores is None else cores)
    check_counts(0, tune=tune)
    check_counts(2, shards=2 if shards is None else shards)
    if client is None:
        require_dask()
    elif not hasattr(client, "submit") or getattr(client, "asynchronous", False):
        raise TypeError(f"client must be a synchronous distributed.Client, not {client!r}.")
    elif cores is not None:
        raise ValueError(
            "cores is for the default cluster. With a client, size the cluster itself."
        )
    model, began = pm.modelcontext(model), time.perf_counter()
    rv, *others = free_variables(z, model)
    if others:
        raise ValueError(
            f"sample_sharded takes one variable of labels, not '{others[0].name}' too."
        )
    require_discrete(rv)

    point = model.initial_point(0)
    results = Results(model, point, chains, draws, var_names, compile_kwargs)
    mixture = Mixture(model, rv, point, dict(compile_kwargs or {}))
    rows, slots = mixture.rows.count, mixture.program.slot_count
    if (shards := shards or min(max(rows // _LEAST_ROWS, 2), _SHARDS)) > rows:
        raise ValueError(f"'{rv.name}' has {rows:,} rows, which are too few for {shards:,} shards.")
    check_memory(
        8 * chains * draws * slots,
        f"The sizes in {chains * draws:,} draws",
        "Take fewer.",
        half_of_memory(),
    )
    sizes = np.zeros((chains, draws, slots), np.int64)
    traffic, acceptance = np.zeros((chains, draws), np.int64), np.zeros((chains, draws))
    dealing, *rngs = get_random_generator(random_seed, copy=False).spawn(1 + chains)
    with_labels, pressure, rounds = rv.name in results.needs, 0.0, 0

    with (
        connected(client, cores) as client,
        contextlib.closing(Shards(client, mixture.program, mixture.rows, shards, dealing)) as dealt,
        Progress(disable=not progressbar) as progress,
    ):
        for number, rng in enumerate(rngs):
            bar = progress.add_task(f"chain {number}: SIGN", total=None)
            sign, chain = (
                Sign(mixture.program, dealt, mixture.start, rng),
                Chain(mixture, dealt, rng),
            )
            chain.enter(sign, tuning=True)
            progress.update(bar, description=f"chain {number}", total=tune + draws * thin)
            rounds, before = max(rounds, sign.rounds), dealt.traffic
            for draw in _schedule(tune, draws, thin):
                chain.advance(draw == _TUNING, with_labels and draw >= 0, None if refine else sign)
                progress.advance(bar)
                if draw >= 0:
                    _require_density(chain, mixture)
                    point, sizes[number, draw] = chain.draw(with_labels)
                    results.record(number, draw, point)
                    traffic[number, draw] = dealt.traffic - before
                    acceptance[number, draw] = chain.acceptance
                    pressure += mixture.prior.cap_pressure()
                before = before if draw == _THINNED else dealt.traffic

    if message := binding_cap(mixture.prior, pressure, chains * draws):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    by_draw = ("chain", "draw")
    stats = {
        f"{rv.name}_sizes": ((*by_draw, f"{rv.name}_label"), sizes),
        f"{rv.name}_clusters": (by_draw, np.count_nonzero(sizes, axis=-1)),
        "traffic": (by_draw, traffic),
    }
    if mixture.program.densities:
        stats[f"{rv.name}_parameters_accept"] = (by_draw, acceptance)
    attrs = {
        "approximate": int(not refine),
        "shards": shards,
        "sign_rounds": rounds,
        "sampling_time": time.perf_counter() - began,
        "tuning_steps": tune,
        "integrated_out": ", ".join(x.name for x in mixture.collapsed),
    }
    return results.finish(xr.Dataset(stats), attrs)


_TUNING, _THINNED = -2, -1


def _schedule(tune: int, draws: int, thin: int) -> Iterator[int]:
    """For each sweep, the number of its draw, or why it has none."""
    yield from [_TUNING] * tune
    for draw in range(draws):
        yield from [_THINNED] * (thin - 1) + [draw]


def _require_density(chain: Chain, mixture: Mixture) -> None:
    if not chain.is_possible:
        raise ValueError(
            f"Some rows have density zero under every cluster that was found for '{mixture.name}'. "
            "Check the data, or give the parameters an initval at which all rows are possible."
        )
