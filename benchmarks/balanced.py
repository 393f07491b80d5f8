"""Zanella's three experiments against the random walk, and the cost of a move by model size.

    python -m benchmarks.balanced [--seed 0] [--only linkage moves]

Both samplers are `LocallyBalancedStep` with default settings, one with ``balancing="uniform"``.
The score is the smallest bulk ESS per CPU second of `pm.sample`, from its first iteration. The
random walk's chains barely meet on the permutation, which flatters its ESS there.
"""

import argparse
import logging
import time
from collections.abc import Callable
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize
from threadpoolctl import threadpool_limits

import pymc_allocations as pa
from benchmarks.measure import print_header, print_row
from benchmarks.ours import step_on_z, timed_sample
from benchmarks.workloads import Draws, Workload
from pymc_allocations.moves.move import SAMPLING


def permutation(n: int = 500, spread: float = 5.0, seed: int = 0) -> Workload:
    """Independent lognormal weights; the larger `spread`, the more peaked."""
    log_w, rows = spread * np.random.default_rng(seed).normal(size=(n, n)), np.arange(n)
    best = optimize.linear_sum_assignment(log_w, maximize=True)[1]
    with pm.Model() as model:
        z = pa.Permutation("z", n)
        pm.Potential("weights", pt.as_tensor(log_w)[rows, z].sum())

    def density_and_distance(d: Draws) -> np.ndarray:
        return np.stack([log_w[rows, d["z"]].sum(-1), (d["z"] != best).sum(-1)], -1)

    return Workload({"log_w": log_w}, model, density_and_distance)


def ising(side: int = 100, seed: int = 0) -> Workload:
    """A disc, seen through noise, under an Ising prior."""
    row, column = np.indices((side, side)) / side - 0.5
    field = np.where(row**2 + column**2 < 0.1, 1.0, -1.0)
    field += np.random.default_rng(seed).uniform(-1.5, 1.5, field.shape)
    with pm.Model() as model:
        z = pm.Bernoulli("z", logit_p=2 * field)
        alike = pt.eq(z[1:], z[:-1]).sum() + pt.eq(z[:, 1:], z[:, :-1]).sum()
        pm.Potential("smooth", 2.0 * alike)

    def area_and_edge(d: Draws) -> np.ndarray:
        edge = sum((np.diff(d["z"], axis=axis) != 0).sum((-2, -1)) for axis in (-2, -1))
        return np.stack([d["z"].sum((-2, -1)), edge], -1)

    return Workload({"field": field}, model, area_and_edge)


def linkage(n: int = 1000, distortion: float = 0.001, seed: int = 0) -> Workload:
    """Two files of six categorical fields, which have half of their records in common."""
    rng, shared, rows = np.random.default_rng(seed), n // 2, np.arange(n)
    log_w = np.zeros((n, n))
    for levels in (2, 5, 5, 8, 12, 20):
        frequencies = rng.dirichlet(np.full(levels, 2.0))
        fields, noise = rng.choice(levels, (2, 2, n), p=frequencies)
        fields[1, :shared] = fields[0, :shared]
        x, y = np.where(rng.random((2, n)) < distortion, noise, fields)
        agreement = (x[:, None] == y) / frequencies[x, None]
        log_w += np.log(distortion * (2 - distortion) + (1 - distortion) ** 2 * agreement)
    truth = np.where(rows < shared, rows, -1)
    with pm.Model() as model:
        entities, p = pm.Uniform("entities", n, 2 * n), pm.Uniform("p", 0, 1)
        z = pa.Matching("z", n, n)
        pm.Potential("records", 2 * n * pt.log(entities * (1 - p)) - entities)
        log_odds = pt.log(4 * p / (entities * (1 - p) ** 2))
        pm.Potential("links", pt.switch(z >= 0, pt.as_tensor(log_w)[rows, z] + log_odds, 0).sum())

    def links_errors_and_parameters(d: Draws) -> np.ndarray:
        counts = [(d["z"] >= 0).sum(-1), (d["z"] != truth).sum(-1)]
        return np.stack([*counts, d["entities"], d["p"]], -1)

    return Workload({"log_w": log_w}, model, links_errors_and_parameters)


