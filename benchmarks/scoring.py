"""How draws become a score, and whether two samplers agree."""

from collections.abc import Iterable
from dataclasses import dataclass

import arviz as az
import numpy as np

from benchmarks.workloads import Draws, Workload

MIN_ESS, MAX_R_HAT = 20, 1.1  # beyond these, neither ESS nor MCSE can be trusted
MAX_GAP = 3.0  # joint MCSEs


@dataclass(frozen=True)
class Result:
    peer: str
    workload: str
    sizes: dict[str, int]
    ess: float  # smallest bulk ESS, all chains together; 0 if no quantity ever moved
    cpu_seconds: float  # warm-up and sampling, all chains together
    setup_seconds: float
    iterations: int  # warm-up included, all chains together
    mean: list[float]
    mcse: list[float]
    r_hat: float | None  # the largest; None if it is not finite
    constant: int  # quantities that never moved, left out of `ess` and `r_hat`

    @property
    def reliable(self) -> bool:
        return self.ess >= MIN_ESS and self.r_hat is not None and self.r_hat <= MAX_R_HAT

    @property
    def rate(self) -> float:
        return self.ess / self.cpu_seconds


@dataclass(frozen=True)
class Estimates:
    """One entry per monitored quantity. ESS and R-hat are NaN for one that never moved."""

    mean: np.ndarray
    mcse: np.ndarray
    ess: np.ndarray
    r_hat: np.ndarray

    def result(
        self,
        peer: str,
        workload: str,
        sizes: dict[str, int],
        cpu_seconds: float,
        setup_seconds: float,
        iterations: int,
    ) -> Result:
        moving = ~np.isnan(self.ess)
        r_hat = self.r_hat[moving].max() if moving.any() else np.inf
        return Result(
            peer=peer,
            workload=workload,
            sizes=sizes,
            ess=float(min(self.ess[moving], default=0.0)),
            cpu_seconds=float(cpu_seconds),
            setup_seconds=float(setup_seconds),
            iterations=iterations,
            mean=self.mean.tolist(),
            mcse=self.mcse.tolist(),
            r_hat=float(r_hat) if np.isfinite(r_hat) else None,
            constant=int((~moving).sum()),
        )


def estimate(workload: Workload, draws: Draws) -> Estimates:
    def diagnose(q: np.ndarray) -> list[float]:
        if np.ptp(q) == 0:  # ArviZ gives a constant a perfect ESS
            return [0.0, np.nan, np.nan]
        values = az.mcse(q), az.ess(q, method="bulk"), az.rhat(q, method="z_scale")
        return [np.asarray(value).item() for value in values]  # scalars or of length 1, by version

    quantities = np.moveaxis(workload.monitor(draws), -1, 0).astype(float)
    with np.errstate(divide="ignore", invalid="ignore"):
        mcse, ess, r_hat = np.transpose([diagnose(q) for q in quantities])
    return Estimates(quantities.mean((1, 2)), mcse, ess, r_hat)


def pool(runs: list[Estimates]) -> Estimates:
    """Combine independent runs of equal length."""
    return Estimates(
        mean=np.mean([run.mean for run in runs], axis=0),
        mcse=np.linalg.norm([run.mcse for run in runs], axis=0) / len(runs),
        ess=np.sum([run.ess for run in runs], axis=0),
        r_hat=np.max([run.r_hat for run in runs], axis=0),
    )


def reference(results: Iterable[Result]) -> Result | None:
    """The reliable result with the most ESS."""
    return max((r for r in results if r.reliable), key=lambda r: r.ess, default=None)


def gap(a: Result, b: Result) -> float:
    """The largest difference between the monitored means, in joint MCSEs."""
    error = np.hypot(a.mcse, b.mcse).clip(1e-12)
    return float(np.max(abs(np.subtract(a.mean, b.mean)) / error))
