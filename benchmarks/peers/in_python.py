"""PyMC's default steps, and nutpie with the labels summed out."""

import importlib.util
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks.measure import cpu_time
from benchmarks.peers.job import CHAINS, WARM_UP, Job, Point, Sampled, Skipped
from benchmarks.untuned import Untuned
from benchmarks.workloads import Draws


def sample_pymc(job: Job) -> Sampled:
    def sample(total: int, starts: list[Point]) -> tuple[Draws, np.ndarray]:
        clock: list[float] = []
        tune = round(WARM_UP * total)
        posterior = pm.sample(
            total - tune,
            tune=tune,
            chains=len(starts),
            cores=1,
            initvals=starts,
            random_seed=job.seed,
            model=job.workload.model,
            callback=lambda trace, draw: clock.append(cpu_time()),
            progressbar=False,
            compute_convergence_checks=False,
        ).posterior
        return {v: posterior[v].values for v in starts[0]}, np.reshape(clock, (len(starts), -1))

    begin = cpu_time()
    _, pilot = sample(10, job.starts[:1])
    total = max(20, round(job.seconds / np.median(np.diff(pilot))))
    draws, clock = sample(total, job.starts)
    iterations = CHAINS * total  # the first of each chain compiles, so it is charged at the mean
    return Sampled(draws, iterations * np.diff(clock).mean(), pilot[0, 0] - begin, iterations)


def _marginal_model(job: Job) -> pm.Model:
    if isinstance(job.workload, Untuned):
        return job.workload.summed
    y = job.workload.data["y"]
    with pm.Model() as model:
        if job.name == "gauss":
            w = pm.Dirichlet("w", np.ones(3))
            var = pm.InverseGamma("var", 2.0, 2.0, shape=3)
            mu = pm.Normal("mu", 0.0, pt.sqrt(var / 0.05), shape=3)
            pm.Mixture("y", w, pm.Normal.dist(mu, pt.sqrt(var)), observed=y)
        elif job.name == "student":
            w = pm.Dirichlet("w", np.full(3, 4.0))
            mu = pm.Normal("mu", 0.0, 5.0, shape=3)
            sigma = pm.LogNormal("sigma", 0.0, 0.5, shape=3)
            pm.Mixture("y", w, pm.StudentT.dist(nu=5, mu=mu, sigma=sigma), observed=y)
        else:  # pm.Mixture would mix item by item; a class holds for a whole row
            shape = job.starts[0]["p"].shape
            w = pm.Dirichlet("w", np.ones(shape[0]))
            p = pm.Beta("p", 1.0, 1.0, shape=shape)
            rows, count = np.unique(y.astype(float), axis=0, return_counts=True)
            joint = rows @ pm.math.logit(p).T + pt.log1p(-p).sum(1) + pt.log(w)
            pm.Potential("y", (count * pt.logsumexp(joint, axis=1)).sum())
    return model


def sample_nutpie(job: Job) -> Sampled:
    if importlib.util.find_spec("nutpie") is None:
        raise Skipped("nutpie is not installed")
    import nutpie

    begin = cpu_time()
    start = {v: x for v, x in job.starts[0].items() if v != "z"}  # nutpie jitters it per chain
    compiled = nutpie.compile_pymc_model(model := _marginal_model(job), initial_points=start)
    sample = partial(nutpie.sample, compiled, cores=1, seed=job.seed, progress_bar=False)
    sample(draws=1, tune=5, chains=1, maxdepth=2)
    ready = cpu_time()
    pilot = sample(draws=50, tune=100, chains=1)
    steps = pilot.sample_stats["n_steps"].values
    all_steps = steps.sum() + pilot.warmup_sample_stats["n_steps"].values.sum()
    total = max(300, round(job.seconds / ((cpu_time() - ready) / all_steps * steps.mean())))
    if isinstance(job.workload, Untuned):  # a shorter run would be mostly early warm-up
        total = max(total, 1250)
    tune = int(np.clip(WARM_UP * total, 100, 400))
    before = cpu_time()
    posterior = sample(draws=total - tune, tune=tune, chains=CHAINS).posterior
    cpu = cpu_time() - before
    draws = {rv.name: posterior[rv.name].values for rv in model.free_RVs}
    return Sampled(draws, cpu, ready - begin, CHAINS * total)