# Each experiment with its arguments to `pm.sample`, which are the same for both samplers.
EXPERIMENTS: dict[str, tuple[Callable[..., Workload], dict[str, int]]] = {
    "permutation": (permutation, {"chains": 4, "tune": 100, "draws": 1200}),
    "ising": (ising, {"chains": 2, "tune": 200, "draws": 800}),
    "linkage": (linkage, {"chains": 2, "tune": 300, "draws": 300}),
}


def _score(workload: Workload, balancing: str, **options: int) -> tuple[float, list[Any]]:
    make_step = step_on_z("LocallyBalancedStep", balancing=balancing)
    idata, _, seconds = timed_sample(workload.model, make_step, **options)
    posterior = idata["posterior"]
    monitored = workload.monitor({name: posterior[name].values for name in posterior.data_vars})
    ess = min(float(az.ess(x)) for x in np.moveaxis(monitored, -1, 0))
    moves, acceptance = (
        float(idata["sample_stats"][f"z_balanced_{name}"].mean()) for name in ("moves", "accept")
    )
    means = ", ".join(f"{x:.4g}" for x in monitored.mean((0, 1)))
    return ess / seconds, [
        f"{moves:,.0f}",
        f"{acceptance:.2g}",
        means,
        f"{ess:.0f}",
        f"{seconds:.1f}",
    ]


def compare(names: list[str], seed: int) -> None:
    print_header(
        *("experiment", "balancing", "moves a draw", "acceptance", "means"),
        *("ESS", "CPU s", "ESS/s", "gain"),
    )
    for name in names:
        build, options = EXPERIMENTS[name]
        workload = build(seed=seed)
        baseline, cells = _score(workload, "uniform", random_seed=seed, **options)
        print_row(name, "uniform", *cells, f"{baseline:.3g}", "")
        score, cells = _score(workload, "barker", random_seed=seed, **options)
        print_row(name, "barker", *cells, f"{score:.3g}", f"{score / baseline:.1f}x")


def move_nanoseconds(count: int, is_chain: bool, seed: int, moves: int = 500_000) -> float:
    """The cost of further flips in a sweep, apart from that of weighing all sites at its start."""
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        z = pm.Bernoulli("z", logit_p=rng.normal(size=count))
        if is_chain:
            pm.Potential("smooth", 0.5 * pt.eq(z[1:], z[:-1]).sum())
        [plan] = pa.LocallyBalancedStep(z, neighborhood="flip")._plans
    target, runner = plan.conditional.target(rng), plan.moves[0].start(plan.conditional)
    plan.conditional.enter(model.initial_point() | {"z": rng.integers(2, size=count)}, target)

    def sweep_seconds(length: int) -> float:
        runner.state.walk.length[0] = length
        target.rng.bit_generator.state = before
        start = time.process_time()
        runner.attempt(runner.state, target, SAMPLING)
        return time.process_time() - start

    # A sweep's length is random, by the first two numbers of its stream.
    before = rng.bit_generator.state
    made = moves * (0.75 + 0.5 * rng.random())
    long, short = (min(sweep_seconds(length) for _ in range(2)) for length in (moves, 0))
    return 1e9 * (long - short) / made


def scale(seed: int) -> None:
    print_header("sites", "ns a move, rows", "ns a move, factors")
    for count in (10**3, 10**4, 10**5, 10**6):
        costs = (move_nanoseconds(count, is_chain, seed) for is_chain in (False, True))
        print_row(f"{count:,}", *(f"{cost:.0f}" for cost in costs))


def main() -> None:
    parts = [*EXPERIMENTS, "moves"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    with threadpool_limits(1):
        if names := [name for name in options.only if name in EXPERIMENTS]:
            compare(names, options.seed)
            print()
        if "moves" in options.only:
            scale(options.seed)


if __name__ == "__main__":
    main()
