"""An unknown number of clusters: finding them in many dimensions, and the cost of unused slots."""

import argparse
import itertools
import logging
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from threadpoolctl import threadpool_limits

import pymc_allocations as pa
from benchmarks.measure import cpu_time, print_header, print_row

WARM_UP, ROWS_PER_CLUSTER = 200, 40
LIKELIHOODS = ("conjugate", "gamma_precision", "half_normal", "student")
PRIORS = ("restaurant", "finite", "sticks")


def blobs(clusters: int, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Unit noise about centres that lie some 12 standard deviations apart, or more."""
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(clusters, 8.0))
    truth = rng.choice(clusters, ROWS_PER_CLUSTER * clusters, p=shares)
    centres = rng.normal(size=(clusters, width)) * max(1.5, 12 / np.sqrt(2 * width))
    return truth, centres[truth] + rng.normal(size=(len(truth), width))


def clustering(y: np.ndarray, prior: str, likelihood: str, slots: int = 30) -> pm.Model:
    rows, shape = len(y), (slots, y.shape[1])
    with pm.Model() as model:
        if prior == "restaurant":
            z = pa.ChineseRestaurant("z", 1.0, max_components=slots, shape=rows)
        elif prior == "finite":
            count = pm.DiscreteUniform("K", 1, slots, initval=slots)
            z = pa.DirichletCategorical("z", count, 1.0, max_components=slots, shape=rows)
        else:
            z = pm.Categorical("z", pm.StickBreakingWeights("w", 1.0, slots - 1), shape=rows)
        if likelihood == "conjugate":
            sigma = pt.sqrt(pm.InverseGamma("variance", 2, 2, shape=shape))
        elif likelihood == "gamma_precision":
            sigma = pm.Gamma("precision", 2, 2, shape=shape) ** -0.5
        else:
            sigma = pm.HalfNormal("sigma", 2, shape=shape)
        mu = pm.Normal("mu", 0, 5 * sigma if likelihood == "conjugate" else 5, shape=shape)
        if likelihood == "student":
            pm.StudentT("y", 8, mu=mu[z], sigma=sigma[z], observed=y)
        else:
            pm.Normal("y", mu[z], sigma[z], observed=y)
    return model


def warmed_up(model: pm.Model, step: Any, labels: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    point = model.initial_point(seed) | {"z": labels}
    step.set_rng(seed)
    for _ in range(WARM_UP):
        point, _ = step.step(point)
    return point


def successes(
    y: np.ndarray, truth: np.ndarray, model: pm.Model, chains: int, moves: Any = None
) -> list[str]:
    """From one cluster and from 25: the chains that end at the truth. Then seconds a chain."""
    step = pa.AllocationSamplerStep(model["z"], moves=moves, disperse=False, model=model)
    cells, begin = [], cpu_time()
    for start in (1, 25):
        found = 0
        for seed in range(chains):
            labels = np.random.default_rng(seed).integers(start, size=len(y))
            z = warmed_up(model, step, labels, seed)["z"]
            found += len({*z}) == len({*truth}) == len({*zip(z, truth, strict=True)})
        cells.append(f"{found}/{chains}")
    return [*cells, f"{(cpu_time() - begin) / (2 * chains):.1f}"]


def modes(args: argparse.Namespace) -> None:
    print_header("likelihood", "prior", "clusters", "dimensions", "from 1", "from 25", "s a chain")
    priors = itertools.cycle(PRIORS)
    for likelihood, (clusters, width) in itertools.product(args.likelihoods, [(10, 30), (5, 100)]):
        (truth, y), prior = blobs(clusters, width, args.seed), next(priors)
        cells = successes(y, truth, clustering(y, prior, likelihood), args.chains)
        print_row(likelihood, prior, str(clusters), str(width), *cells)


def worth(args: argparse.Namespace) -> None:
    """Chains at the truth, from either start, with Gibbs and one other move."""
    widths = (4, 10, 30, 100)
    print_header("beside Gibbs", *(f"{width} dimensions" for width in widths))
    cases = [blobs(5, width, args.seed) for width in widths]
    for move in (
        "",
        "telescoping",
        "eject_absorb",
        "split_merge",
        "sequential_split_merge",
        "pruned",
    ):
        moves = ["gibbs", move] if move else ["gibbs"]
        results = [
            successes(y, truth, clustering(y, "finite", "conjugate"), args.chains, moves)
            for truth, y in cases
        ]
        print_row(move or "nothing", *(f"{one}, {many}" for one, many, _ in results))


def slots(args: argparse.Namespace) -> None:
    print_header("likelihood", "prior", "us a sweep, 30 slots", "300 slots", "ratio")
    rng = np.random.default_rng(args.seed)
    truth = rng.integers(5, size=1000)
    y = 6 * np.array([[0, 0], [1, 1], [1, -1], [-1, 1], [-1, -1]])[truth] + rng.normal(
        size=(1000, 2)
    )
    for likelihood, prior in itertools.product(args.likelihoods, PRIORS):
        times = []
        for count in (30, 300):
            model = clustering(y, prior, likelihood, count)
            step = pa.AllocationSamplerStep(model["z"], disperse=False, model=model)
            point = warmed_up(model, step, truth, args.seed)
            step.stop_tuning()
            begin = cpu_time()
            for _ in range(300):
                point, _ = step.step(point)
            times.append(1e6 * (cpu_time() - begin) / 300 / step._plans[0].sweeps)
        print_row(likelihood, prior, *(f"{x:.0f}" for x in times), f"{times[1] / times[0]:.2f}")


def main() -> None:
    tables = {table.__name__: table for table in (modes, worth, slots)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clusters", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--likelihoods", nargs="+", choices=LIKELIHOODS, default=LIKELIHOODS)
    parser.add_argument("--chains", type=int, default=10, help="for each start")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    with threadpool_limits(1):
        for name in args.tables:
            tables[name](args)
            print()


if __name__ == "__main__":
    main()
