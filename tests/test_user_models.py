"""Models as users spell them, against their own log density."""

import logging
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_allocations as pa
from tests import user_models
from tests.harness import (
    INTERPRETED,
    QUIET,
    assert_invariant,
    assert_ratios,
    enumerate_posterior,
    random_point,
)


@cache
def user_posterior(name):
    model, rvs = user_models.MODELS[name]()
    one_hot = name == "selection_matrix"
    supports = {
        rv: np.eye(3, dtype=int) if one_hot else user_models.support(model, rv) for rv in rvs
    }
    return enumerate_posterior(model, supports)


@pytest.mark.parametrize("name", user_models.MODELS)
def test_gibbs_draws_exact_conditionals(name):
    exact = user_posterior(name)
    step = pa.GibbsStep(exact.rvs, model=exact.model, collapse=False, disperse=False, sweeps=1)
    assert_ratios(step, exact)
    if name != "exactly_k_causes":
        assert_invariant(step, exact, trials=4000)


@pytest.mark.parametrize("name", user_models.MODELS)
def test_default_step_moves_to_feasible_points(name):
    model, rvs = user_models.MODELS[name](n=user_models.REALISTIC_N[name] // 5)
    step = pa.AllocationSamplerStep(rvs, model=model, compile_kwargs=INTERPRETED, rng=0)
    start, logp = random_point(model), model.compile_logp(**INTERPRETED)
    point = start
    for _ in range(5):
        point, _ = step.step(point)
        assert np.isfinite(logp(point))
    assert [(k, v.dtype, v.shape) for k, v in point.items()] == [
        (k, v.dtype, v.shape) for k, v in start.items()
    ]
    assert step.explain().startswith("AllocationSamplerStep on")


def _observe(*variables):
    signal = sum((0.3 + 0.2 * i) * x.astype("float64") for i, x in enumerate(variables))
    pm.Normal("y", signal, 1.5, observed=np.ones(signal.shape.eval()))


SUPPORTS = {
    "binomial": lambda: {pm.Binomial("z", [2, 4, 1], 0.4): range(5)},
    "beta-binomial": lambda: {
        pm.BetaBinomial("z", n=3, alpha=1, beta=2, shape=(2, 1, 2)): range(4)
    },
    "hypergeometric": lambda: {pm.HyperGeometric("z", 10, 4, 3, shape=2): range(4)},
    "negative bounds": lambda: {pm.DiscreteUniform("z", -3, 2): range(-3, 3)},
    "bounds by site": lambda: {pm.DiscreteUniform("z", [-2, 1], [0, 3]): range(-2, 4)},
    "truncated": lambda: {pm.Truncated("z", pm.Poisson.dist(2), 1, 5, shape=2): range(1, 6)},
    "truncated above": lambda: {
        pm.Truncated("z", pm.NegativeBinomial.dist(3, 2), upper=4): range(5)
    },
    "censored": lambda: {pm.Censored("z", pm.Poisson.dist(2), 0, 3, shape=2): range(4)},
    "zero-inflated": lambda: {pm.ZeroInflatedBinomial("z", 0.7, 3, 0.5, shape=2): range(4)},
    "ordered": lambda: {pm.OrderedLogistic("z", [0.3, -1], [-1, 1], compute_p=False): range(3)},
    "logits": lambda: {pm.Categorical("z", logit_p=pm.Normal("a", shape=(3, 3))): range(3)},
    "int8": lambda: {pm.Categorical("z", [0.2, 0.8], shape=3, dtype="int8"): range(2)},
    "nested": lambda: {
        (n := pm.DiscreteUniform("n", 1, 4)): range(1, 5),
        pm.Binomial("k", n, 0.5, shape=2): range(5),
        pm.Bernoulli("b", 0.3): range(2),
    },
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_supports_are_read(name):
    with pm.Model() as model:
        supports = SUPPORTS[name]()
        _observe(*supports)
        step = pa.GibbsStep(list(supports), disperse=False, sweeps=1, compile_kwargs=INTERPRETED)
    assert_invariant(step, enumerate_posterior(model, supports), trials=1500, repeats=1)


def test_support_is_given_where_it_cannot_be_read():
    model, [z] = user_models.hmm_shift(n=6, custom_dist=True)
    with pytest.raises(ValueError, match=r"'z' does not show.*support="):
        pa.GibbsStep(z, model=model)
    step = pa.GibbsStep(z, model=model, support=[0, 1], collapse=False, sweeps=1)
    assert_invariant(step, enumerate_posterior(model, {z: range(2)}), trials=3000)


def test_support_need_not_be_a_range():
    with pm.Model() as model:
        spins = pm.CustomDist(
            "s", logp=lambda x: 0.3 * x, dtype="int64", shape=4, initval=np.ones(4, int)
        )
        pm.Potential("ring", 0.4 * pt.dot(spins, pt.roll(spins, 1)))
        step = pa.GibbsStep(spins, support={spins: [1, -1]}, sweeps=1)
    assert_invariant(step, enumerate_posterior(model, {spins: [-1, 1]}))


def _complaints(caplog, step, model, **options):
    with caplog.at_level(logging.ERROR, logger="pymc"):
        pm.sample(200, tune=100, step=step, model=model, chains=1, random_seed=0, **QUIET | options)
    return caplog.text


def test_frozen_labels_are_reported(caplog):
    model, [z] = user_models.exactly_k_causes()
    assert "labels of 'z' could not move" in _complaints(
        caplog, pa.GibbsStep(z, model=model), model
    )


def test_frozen_pair_is_reported(caplog):
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=30)
        pm.Potential("linked", pt.switch(pt.eq(z[3], z[7]), 0, -np.inf))
    assert "z[3]" in _complaints(caplog, pa.GibbsStep(z, model=model), model)


@pytest.mark.parametrize(("gap", "moves", "reported"), [(50, None, False), (1.5, "m1", True)])
def test_certain_labels_are_not_mistaken_for_stuck_ones(caplog, gap, moves, reported):
    truth = np.arange(400) % 2
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5], shape=400, initval=truth)
        y = np.random.default_rng(0).normal(gap * truth)
        pm.Normal("y", pm.Normal("mu", [0, gap], 0.1)[z], observed=y)
        step = pa.AllocationSamplerStep(z, moves=moves)
    assert ("did not move" in _complaints(caplog, step, model)) == reported
    assert bool(caplog.text) == reported


