"""Each conjugate family against scipy, and against the model's own log density."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_allocations as pa
from pymc_allocations.kernels.numerics import exp_below_one, log_rising
from pymc_allocations.targets.collapsed import CollapsedTerm
from tests.harness import (
    FALSE_ALARM,
    INTERPRETED,
    QUIET,
    assert_invariant,
    assert_mean,
    assert_ratios,
    assert_samples,
    model_logp,
    random_point,
)
from tests.mixtures import COV, FAMILIES, Y2, Y, conjugate_mixture


def owned(step):
    return {step._model.values_to_rvs[value].name for value in step.vars}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_is_exact(family):
    exact = conjugate_mixture(family)
    step = pa.AllocationSamplerStep(exact.rvs, model=exact.model, disperse=False)
    assert owned(step) == {rv.name for rv in exact.model.free_RVs}
    assert_ratios(step, exact)
    assert_invariant(step, exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_redrawn_parameters_follow_the_models_density(family):
    """Stein's identity: under the model's density, E[slope] = 0 and E[x * slope] = -1."""
    exact = conjugate_mixture(family)
    step, logp = (
        pa.AllocationSamplerStep(exact.rvs, model=exact.model, rng=0),
        model_logp(exact.model),
    )
    rng, point, terms = np.random.default_rng(0), exact.point, []
    names = [name for name in point if name != "z"]
    for _ in range(600):
        for _ in range(3):
            point, _ = step.step(point)
        direction = {name: rng.choice([-1.0, 1.0], point[name].shape) for name in names}
        ends = [point | {n: point[n] + h * direction[n] for n in names} for h in (1e-5, -1e-5)]
        slope = (logp(ends[0]) - logp(ends[1])) / 2e-5
        position, signs = (
            np.concatenate([x[n] for n in names], axis=None) for x in (point, direction)
        )
        terms.append([slope * signs.sum(), slope * (position @ signs) + len(signs)])
    assert stats.ttest_1samp(terms, 0).pvalue.min() > FALSE_ALARM


def test_overrelaxed_parameters_keep_their_conditional():
    """With enough rows for every reflection to be in use, the labels still follow plain Gibbs."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", [4, 6]), shape=30)
        var = pm.InverseGamma("var", 4, 4, shape=2)
        mu = pm.Normal("mu", [-0.5, 0.5], pt.sqrt(var / 8))
        pm.Normal("y", mu[z], pt.sqrt(var[z]), observed=rng.normal(size=30))
        pm.Poisson("n", pm.Gamma("rate", [6, 8], 3)[z], observed=rng.poisson(2, 30))
        pm.Bernoulli("b", pm.Beta("p", [4, 6], 5)[z], observed=rng.integers(2, size=30))
        pm.Categorical(
            "c", pm.Dirichlet("q", [3, 4, 5], shape=(2, 3))[z], observed=rng.integers(3, size=30)
        )
    summaries = []
    for move in (pa.moves.Gibbs(), pa.moves.Gibbs(overrelax=True)):
        step = pa.AllocationSamplerStep(z, model=model, moves=move, sweeps=40, rng=1)
        point, draws = model.initial_point(), []
        for _ in range(20_000):
            point, _ = step.step(point)
            draws.append(
                np.concatenate(
                    [point["z"].mean(), *(point[v.name] for v in step.vars[1:])], axis=None
                )
            )
        moments = np.hstack([draws, np.square(draws)])
        summaries.append(moments.reshape(200, 100, -1).mean(1))
    assert stats.ttest_ind(*summaries).pvalue.min() > FALSE_ALARM / summaries[0].shape[1]


@pytest.mark.parametrize("family", ["normal_inverse_gamma", "bernoulli"])
def test_default_schedule_through_pm_sample(family):
    exact = conjugate_mixture(family)
    assert_samples(pa.AllocationSamplerStep(exact.rvs, model=exact.model), exact)


def _spelled(likelihood, observed=Y, **priors):
    """The variables that a step takes over, in a Normal mixture with the given priors."""
    with pm.Model() as model:
        w = priors.get("w", lambda: pm.Dirichlet("w", np.ones(3)))()
        var = priors.get("var", lambda: pm.InverseGamma("var", 2, 2, shape=3))()
        mu = priors.get("mu", lambda var: pm.Normal("mu", 0, pt.sqrt(var / 0.1), shape=3))(var)
        z = pm.Categorical("z", w, shape=5)
        pm.Normal("y", **likelihood(mu, var, z), observed=observed)
        priors.get("also", lambda *_: None)(w, mu, var)
        step = pa.GibbsStep(z, compile_kwargs=INTERPRETED)
    point = random_point(model)
    assert all(term.agrees_with_model(point) for term in step._plans[0].conditional.families)
    return owned(step) - {"z"}


def _usual(mu, var, z):
    return {"mu": mu[z], "sigma": pt.sqrt(var)[z]}


