"""Fit a mixture to the galaxy velocities: ``python -m pymc_allocations``."""

from importlib import resources
from typing import Any

import arviz as az
import numpy as np
import pymc as pm

import pymc_allocations as pa

COMPONENTS, SLOTS = 3, 30


def main() -> None:
    lines = (resources.files(pa) / "data" / "galaxies.csv").read_text().splitlines()
    velocity = np.loadtxt(lines, skiprows=1)
    print("Reading the model; the first run also compiles the kernels.", flush=True)
    _three_components(velocity)
    _how_many(velocity)


def _sample(**options: int) -> Any:
    [step] = pa.auto_steps()
    print(step.explain(), flush=True)
    # The raw labels switch, so convergence is judged on what does not depend on them.
    quiet = {"progressbar": False, "compute_convergence_checks": False, "cores": 1}
    return pm.sample(step=step, random_seed=1, **quiet, **options)


def _three_components(velocity: np.ndarray) -> None:
    with pm.Model():
        weight = pm.Dirichlet("weight", np.ones(COMPONENTS))
        variance = pm.InverseGamma("variance", 3.0, 3.0, shape=COMPONENTS)
        mean = pm.Normal("mean", 20.0, pm.math.sqrt(variance / 0.01), shape=COMPONENTS)
        z = pm.Categorical("z", weight, shape=len(velocity))
        pm.Normal("velocity", mean[z], pm.math.sqrt(variance)[z], observed=velocity)
        posterior = _sample(chains=4)["posterior"]

    order = posterior["mean"].values.argsort(-1)
    print(f"\nVelocities of {len(velocity)} galaxies, in 1000 km/s (Roeder 1990)")
    print(f"{'component':<11}{'quantity':<10}{'mean':>8}{'sd':>8}{'ess_bulk':>10}{'r_hat':>7}")
    for component in range(COMPONENTS):
        for name in ("weight", "mean", "variance"):
            draws = np.take_along_axis(posterior[name].values, order, -1)[..., component]
            print(
                f"{component:<11}{name:<10}{draws.mean():8.3f}{draws.std():8.3f}"
                f"{float(az.ess(draws)):10.0f}{float(az.rhat(draws)):7.2f}"
            )


def _how_many(velocity: np.ndarray) -> None:
    print("\nHow many components? The model of Richardson and Green (1997)", flush=True)
    spread = np.ptp(velocity)
    with pm.Model():
        count = pm.DiscreteUniform("K", 1, SLOTS)
        z = pa.DirichletCategorical("z", count, max_components=SLOTS, shape=len(velocity))
        mean = pm.Normal("mean", velocity.min() + spread / 2, spread, shape=SLOTS)
        precision = pm.Gamma("precision", 2, pm.Gamma("rate", 0.2, 10 / spread**2), shape=SLOTS)
        pm.Normal("velocity", mean[z], tau=precision[z], observed=velocity)
        idata = _sample(chains=2, draws=4000)
        counts, occupied = idata["posterior"]["K"].values, pa.n_occupied(idata).values

    print("\nPosterior of the number of components K, and of the number that hold a galaxy")
    print(f"{'number':<8}{'K':>8}{'occupied':>10}")
    for number in range(1, 13):
        print(f"{number:<8}{np.mean(counts == number):8.3f}{np.mean(occupied == number):10.3f}")


if __name__ == "__main__":
    main()
