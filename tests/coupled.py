"""Tiny models whose labels interact, with their exact laws."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

from tests.harness import enumerate_posterior

_rng = np.random.default_rng(5)
X = _rng.normal(size=(12, 6))
X[:, 4] = X[:, 0] + 0.05 * _rng.normal(size=12)
Y = X[:, 0] + _rng.normal(size=12)
NOISE, OFFSET, PRIOR_MEAN = np.linspace(0.8, 1.3, 12), 0.3, np.linspace(-0.5, 0.5, 6)
LEVELS, SIGNAL = np.array([1.0, 2.0, 3.0]), np.array([3.1, 2.4, 0.8])


def regression(product=lambda z, beta: X @ (z * beta), switches=range(6)):
    """The law of the switches, with the coefficients integrated out by scipy."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=len(set(switches)))
        pm.Normal("y", OFFSET + product(z, pm.Normal("beta", PRIOR_MEAN, 1.5)), NOISE, observed=Y)

    def log_density(state):
        design = X * state["z"][list(switches)]
        covariance = np.diag(NOISE**2) + 1.5**2 * design @ design.T
        fit = stats.multivariate_normal.logpdf(Y, OFFSET + design @ PRIOR_MEAN, covariance)
        return fit + stats.bernoulli.logpmf(state["z"], 0.4).sum()

    return enumerate_posterior(model, {z: range(2)}, log_density=log_density)


def factorial_hmm():
    """Three chains over three steps. The links are asymmetric, and one transition is forbidden."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", [0.4, 0.5, 0.6], shape=(3, 3))
        pm.Potential("chains", pt.log(pt.as_tensor([[0.8, 0.2], [0.35, 0.65]])[z[:-1], z[1:]]))
        pm.Potential("lasting", pt.switch(z[:-1, 0] > z[1:, 0], -np.inf, 0))
        pm.Potential("rivals", -0.7 * z[:, 1] * (1 - z[:, 2]))
        pm.Normal("y", z @ LEVELS, pm.LogNormal("sigma", 0, 0.4), observed=SIGNAL)
    return enumerate_posterior(model, {z: range(2)})


def latent_features():
    """Independent rows of three ternary features."""
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.3, 0.2], shape=(2, 3))
        pm.Normal("y", z @ LEVELS, pm.LogNormal("sigma", 0, 0.4), observed=SIGNAL[:2])
    return enumerate_posterior(model, {z: range(3)})
