"""Tiny conjugate mixtures, each with its marginal likelihood from scipy.

A marginal comes from Bayes' rule at one value of the parameters: likelihood x prior / posterior.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_allocations as pa
from tests.harness import enumerate_posterior

ROWS, ALPHA = 5, np.array([0.7, 1.0, 1.6])
_rng = np.random.default_rng(3)
Y = np.array([-1.2, -0.7, 0.3, 1.9, 2.4])
Y2 = np.column_stack([Y, _rng.normal(size=ROWS)])
COUNTS, EXPOSURE = np.array([0, 2, 3, 9, 7]), np.array([1.0, 2.0, 0.5, 1.5, 1.0])
ANSWERS = _rng.integers(2, size=(ROWS, 5))
LEVELS = _rng.integers(3, size=(ROWS, 2))
CENTRES, SCALES = np.array([-1.0, 0.0, 1.5]), np.array([0.8, 1.0, 1.4])
SHAPES = np.array([3.5, 4.0, 5.0])
COV = np.array([[1.0, 0.4], [0.4, 0.8]])
FAMILIES = {}


def _family(function):
    FAMILIES[function.__name__] = function
    return function


def _normal_marginal(y, centre, covariance):
    return (
        stats.multivariate_normal.logpdf(y, np.resize(centre, y.size), covariance) if y.size else 0
    )


def _student_marginal(y, centre, covariance, shape, rate):
    if not y.size:
        return 0
    return stats.multivariate_t.logpdf(
        y, np.resize(centre, y.size), covariance * rate / shape, 2 * shape
    )


def _gamma_marginal(log_likelihood, shape, rate, events, time):
    posterior = stats.gamma.logpdf(1, shape + events, scale=1 / (rate + time))
    return log_likelihood + stats.gamma.logpdf(1, shape, scale=1 / rate) - posterior


def _dirichlet_marginal(alpha, counts):
    p = np.full(len(alpha), 1 / len(alpha))
    prior, posterior = stats.dirichlet.logpdf(p, alpha), stats.dirichlet.logpdf(p, alpha + counts)
    return counts @ np.log(p) + prior - posterior


@_family
def normal_mean(z):
    mu = pm.Normal("mu", CENTRES, 1.5)
    pm.Normal("y", mu[z], pt.as_tensor(SCALES)[z] * EXPOSURE, observed=Y)
    return lambda k, rows: _normal_marginal(
        Y[rows], CENTRES[k], np.diag(SCALES[k] * EXPOSURE[rows]) ** 2 + 1.5**2
    )


@_family
def normal_variance(z):
    tau = pm.Gamma("tau", SHAPES, 3.0)
    pm.Normal("y", pt.as_tensor(CENTRES)[z], tau=tau[z], observed=Y)
    return lambda k, rows: _student_marginal(Y[rows], CENTRES[k], np.eye(rows.sum()), SHAPES[k], 3)


@_family
def normal_inverse_gamma(z):
    var = pm.InverseGamma("var", SHAPES[:, None], 3.0, shape=(3, 2))
    mu = pm.Normal("mu", CENTRES[:, None], pt.sqrt(var / 0.5))
    pm.Normal("y", mu[z], pt.sqrt(var)[z], observed=Y2)
    return lambda k, rows: sum(
        _student_marginal(y[rows], CENTRES[k], np.eye(rows.sum()) + 2, SHAPES[k], 3) for y in Y2.T
    )


@_family
def repeated_measures(z):
    subject = np.array([0, 0, 1, 3, 3, 3, 4, 1, 0, 4])  # Subject 2 was never measured.
    tau = pm.Gamma("tau", 3.0, 2.0, shape=3)
    mu = pm.Normal("mu", CENTRES, tau=0.5 * tau)
    pm.Normal("y", mu[z][subject], tau=tau[z[subject]], observed=Y2.ravel())
    return lambda k, rows: _student_marginal(
        Y2.ravel()[rows[subject]], CENTRES[k], np.eye(rows[subject].sum()) + 2, 3, 2
    )


@_family
def mvnormal_mean(z):
    prior = np.array([[2.0, -0.5], [-0.5, 1.0]])
    mu = pm.MvNormal("mu", CENTRES[:, None] * np.ones(2), prior)
    chol = np.linalg.cholesky(COV) * SCALES[:, None, None]
    pm.MvNormal("y", mu[z], chol=pt.as_tensor(chol)[z], observed=Y2)

    def marginal(k, rows):
        n = rows.sum()
        covariance = np.kron(np.eye(n), COV * SCALES[k] ** 2) + np.kron(np.ones((n, n)), prior)
        return _normal_marginal(Y2[rows].ravel(), CENTRES[k], covariance)

    return marginal


@_family
def normal_inverse_wishart(z):
    cov = pa.InverseWishart("cov", SHAPES + 1, 3 * COV, shape=(3, 2, 2))
    mu = pm.MvNormal("mu", CENTRES[:, None] * np.ones(2), cov / 0.5)
    pm.MvNormal("y", mu[z], cov[z], observed=Y2)

    def marginal(k, rows):
        def density(centre, strength, freedom, scale):
            of_mean = stats.multivariate_normal.logpdf(np.zeros(2), centre, np.eye(2) / strength)
            return of_mean + stats.invwishart.logpdf(np.eye(2), freedom, scale)

        y, centre, n = Y2[rows], np.full(2, CENTRES[k]), rows.sum()
        after = (0.5 * centre + y.sum(0)) / (0.5 + n)
        scale = (
            3 * COV + y.T @ y + 0.5 * np.outer(centre, centre) - (0.5 + n) * np.outer(after, after)
        )
        posterior = density(after, 0.5 + n, SHAPES[k] + 1 + n, scale)
        return stats.norm.logpdf(y).sum() + density(centre, 0.5, SHAPES[k] + 1, 3 * COV) - posterior

    return marginal


@_family
def poisson(z):
    rate = pm.Gamma("rate", SHAPES, 1.2)
    pm.Poisson("y", EXPOSURE * rate[z], observed=COUNTS)
    return lambda k, rows: _gamma_marginal(
        stats.poisson.logpmf(COUNTS, EXPOSURE)[rows].sum(),
        *(SHAPES[k], 1.2, COUNTS[rows].sum(), EXPOSURE[rows].sum()),
    )


@_family
def exponential(z):
    times = np.exp(Y)
    scale = pm.InverseGamma("scale", SHAPES, 6.0)
    pm.Exponential("y", scale=scale[z], observed=times)
    return lambda k, rows: _gamma_marginal(
        -times[rows].sum(), SHAPES[k], 6, rows.sum(), times[rows].sum()
    )


@_family
def bernoulli(z):
    p = pm.Beta("p", SHAPES[:, None], 3.0, shape=(3, 5))
    pm.Bernoulli("y", p[z], observed=ANSWERS)
    return lambda k, rows: sum(
        _dirichlet_marginal(np.array([3, SHAPES[k]]), np.bincount(y[rows], minlength=2))
        for y in ANSWERS.T
    )


@_family
def binomial(z):
    trials = COUNTS + np.array([3, 0, 5, 1, 2])
    p = pm.Beta("p", 0.6, SHAPES)
    pm.Binomial("y", trials, p[z], observed=COUNTS)
    outcomes = np.column_stack([COUNTS, trials - COUNTS])
    return lambda k, rows: _dirichlet_marginal(np.array([0.6, SHAPES[k]]), outcomes[rows].sum(0))


@_family
def categorical(z):
    p = pm.Dirichlet("p", 1 + 3 * np.eye(3), shape=(3, 3, 3))  # The third rater never rated.
    pm.Categorical("y", p[np.arange(2), z[:, None]], observed=LEVELS)
    return lambda k, rows: sum(
        _dirichlet_marginal(1 + 3 * np.eye(3)[k], np.bincount(y[rows], minlength=3))
        for y in LEVELS.T
    )


@_family
def multinomial(z):
    counts = np.column_stack([COUNTS, LEVELS])
    p = pm.Dirichlet("p", SHAPES, shape=(3, 3))
    pm.Multinomial("y", counts.sum(1), p[z], observed=counts)
    return lambda k, rows: _dirichlet_marginal(SHAPES, counts[rows].sum(0))


@_family
def several_observed(z):
    mu = pm.Normal("mu", 0.0, 2.0, shape=(3, 2))
    pm.Normal("first", mu[z, 0], 1.0, observed=Y)
    pm.Normal("again", mu[z, 0], 0.5, observed=Y + 0.3)
    pm.Normal("second", mu[:, 1][z], 0.7, observed=Y2[:, 1])
    counts = poisson(z)

    def marginal(k, rows):
        n, both = rows.sum(), np.append(Y[rows], Y[rows] + 0.3)
        first = _normal_marginal(both, 0, np.diag(np.repeat([1, 0.25], n)) + 4)
        return first + _normal_marginal(Y2[rows, 1], 0, 0.49 * np.eye(n) + 4) + counts(k, rows)

    return marginal


def conjugate_mixture(family, coupling=0.0):
    """The exact law of the labels. `coupling` rewards equal neighbours, through a Potential."""
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", ALPHA), shape=ROWS)
        marginal = FAMILIES[family](z)
        if coupling:
            pm.Potential("smooth", coupling * pt.eq(z[1:], z[:-1]).sum())
    known = {}

    def log_density(state):
        labels, total = state["z"], 0.0
        for k in range(3):
            if (key := (k, (labels == k).tobytes())) not in known:
                known[key] = marginal(k, labels == k)
            total += known[key]
        prior = _dirichlet_marginal(ALPHA, np.bincount(labels, minlength=3))
        return total + prior + coupling * np.sum(labels[1:] == labels[:-1])

    return enumerate_posterior(model, {z: range(3)}, log_density=log_density)
