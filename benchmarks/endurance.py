"""A million draws without drift or growth, and the size limits under caps on memory and time."""

import argparse
import resource
import signal
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats

import pymc_allocations as pa
from benchmarks.galaxy import richardson_green
from benchmarks.measure import cpu_time, print_header, print_row
from benchmarks.workloads import gauss, selection

BATCHES, MEMORY_CAP, SECONDS_CAP = 100, 3 * 2**30, 60


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def long_runs(draws: int) -> None:
    """Without a trace. Drift is the trend in a count over batches of draws, in standard errors."""
    print_header("model", "step", "drift", "MB gained after the first tenth")
    y = gauss(n=50).data["y"]
    for name, model, kind in [
        ("gauss", gauss(n=50).model, pa.AllocationSamplerStep),
        ("Richardson and Green", richardson_green(y + 1e6, 10), pa.AllocationSamplerStep),
        ("selection", selection(n=30, p=12).model, pa.LocallyBalancedStep),
    ]:
        step, point = kind(model["z"], model=model, sweeps=1, rng=0), model.initial_point(0)
        means, early = np.zeros(BATCHES + 1), 0.0
        for batch in range(BATCHES + 1):
            step.tune = batch == 0
            for _ in range(draws // BATCHES):
                point, _ = step.step(point)
                means[batch] += np.count_nonzero(point["z"] == point["z"][0])
            early = _peak_megabytes() if batch == BATCHES // 10 else early
        trend = stats.linregress(np.arange(BATCHES), means[1:])
        gained = _peak_megabytes() - early
        print_row(name, kind.__name__, f"{trend.slope / trend.stderr:+.1f}", f"{gained:.1f}")


def _mixture(labels: Any, slots: int) -> Any:
    pm.StudentT(
        "y", 4, mu=pm.Normal("mu", shape=slots)[labels], observed=np.zeros(labels.type.shape)
    )
    return labels


PAST_THE_LIMITS: dict[str, Callable[[], Any]] = {
    "20,000,000 values": lambda: pa.GibbsStep(pm.DiscreteUniform("z", 1, 2 * 10**7)),
    "a table of 7 GiB": lambda: pa.GibbsStep(
        _mixture(pm.DiscreteUniform("z", 0, 999, shape=10**6), 1000)
    ),
    "max_components=100,000": lambda: pa.AllocationSamplerStep(
        _mixture(pa.ChineseRestaurant("z", 1, max_components=10**5, shape=100), 10**5)
    ),
    "a ball of 1e12 states": lambda: pa.HammingBallStep(
        pm.Bernoulli("z", 0.5, shape=100), radius=20, block_size=40
    ),
    "a permutation of 100,000": lambda: pa.LocallyBalancedStep(
        _mixture(pa.Permutation("z", 10**5), 10**5)
    ),
}


def limits() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    print_header("request", "CPU seconds", "outcome")
    for name, request in PAST_THE_LIMITS.items():
        begin, outcome = cpu_time(), "accepted"
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_CAP)
        try:
            with pm.Model():
                request()
        except ValueError as error:
            outcome = str(error)
        print_row(name, f"{cpu_time() - begin:.1f}", outcome)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--draws", type=int, default=10**6, help="0 for the limits alone")
    draws = parser.parse_args().draws
    if draws:
        long_runs(draws)
    limits()


if __name__ == "__main__":
    main()
