"""Time the analysis of a Gaussian mixture, and measure the peak memory of a whole run.

python -m benchmarks.analysis
"""

import argparse
import json
import logging
import resource
from collections.abc import Callable
from functools import partial
from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_allocations as pa
from benchmarks.measure import cpu_time, figure, in_subprocess, print_header, print_row

PLOTS = ("density", "similarity", "membership", "n_components", "allocations")
# Beyond this many rows the labels are left out of the trace, and every tenth draw is analysed.
LARGE = 20_000


def mixture(rows: int) -> pm.Model:
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-3.0, 0.0, 4.0], rows, p=[0.2, 0.5, 0.3]))
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        variance = pm.InverseGamma("variance", 3, 3, shape=3)
        mu = pm.Normal("mu", 0, pm.math.sqrt(variance / 0.01))
        z = pm.Categorical("z", w, shape=rows)
        pm.Normal("y", mu[z], pm.math.sqrt(variance[z]), observed=y)
    return model


def measure(rows: int) -> dict[str, tuple[float, float]]:
    """CPU seconds of each call, and the process's peak memory in GB once it has returned."""
    logging.getLogger("pymc").setLevel(logging.ERROR)
    plt.switch_backend("agg")
    found: dict[str, tuple[float, float]] = {}

    def timed(name: str, call: Callable[[], Any]) -> Any:
        start = cpu_time()
        value = call()
        found[name] = cpu_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        return value

    thin, kept = (10, ["w", "mu", "variance"]) if rows > LARGE else (1, None)
    options = {"chains": 4, "cores": 1, "progressbar": False, "compute_convergence_checks": False}
    with mixture(rows):
        idata = timed(
            "pm.sample",
            lambda: pm.sample(step=pa.auto_steps(), var_names=kept, random_seed=0, **options),
        )
        timed("relabel", partial(pa.relabel, idata))
        for function in (pa.summary, pa.membership, pa.n_occupied):
            timed(function.__name__, partial(function, idata, thin=thin))
        timed("similarity, 1,000 rows", partial(pa.similarity, idata, rows=range(1000), thin=thin))
        timed("point_partition", partial(pa.point_partition, idata))
        timed("predict, 100 rows", partial(pa.predict, idata, np.linspace(-6, 7, 100), thin=thin))
        for name in PLOTS:
            timed(f"plot_{name}", partial(getattr(pa, f"plot_{name}"), idata))
        scored = timed(
            "compute_log_likelihood", partial(pa.compute_log_likelihood, idata, thin=thin)
        )
        timed("az.loo", partial(az.loo, scored))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(measure(arguments.worker)))
        return
    runs = [in_subprocess("benchmarks.analysis", rows) for rows in arguments.rows]
    print_header("CPU seconds (peak GB so far)", *(f"{rows:,} rows" for rows in arguments.rows))
    for name in runs[0]:
        print_row(name, *(f"{figure(x[name][0])} ({x[name][1]:.2f})" for x in runs))


if __name__ == "__main__":
    main()
