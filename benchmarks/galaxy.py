"""The model of Richardson and Green (1997) on the galaxy data, beside the published posterior."""

import argparse
import logging
from importlib import resources
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

import pymc_allocations as pa
from benchmarks.measure import cpu_time, print_header, print_row
from benchmarks.ours import QUIET

# p(K | y) for K = 1, 2, ...: Table 1 of Miller and Harrison (2018), by split-merge.
PUBLISHED = np.array([0, 0, 60, 134, 187, 194, 158, 110, 69, 40, 23, 12, 7, 4, 2]) / 1000


def richardson_green(y: np.ndarray, slots: int = 30) -> pm.Model:
    spread = np.ptp(y)
    with pm.Model() as model:
        count = pm.DiscreteUniform("K", 1, slots)
        z = pa.DirichletCategorical("z", count, 1.0, max_components=slots, shape=len(y))
        mu = pm.Normal("mu", y.min() + spread / 2, spread, shape=slots)
        beta = pm.Gamma("beta", 0.2, 10 / spread**2)
        precision = pm.Gamma("precision", 2.0, beta, shape=slots)
        pm.Normal("y", mu[z], tau=precision[z], observed=y)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.galaxy", description=__doc__)
    parser.add_argument("--data", type=Path, help="another file with a header and one column")
    parser.add_argument("--draws", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    source = args.data or resources.files(pa) / "data" / "galaxies.csv"
    y = np.loadtxt(source.read_text().splitlines(), skiprows=1)

    begin = cpu_time()
    with richardson_green(y):
        idata = pm.sample(
            args.draws, chains=2, step=pa.auto_steps(), random_seed=args.seed, **QUIET
        )
    seconds, counts = cpu_time() - begin, idata["posterior"]["K"].values
    found = np.bincount(counts.ravel(), minlength=16)[1:16] / counts.size
    print_header("K", *map(str, range(1, 16)))
    print_row("ours", *(f"{p:.3f}" for p in found))
    if not args.data:
        print_row("published", *(f"{p:.3f}" for p in PUBLISHED))
        print(f"\nLargest gap: {np.abs(found - PUBLISHED).max():.4f} (target 0.01)")
    print(
        f"Bulk ESS of K: {float(az.ess(counts)):,.0f} (target 4,000), in {seconds:.0f} CPU seconds"
    )


if __name__ == "__main__":
    main()
