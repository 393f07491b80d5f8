"""`sample_sharded` against scikit-learn, on more and more rows, and on one worker and two.

The data have 8 dimensions and 8 clusters, the rarest with 0.5% of the rows. Each measurement has
its own process, in which a small run first loads the libraries and the kernels.
"""

import argparse
import contextlib
import json
import os
import resource
import sys
import time
import warnings
from typing import Any

import numpy as np

from benchmarks.measure import ONE_THREAD, cpu_time, in_subprocess, print_header, print_row

SHARES = np.array([0.3, 0.25, 0.18, 0.12, 0.08, 0.045, 0.02, 0.005])
DIMENSIONS, COMPONENTS = 8, 20  # Both methods have room for that many components.


def simulate(rows: int, seed: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, spread, (len(SHARES), DIMENSIONS))
    scales, truth = rng.uniform(0.7, 1.3, centres.shape), rng.choice(len(SHARES), rows, p=SHARES)
    return centres[truth] + scales[truth] * rng.normal(size=(rows, DIMENSIONS)), truth


def build(y: np.ndarray, kind: str) -> Any:
    import pymc as pm

    import pymc_allocations as pa

    shape = (COMPONENTS, DIMENSIONS)
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1.0, max_components=COMPONENTS, shape=len(y))
        if kind == "full":
            cov = pa.InverseWishart("cov", 10, np.eye(DIMENSIONS), shape=(*shape, DIMENSIONS))
            pm.MvNormal(
                "y", pm.MvNormal("mu", np.zeros(DIMENSIONS), 9 * cov)[z], cov[z], observed=y
            )
        elif kind == "diag":
            sigma = pm.InverseGamma("variance", 2, 2, shape=shape) ** 0.5
            pm.Normal("y", pm.Normal("mu", 0, 3 * sigma)[z], sigma[z], observed=y)
        else:
            mu, sigma = pm.Normal("mu", 0, 3, shape=shape), pm.HalfNormal("sigma", 2, shape=shape)
            if kind == "half_normal":
                pm.Normal("y", mu[z], sigma[z], observed=y)
            else:
                pm.StudentT("y", 30, mu=mu[z], sigma=sigma[z], observed=y)
    return model


def ours(y: np.ndarray, kind: str, seed: int, **options: Any) -> dict[str, Any]:
    """The labels are each row's most frequent one, in up to 50 of the draws."""
    import pymc_allocations as pa

    model = build(y, kind)
    idata = pa.sample_sharded(
        model["z"], random_seed=seed, progressbar=False, model=model, **options
    )
    found = {"traffic": float(idata["sample_stats"]["traffic"].median())}
    found["sweep"] = float(idata["sample_stats"]["seconds"].mean())
    if "z" in idata["posterior"]:
        draws, votes = idata["posterior"]["z"].values[0], np.zeros((COMPONENTS, len(y)), np.uint8)
        for labels in draws[:: -(-len(draws) // 50)]:
            votes[labels, np.arange(len(y))] += 1
        found["labels"] = votes.argmax(0)
    return found


def theirs(y: np.ndarray, kind: str, seed: int, **options: Any) -> dict[str, Any]:
    from sklearn.mixture import BayesianGaussianMixture

    fit = BayesianGaussianMixture(
        n_components=COMPONENTS, covariance_type=kind, random_state=seed, **options
    )
    return {"labels": fit.fit_predict(y), "iterations": fit.n_iter_}


def score(labels: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """A true cluster is found if one label has most of its rows, and mostly its rows."""
    from sklearn.metrics import adjusted_rand_score

    table = np.zeros((len(SHARES), COMPONENTS))
    np.add.at(table, (truth, labels), 1)
    is_match = (2 * table > table.sum(0)) & (2 * table > table.sum(1, keepdims=True))
    return {"ari": adjusted_rand_score(truth, labels), "found": int(is_match.sum())}


def measure(
    peer: bool, rows: int, kind: str, seed: int, spread: float, processes: int, options: dict
) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    (y, truth), method = simulate(rows, seed, spread), theirs if peer else ours
    with contextlib.ExitStack() as stack:
        if processes:
            from distributed import Client

            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": None}
            options["client"] = stack.enter_context(
                Client(n_workers=processes, threads_per_worker=1, **local)
            )
        method(y[:1000], kind, seed, **options | ({} if peer else {"draws": 2, "tune": 0}))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        wall, cpu = time.perf_counter(), cpu_time()
        found = method(y, kind, seed, **options)
        found |= {"wall": time.perf_counter() - wall, "cpu": cpu_time() - cpu}
    found["memory"] = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    return found | (score(found.pop("labels"), truth) if "labels" in found else {})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("target", choices=["peer", "rows", "workers"])
    parser.add_argument("--rows", type=float, nargs="+", help="1e6, or 1e5 1e6 1e7 for `rows`")
    parser.add_argument(
        "--model", choices=["diag", "full", "half_normal", "student"], default="diag"
    )
    parser.add_argument("--draws", type=int, help="by default the sampler's, or 20 for `rows`")
    parser.add_argument("--tune", type=int)
    parser.add_argument("--spread", type=float, default=2.0, help="the sd of the true centres")
    parser.add_argument("--processes", action="store_true", help="workers that are not threads")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sizes = [int(x) for x in args.rows or ([1e5, 1e6, 1e7] if args.target == "rows" else [1e6])]
    options: dict[str, Any] = {"draws": 20, "tune": 0} if args.target == "rows" else {}
    options |= {x: y for x in ("draws", "tune") if (y := getattr(args, x)) is not None}
    options |= {} if args.target == "peer" else {"var_names": "mu"}
    cores = os.cpu_count() or 1

    def run(rows: int, workers: int = cores, peer: bool = False) -> dict[str, Any]:
        own = {} if peer else options | ({} if args.processes else {"cores": workers})
        processes = workers * (args.processes and not peer)
        request = [peer, rows, args.model, args.seed, args.spread, processes, own]
        threads = dict.fromkeys(ONE_THREAD, str(cores)) if peer else {}
        return in_subprocess("benchmarks.sharded", request, threads)

    if args.target == "peer":
        if args.model not in ("diag", "full"):
            parser.error("scikit-learn has only the models diag and full")
        print_header("method", "rows", "wall s", "CPU s", "clusters found", "adjusted Rand index")
        for rows in sizes:
            for name, peer in (("sample_sharded", False), ("BayesianGaussianMixture", True)):
                x = run(rows, peer=peer)
                name += f", {x['iterations']} iterations" if peer else ""
                times = f"{x['wall']:.1f}", f"{x['cpu']:.1f}"
                print_row(name, f"{rows:,}", *times, f"{x['found']} of 8", f"{x['ari']:.4f}")
        return
    print_header("rows", "workers", "wall s", "CPU s", "ms a sweep", "GiB", "bytes a sweep")
    for rows in sizes:
        runs = {n: run(rows, n) for n in ([1, 2] if args.target == "workers" else [cores])}
        for n, x in runs.items():
            times = f"{x['wall']:.1f}", f"{x['cpu']:.1f}", f"{1e3 * x['sweep']:.1f}"
            print_row(f"{rows:,}", n, *times, f"{x['memory']:.2f}", f"{x['traffic']:,.0f}")
        if args.target == "workers":
            whole, sweep = (f"{runs[1][x] / runs[2][x]:.2f}x" for x in ("wall", "sweep"))
            print_row(f"{rows:,}", "gain", whole, "", sweep, "", "")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        main()
