"""Every variant of the Hamming ball step, against enumeration."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_allocations as pa
from pymc_allocations.moves.balls import Balls, ball_size
from tests import user_models
from tests.coupled import factorial_hmm, latent_features, regression
from tests.harness import (
    QUIET,
    Exact,
    assert_invariant,
    assert_mean,
    assert_samples,
    enumerate_posterior,
    model_logp,
)
from tests.mixtures import conjugate_mixture
from tests.test_user_models import user_posterior

POSTERIORS = {
    "chain": cache(factorial_hmm),
    "rows": cache(latent_features),
    "regression": cache(regression),
    "collapsed chain": cache(lambda: conjugate_mixture("normal_inverse_gamma", coupling=0.7)),
}


def _step(exact, **options):
    return pa.HammingBallStep(exact.rvs, model=exact.model, disperse=False, **options)


@pytest.mark.parametrize(("sites", "radius", "labels"), [(10, 3, 2), (4, 2, 3), (3, 3, 4)])
def test_ball_holds_each_near_state_once(sites, radius, labels):
    offsets = Balls.of([sites], range(radius, radius + 1), labels).offsets
    assert len(np.unique(offsets, axis=0)) == len(offsets) == ball_size(sites, radius, labels)
    assert (offsets > 0).sum(1).max() == radius and offsets.max() == labels - 1


@pytest.mark.parametrize(
    ("kind", "options", "how"),
    [
        ("chain", {}, "forward-backward"),
        ("chain", {"radius": 1}, "forward-backward"),
        ("chain", {"radius": range(1, 4)}, "forward-backward"),
        ("chain", {"radius": 1, "block_size": 2}, "forward-backward"),
        ("chain", {"radius": 2, "blocks": [[2, 1, 0], [3, 5, 4], [6, 7, 8]]}, "forward-backward"),
        ("chain", {"radius": 1, "blocks": 1}, "in turn"),
        ("rows", {}, "from the model"),
        ("rows", {"radius": 1, "blocks": 0}, "in turn"),
        ("rows", {"radius": (1, 2), "block_size": 4}, "drawn afresh"),
        ("rows", {"radius": 2, "blocks": [[0, 4], [1, 2, 3, 4], [5]]}, "as given"),
        ("regression", {}, "drawn afresh"),
        ("regression", {"radius": 1}, "blocks of 6"),
        ("collapsed chain", {}, "forward-backward"),
        ("collapsed chain", {"radius": 2, "block_size": 3}, "drawn afresh"),
    ],
    ids=str,
)
def test_variant_keeps_the_posterior(kind, options, how):
    exact = POSTERIORS[kind]()
    step = _step(exact, sweeps=1, **options)
    assert how in step.explain()
    assert_invariant(step, exact)


@pytest.mark.parametrize("radius", [1, 2, None])
@pytest.mark.parametrize("name", user_models.MODELS)
def test_exact_on_users_models(name, radius):
    exact = user_posterior(name)
    assert_invariant(
        _step(exact, radius=radius, collapse=False, sweeps=2), exact, trials=1500, repeats=1
    )


def test_default_mixes_between_twins_and_keeps_them_together():
    exact = POSTERIORS["regression"]()
    step = _step(exact)
    pools = step._plans[0].moves[0].blocks
    assert {0, 4} in [set(unit) for unit in np.split(pools.sites, pools.first_site[1:-1])]
    assert_samples(step, exact)


def _over_sigma(exact):
    """The law of the labels and the mean of log sigma, by quadrature."""
    logp, grid = model_logp(exact.model), np.linspace(-2, 2, 21)
    joint = np.array([[logp(x | {"sigma_log__": np.array(s)}) for s in grid] for x in exact.states])
    marginal = Exact(exact.model, exact.rvs, exact.point, exact.states, special.logsumexp(joint, 1))
    return marginal, special.softmax(joint).sum(0) @ grid


@pytest.mark.parametrize(
    ("kind", "options"),
    [("chain", {"radius": 1}), ("rows", {"radius": 1}), ("rows", {"radius": 1, "block_size": 4})],
    ids=str,
)
def test_joint_move_alone_keeps_the_joint_posterior(kind, options):
    exact, mean = _over_sigma(POSTERIORS[kind]())
    step = pa.HammingBallStep([*exact.rvs, exact.model["sigma"]], model=exact.model, **options)
    [plan] = step._plans
    plan.moves[0].weight = 1e-9  # The plain ball is never due, so it can hide nothing.
    assert_mean(np.log(assert_samples(step, exact, draws=3000)["sigma"].values), mean)


def test_with_nuts_in_the_loop():
    exact, mean = _over_sigma(POSTERIORS["chain"]())
    assert_mean(np.log(assert_samples(_step(exact), exact, draws=3000)["sigma"].values), mean)


def test_moves_under_an_exact_count_without_complaint(caplog):
    with pm.Model() as model:
        z = pm.Bernoulli("z", np.linspace(0.2, 0.7, 8))
        pm.Potential("three", pm.math.switch(pm.math.eq(z.sum(), 3), 0, -np.inf))
    assert_samples(pa.HammingBallStep(z, model=model), enumerate_posterior(model, {z: range(2)}))
    assert "move" not in caplog.text


def test_blocks_by_dim_and_one_result_for_one_seed():
    with pm.Model(coords={"feature": range(3), "row": range(4)}):
        z = pm.Bernoulli("z", 0.4, dims=("feature", "row"))
        level = pm.Normal("level", dims="feature")
        pm.Normal("y", level @ z, observed=np.arange(4.0))
        step = pa.HammingBallStep([z, level], blocks="row", radius=(1, 2))
        runs = [
            pm.sample(30, tune=100, step=step, chains=2, random_seed=0, **QUIET | options)[
                "posterior"
            ]
            for options in ({}, {"cores": 2, "mp_ctx": "fork"}, {"cores": 2, "mp_ctx": "spawn"})
        ]
    assert "blocks of 3" in step.explain()
    for run in runs[1:]:
        np.testing.assert_array_equal(run["level"], runs[0]["level"])


def test_labels_that_no_ball_can_move_are_reported(caplog):
    with pm.Model():
        z = pm.Bernoulli("z", 0.5, shape=12)
        pm.Potential("all or none", pm.math.switch(pm.math.eq(z.sum() % 12, 0), 0, -np.inf))
        pm.sample(20, tune=20, step=pa.HammingBallStep(z), chains=1, random_seed=0, **QUIET)
    assert "could not move" in caplog.text and "larger radius" in caplog.text
