"""The factors, linear and general terms, against the model's own log density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from scipy import stats

import pymc_allocations as pa
from tests.coupled import NOISE, OFFSET, PRIOR_MEAN, X, Y, factorial_hmm, regression
from tests.expressions import expressions, random_model
from tests.harness import (
    INTERPRETED,
    QUIET,
    assert_invariant,
    assert_mean,
    assert_ratios,
    assert_samples,
    enumerate_posterior,
)


def kinds(step):
    return {term.kind for term in step._plans[0].conditional.coupled}


@settings(max_examples=30)
@given(expressions)
def test_incremental_updates_on_random_models(expression):
    model = random_model(expression)
    exact = enumerate_posterior(model, {model["z"]: range(3)})
    assert_ratios(pa.GibbsStep(exact.rvs, model=model, compile_kwargs=INTERPRETED), exact)


GROUP, BINARY = np.array([0, 1, 0, 2, 1, 2]), (Y > 0).astype(int)


KERNEL, COSTS = np.exp(-4.5 * np.arange(6) ** 2), np.array([0.1, 0.2, 0.3, 0.4, 0.7, 0.5])


def _normal(mean):
    return pm.Normal("y", mean, observed=Y)


TERMS = {
    "product": ("linear", lambda z, b: _normal(X @ (z * b))),
    "scaled design": ("linear", lambda z, b: _normal(pt.dot(X * z, b))),
    "random design": ("linear", lambda z, b: _normal((X * b) @ z)),
    "logistic": (
        "linear",
        lambda z, b: pm.Bernoulli("y", logit_p=40 * X @ (z * b), observed=BINARY),
    ),
    "poisson": (
        "linear",
        lambda z, b: pm.Poisson("y", abs(X) @ (z * pt.exp(b)), observed=0 * BINARY),
    ),
    "mean": ("linear", lambda z, b: pm.Potential("p", pt.sin(4 * z.mean()) * b[0])),
    "counts": ("linear", lambda z, b: pm.Potential("p", pt.gammaln(pt.ones(2)[z].inc(1)).sum())),
    "segments": ("linear", lambda z, b: pm.Potential("p", pt.zeros(3)[GROUP].inc(z * b).max())),
    "infinite parts": (
        "linear",
        lambda z, b: pm.Potential("p", pt.exp(pt.log(z + (GROUP > 0)).sum())),
    ),
    "correlated noise": (
        "linear",
        lambda z, b: pm.MvNormal("y", X @ (z * b), np.eye(12) + 1, observed=Y),
    ),
    "pairs": ("factors", lambda z, b: pm.Potential("p", pt.outer(b, pt.sin(b))[z[:, None], z + 1])),
    "triples": (
        "factors",
        lambda z, b: pm.Potential("p", pt.sin(z[2:] + 2 * z[1:-1] * b[0] - z[:-2])),
    ),
    "bincount": (
        "linear",
        lambda z, b: pm.Potential("p", pt.sqrt(pt.extra_ops.bincount(z, minlength=2)).sum()),
    ),
    "vanishing parts": (
        "linear",
        lambda z, b: pm.Normal("y", z @ (KERNEL * GROUP) / (z @ KERNEL + 1e-300), observed=2),
    ),
    "integer budget": (
        "linear",
        lambda z, b: pm.Potential("p", pt.switch(z @ (GROUP + 1) <= 6, 0, -np.inf)),
    ),
    "decimal budget": (
        "general",
        lambda z, b: pm.Potential("p", pt.switch(z @ COSTS <= 0.6, 0, -np.inf)),
    ),
    "sorted": ("general", lambda z, b: pm.Potential("p", pt.sort(z * b)[1])),
}


@pytest.mark.parametrize("name", TERMS)
def test_kind_of_term_is_found_and_exact(name):
    kind, build = TERMS[name]
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=6)
        build(z, pm.Normal("b", shape=6))
        step = pa.GibbsStep(z, collapse=False, sweeps=1, compile_kwargs=INTERPRETED)
    logp = model.compile_logp() if name == "logistic" else None  # Only that is stabilised.
    exact = enumerate_posterior(model, {z: range(2)})
    if logp:
        exact = enumerate_posterior(
            model, {z: range(2)}, log_density=lambda x: logp(exact.point | x)
        )
    assert kinds(step) == {kind}
    assert_ratios(step, exact)
    if exact.probabilities.max() < 0.9:
        assert_invariant(step, exact, trials=2000, repeats=1)


@pytest.mark.parametrize(
    "product",
    [
        lambda z, b: X @ (z * b),
        lambda z, b: pm.math.dot(pm.Data("X", X), pm.Deterministic("effect", b * z)),
        lambda z, b: (X * z) @ b,
        lambda z, b: (X * b) @ z,
        lambda z, b: (X * z * b).sum(1),
        lambda z, b: (z * b) @ X.T,
        lambda z, b: X @ pt.switch(z, b, 0),
    ],
)
def test_regression_coefficients_are_integrated_out(product):
    exact = regression(product)
    step = pa.GibbsStep(exact.rvs, model=exact.model, compile_kwargs=INTERPRETED)
    assert {x.name for x in step.vars} == {"z", "beta"}
    assert_ratios(step, exact, changes=200)


def test_regression_with_switches_for_groups_of_coefficients():
    exact = regression(lambda z, b: X @ (z[GROUP] * b), switches=GROUP)
    assert_ratios(pa.GibbsStep(exact.rvs, model=exact.model), exact)


@pytest.mark.parametrize(
    "mean",
    [
        lambda z, b: X @ (z * b**2),
        lambda z, b: X @ (z * b) + b[0],
        lambda z, b: X @ (z * b) + z.sum(),
        lambda z, b: pt.exp(X @ (z * b)),
        lambda z, b: X @ ((z + 0.1) * b),
        lambda z, b: X @ (z * b[0]),
        lambda z, b: 1 - X @ (z * b),
    ],
)
def test_regression_look_alikes_keep_their_coefficients(mean):
    with pm.Model():
        z = pm.Bernoulli("z", 0.4, shape=6)
        _normal(mean(z, pm.Normal("b", shape=6)))
        assert len(pa.GibbsStep(z, compile_kwargs=INTERPRETED).vars) == 1


def test_regression_far_from_zero():
    def labels(offset):
        with pm.Model():
            z = pm.Bernoulli("z", [0.5] * 6 + [1.0])
            beta = pm.Normal("beta", [0] * 6 + [offset])
            pm.Normal("y", np.column_stack([X, np.ones(12)]) @ (z * beta), observed=Y + offset)
            idata = pm.sample(200, tune=0, step=pa.GibbsStep(z), chains=1, random_seed=0, **QUIET)
        return idata["posterior"]["z"].values

    np.testing.assert_array_equal(labels(1e9), labels(100))


def test_non_centred_regression():
    exact = regression()
    with pm.Model() as model:
        z, tau = pm.Bernoulli("z", 0.4, shape=6), pm.Normal("tau")
        pm.Normal(
            "y", OFFSET + X @ (z * pm.Normal("raw", PRIOR_MEAN / -1.5) * tau), NOISE, observed=Y
        )
    exact.point = {"z": exact.point["z"], "tau": np.array(-1.5), "raw": np.zeros(6)}
    step, centred = (pa.GibbsStep(m["z"], model=m, sweeps=1, rng=0) for m in (model, exact.model))
    assert_ratios(step, exact)
    draws = [s.step(exact.point | {"beta": np.zeros(6)})[0] for s in (step, centred)]
    np.testing.assert_allclose(-1.5 * draws[0]["raw"], draws[1]["beta"])


def test_regression_coefficients_are_redrawn():
    exact = regression()
    beta = assert_samples(pa.GibbsStep(exact.rvs, model=exact.model), exact)["beta"].values
    moments = []
    for state in exact.states:
        design = X * state["z"] / NOISE[:, None]
        covariance = np.linalg.inv(design.T @ design + np.eye(6) / 1.5**2)
        mean = covariance @ (design.T @ ((Y - OFFSET) / NOISE) + PRIOR_MEAN / 1.5**2)
        moments.append([*mean, *(covariance + np.outer(mean, mean))[0]])
    assert_mean(np.dstack([beta, beta * beta[..., :1]]), exact.probabilities @ moments)


def test_gibbs_draws_the_whole_path_of_a_chain():
    """Single sites could not leave the two sticky paths in so few draws."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=40)
        pm.Potential("chain", 30.0 * pt.eq(z[1:], z[:-1]))
        posterior = pm.sample(
            500, tune=0, step=pa.GibbsStep(z, sweeps=1), chains=2, random_seed=0, **QUIET
        )
    assert_mean(posterior["posterior"]["z"].values[..., 0], 0.5)
    assert "forward" in pa.GibbsStep(z, model=model).explain()
    exact = factorial_hmm()
    assert_invariant(pa.GibbsStep(exact.rvs, model=exact.model, collapse=False, sweeps=1), exact)


