"""Joint-distribution tests (Geweke 2004), with NUTS in the loop."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.step_methods.compound import BlockedStep
from scipy import integrate, special, stats

import pymc_allocations as pa
from tests.harness import FALSE_ALARM, QUIET, Exact, assert_mean, assert_samples


class Simulate(BlockedStep):
    """Redraws the data, which the model holds as a free variable."""

    stats_dtypes_shapes = {"simulated": (bool, [])}  # noqa: RUF012

    def __init__(self, vars, *, simulate, model):
        self.vars, self._simulate = [model.rvs_to_values[vars]], simulate

    def set_rng(self, rng):
        self.rng = np.random.default_rng(rng)

    def step(self, point):
        return point | {self.vars[0].name: self._simulate(self.rng, point)}, [{"simulated": True}]


def test_successive_conditionals_return_the_prior():
    """Priors differ by label, so `labels` carries NUTS's parameters along with the weights."""
    alpha, centres, log_scales = (
        np.array([1.0, 2, 3]),
        np.array([-1.0, 0, 1]),
        np.array([0.3, 0, -0.3]),
    )
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", alpha), pm.Normal("mu", centres, 1)
        sigma = pm.LogNormal("sigma", log_scales, 0.3)
        z = pm.Categorical("z", w, shape=4)
        y = pm.Normal("y", mu[z], sigma[z])

        def simulate(rng, point):
            return rng.normal(point["mu"][point["z"]], np.exp(point["sigma_log__"])[point["z"]])

        steps = [pa.AllocationSamplerStep(z), Simulate(y, simulate=simulate, model=model)]
        idata = pm.sample(5000, tune=500, step=steps, chains=2, random_seed=0, **QUIET)
    draws = {name: idata["posterior"][name].values for name in ("w", "mu", "sigma", "z", "y")}
    assert float(idata["sample_stats"]["z_labels_accept"].mean()) > 0.05
    residual = draws["y"] - np.take_along_axis(draws["mu"], draws["z"], -1)
    residual /= np.take_along_axis(draws["sigma"], draws["z"], -1)
    assert_mean(draws["w"], alpha / 6)
    assert_mean(draws["z"][..., :1] == np.arange(3), alpha / 6)
    assert_mean(np.dstack([draws["mu"], (draws["mu"] - centres) ** 2]), [*centres, 1, 1, 1])
    assert_mean(np.log(draws["sigma"]), log_scales)
    assert_mean(residual**2, np.ones(4))


def test_replicates_drawn_from_the_prior_keep_their_joint_law():
    """Means given scales, with a random hyperparameter. Each replicate starts at an exact draw."""
    rng, count = np.random.default_rng(0), 400
    replicate = np.arange(count)[:, None]
    start = {"w": rng.dirichlet([2, 2], count), "centre": rng.normal(size=(count, 1))}
    start |= {
        "mu": rng.normal(start["centre"], 1, (count, 2)),
        "sigma": rng.lognormal(0, 0.4, (count, 2)),
    }
    start["z"] = (rng.random((count, 4)) < start["w"][:, 1:]).astype(int)
    y = rng.normal(start["mu"][replicate, start["z"]], start["sigma"][replicate, start["z"]])
    with pm.Model():
        z = pm.Categorical("z", pm.Dirichlet("w", [2, 2], shape=(count, 2))[:, None], shape=y.shape)
        mu = pm.Normal("mu", pm.Normal("centre", shape=(count, 1)), 1, shape=(count, 2))
        sigma = pm.LogNormal("sigma", 0, 0.4, shape=(count, 2))
        pm.Normal("y", mu[replicate, z], sigma[replicate, z], observed=y)
        step = pa.AllocationSamplerStep(z, sweeps=3)
        assert len(step.vars) == 3
        posterior = pm.sample(
            100, tune=200, step=step, chains=1, initvals=start, random_seed=0, **QUIET
        )["posterior"]

    w, centre, mu, sigma, z = (posterior[name].values[0] for name in start)
    own_mean, own_scale, own_weight = (np.take_along_axis(x, z, -1) for x in (mu, sigma, w))
    expectations = [
        (((y - own_mean) / own_scale) ** 2, 1),
        ((mu - centre) ** 2, 1),
        (centre**2, 1),
        (np.log(sigma) ** 2, 0.16),
        (own_weight, 0.6),
        (y * centre, 1),
    ]
    for values, truth in expectations:
        assert stats.ttest_1samp(values.mean((0, 2)), truth).pvalue > FALSE_ALARM


def test_default_schedule_with_nuts_matches_quadrature():
    y = np.array([-1.5, -1.0, 0.2, 1.8, 2.2])
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=5)
        mu = pm.Normal("mu", pt.as_tensor([-1.0, 0, 1]), 2)
        pm.Normal("y", mu[z], pm.LogNormal("sigma", -0.3, 0.4), observed=y)
        step = pa.AllocationSamplerStep(z)
    states = np.array(list(itertools.product(range(3), repeat=5)))
    sigma = np.geomspace(0.08, 6, 150)
    covariance = 4 * (states[:, None] == states[..., None])[:, None] + sigma[
        :, None, None
    ] ** 2 * np.eye(5)
    gap = (y - (states - 1))[:, None, :, None]
    log_joint = -0.5 * (
        np.linalg.slogdet(covariance)[1] + (gap.mT @ np.linalg.solve(covariance, gap))[..., 0, 0]
    )
    log_joint += special.gammaln(1 + (states[..., None] == np.arange(3)).sum(1)).sum(
        1, keepdims=True
    )
    joint = np.exp(log_joint) * stats.lognorm.pdf(sigma, 0.4, scale=np.exp(-0.3))
    mass = integrate.simpson(joint, x=sigma)
    posterior = assert_samples(
        step, Exact(model, [z], {}, [{"z": s} for s in states], np.log(mass))
    )
    assert_mean(
        posterior["sigma"].values, integrate.simpson(joint * sigma, x=sigma).sum() / mass.sum()
    )
