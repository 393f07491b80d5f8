"""Whole runs of `auto_steps` against posteriors that are summed over all partitions."""

import itertools

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_allocations as pa
from tests.harness import QUIET, assert_mean
from tests.partitions import (
    GRID,
    NEAL,
    SLOTS,
    Y,
    all_partitions,
    broken,
    conjugate,
    finite_mass,
    members,
    restaurant_mass,
    stick_mass,
    subsets,
)
from tests.test_joint import Simulate

LOG_GRID = np.linspace(-7, 4, 111)  # For positive hyperparameters.


def run(draws=3000, step=None, **options):
    step = pa.auto_steps() if step is None else step
    idata = pm.sample(draws, tune=200, step=step, chains=2, random_seed=0, **QUIET | options)
    return {name: x.values for name, x in idata["posterior"].items()}


def occupied(draws):
    return (np.diff(np.sort(draws["z"]), axis=-1) > 0).sum(-1) + 1


def assert_law(draws, values, probabilities):
    """Of a statistic that has these `values` in the exact states."""
    law = np.bincount(values, probabilities)
    [common] = np.nonzero(law > 0.02)
    assert_mean(draws[..., None] == common, law[common])


def subset_marginals(log_prior, by_row):
    return special.logsumexp(log_prior + subsets(len(by_row)) @ by_row, -1) - special.logsumexp(
        log_prior
    )


def test_neals_nine_points():
    with pm.Model():
        z = pa.ChineseRestaurant("z", 1.0, max_components=12, shape=9)
        pm.Normal("y", pm.Normal("theta", 0, 1, shape=12)[z], 0.1, observed=NEAL)
        draws = run()
    subset, sizes = members(all_partitions(9), 9)
    marginals = subset_marginals(
        stats.norm.logpdf(GRID), stats.norm.logpdf(NEAL[:, None], GRID, 0.1)
    )
    joint = restaurant_mass(sizes, 1.0) + marginals[subset].sum(1)
    assert special.logsumexp(joint) == pytest.approx(-13.196914, abs=1e-5)
    assert_law(occupied(draws), (sizes > 0).sum(1), special.softmax(joint))


def _restaurant(alpha):
    pa.ChineseRestaurant("z", alpha, 0.2, max_components=SLOTS, shape=len(Y))
    return lambda sizes, a: (
        restaurant_mass(sizes, a, 0.2) - np.log(special.perm(SLOTS, (sizes > 0).sum(1)))
    )


def _finite(alpha, dynamic=False):
    count = pm.Categorical("K", [0.1, 0.2, 0.3, 0.4]) + 1
    c = alpha / count if dynamic else alpha
    pa.DirichletCategorical("z", count, c, max_components=SLOTS, shape=len(Y))
    return lambda sizes, a: special.logsumexp(
        [np.log(k) + finite_mass(sizes, k, a / k**dynamic) for k in range(1, 5)], 0
    )


def _dynamic(alpha):
    return _finite(alpha, dynamic=True)


def _sticks(alpha):
    pm.Categorical("z", pm.StickBreakingWeights("w", alpha, SLOTS - 1), shape=len(Y))
    return lambda sizes, a: stick_mass(sizes, 1, a, SLOTS - 1)


def _normalised_sticks(alpha):
    weights = broken(pm.Beta("v", 1, alpha, shape=SLOTS))
    pm.Categorical("z", weights / weights.sum(), shape=len(Y))

    def mass(sizes, a):
        # By plain Monte Carlo, with an error far below the chains'.
        v = stats.beta.ppf(stats.qmc.Sobol(SLOTS, seed=0).random(2**12), 1, a).clip(
            1e-300, 1 - 1e-16
        )
        logs = np.log(v) + np.log1p(-v).cumsum(1) - np.log1p(-v)
        return special.logsumexp(sizes @ special.log_softmax(logs, 1).T, 1)

    return mass


@pytest.mark.parametrize("prior", [_restaurant, _finite, _dynamic, _sticks, _normalised_sticks])
def test_a_random_concentration_with_a_cap_that_binds(prior):
    with pm.Model() as model:
        mass = prior(pm.Gamma("alpha", 3, 2))
        marginals = subset_marginals(*conjugate(model["z"]))
        [step] = pa.auto_steps()
        assert len(step.vars) == len(model.free_RVs)
        draws = run(step=step)
    subset, sizes = members(np.array(list(itertools.product(range(SLOTS), repeat=len(Y)))), SLOTS)
    sizes, inverse = np.unique(sizes, axis=0, return_inverse=True)
    likelihood = np.log(np.bincount(inverse.ravel(), np.exp(marginals[subset].sum(1))))
    alphas = np.exp(LOG_GRID)
    joint = [mass(sizes, a) + stats.gamma.logpdf(a, 3, scale=0.5) + np.log(a) for a in alphas]
    law = special.softmax(joint + likelihood)
    assert_law(occupied(draws), (sizes > 0).sum(1), law.sum(0))
    assert_law((draws["z"] == 0).sum(-1), sizes[:, 0], law.sum(0))
    assert_mean(draws["alpha"], law.sum(1) @ alphas)