def test_path_through_states_whose_weights_underflow():
    """The only way to the last state is one that the early data all but rule out."""
    with pm.Model() as model:
        z = pm.Categorical("z", np.ones(3) / 3, shape=5, initval=np.zeros(5, int))
        pm.Potential("chain", pt.switch(pt.eq(z[1:] // 2, z[:-1] // 2), 0, -np.inf))
        pm.Potential("data", pt.eq(z, 2) * np.array([2000.0, 0, 0, 0, -2003]))
    exact = enumerate_posterior(model, {z: range(3)})
    assert_invariant(pa.GibbsStep(z, model=model, sweeps=1), exact, repeats=1)


def test_discrete_markov_chain_of_pymc_extras():
    extras = pytest.importorskip("pymc_extras.distributions")
    with pm.Model() as model:
        transitions = pm.Dirichlet("P", 1 + 2 * np.eye(3))
        z = extras.DiscreteMarkovChain(
            "z", P=transitions, init_dist=pm.Categorical.dist([0.2, 0.3, 0.5]), shape=5
        )
        pm.Normal("y", z, observed=stats.norm.ppf(np.linspace(0.3, 0.99, 5)))
        step = pa.GibbsStep(z, sweeps=1)
    assert kinds(step) == {"factors"} and "forward" in step.explain()
    assert_invariant(step, enumerate_posterior(model, {z: range(3)}), trials=4000, repeats=1)
