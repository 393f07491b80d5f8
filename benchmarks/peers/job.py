"""What every peer is given and what it hands back."""

from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import Draws, Workload

CHAINS = 2
WARM_UP = 0.2  # share of the iterations

Point = dict[str, np.ndarray]


class Skipped(Exception):
    """The peer is not installed, or has no model for the workload."""


@dataclass(frozen=True)
class Job:
    name: str
    workload: Workload
    starts: list[Point]
    seconds: float
    seed: int


@dataclass(frozen=True)
class Sampled:
    draws: Draws
    cpu_seconds: float
    setup_seconds: float
    iterations: int


def rough_start(
    name: str, data: Point, rng: np.random.Generator, shapes: dict[str, tuple]
) -> Point:
    """A rough random starting point that uses the data but not the truth."""
    y, z = data["y"], shapes["z"]
    if name == "selection":
        return {"z": np.zeros(z, int), "beta": rng.normal(size=z), "sigma": np.array(y.std())}
    if name == "factorial_hmm":
        return {"z": rng.integers(2, size=z), "sigma": np.array(1.0)}
    if name == "potts":
        return {
            "z": np.rint(y + rng.normal(0, 0.3, z)).clip(0, 2).astype(int),
            "mu": np.arange(3.0),
        }
    (k,) = shapes["w"]
    w = np.full(k, 1 / k)
    if name == "latent_class":
        return {"w": w, "p": rng.uniform(0.3, 0.7, shapes["p"]), "z": rng.integers(k, size=z)}
    if name == "dirichlet_process":
        w = 0.5 ** np.minimum(np.arange(1, k + 1), k - 1)
    mu = np.resize(np.quantile(y, [0.25, 0.65, 0.9]), k) + rng.normal(0, 0.3, k)
    scale = "sigma" if name == "student" else "var"
    return {"w": w, "mu": mu, scale: np.ones(k), "z": abs(y[:, None] - mu[:3]).argmin(1)}
