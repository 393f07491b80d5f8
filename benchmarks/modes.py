"""The share of chains that find well separated clusters within 200 warm-up draws."""

import argparse
import itertools
import logging
import warnings

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_allocations as pa
from benchmarks.measure import cpu_time, print_header, print_row
from benchmarks.ours import QUIET

TUNE, TARGET = 200, 0.95
SHAPES = ((5, 30), (8, 60), (10, 100))  # clusters, dimensions
SCALES = ("known", "shared", "per_component")
STARTS = ("default", "one_cluster", "merged_and_split")


def clusters(k: int, d: int, scale: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows and true labels: 15 to 150 rows a cluster, centres about 3 sqrt(2 d) apart."""
    truth = rng.permutation(np.repeat(np.arange(k), np.geomspace(15, 150, k).round().astype(int)))
    sigma = rng.uniform(0.7, 1.4, k) if scale == "per_component" else np.ones(k)
    return rng.normal(rng.normal(0, 3, (k, d))[truth], sigma[truth, None]), truth


def mixture(y: np.ndarray, k: int, scale: str) -> pm.Model:
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(k))
        mu = pm.Normal("mu", 0.0, 5.0, shape=(k, y.shape[1]))
        z = pm.Categorical("z", w, shape=len(y))
        if scale == "known":
            sigma = 1.0
        elif scale == "shared":
            sigma = pm.HalfNormal("sigma", 2.0)
        else:
            sigma = pm.HalfNormal("sigma", 2.0, shape=k)[z][:, None]
        pm.Normal("y", mu[z], sigma, observed=y)
    return model


def bad_start(
    start: str, y: np.ndarray, truth: np.ndarray, scale: str, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Wrong labels, with parameters fitted to them so that the start is a trap."""
    k, z = truth.max() + 1, np.zeros_like(truth)
    if start == "merged_and_split":
        kept, freed, split = rng.choice(k, 3, replace=False)
        z = np.where(truth == freed, kept, truth)
        z[np.flatnonzero(truth == split)[::2]] = freed
    counts = np.bincount(z, minlength=k)
    mu = np.eye(k)[z].T @ y / counts.clip(1)[:, None]
    point = {"z": z, "w": (counts + 1) / (len(z) + k), "mu": mu}
    squares = ((y - mu[z]) ** 2).mean(1)
    if scale == "shared":
        point["sigma"] = np.sqrt(squares.mean())
    elif scale == "per_component":
        point["sigma"] = np.sqrt((np.bincount(z, squares, k) + 1) / (counts + 1))
    return point


def same_partition(a: np.ndarray, b: np.ndarray) -> bool:
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def successes(k: int, d: int, scale: str, start: str, chains: int, seed: int) -> int:
    """How many chains hold the true partition at their first draw."""
    rng = np.random.default_rng([seed, k, d])
    y, truth = clusters(k, d, scale, rng)
    default = start == "default"
    initvals = None if default else [bad_start(start, y, truth, scale, rng) for _ in range(chains)]
    with mixture(y, k, scale) as model:
        step = pa.AllocationSamplerStep(model["z"], disperse=default)
        idata = pm.sample(
            1, tune=TUNE, step=step, chains=chains, initvals=initvals, random_seed=seed, **QUIET
        )
    return sum(same_partition(z, truth) for z in idata["posterior"]["z"].values[:, 0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=SCALES)
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--chains", type=int, default=20, help="for each cell of the table")
    parser.add_argument("--seed", type=int, default=0, help="sets the data and the chains")
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Found chain dimension|More chains")  # one draw a chain

    print_header("clusters", "dimensions", "scale", *args.starts, f"target {TARGET:.0%}", "CPU s")
    for (k, d), scale in itertools.product(SHAPES, args.scales):
        begin = cpu_time()
        with threadpool_limits(1):
            found = [successes(k, d, scale, start, args.chains, args.seed) for start in args.starts]
        verdict = "met" if min(found) / args.chains >= TARGET else "MISSED"
        shares = [f"{count / args.chains:.0%}" for count in found]
        print_row(k, d, scale, *shares, verdict, f"{cpu_time() - begin:.0f}")


if __name__ == "__main__":
    main()
