"""The three experiments of Titsias and Yau (2017), on simulated data."""

import argparse
import logging

import numpy as np
import pymc as pm

import pymc_allocations as pa
from benchmarks import ours
from benchmarks.measure import figure, print_header, print_row
from benchmarks.workloads import Workload, factorial_hmm

CLONES, DEPTH, ERROR = 6, 800, 0.001
SECONDS = 10  # for each chain on the factorial HMM
EACH = 5  # mutations at each of the three frequencies


def tumour(seed: int) -> None:
    """Clones of weights 0.3, 0.3, 0.4 in a line give the same reads as 0.6, 0.3, 0.1 branched."""
    frequency = np.repeat([0.5, 0.3, 0.15], EACH)
    reads = np.random.default_rng(seed).binomial(DEPTH, frequency)
    start = np.zeros((len(reads), CLONES), int)
    start[:, :3] = np.repeat([[1, 1, 1], [1, 1, 0], [1, 0, 0]], EACH, axis=0)
    with pm.Model() as model:
        size = pm.Gamma("size", 1 / CLONES, 1, shape=CLONES, initval=[0.3, 0.3, 0.4, *[1e-3] * 3])
        w = pm.Deterministic("w", size / size.sum())
        z = pm.Bernoulli(
            "z", pm.Beta("f", 0.5, 0.5, shape=(len(reads), 1)), shape=start.shape, initval=start
        )
        phi = z @ w / 2
        pm.Binomial("reads", DEPTH, (1 - ERROR) * phi + ERROR * (1 - phi), observed=reads)

    print_header(
        "tumour, from the linear tree", "linear", "branched", "switches in each chain", "CPU s"
    )
    for name, make_step in {
        "Gibbs and NUTS": lambda _: pa.GibbsStep(z),
        "ball of radius 2, weights jointly": lambda _: pa.HammingBallStep([z, size], radius=2),
    }.items():
        idata, _, seconds = ours.timed_sample(
            model, make_step, draws=2000, tune=300, chains=4, random_seed=seed
        )
        # In the linear tree, the clones with the last mutations also carry the middle ones.
        labels, weights = (idata["posterior"][name].values for name in "zw")
        middle, last = labels[:, :, EACH : 2 * EACH].mean(2), labels[:, :, 2 * EACH :].mean(2)
        nested = (middle * last * weights).sum(-1) / 0.3
        tree = np.sign(nested - 0.5) * (abs(nested - 0.5) > 0.35)  # 0 for a blend of both
        switches = [int(np.count_nonzero(np.diff(chain[chain != 0]))) for chain in tree]
        shares = (f"{np.mean(tree == side):.0%}" for side in (1, -1))
        print_row(name, *shares, switches, f"{seconds:.0f}")


def duplicates(seed: int) -> None:
    rng, twins = np.random.default_rng(seed), [10, 610]
    x = rng.normal(size=(100, 1200))
    x[:, twins[1]] = x[:, twins[0]]
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("rate", 0.001, 1), shape=1200)
        beta, y = pm.Normal("beta", 0, 10, shape=1200), 2 * x[:, twins[0]] + rng.normal(size=100)
        pm.Normal("y", x @ (z * beta), pm.HalfNormal("sigma", 2), observed=y)
    workload = Workload({}, model, lambda draws: draws["z"][..., twins])

    print_header("a duplicate among 1,200 covariates", "inclusion of each twin", "ESS/s")
    for name, make_step in {
        "Gibbs": ours.step_on_z("GibbsStep"),
        "ball of radius 1, blocks of 10": ours.step_on_z("HammingBallStep", radius=1),
        "ball of radius 2, blocks of 10": ours.step_on_z("HammingBallStep", radius=2),
        "ball, default": ours.step_on_z("HammingBallStep"),
    }.items():
        result = ours.run(workload, make_step, 0, seed)
        print_row(
            name, ", ".join(f"{x:.2f}" for x in result.mean), figure(result.rate, result.reliable)
        )


def chains(seed: int) -> None:
    """Block Gibbs draws fixed groups of chains exactly, one group after another."""
    workload, sites = factorial_hmm(chains=16, seed=seed), np.arange(300 * 16).reshape(300, 16)
    options: dict[str, dict] = {
        f"block Gibbs, groups of {size}": {
            "blocks": [
                row for start in range(0, 16, size) for row in sites[:, start : start + size]
            ],
            "radius": size,
        }
        for size in (2, 4, 8)
    }
    options |= {"ball of radius 2 on all 16": {"radius": 2}, "ball, default": {}}
    print_header("factorial HMM, 16 chains", "ESS/s", "ESS", "R-hat")
    for name, chosen in options.items():
        make_step = ours.step_on_z("HammingBallStep", **chosen)
        pilot = ours.timed_sample(workload.model, make_step, draws=30, tune=20, chains=1)[2] / 50
        draws = round(SECONDS / pilot / 1.2)
        result = ours.run(workload, make_step, 0, seed, draws=draws, tune=draws // 5)
        print_row(
            name,
            figure(result.rate, result.reliable),
            f"{result.ess:.0f}",
            f"{result.r_hat or np.inf:.2f}",
        )


EXPERIMENTS = {function.__name__: function for function in (tumour, duplicates, chains)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hamming", description=__doc__)
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for name in args.experiments:
        EXPERIMENTS[name](args.seed)
        print()


if __name__ == "__main__":
    main()
