"""LocallyBalancedStep on labels: every balancing function, neighbourhood and kind of term."""

import functools
import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_allocations as pa
from tests import user_models
from tests.harness import (
    INTERPRETED,
    QUIET,
    assert_invariant,
    assert_mean,
    assert_samples,
    enumerate_posterior,
)
from tests.mixtures import CENTRES, Y, conjugate_mixture
from tests.test_user_models import user_posterior


def harmonic(r):
    return r / (1 + r) + r**0.5 / 4


BALANCINGS = ["barker", "sqrt", "min", "max", "uniform", harmonic]


def _regression():
    """More sites than a block holds, two of them twins, with the coefficients integrated out."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 9))
    x[:, 5] = x[:, 0] + 0.1 * rng.normal(size=12)
    y = x[:, 0] + rng.normal(size=12)
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, shape=9)
        pm.Normal("y", x @ (z * pm.Normal("beta", shape=9)), observed=y)

    def log_density(state):
        on = state["z"]
        likelihood = stats.multivariate_normal.logpdf(y, cov=np.eye(12) + (x * on) @ x.T)
        return likelihood + on.sum() * np.log(0.3 / 0.7)

    return enumerate_posterior(model, {z: range(2)}, log_density=log_density)


@functools.cache
def posterior(kind):
    if kind == "linear":
        return _regression()
    if kind in ("collapsed", "factors"):
        return conjugate_mixture("normal_mean", coupling=0.7 * (kind == "factors"))
    with pm.Model() as model:
        z = pm.Categorical("z", np.array([[0.5, 0.0, 0.5], *[[0.2, 0.3, 0.5]] * 4]))
        pm.StudentT("y", nu=4, mu=pt.as_tensor(CENTRES)[z], sigma=1.5, observed=Y)
        if kind == "general":
            pm.Potential("spread", pt.switch(pt.sort(z)[1] < pt.sort(z)[4], 0.0, -np.inf))
    return enumerate_posterior(model, {z: range(3)})


def make_step(exact, **options):
    options = {"disperse": False, "sweeps": 1, "compile_kwargs": INTERPRETED} | options
    return pa.LocallyBalancedStep(exact.rvs, model=exact.model, **options)


@pytest.mark.parametrize("neighborhood", ["flip", "swap", "both"])
@pytest.mark.parametrize("kind", ["rows", "collapsed", "factors", "linear", "general"])
def test_every_neighbourhood_keeps_every_kind_of_posterior(kind, neighborhood):
    exact = posterior(kind)
    step = make_step(exact, neighborhood=neighborhood)
    assert f": {kind}" in step.explain()
    assert_invariant(step, exact, trials=3000, repeats=1)


@pytest.mark.parametrize("balancing", BALANCINGS[1:])
@pytest.mark.parametrize("kind", ["factors", "linear"])  # In a sum tree, and in blocks.
def test_every_balancing_function_keeps_the_posterior(kind, balancing):
    exact = posterior(kind)
    step = make_step(exact, balancing=balancing, neighborhood=["flip", "swap"])
    assert_invariant(step, exact, trials=3000, repeats=1)


def test_function_that_numba_cannot_compile_is_used_and_pickled():
    exact, options = posterior("rows"), {"power": 0.5}
    step = make_step(exact, balancing=lambda r: r ** options["power"])
    assert_invariant(step, exact, trials=1000, repeats=1)
    copy = pickle.loads(cloudpickle.dumps(step))
    assert copy.step(exact.point | exact.states[0])[1][0]["z_balanced_accept"] >= 0


@pytest.mark.parametrize("name", user_models.MODELS)
def test_default_mixes_on_user_models(name):
    """One chain, with the continuous variables held, must find every site's exact mean."""
    exact = user_posterior(name)
    step = make_step(exact, collapse=False, sweeps=4, rng=0)
    point, visited = exact.point | exact.states[exact.log_density.argmax()], []
    step.stop_tuning()
    point, _ = step.step(point)
    for term in (term for plan in step._plans for term in plan.conditional.terms):
        term.refresh = lambda point: None  # Nothing that it reads changes, and it is interpreted.
    for _ in range(2000):
        point, _ = step.step(point)
        visited.append(exact.index(point))
    assert exact.probabilities[visited].all()
    values = np.array([np.hstack([np.ravel(x) for x in s.values()]) for s in exact.states])
    means = exact.probabilities @ values
    in_doubt = exact.probabilities @ (values - means) ** 2 > 0.03
    assert_mean(values[visited][None, :, in_doubt], means[in_doubt])


def test_default_is_tuned_in_warm_up_only_and_says_what_it_chose():
    exact = posterior("linear")
    step = pa.LocallyBalancedStep(exact.rvs, model=exact.model)
    assert "flips and swaps with barker weights (in random blocks" in step.explain()
    assert_samples(step, exact, draws=1500)
    idata = pm.sample(20, tune=20, step=step, chains=1, model=exact.model, random_seed=0, **QUIET)
    assert np.ptp(idata["sample_stats"]["z_balanced_moves"].values) == 0
    assert 0 < idata["sample_stats"]["z_balanced_accept"].mean() < 1


@pytest.mark.parametrize("balancing", BALANCINGS)
@pytest.mark.parametrize("is_wide", [False, True])
def test_huge_ratios_neither_overflow_nor_freeze(is_wide, balancing):
    """From this start each flip gains thousands, and opens the way to one that gains more."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=12, initval=np.zeros(12, int))
        pm.Potential("first", 2000.0 * z[0])
        pm.Potential("next", (z[1:10] * z[:9] * np.arange(3000.0, 12_000, 1000)).sum())
        pm.Potential("off", (-500.0 * z[:10]).sum() + pt.switch(z[10], -np.inf, 0))
        if is_wide:
            pm.Potential("all", (z[:, None] * z * 1e-9).sum())
        step = pa.LocallyBalancedStep(z, balancing=balancing, compile_kwargs=INTERPRETED, rng=0)
    step.stop_tuning()
    point, draws = model.initial_point(), []
    for _ in range(200):
        point, _ = step.step(point)
        draws.append(point["z"])
    means = np.mean(draws[100:], 0)
    assert means[:10].all() and means[10] == 0 and 0 < means[11] < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balancing": lambda r: r}, r"g\(r\) = r g\(1/r\)"),
        ({"balancing": lambda r: -(r**0.5)}, "must be positive"),
        ({"balancing": "square"}, "one of 'barker'"),
        ({"neighborhood": "shift"}, "'flip', 'swap' or 'both'"),
        ({"neighborhood": "swap"}, "'z' has one site"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pa.LocallyBalancedStep(pm.Bernoulli("z", 0.5), **options)


def test_default_swaps_under_a_constraint_written_as_a_logarithm():
    with pm.Model() as model:
        z = pm.Bernoulli("z", [[0.3, 0.6], [0.5, 0.5]], initval=np.array([[1, 0]] * 2))
        pm.Potential("one", pt.log(pt.eq(z[:, 0] + z[:, 1], 1).astype("float64")))
    assert_invariant(
        pa.LocallyBalancedStep(z, model=model),
        enumerate_posterior(model, {z: range(2)}),
        trials=2000,
    )
