"""Permutation and Matching: the distributions, and the step on them."""

import functools
import itertools
import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_allocations as pa
from pymc_allocations.moves import informed_matching
from tests.harness import (
    FALSE_ALARM,
    INTERPRETED,
    QUIET,
    Exact,
    assert_invariant,
    assert_mean,
    assert_samples,
    model_logp,
    random_point,
)
from tests.test_locally_balanced import BALANCINGS, make_step

ROWS = np.arange(5)
LOG_W = 1.2 * np.random.default_rng(0).normal(size=(5, 5))
LOG_W[1, 2] = -np.inf


def all_states(rows, columns=None):
    """Permutations or, given `columns`, matchings."""
    values = range(rows) if columns is None else [*range(columns), *[-1] * rows]
    return np.array(sorted(set(itertools.permutations(values, rows))))


@functools.cache
def posterior(kind, terms="table"):
    with pm.Model() as model:
        if kind == "permutation":
            z, states = pa.Permutation("z", 5), all_states(5)
            pm.Potential("weights", pt.as_tensor(LOG_W)[ROWS, z].sum())
        else:
            z, states = pa.Matching("z", 5, 3), all_states(5, 3)
            shift = pm.Normal("shift") if terms == "observed" else -0.5
            weights = (pt.as_tensor(LOG_W[:, :3]) + shift)[ROWS, z]
            pm.Potential("weights", pt.switch(z >= 0, weights, 0).sum())
        if terms == "observed":
            centres = pt.as_tensor(ROWS / 2)[z]
            pm.Normal("y", centres, pm.HalfNormal("sigma", 2), observed=LOG_W[0])
        if terms == "coupled":
            pm.Potential("tour", -0.4 * abs(z[1:] - z[:-1]).sum())
    point, logp, listed = random_point(model), model_logp(model), [{"z": x} for x in states]
    return Exact(model, [z], point, listed, np.array([logp(point | x) for x in listed]))


@pytest.mark.parametrize("sizes", [(4,), (3, 2), (2, 3)])
def test_density_and_draws_are_uniform(sizes):
    states = all_states(*sizes)
    dist = (pa.Permutation if len(sizes) == 1 else pa.Matching).dist
    grid = np.array(list(itertools.product(range(-2, 5), repeat=sizes[0])))
    valid = (grid[:, None] == states).all(-1).any(-1)
    expected = np.where(valid, -np.log(len(states)), -np.inf)
    np.testing.assert_allclose(pm.logp(dist(*sizes), grid).eval(**INTERPRETED), expected)
    draws = pm.draw(dist(*sizes, size=3000), random_seed=0, **INTERPRETED)
    counts = (draws[:, None] == states).all(-1).sum(0)
    assert counts.sum() == 3000 and stats.chisquare(counts).pvalue > FALSE_ALARM


def test_dims_support_points_and_prior_draws():
    with pm.Model(coords={"copy": range(2), "row": list("abc")}) as model:
        pa.Permutation("rho", 3, dims=("copy", "row"))
        pa.Matching("m", 3, 3, dims="row")
        prior = pm.sample_prior_predictive(4, random_seed=0, compile_kwargs=dict(INTERPRETED))[
            "prior"
        ]
    assert prior["rho"].shape == (1, 4, 2, 3) and prior["m"].dims[-1] == "row"
    point = model.initial_point()
    assert point["rho"].tolist() == [[0, 1, 2]] * 2 and point["m"].tolist() == [-1] * 3


@pytest.mark.parametrize("balancing", BALANCINGS)
@pytest.mark.parametrize("kind", ["permutation", "matching"])
def test_every_balancing_function_keeps_the_posterior(kind, balancing):
    exact = posterior(kind)
    assert_invariant(make_step(exact, balancing=balancing), exact, trials=4000)


def test_short_shortlist_still_reaches_everything(monkeypatch):
    monkeypatch.setattr(informed_matching, "_PAIRS_PER_ROW", 2)
    exact = posterior("matching")
    assert_samples(pa.LocallyBalancedStep(exact.rvs, model=exact.model), exact, draws=2000)


@pytest.mark.parametrize("is_partial", [False, True])
def test_many_rows_with_most_pairs_left_out(is_partial):
    """Independent groups of three, scattered over several words of the bit sets."""
    rng, states = np.random.default_rng(0), all_states(3, 3 if is_partial else None)
    rows, columns = (rng.permutation(150).reshape(50, 3) for _ in range(2))
    inside, log_w = rng.normal(size=(50, 3, 3)), np.full((150, 150), -3000.0)
    log_w[rows[..., None], columns[:, None]] = inside
    with pm.Model() as model:
        z = pa.Matching("z", 150, 150) if is_partial else pa.Permutation("z", 150)
        pm.Potential("w", pt.switch(z >= 0, pt.as_tensor(log_w)[np.arange(150), z], 0).sum())
        step = pa.LocallyBalancedStep(z, compile_kwargs=INTERPRETED, rng=0)
    point, draws = model.initial_point(), []
    for draw in range(1100):
        step.tune = draw < 100
        point, _ = step.step(point)
        draws.append(point["z"][rows[:, 0]] == columns[:, 0])
    masses = special.softmax(np.where(states >= 0, inside[:, ROWS[:3], states], 0).sum(-1), 1)
    by_tens = np.reshape(draws[100:], (1, -1, 5, 10)).sum(-1)
    assert_mean(by_tens, (masses @ (states[:, 0] == 0)).reshape(5, 10).sum(-1))


