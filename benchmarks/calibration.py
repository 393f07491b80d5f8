"""Simulation-based calibration (Talts and others 2018) of each step, with NUTS in the loop."""

import argparse
import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_allocations as pa
from benchmarks.measure import print_header, print_row
from benchmarks.ours import QUIET

ROWS, KEPT, THIN, BINS = 20, 49, 8, 10
DESIGN = np.random.default_rng(0).normal(size=(ROWS, 6))


def _observe(mean: Any, summary: Any) -> None:
    """The ranked quantities ignore the labelling: the scale, a row's mean, the fit, a count."""
    y, sigma = pm.Data("data", np.zeros(ROWS)), pm.LogNormal("sigma", -0.5, 0.3)
    pm.Normal("y", mean, sigma, observed=y)
    pm.Deterministic("ranked", pt.stack([sigma, mean[0], ((y - mean) ** 2).sum(), summary]))


def mixture() -> None:
    z = pm.Categorical("z", pm.Dirichlet("w", np.full(3, 2.0)), shape=ROWS)
    _observe(pm.Normal("mu", 0, 1.5, shape=3)[z], pt.eq(z, z[0]).sum())


def clusters() -> None:
    z = pa.DirichletCategorical("z", pm.DiscreteUniform("K", 1, 6), max_components=6, shape=ROWS)
    _observe(pm.Logistic("mu", 0, 1, shape=6)[z], pt.eq(z, z[0]).sum())


def selection() -> None:
    z = pm.Bernoulli("z", 0.4, shape=6)
    _observe(DESIGN @ (z * pm.Normal("beta", 0, 0.5, shape=6)), z.sum())


CASES: dict[str, tuple[Callable[[], None], Callable[[Any], Any]]] = {
    "GibbsStep": (mixture, pa.GibbsStep),
    "AllocationSamplerStep": (mixture, pa.AllocationSamplerStep),
    "AllocationSamplerStep, random K": (clusters, pa.AllocationSamplerStep),
    "HammingBallStep": (selection, pa.HammingBallStep),
    "LocallyBalancedStep": (selection, pa.LocallyBalancedStep),
    "auto_steps": (mixture, lambda z: pa.auto_steps()[0]),
}


def ranks(name: str, replicates: int, seed: int) -> np.ndarray:
    """Of the true values among thinned draws, by replicate and quantity; ties fall at random."""
    (build, make_step), rng, found = CASES[name], np.random.default_rng(seed), []
    with pm.Model() as model:
        build()
        steps = [make_step(model["z"])]
        if rest := [x for x in model.value_vars if x not in steps[0].vars]:
            steps.append(pm.NUTS(rest))
        *parameters, data = pm.draw([*model.free_RVs, model["y"]], replicates, random_seed=rng)
        summarise = pm.compile(model.free_RVs, model["ranked"], on_unused_input="ignore")
        for y, *truth in zip(data, *parameters, strict=True):
            pm.set_data({"data": y})
            options = {"tune": 300, "chains": 1, "var_names": ["ranked"], "random_seed": rng}
            idata = pm.sample(KEPT * THIN, step=steps, **options, **QUIET)
            draws, true = idata["posterior"]["ranked"].values[0, ::THIN], summarise(*truth)
            found.append((draws < true).sum(0) + rng.integers((draws == true).sum(0) + 1))
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--replicates", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    print_header("step", "scale", "a row's mean", "squared residuals", "a count")
    for name in args.cases:
        bins = ranks(name, args.replicates, args.seed) * BINS // (KEPT + 1)
        tests = (stats.chisquare(np.bincount(column, minlength=BINS)) for column in bins.T)
        print_row(name, *(f"{test.pvalue:.2f}" for test in tests))


if __name__ == "__main__":
    main()
