"""`sample_smc` against the `particles` package, on Schäfer and Chopin's Boston housing problem.

The score is the variance of an inclusion probability between independent runs, averaged over the
104 covariates, times the CPU seconds of one run. Lower is better.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm

import pymc_allocations as pa
from benchmarks.measure import ONE_THREAD, cpu_time, print_header, print_row

# The package's script has 100 chains. More chains spread its Python overhead more thinly.
PEER_SIZES = [(100, 200), (1000, 30)]
OUR_OPTIONS: list[dict[str, Any]] = [
    {},
    {"draws": 20_000},
    {"draws": 60_000},
    {"draws": 20_000, "moves": "logistic"},
]


def ask_peer(python: str, request: object) -> Any:
    script = Path(__file__).parent / "peers" / "particles_smc.py"
    env = {**os.environ, **ONE_THREAD, "NUMBA_NUM_THREADS": "1"}
    done = subprocess.run(
        [python, script, json.dumps(request)], env=env, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{python} could not run `particles`:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def build(x: list, y: list, nu: float, lamb: float, iv2: float) -> pm.Model:
    """The package's `BayesianVS`, as a PyMC user writes it."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=len(x[0]))
        var = pm.InverseGamma("var", nu / 2, nu * lamb / 2)
        beta = pm.Normal("beta", 0.0, pm.math.sqrt(var / iv2), shape=len(x[0]))
        pm.Normal("y", np.array(x) @ (z * beta), pm.math.sqrt(var), observed=y)
    return model


def our_run(model: pm.Model, seed: int, **options: Any) -> dict[str, Any]:
    """Timed as a whole call, which includes reading the model and drawing the coefficients."""
    began = cpu_time()
    idata = pa.sample_smc(chains=1, random_seed=seed, progressbar=False, model=model, **options)
    return {
        "seconds": cpu_time() - began,
        "inclusion": idata["posterior"]["z"].values.mean((0, 1)),
        "evidence": idata["sample_stats"]["log_evidence"].item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="an interpreter with `particles` and NumPy below 2")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seeds = list(range(args.seed, args.seed + args.runs))

    model = build(**ask_peer(args.peer_python, None))
    our_run(model, 0, draws=50, particles=50)  # Fill the caches.
    ours = {
        f"sample_smc({', '.join(f'{k}={v!r}' for k, v in options.items())})": [
            our_run(model, seed, **options) for seed in seeds
        ]
        for options in OUR_OPTIONS
    }
    peers = {
        f"particles, {size[0]:,} chains of {size[1]}": ask_peer(
            args.peer_python, {"size": size, "seeds": seeds}
        )
        for size in PEER_SIZES
    }

    def column(runs: list[dict[str, Any]], name: str) -> np.ndarray:
        return np.array([run[name] for run in runs])

    def variance(runs: list[dict[str, Any]]) -> float:
        return column(runs, "inclusion").var(0, ddof=1).mean()

    def score(runs: list[dict[str, Any]]) -> float:
        return variance(runs) * column(runs, "seconds").mean()

    best = min(peers.values(), key=score)
    print_header(
        "sampler", "CPU s", "variance", "score", "gain", "largest gap", "log evidence (sd)"
    )
    for name, runs in (peers | ours).items():
        gaps = column(runs, "inclusion").mean(0) - column(best, "inclusion").mean(0)
        evidence = column(runs, "evidence")
        print_row(
            name,
            f"{column(runs, 'seconds').mean():.1f}",
            f"{variance(runs):.1e}",
            f"{score(runs):.1e}",
            f"{score(best) / score(runs):.1f}x",
            f"{np.abs(gaps).max():.3f}",
            f"{evidence.mean():.2f} ({evidence.std(ddof=1):.2f})",
        )


if __name__ == "__main__":
    main()
