"""Fit a mixture to the galaxy velocities: ``python -m pymc_allocations``."""

from importlib import resources

import arviz as az
import numpy as np
import pymc as pm

import pymc_allocations as pa

COMPONENTS = 3


def main() -> None:
    lines = (resources.files(pa) / "data" / "galaxies.csv").read_text().splitlines()
    velocity = np.loadtxt(lines, skiprows=1)
    with pm.Model():
        weight = pm.Dirichlet("weight", np.ones(COMPONENTS))
        variance = pm.InverseGamma("variance", 3.0, 3.0, shape=COMPONENTS)
        mean = pm.Normal("mean", 20.0, pm.math.sqrt(variance / 0.01), shape=COMPONENTS)
        z = pm.Categorical("z", weight, shape=len(velocity))
        pm.Normal("velocity", mean[z], pm.math.sqrt(variance)[z], observed=velocity)
        print("Reading the model; the first run also compiles the kernels.", flush=True)
        step = pa.AllocationSamplerStep(z)
        print(step.explain(), flush=True)
        # The raw labels switch, so convergence is judged below, on components in order.
        options = {"progressbar": False, "compute_convergence_checks": False}
        posterior = pm.sample(step=step, chains=4, cores=1, random_seed=1, **options)["posterior"]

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


if __name__ == "__main__":
    main()