def test_sticks_that_are_not_normalised_keep_the_constraint_on_their_sum():
    """Without data, that constraint alone sets how much the sticks leave over."""
    with pm.Model():
        pm.Categorical(
            "z", broken(pm.Beta("v", 1, 1.5, shape=20, initval=np.full(20, 0.6))), shape=3
        )
        draws = run(1500)
    length = stats.gamma(20, scale=1 / 1.5)
    expected = length.expect(lb=-np.log(1e-5 + 1e-8), conditional=True)
    assert_mean(-np.log1p(-draws["v"]).sum(-1), expected)


@pytest.mark.parametrize("moves", [None, "split_merge", "eject_absorb"])
def test_richardson_and_green(moves):
    with pm.Model():
        z = pa.DirichletCategorical("z", pm.DiscreteUniform("K", 1, 7), max_components=7, shape=7)
        mu, beta = pm.Normal("mu", 0.5, 2, shape=7), pm.Gamma("beta", 1.5, 2)
        pm.Normal("y", mu[z], tau=pm.Gamma("tau", 2, 3 * beta, shape=7)[z], observed=Y)
        step = pa.AllocationSamplerStep(z, moves=moves, sweeps=1 if moves == "split_merge" else 8)
        assert step._plans[0].conditional.variances[0].written[1] is beta
        draws = run(1500, step)
    taus, betas, inside = np.exp(LOG_GRID + 3), np.exp(LOG_GRID), subsets(7)
    size, total, squares = (inside @ (Y - 0.5) ** power for power in range(3))
    wider = 1 + 4 * size * taus[:, None]
    by_tau = taus[:, None] * (squares - 4 * taus[:, None] * total**2 / wider) + np.log(wider)
    by_tau = 0.5 * (size * np.log(taus[:, None]) - by_tau)
    weights = stats.gamma.pdf(taus, 2, scale=1 / (3 * betas[:, None])) * taus * 0.1
    marginals = np.log(weights @ np.exp(by_tau)) * (size > 0)
    subset, sizes = members(all_partitions(7), 7)
    clusters = (sizes > 0).sum(1)
    with np.errstate(divide="ignore"):
        prior = [np.log(special.perm(k, clusters)) + finite_mass(sizes, k, 1) for k in range(1, 8)]
    by_beta = marginals[:, subset].sum(-1).T + stats.gamma.logpdf(betas, 1.5, scale=0.5) + LOG_GRID
    law = special.softmax(np.array(prior)[..., None] + by_beta)
    assert_law(draws["K"], np.arange(1, 8), law.sum((1, 2)))
    assert_law(occupied(draws), clusters, law.sum((0, 2)))
    assert_mean(draws["beta"], law.sum((0, 1)) @ betas)
    assert (draws["z"].max(-1) < draws["K"]).all()


@pytest.mark.parametrize("width", [1, 7])
def test_successive_conditionals_return_the_prior(width):
    """Nothing is conjugate, and a hyperparameter is random. Wide rows are fitted diagonally."""
    shape = (5, width)
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1.5, max_components=5, shape=4)
        centre = pm.Normal("centre", 0, 0.3)
        mu, sigma = (
            pm.Normal("mu", centre, 0.4, shape=shape),
            pm.LogNormal("sigma", 0, 0.25, shape=shape),
        )
        y = pm.Normal("y", mu[z], sigma[z])

        def simulate(rng, point):
            return rng.normal(point["mu"][point["z"]], np.exp(point["sigma_log__"])[point["z"]])

        moves = [pa.moves.SplitMerge(scans=0), "gibbs"][: 2 if width == 1 else 1]
        step = pa.AllocationSamplerStep(z, moves=moves, sweeps=1)
        assert {x.name for x in step.vars} == {"z", "centre", "mu", "sigma_log__"}
        draws = run(1500, [step, Simulate(y, simulate=simulate, model=model)])
    sizes = members(all_partitions(4), 4)[1]
    assert_law(occupied(draws), (sizes > 0).sum(1), np.exp(restaurant_mass(sizes, 1.5)))
    assert_mean(draws["centre"] ** 2, 0.09)
    first = draws["z"][..., :1, None]
    own = {name: np.take_along_axis(draws[name], first, 2)[:, :, 0] for name in ("mu", "sigma")}
    assert_mean((own["mu"] ** 2).mean(-1), 0.25)
    assert_mean((np.log(own["sigma"]) ** 2).mean(-1), 0.0625)
    assert_mean((draws["mu"] ** 2).mean((2, 3)), 0.25)
