"""The models of `tests/user_models.py` at a realistic size, against stock PyMC."""

import argparse
import logging
import sys
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_allocations as pa
from benchmarks.measure import cpu_time, figure, print_header, print_row
from benchmarks.ours import QUIET
from pymc_allocations.targets.general import GeneralTerm
from tests.user_models import MODELS, REALISTIC_N

TUNE, DRAWS, PAIRS = 200, 1000, 40


def sample(
    model: pm.Model, rvs: list[Any], seed: int, seconds: float, **options: Any
) -> tuple[np.ndarray, float]:
    """One chain's labels by draw and site, and its CPU seconds, warm-up included.

    A chain that is still running after `seconds` is stopped, if it has 100 draws by then.
    """
    clock: list[float] = []

    def watch(trace: Any, draw: Any) -> None:
        clock.append(cpu_time())
        if len(clock) >= TUNE + 100 and clock[-1] - clock[0] > seconds:
            raise KeyboardInterrupt

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        posterior = pm.sample(
            DRAWS,
            tune=TUNE,
            chains=1,
            random_seed=seed,
            model=model,
            callback=watch,
            **QUIET | options,
        )["posterior"]
    labels = [posterior[rv.name].values[0] for rv in rvs]
    return np.hstack([x.reshape(len(x), -1) for x in labels]), clock[-1] - clock[0]


def _sample_stock(name: str, seed: int, seconds: float) -> tuple[np.ndarray, float]:
    return sample(*MODELS[name](REALISTIC_N[name], seed), seed, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.users", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=5, help="CPU seconds for each chain")
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.CRITICAL)

    print_header("model", "step", "our ESS/s", "stock ESS/s", "ratio", "general path")
    ratios = []
    for name in args.models:
        model, rvs = MODELS[name](REALISTIC_N[name], args.seed)
        kind = (
            pa.HammingBallStep if name in ("spike_and_slab", "exactly_k_causes") else pa.GibbsStep
        )
        step = kind(rvs, model=model)
        runs = [sample(model, rvs, args.seed, args.seconds, step=step)]
        try:
            # PyMC's Metropolis proposes labels out of range, which can crash its process.
            with ProcessPoolExecutor(1) as pool:
                runs.append(pool.submit(_sample_stock, name, args.seed, args.seconds).result())
        except (BrokenExecutor, IndexError, pm.exceptions.SamplingError):
            print(f"Stock PyMC cannot sample {name}.", file=sys.stderr)
        ours, stock = (*_rates(runs, np.random.default_rng(args.seed)), 0)[:2]
        ratios.append(ours / stock if stock else np.inf)
        general = any(
            isinstance(x, GeneralTerm) for plan in step._plans for x in plan.conditional.terms
        )
        print_row(
            name,
            kind.__name__,
            figure(ours),
            figure(stock),
            figure(ratios[-1], unit="x"),
            "yes" * general,
        )
    print(
        f"\nSmallest ratio {min(ratios):.3g} (target 10), "
        f"median {np.median(ratios):.3g} (target 100)"
    )


def _rates(runs: list[tuple[np.ndarray, float]], rng: np.random.Generator) -> list[float]:
    """Median ESS per second of whether two sites agree, which label switching does not change.

    The pairs are those most in doubt in our run; a few sites are monitored themselves instead.
    If no label is in doubt, every draw of a chain that agrees with ours counts as effective.
    """
    first, second = rng.integers(runs[0][0].shape[1], size=(2, 100 * PAIRS))
    monitored = [x if x.shape[1] < 10 else x[:, first] == x[:, second] for x, _ in runs]
    spread = monitored[0].std(0)
    doubtful = [i for i in np.argsort(-spread)[:PAIRS] if spread[i] > 0.1]
    rates = []
    for quantities, (_, seconds) in zip(monitored, runs, strict=True):
        sizes = [float(az.ess(q[None])) if np.ptp(q) else 0 for q in quantities.T[doubtful] * 1.0]
        agrees = np.abs(quantities.mean(0) - monitored[0].mean(0)).max() < 0.5
        rates.append(float(np.median(sizes or [agrees * len(quantities)])) / seconds)
    return rates


if __name__ == "__main__":
    main()
