"""Run and time our steps through `pm.sample`, as a user would."""

import json
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_allocations as pa
from benchmarks.measure import cpu_time, in_subprocess
from benchmarks.peers.job import CHAINS
from benchmarks.scoring import Estimates, Result, estimate, pool
from benchmarks.workloads import WORKLOADS, Workload

QUIET = {"cores": 1, "progressbar": False, "compute_convergence_checks": False}

MakeStep = Callable[[pm.Model], Any]


def step_on_z(name: str, **options: Any) -> MakeStep:
    if name == "auto_steps":
        return lambda model: pa.auto_steps(model, **options)[0]
    return lambda model: getattr(pa, name)(model["z"], **options)


def timed_sample(model: pm.Model, make_step: MakeStep, **options: Any) -> tuple[Any, float, float]:
    """The result, the CPU seconds before the first iteration, and those from then on."""
    begin = cpu_time()
    with model:
        step = make_step(model)
        started = []

        def first_iteration(point: dict[str, np.ndarray]) -> Any:
            del step.step  # uncovers the method, so later iterations pay nothing for the clock
            started.append(cpu_time())
            return step.step(point)

        step.step = first_iteration
        idata = pm.sample(step=step, **QUIET, **options)
    end = cpu_time()
    return idata, started[0] - begin, end - started[0]


def run(
    workload: Workload, make_step: MakeStep, seconds: float, seed: int, **options: Any
) -> Result:
    """Pool default runs until they have cost `seconds` per chain, their set-up included.

    `setup_seconds` of the result is the sum over the runs.
    """
    rng = np.random.default_rng([seed, 2])
    runs: list[Estimates] = []
    setup, cpu, iterations = 0.0, 0.0, 0
    with threadpool_limits(1):
        timed_sample(
            workload.model, make_step, draws=1, tune=1, chains=1, random_seed=seed
        )  # fills caches
        while not runs or setup + cpu < CHAINS * seconds:
            idata, before, after = timed_sample(
                workload.model,
                make_step,
                chains=CHAINS,
                random_seed=int(rng.integers(2**31)),
                **options,
            )
            posterior, setup, cpu = idata["posterior"], setup + before, cpu + after
            iterations += CHAINS * int(posterior.attrs["tuning_steps"] + posterior.sizes["draw"])
            runs.append(estimate(workload, {v: posterior[v].values for v in posterior.data_vars}))
            del idata, posterior  # or two traces are held at once
    return pool(runs).result("ours", "", {}, cpu, setup, iterations)


def setup_seconds(
    workload_name: str, step: str, seed: int = 0, **sizes: int
) -> tuple[float, float]:
    """CPU seconds to a first draw in a fresh process: with empty disk caches, then with full."""
    with tempfile.TemporaryDirectory() as folder:
        env = {
            "NUMBA_CACHE_DIR": f"{folder}/numba",
            "PYTENSOR_FLAGS": f"base_compiledir={folder}/pytensor,compiledir={folder}/pytensor/c",
        }
        request = {"workload_name": workload_name, "step": step, "seed": seed, **sizes}
        cold, warm = (in_subprocess("benchmarks.ours", request, env) for _ in range(2))
    return cold, warm


def _first_draw_seconds(workload_name: str, step: str, seed: int, **sizes: int) -> float:
    model, make_step = WORKLOADS[workload_name](seed=seed, **sizes).model, step_on_z(step)
    _, before, after = timed_sample(model, make_step, draws=1, tune=0, chains=1, random_seed=seed)
    return before + after


if __name__ == "__main__":  # the worker of `setup_seconds`
    print(json.dumps(_first_draw_seconds(**json.loads(sys.argv[-1]))))
