"""The entry point of the sharded sampler."""

import contextlib
import time
import warnings
from collections.abc import Mapping, Sequence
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
_LEAST_ACCEPTANCE, _LEAST_DRAWS = 0.2, 10  # For a warning.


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
        ``z_clusters``, and the ``seconds`` and the bytes of ``traffic`` of each draw.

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
    elif not hasattr(client, "gather") or getattr(client, "asynchronous", False):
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
    rows, trace = mixture.rows.count, _Trace(mixture, results, chains, draws)
    if (shards := shards or min(max(rows // _LEAST_ROWS, 2), _SHARDS)) > rows:
        raise ValueError(f"'{rv.name}' has {rows:,} rows, which are too few for {shards:,} shards.")
    dealing, *rngs = get_random_generator(random_seed, copy=False).spawn(1 + chains)
    rounds = 0

    with (
        connected(client, cores) as client,
        contextlib.closing(Shards(client, mixture.program, mixture.rows, shards, dealing)) as dealt,
        Progress(disable=not progressbar) as progress,
    ):
        for number, rng in enumerate(rngs):
            bar = progress.add_task(f"chain {number}: SIGN", total=None)
            sign = Sign(mixture.program, dealt, mixture.start, rng)
            chain = Chain(mixture, dealt, sign, refine, rng)
            rounds = max(rounds, sign.rounds)
            progress.update(bar, description=f"chain {number}", total=tune + draws * thin)
            for _ in range(tune):
                chain.advance(tuning=True, fetch=False)
                progress.advance(bar)
            for draw in range(draws):
                traffic, clock = dealt.traffic, time.perf_counter()
                for left in reversed(range(thin)):
                    chain.advance(tuning=False, fetch=trace.has_labels and not left)
                    progress.advance(bar)
                trace.record(number, draw, chain, dealt.traffic - traffic, clock)

    if message := binding_cap(mixture.prior, trace.pressure, chains * draws):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if draws >= _LEAST_DRAWS and trace.acceptance < _LEAST_ACCEPTANCE:
        warnings.warn(
            f"The parameters that go with '{rv.name}' hardly moved: {trace.acceptance:.0%} of "
            "their proposals were accepted, so the draws are not to be trusted. Raise tune, and "
            "check that the support of the data does not depend on them.",
            RuntimeWarning,
            stacklevel=2,
        )
    attrs = {
        "approximate": int(not refine),
        "shards": shards,
        "sign_rounds": rounds,
        "sampling_time": time.perf_counter() - began,
        "tuning_steps": tune,
        "integrated_out": ", ".join(x.name for x in mixture.collapsed),
    }
    return results.finish(trace.sample_stats(), attrs)


class _Trace:
    """Passes draws on to the `results`, and keeps their statistics."""

    def __init__(self, mixture: Mixture, results: Results, chains: int, draws: int) -> None:
        self._mixture, self._results, slots = mixture, results, mixture.program.slot_count
        self.has_labels, self.pressure = mixture.name in results.needs, 0.0
        count = chains * draws
        check_memory(
            8 * count * slots,
            f"The cluster sizes of {count:,} draws",
            "Take fewer.",
            half_of_memory(),
        )
        self._sizes = np.zeros((chains, draws, slots), np.int64)
        self._stats = np.zeros((3, chains, draws))

    def record(self, number: int, draw: int, chain: Chain, traffic: int, began: float) -> None:
        point, self._sizes[number, draw] = chain.draw(self.has_labels)
        self._results.record(number, draw, point)
        self._stats[:, number, draw] = traffic, time.perf_counter() - began, chain.acceptance
        self.pressure += self._mixture.prior.cap_pressure()

    @property
    def acceptance(self) -> float:
        """In the worst chain; NaN if all parameters are integrated out."""
        return float(self._stats[2].mean(1).min())

    def sample_stats(self) -> xr.Dataset:
        name, by_draw = self._mixture.name, ("chain", "draw")
        stats = {
            f"{name}_sizes": ((*by_draw, f"{name}_label"), self._sizes),
            f"{name}_clusters": (by_draw, np.count_nonzero(self._sizes, axis=-1)),
            "traffic": (by_draw, self._stats[0].astype(np.int64)),
            "seconds": (by_draw, self._stats[1]),
        }
        if self._mixture.program.densities:
            stats[f"{name}_parameters_accept"] = (by_draw, self._stats[2])
        return xr.Dataset(stats)
