"""The entry point of the SMC sampler."""

import numbers
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.util import get_random_generator

from pymc_allocations.memory import check_memory, half_of_memory
from pymc_allocations.samplers import workers
from pymc_allocations.samplers.results import Results, check_counts
from pymc_allocations.samplers.smc.mutation import MOVES, Mutation
from pymc_allocations.samplers.smc.report import lost_prior, sample_stats, signs_of_collapse
from pymc_allocations.samplers.smc.split import SplitModel
from pymc_allocations.samplers.smc.tempering import Run, Tempering
from pymc_allocations.structure.sites import Support

_MAX_DEFAULT_CORES = 4


def sample_smc(
    draws: int = 2000,
    *,
    chains: int = 4,
    particles: int = 1000,
    threshold: float = 0.5,
    waste_free: bool = True,
    moves: str | Sequence[str] = MOVES,
    sweeps: int = 1,
    collapse: bool = True,
    support: Support | None = None,
    var_names: str | Sequence[str] | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: pm.Model | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Sample a model with binary or categorical variables by SMC, and estimate its evidence.

    Particles are drawn from the prior, and follow prior x likelihood ** temperature as the
    temperature rises from 0 to 1 (Schäfer and Chopin 2013). Continuous variables are integrated
    out where that is provable, and otherwise moved inside each particle.

    Parameters
    ----------
    draws : int, default 2000
        The particles of the last stage, which each chain returns.
    chains : int, default 4
        Independent runs. Their spread gives the error of the evidence.
    particles : int, default 1000
        The particles of every earlier stage. More make the evidence precise, and find more modes.
    threshold : float, default 0.5
        The effective share of the particles that a rise in temperature leaves; more means more
        stages.
    waste_free : bool, default True
        Resample a few particles and keep every state of their chains (Dau and Chopin 2022). If
        False, resample all and move them until their diversity stops rising.
    moves : str or list of str, optional
        Any of ``"logistic"`` (independence proposals fitted to the particles), ``"gibbs"`` and
        ``"exchange"`` (of the labels of two sites). By default all.
    sweeps : int, default 1
        Rounds of the moves between one particle and the next.
    collapse : bool, default True
        Integrate out what can be. Those variables are still drawn for the result.
    support : sequence of int, or dict, optional
        The values of variables whose distribution does not show them, as for `GibbsStep`.
    var_names : list of str, optional
        The variables and Deterministics to return. By default all.
    cores : int, optional
        Processes, which do not change the result. By default up to 4 on Linux, and 1 elsewhere.
    random_seed, progressbar, model, compile_kwargs
        As for ``pm.sample``.

    Returns
    -------
    InferenceData or DataTree
        As from ``pm.sample``. ``sample_stats`` holds ``log_evidence`` and ``log_evidence_error``,
        whether the particles have ``collapsed``, and by chain and stage the ``temperature``, the
        ``diversity`` and the acceptance of each move.

    Warns
    -----
    RuntimeWarning
        If the particles have collapsed, or cannot reach a part of the prior.

    Examples
    --------
    >>> with pm.Model():
    ...     z = pm.Bernoulli("z", 0.05, shape=X.shape[1])
    ...     beta = pm.Normal("beta", 0, 1, shape=X.shape[1])
    ...     pm.Normal("y", X @ (z * beta), pm.HalfNormal("sigma", 2), observed=y)
    ...     idata = pa.sample_smc(random_seed=1)
    >>> inclusion = idata.posterior["z"].mean(["chain", "draw"])
    >>> log_evidence = idata.sample_stats["log_evidence"].item()
    """
    if cores is None:
        cores = (
            min(os.cpu_count() or 1, _MAX_DEFAULT_CORES) if workers.START_METHOD == "fork" else 1
        )
    check_counts(draws=draws, chains=chains, particles=particles, sweeps=sweeps, cores=cores)
    if not (isinstance(threshold, numbers.Real) and 0 < threshold < 1):
        raise ValueError(f"threshold must lie between 0 and 1, not {threshold!r}.")
    moves = [moves] if isinstance(moves, str) else list(moves)
    if not moves or any(move not in MOVES for move in moves):
        raise ValueError(f"moves must name some of {', '.join(map(repr, MOVES))}, not {moves!r}.")
    model, cores, moves = pm.modelcontext(model), min(cores, chains), sorted(set(moves))

    split = SplitModel(model, collapse, support, dict(compile_kwargs or {}))
    _check_size(split, chains * draws, cores * max(draws, particles))
    results = Results(model, split.start, chains, draws, var_names, compile_kwargs)
    Mutation(split, moves, sweeps, np.random.default_rng(0)).compile()
    job = Tempering(split, draws, particles, threshold, waste_free, moves, sweeps, results.needs)
    rngs, began = get_random_generator(random_seed, copy=False).spawn(chains), time.perf_counter()
    runs = list(workers.run_all(job, rngs, cores, progressbar, "temperature"))
    for chain, run in enumerate(runs):
        _record(split, run, results, chain)

    for message in lost_prior(runs, split):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if signs := list(signs_of_collapse(runs, split.sites, particles)):
        warnings.warn(
            f"The particles of {split.sites.names} have collapsed: {'; '.join(signs)}. The draws "
            "and the evidence are unreliable. Raise particles, sweeps or threshold.",
            RuntimeWarning,
            stacklevel=2,
        )
    attrs = {
        "sampling_time": time.perf_counter() - began,
        "integrated_out": ", ".join(rv.name for rv in split.conditional.collapsed),
    }
    return results.finish(sample_stats(runs, bool(signs)), attrs)


def _check_size(split: SplitModel, kept: int, moving: int) -> None:
    """The runs' final particles, and while they last two populations and their distinct rows."""
    sites, values = split.sites, sum(x.size for x in split.start.values())
    working = 3 * moving * (sites.count + split.dimension) + 4 * split.dimension**2
    check_memory(
        8 * (kept * values + working + 8 * sites.count * sites.label_count),
        f"The particles of {sites.names}",
        "Lower draws, particles or chains.",
        half_of_memory(),
    )


def _record(split: SplitModel, run: Run, results: Results, chain: int) -> None:
    for draw in range(len(run.particles)):
        point = split.point_of(run.particles.numbers[draw])
        split.sites.decode(run.particles.labels[draw], point)
        point |= {name: values[draw, ...] for name, values in run.collapsed.items()}
        results.record(chain, draw, point)