@pytest.mark.parametrize(
    "likelihood",
    [
        _usual,
        lambda mu, var, z: {"mu": mu[z], "sigma": pt.sqrt(var[z])},
        lambda mu, var, z: {"mu": mu[z], "sigma": var[z] ** 0.5},
        lambda mu, var, z: {"mu": mu[z], "tau": 1 / var[z]},
        lambda mu, var, z: {"mu": pt.take(mu, z), "tau": (1 / var)[z]},
        lambda mu, var, z: {
            "mu": mu[z],
            "sigma": pt.sqrt(var[z] / pm.Data("weight", np.arange(1, 6))),
        },
        lambda mu, var, z: {
            "mu": pm.Deterministic("m", mu[z]),
            "sigma": pm.Deterministic("s", var**0.5)[z],
        },
        lambda mu, var, z: {"mu": mu[::-1][2 - z], "sigma": pt.sqrt(var)[z[:, None]].ravel()},
    ],
)
def test_spellings_are_recognised(likelihood):
    assert _spelled(likelihood) == {"w", "mu", "var"}


def test_data_containers_and_random_hyperparameters_are_recognised():
    found = _spelled(
        _usual,
        w=lambda: pm.Dirichlet("w", pm.Gamma("alpha", 2, 1) * np.ones(3)),
        var=lambda: pm.InverseGamma(
            "var", pm.Data("shape", 2.0), pm.Exponential("rate", 1), shape=3
        ),
        mu=lambda var: pm.Normal("mu", pm.Normal("m"), pt.sqrt(var / pm.Uniform("kappa", 0, 2))),
    )
    assert found == {"w", "alpha", "mu", "var"}


ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 0, 1], "shape": 3}
LOOK_ALIKES = {
    "ordered": ({"mu": lambda var: pm.Normal("mu", 0, 3, **ORDERED)}, {"w", "var"}),
    "truncated": (
        {"mu": lambda var: pm.TruncatedNormal("mu", 0, 3, lower=-1, shape=3)},
        {"w", "var"},
    ),
    "independent": ({"mu": lambda var: pm.Normal("mu", 0, 3, shape=3)}, {"w", "mu"}),
    "crossed": ({"mu": lambda var: pm.Normal("mu", 0, pt.sqrt(var[::-1]))}, {"w", "mu"}),
    "wrong power": ({"mu": lambda var: pm.Normal("mu", 0, var)}, {"w", "mu"}),
    "gamma variance": ({"var": lambda: pm.Gamma("var", 2, 2, shape=3)}, {"w", "mu"}),
    "potential on mean": ({"also": lambda w, mu, var: pm.Potential("p", -(mu[0] ** 2))}, {"w"}),
    "potential on variance": (
        {"also": lambda w, mu, var: pm.Potential("p", -var.sum())},
        {"w", "mu"},
    ),
    "weights used twice": (
        {"also": lambda w, mu, var: pm.Categorical("c", w, observed=[1])},
        {"mu", "var"},
    ),
    "mean as a prior": ({"also": lambda w, mu, var: pm.Normal("child", mu[1])}, {"w"}),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_not_integrated_out(name, monkeypatch):
    # The graph alone must decide this, without the numerical safeguard.
    monkeypatch.setattr(CollapsedTerm, "agrees_with_model", lambda *_: True)
    priors, expected = LOOK_ALIKES[name]
    assert _spelled(_usual, **priors) == expected


@pytest.mark.parametrize(
    ("likelihood", "expected"),
    [
        (lambda mu, var, z: {"mu": mu[z], "sigma": abs(mu[z]) + 1}, {"w"}),
        (lambda mu, var, z: {"mu": pt.sqrt(mu[z] ** 2), "sigma": 1}, {"w"}),
        (lambda mu, var, z: {"mu": mu[z // 2], "sigma": 1}, {"w"}),
        (lambda mu, var, z: {"mu": mu[z], "sigma": var[z[::-1]]}, {"w"}),
        (lambda mu, var, z: {"mu": mu[z], "sigma": pt.exp(var[z] - 1)}, {"w", "mu"}),
    ],
)
def test_likelihood_look_alikes(likelihood, expected, monkeypatch):
    monkeypatch.setattr(CollapsedTerm, "agrees_with_model", lambda *_: True)
    assert _spelled(likelihood) == expected


@pytest.mark.parametrize(
    "spread",
    [
        lambda z: {"cov": COV},
        lambda z: {"tau": COV},
        lambda z: {"chol": pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.Exponential.dist(1))[0]},
        lambda z: {"cov": pm.HalfNormal("s", shape=3)[z][:, None, None] ** 2 * np.eye(2)},
        lambda z: {"cov": pa.InverseWishart("c", 4, COV, shape=(3, 2, 2))[z]},
    ],
)
def test_multivariate_means_given_any_covariance(spread):
    with pm.Model():
        mu, z = pm.Normal("mu", 0, 2, shape=(3, 2)), pm.Categorical("z", [0.2, 0.3, 0.5], shape=5)
        pm.MvNormal("y", mu[z], **spread(z), observed=Y2)
        assert owned(pa.GibbsStep(z, compile_kwargs=INTERPRETED)) == {"z", "mu"}


def test_safeguard_refuses_a_misread_prior(monkeypatch):
    from pymc_allocations.families import GammaRate

    monkeypatch.setattr(GammaRate, "prepare", lambda _, a, b: np.stack([a, 1 / b + 1], -1))
    exact = conjugate_mixture("poisson")
    assert owned(pa.GibbsStep(exact.rvs, model=exact.model, compile_kwargs=INTERPRETED)) == {
        "z",
        "w",
    }


def test_numerics_agree_with_scipy():
    for x in -np.geomspace(1e-9, 699, 200):
        assert exp_below_one(x) == pytest.approx(math.exp(x), rel=1e-12)
    for base in (1e-3, 0.7, 31.0, 2e4, 1e12):
        for count in (0.0, 0.5, 1.0, 7.0):
            assert log_rising(base, count) == pytest.approx(
                np.log(special.poch(base, count)), abs=1e-9
            )


def _one_hot(w):
    return pm.Multinomial("z", 1, w, shape=(5, 2))


@pytest.mark.parametrize(
    ("labels", "mean"),
    [
        (_one_hot, lambda z, mu: (z * mu).sum(1)),
        (_one_hot, lambda z, mu: mu @ z.T),
        (_one_hot, lambda z, mu: mu[z.argmax(1)]),
        (
            lambda w: pm.Categorical("z", w, shape=5),
            lambda z, mu: pt.extra_ops.to_one_hot(z, 2) @ mu,
        ),
        (lambda w: pm.Categorical("z", w, shape=5), lambda z, mu: pt.switch(z, mu[1], mu[0])),
    ],
)
def test_other_ways_of_selecting_a_component(labels, mean):
    with pm.Model():
        z = labels(pm.Dirichlet("w", [1, 2]))
        pm.Normal("y", mean(z, pm.Normal("mu", [-1, 1])), observed=Y)
        assert owned(pa.GibbsStep(z)) == {"z", "w", "mu"}


def test_dims_priors_that_differ_by_label():
    import pymc.dims as pmd

    with pm.Model(coords={"k": range(3), "c": range(2), "row": range(5)}):
        mu = pmd.Normal("mu", pmd.as_xtensor(np.arange(3.0), dims=("k",)), 3, dims=("k", "c"))
        z = pmd.Categorical(
            "z", pmd.as_xtensor(np.ones(3) / 3, dims=("k",)), core_dims="k", dims="row"
        )
        pmd.Normal("y", mu.isel(k=z), 1, observed=pmd.as_xtensor(Y2, dims=("row", "c")))
        assert owned(pa.GibbsStep(z)) == {"z", "mu"}


@pytest.mark.parametrize("prior", ["weights", "rate", "probability", "levels"])
def test_small_random_concentration_is_unbiased(prior):
    """One observation says nothing of a symmetric concentration, whose posterior is its prior."""
    with pm.Model():
        shape = pm.Gamma("shape", 1, 200)
        w = pm.Dirichlet("w", shape * np.ones(6)) if prior == "weights" else np.ones(6) / 6
        z = pm.Categorical("z", w, shape=1)
        if prior == "rate":
            pm.Poisson(
                "y", pm.Data("time", 0.0) * pm.Gamma("p", shape, 1, shape=6)[z], observed=[0]
            )
        elif prior == "probability":
            pm.Bernoulli("y", pm.Beta("p", shape, shape, shape=6)[z], observed=[1])
        elif prior == "levels":
            pm.Categorical("y", pm.Dirichlet("p", shape * np.ones((6, 3)))[z], observed=[1])
        posterior = pm.sample(1000, tune=50, step=pa.GibbsStep(z), chains=2, random_seed=0, **QUIET)
    draws = posterior["posterior"]["shape"].values
    assert_mean(np.dstack([draws, draws < 0.001]), [0.005, 1 - math.exp(-0.2)])


def test_random_hyperparameters_match_quadrature():
    counts, grid = np.array([0, 7, 9]), np.linspace(1e-4, 25, 4000)
    with pm.Model():
        z = pm.DiscreteUniform("z", 0, 0, shape=3)
        pm.Poisson(
            "y",
            pm.Gamma("rate", pm.Gamma("shape", 2, 1), 0.5, shape=(1, 3))[z, np.arange(3)],
            observed=counts,
        )
        posterior = pm.sample(1000, tune=50, step=pa.GibbsStep(z), chains=2, random_seed=0, **QUIET)
    density = stats.gamma.pdf(grid, 2) * stats.nbinom.pmf(counts[:, None], grid, 1 / 3).prod(0)
    assert_mean(posterior["posterior"]["shape"].values, grid @ density / density.sum())


def test_labels_from_a_python_loop_are_read_as_one_vector():
    with pm.Model() as model:
        w = pm.Dirichlet("w", [1, 2])
        labels = [pm.Categorical(f"z{i}", w) for i in range(12)]
        means = pm.Normal("mu", shape=2)[pt.stack(labels[::-1])]
        pm.Normal("y", means, observed=np.arange(12.0))
        step = pa.GibbsStep(labels, compile_kwargs=INTERPRETED)
    assert len(step.vars) == len(model.free_RVs)
    assert "'z0', 'z1', 'z2', ..., 'z11': 12 sites" in step.explain()
