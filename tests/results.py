"""Results made from chosen draws, and the mixture that most tests of the analysis use."""

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats

CENTRES = np.array([-4.0, 0.0, 5.0])


def result(model, **draws):
    """What `pm.sample` would return for these arrays by chain and draw."""
    variables = {}
    for name, array in draws.items():
        unnamed = [f"{name}_dim_{axis}" for axis in range(np.ndim(array) - 2)]
        variables[name] = (["chain", "draw", *model.named_vars_to_dims.get(name, unnamed)], array)
    posterior = xr.Dataset(variables)
    posterior = posterior.assign_coords(
        {dim: list(model.coords.get(dim) or range(n)) for dim, n in posterior.sizes.items()}
    )
    if az.__version__.startswith("0."):
        return az.InferenceData(posterior=posterior)
    return xr.DataTree.from_dict({"posterior": posterior})


def mixture(y):
    coords = {"cluster": list("abc"), "galaxy": [f"g{i}" for i in range(len(y))]}
    with pm.Model(coords=coords) as model:
        w = pm.Dirichlet("w", np.ones(3), dims="cluster")
        mu = pm.Normal("mu", 0, 5, dims="cluster")
        sigma = pm.HalfNormal("sigma", 2, dims="cluster")
        z = pm.Categorical("z", w, dims="galaxy", initval=np.arange(len(y)) % 3)
        pm.Deterministic("gap", mu[1] - mu[0])
        centre = pm.Deterministic("centre", mu[z], dims="galaxy")
        pm.Normal("y", centre, sigma[z], observed=y, dims="galaxy")
    return model


def with_deterministics(draws):
    mu = draws["mu"]
    return draws | {"gap": mu[..., 1] - mu[..., 0], "centre": np.take_along_axis(mu, draws["z"], 2)}


def aligned_draws(length=30, seed=0):
    """Data, and draws near the truth in which no label switches; component 0 is the largest."""
    rng, shape = np.random.default_rng(seed), (2, length, 3)
    y = rng.normal(np.repeat(CENTRES, [12, 8, 4]))
    draws = {
        "w": rng.dirichlet([30, 20, 10], shape[:2]),
        "mu": rng.normal(CENTRES, 0.2, shape),
        "sigma": rng.uniform(0.9, 1.2, shape),
    }
    draws["z"] = (np.log(joint(draws, y)) + rng.gumbel(size=(2, length, len(y), 3))).argmax(-1)
    return y, with_deterministics(draws)


def joint(draws, y):
    """p(label, y) by chain, draw, row and label."""
    w, mu, sigma = (draws[name][:, :, None] for name in ("w", "mu", "sigma"))
    return w * stats.norm.pdf(np.asarray(y)[:, None], mu, sigma)


def switched(draws, seed=1):
    """The same draws with labels permuted at random, so 3-cycles too."""
    order = np.random.default_rng(seed).random(draws["mu"].shape).argsort(-1)
    moved = {name: np.take_along_axis(draws[name], order, 2) for name in ("w", "mu", "sigma")}
    return with_deterministics(moved | {"z": np.take_along_axis(order.argsort(-1), draws["z"], 2)})


def without_labels(draws):
    return {name: x for name, x in draws.items() if name != "z"}