def test_infeasible_default_start_is_repaired():
    model, [z] = user_models.occupancy(n=30, initval=False)
    point = model.initial_point()
    logp = model.compile_logp(**INTERPRETED)
    assert logp(point) == -np.inf
    for disperse in (True, False):
        step = pa.GibbsStep(z, model=model, disperse=disperse, compile_kwargs=INTERPRETED)
        assert np.isfinite(logp(step.step(point)[0]))


@pytest.mark.parametrize("count", [0, 4, 30, 59])
def test_start_is_found_under_an_exact_count(count):
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=60)
        pm.Potential("count", pt.switch(pt.eq(z.sum(), pm.Data("k", count)), 0, -np.inf))
    assert pa.GibbsStep(z, model=model, rng=0).step(model.initial_point())[0]["z"].sum() == count


def test_certain_labels_under_a_constraint_are_not_reported(caplog):
    truth = np.arange(40) // 20
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5], shape=40, initval=truth)
        pm.Normal("y", 20.0 * z, observed=20.0 * truth)
        pm.Potential("linked", pt.switch(pt.eq(z[0], z[1]), 0, -np.inf))
    assert not _complaints(caplog, pa.GibbsStep(z, model=model), model)


def test_constraint_between_variables_with_different_supports(caplog):
    with pm.Model() as model:
        a, b = pm.DiscreteUniform("a", 0, 4), pm.Binomial("b", 6, 0.3, shape=2)
        pm.Potential("total", pt.switch(pt.eq(a + b.sum(), 12), 0, -np.inf))
        assert "could not move" in _complaints(caplog, pa.GibbsStep([a, b]), model)
        exact = enumerate_posterior(model, {a: range(5), b: range(7)})
        assert_invariant(pa.HammingBallStep([a, b]), exact)
