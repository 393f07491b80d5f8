"""The wait that a user sees: start-up with empty and full caches, and whole default calls."""

import argparse
import json
import logging
import sys
import tempfile
import time

from benchmarks.measure import cpu_time, in_subprocess, print_header, print_row


def _mixture(ours: bool, looped: bool) -> list[float]:
    """Wall and CPU seconds from before the imports to the end of `pm.sample`."""
    begin = time.perf_counter(), cpu_time()
    import numpy as np
    import pymc as pm

    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-3, 0, 4], 300 if looped else 200))
    with pm.Model():
        w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", 0, 5, shape=3)
        sigma = pm.HalfNormal("sigma", 2, shape=3)
        if looped:
            z = pm.math.stack([pm.Categorical(f"z{i}", w) for i in range(len(y))])
        else:
            z = pm.Categorical("z", w, shape=len(y))
        pm.Normal("y", mu[z], sigma[z], observed=y)
        step = __import__("pymc_allocations").auto_steps() if ours else None
        one_draw = {"draws": 1, "tune": 1, "chains": 1, "compute_convergence_checks": False}
        pm.sample(step=step, random_seed=0, progressbar=False, **(one_draw if looped else {}))
    return [time.perf_counter() - begin[0], cpu_time() - begin[1]]


def _start_up(looped: bool) -> None:
    for ours in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            flags = f"base_compiledir={folder}/pytensor,compiledir={folder}/pytensor/c"
            env = {"NUMBA_CACHE_DIR": f"{folder}/numba", "PYTENSOR_FLAGS": flags}
            request = {"ours": ours, "looped": looped}
            runs = [in_subprocess("benchmarks.waiting", request, env) for _ in range(2 - looped)]
        cells = (f"{wall:.1f} ({cpu:.1f})" for wall, cpu in runs)
        print_row("auto_steps" if ours else "stock PyMC", *cells)


def start() -> None:
    print_header("200 rows, wall (CPU) seconds", "empty caches", "full caches")
    _start_up(looped=False)


def loop() -> None:
    print_header("300 scalar labels, to the first draw", "empty caches")
    _start_up(looped=True)


def calls() -> None:
    import pymc as pm

    import pymc_allocations as pa
    from benchmarks.workloads import WORKLOADS

    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    print_header("workload", "wall seconds for four chains", "of which sampling")
    for name, build in WORKLOADS.items():
        with build().model:
            pa.auto_steps()  # Fills the kernels' cache.
            begin = time.perf_counter()
            idata = pm.sample(step=pa.auto_steps(), chains=4, random_seed=0, progressbar=False)
        sampling = idata["posterior"].attrs["sampling_time"]
        print_row(name, f"{time.perf_counter() - begin:.1f}", f"{sampling:.1f}")


def main() -> None:
    tables = {table.__name__: table for table in (start, loop, calls)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    for name in parser.parse_args().tables:
        tables[name]()
        print()


if __name__ == "__main__":
    if "--worker" in sys.argv:
        print(json.dumps(_mixture(**json.loads(sys.argv[-1]))))
    else:
        main()
