"""How the time and the memory of a sweep grow with the sites and the labels."""

import argparse
import itertools
import json
import resource
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm

import pymc_allocations as pa
from benchmarks import workloads
from benchmarks.measure import cpu_time, in_subprocess, print_header, print_row
from tests.user_models import hmm_shift


class Coupled(NamedTuple):
    step: type
    model: Callable[[int, int], pm.Model]  # of the sites and a seed
    sites: tuple[int, ...]
    labels: int


COUPLED = {
    "grid": Coupled(
        pa.GibbsStep,
        lambda n, seed: workloads.potts(round(n**0.5), seed).model,
        (32**2, 128**2, 512**2),
        3,
    ),
    "chain": Coupled(pa.GibbsStep, lambda n, seed: hmm_shift(n, seed)[0], (10**3, 10**4, 10**5), 2),
    "covariates": Coupled(
        pa.HammingBallStep,
        lambda n, seed: workloads.selection(100, n, seed).model,
        (100, 10**3, 10**4),
        2,
    ),
}
KINDS = ("conjugate", "non_conjugate", *COUPLED)
TUNE = 10


def mixture(kind: str, n: int, k: int, seed: int) -> pm.Model:
    """A mixture on a line, four standard deviations apart, whose means start at the truth."""
    rng = np.random.default_rng(seed)
    centres = 4.0 * (np.arange(k) - (k - 1) / 2)
    y = rng.normal(rng.choice(centres, n))
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(k))
        z = pm.Categorical("z", w, shape=n)
        if kind == "conjugate":
            sigma = pm.math.sqrt(pm.InverseGamma("var", 2.0, 2.0, shape=k))
            mu = pm.Normal("mu", 0.0, 2 * k * sigma, shape=k, initval=centres)
            pm.Normal("y", mu[z], sigma[z], observed=y)
        else:
            sigma = pm.LogNormal("sigma", 0.0, 0.5, shape=k)
            mu = pm.Normal("mu", 0.0, 2.0 * k, shape=k, initval=centres)
            pm.StudentT("y", nu=5, mu=mu[z], sigma=sigma[z], observed=y)
    return model


def build(kind: str, n: int, k: int, seed: int) -> pm.Model:
    return COUPLED[kind].model(n, seed) if kind in COUPLED else mixture(kind, n, k, seed)


def time_sweeps(model: pm.Model, kind: str, seconds: float, seed: int) -> tuple[float, float]:
    """CPU seconds of set-up and of one sweep. The step runs alone: no NUTS and no trace."""
    point, rng = model.initial_point(), np.random.default_rng(seed)
    begin = cpu_time()
    make_step = COUPLED[kind].step if kind in COUPLED else pa.AllocationSamplerStep
    step = make_step(model["z"], sweeps=1, model=model)
    step.set_rng(rng)
    point, _ = step.step(point)
    setup = cpu_time() - begin
    for _ in range(TUNE - 1):
        point, _ = step.step(point)
    step.stop_tuning()
    begin, sweeps = cpu_time(), 0
    while sweeps < 3 or cpu_time() - begin < seconds:
        batch = 1 + sweeps // 4  # so that reading the clock costs nothing
        for _ in range(batch):
            point, _ = step.step(point)
        sweeps += batch
    return setup, (cpu_time() - begin) / sweeps


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(kind: str, n: int, k: int, seconds: float, seed: int) -> tuple[float, float, int]:
    """Set-up, time per sweep and growth of peak memory, once a tiny model has loaded the code."""
    time_sweeps(build(kind, 64, 3, seed), kind, 0, seed)
    model = build(kind, n, k, seed)
    before = _peak_bytes()
    return *time_sweeps(model, kind, seconds, seed), _peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**3, 10**4, 10**5, 10**6])
    parser.add_argument("--components", nargs="+", type=int, default=[3, 10, 100])
    parser.add_argument("--seconds", type=float, default=2, help="CPU seconds timed per size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(*args.worker)))
        return

    print_header("model", "sites", "labels", "set-up s", "ms/sweep", "ns/(site x label)", "peak MB")
    sizes = {kind: (x.sites, [x.labels]) for kind, x in COUPLED.items()}
    cases = [
        (kind, *size)
        for kind in args.kinds
        for size in itertools.product(*sizes.get(kind, (args.rows, args.components)))
    ]
    for kind, n, k in cases:
        request = [kind, n, k, args.seconds, args.seed]
        try:
            setup, sweep, peak = in_subprocess("benchmarks.scaling", request)
        except RuntimeError as error:  # one size may not fit in memory
            print(error, file=sys.stderr)
            print_row(kind, f"{n:,}", k, "failed", "", "", "")
            continue
        times = f"{setup:.1f}", f"{1e3 * sweep:,.3f}", f"{1e9 * sweep / (n * k):.1f}"
        print_row(kind, f"{n:,}", k, *times, f"{peak / 1e6:.0f}")


if __name__ == "__main__":
    main()