@pytest.mark.parametrize("balancing", ["barker", "uniform"])
@pytest.mark.parametrize("kind", ["permutation", "matching"])
def test_coupled_terms_keep_the_posterior(kind, balancing):
    exact = posterior(kind, "coupled")
    assert_invariant(make_step(exact, balancing=balancing), exact, trials=4000)


@pytest.mark.parametrize("kind", ["permutation", "matching"])
def test_table_follows_the_other_variables(kind):
    exact = posterior(kind, "observed")
    [plan] = make_step(exact)._plans
    plan.conditional.table.refresh(exact.point)
    labels = np.array([x["z"] for x in exact.states]) + (kind == "matching")
    found = plan.conditional.table.scores()[ROWS, labels].sum(1)
    np.testing.assert_allclose(special.softmax(found), exact.probabilities, atol=1e-9)


def test_linkage_with_nuts_matches_quadrature():
    log_w, states = LOG_W[:3, :3], all_states(3, 3)
    with pm.Model() as model:
        z, odds = pa.Matching("z", 3, 3), pm.Normal("odds", -1, 1)
        weights = pt.as_tensor(log_w)[ROWS[:3], z] + odds
        pm.Potential("links", pt.switch(z >= 0, weights, 0).sum())
        step = pa.LocallyBalancedStep(z, sweeps=3)
    assert "evaluated for 2 of the labels" in step.explain()
    links = (states >= 0).sum(1)
    # Given L links, the odds are Normal(L - 1, 1).
    log_mass = np.where(states >= 0, log_w[ROWS[:3], states], 0).sum(1) - links + links**2 / 2
    exact = Exact(model, [z], {}, [{"z": x} for x in states], log_mass)
    draws = assert_samples(step, exact, draws=1500)
    assert_mean(draws["odds"].values, exact.probabilities @ links - 1)


@pytest.mark.parametrize("step", [pa.GibbsStep, pa.AllocationSamplerStep, pa.HammingBallStep])
@pytest.mark.parametrize("kind", ["permutation", "matching"])
def test_other_steps_refuse_by_name(kind, step):
    exact = posterior(kind)
    with pytest.raises(ValueError, match=f"'z' is a {kind}.*LocallyBalancedStep"):
        step(exact.rvs, model=exact.model)


def test_misuse_is_refused_by_name():
    exact = posterior("permutation")
    with pytest.raises(ValueError, match="'z' has moves of its own"):
        make_step(exact, neighborhood="flip")
    with pytest.raises(ValueError, match="'z' holds the value 1 more than once"):
        make_step(exact).step({"z": np.array([0, 1, 1, 2, 3])})
    with pm.Model(), pytest.raises(ValueError, match="'rho' is a batch"):
        pa.LocallyBalancedStep(pa.Permutation("rho", 3, shape=(2, 3)))
    with pytest.raises(ValueError, match="n_columns of a Matching must be a positive integer"):
        pa.Matching.dist(3, 0)


def test_start_is_feasible_and_a_frozen_permutation_is_reported(caplog):
    """Only the two rotations by one place and by two are allowed."""
    allowed = np.isin((ROWS - ROWS[:, None]) % 5, [1, 2])
    with pm.Model() as model, caplog.at_level(logging.ERROR, logger="pymc"):
        z = pa.Permutation("z", 5, initval=(ROWS + 1) % 5)
        pm.Potential("allowed", pt.as_tensor(np.where(allowed, 0, -np.inf))[ROWS, z].sum())
        step = pa.LocallyBalancedStep(z, compile_kwargs=INTERPRETED)
        assert allowed[ROWS, step.step({"z": ROWS})[0]["z"]].all()
        pm.sample(20, tune=20, step=step, chains=1, random_seed=0, model=model, **QUIET)
    assert "'z' did not move" in caplog.text


def test_random_size_is_refused():
    with pm.Model(), pytest.raises(ValueError, match="size of 'z' is random"):
        pa.LocallyBalancedStep(pa.Matching("z", 3, pm.DiscreteUniform("columns", 1, 3)))


def test_shortlist_holds_contested_and_doubtful_pairs():
    weights = np.where(np.eye(300), 10.0, -30)
    weights[:3, :3], weights[9, 9] = [[60, 30, 30], [70, -30, -30], [-30] * 3], np.log(0.15 / 0.85)
    with pm.Model():
        m = pa.Matching("m", 300, 300)
        pm.Potential("links", pt.switch(m >= 0, pt.as_tensor(weights)[np.arange(300), m], 0))
        idata = pm.sample(
            tune=100, step=pa.LocallyBalancedStep(m), chains=2, random_seed=0, **QUIET
        )
    assert_mean(idata["posterior"]["m"].values[..., [0, 9]] == [1, 9], [0.5, 0.15])


def test_certain_links_are_not_reported(caplog):
    with pm.Model():
        m, weights = pa.Matching("m", 3, 3), np.where(np.eye(3), 25.0, -np.inf)
        pm.Potential("links", pt.switch(m >= 0, pt.as_tensor(weights)[np.arange(3), m], 0))
        pm.sample(100, tune=50, step=pa.LocallyBalancedStep(m), chains=1, random_seed=0, **QUIET)
    assert "did not move" not in caplog.text
