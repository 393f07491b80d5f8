"""`sample_smc` against enumeration: the posterior and the evidence, with errors from the runs."""

import itertools

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_allocations as pa
from benchmarks import workloads
from pymc_allocations.samplers.smc.mutation import MOVES, Mutation
from pymc_allocations.samplers.smc.particles import Particles
from pymc_allocations.samplers.smc.split import SplitModel
from pymc_allocations.samplers.smc.tempering import Tempering
from tests import mixtures
from tests.harness import (
    FALSE_ALARM,
    INTERPRETED,
    assert_invariant,
    enumerate_posterior,
)

pytestmark = pytest.mark.filterwarnings("error:The particles")

RUNS = 16
_rng = np.random.default_rng(5)
X = _rng.normal(size=(12, 5))
X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
Y = X[:, [0, 3]] @ [1.5, -0.7] + 0.6 * _rng.normal(size=12)
SUBSETS = np.array(list(itertools.product([0, 1], repeat=5)))


def smc(model, draws=300, **options):
    defaults = {"chains": RUNS, "particles": 150, "cores": 1, "random_seed": 0}
    return pa.sample_smc(draws, model=model, progressbar=False, **defaults | options)


def assert_runs_agree(estimates, truth):
    """`estimates` have a row for each independent run."""
    estimates = np.reshape(estimates, (len(estimates), -1))
    limit = stats.t.isf(FALSE_ALARM / 2 / estimates.shape[1], len(estimates) - 1)
    errors = stats.sem(estimates)
    assert np.all(errors < 0.05), "too noisy to tell"
    assert np.all(np.abs(estimates.mean(0) - np.ravel(truth)) <= limit * errors + 1e-9)


def assert_evidence(idata, log_evidence):
    estimates = idata["sample_stats"]["log_marginal_likelihood"].values
    assert_runs_agree(np.exp(estimates - log_evidence), 1.0)


def assert_exact(idata, exact):
    values = {rv.name: idata["posterior"][rv.name].values for rv in exact.rvs}
    shape = idata["sample_stats"]["log_density"].shape
    visited = np.reshape(
        [exact.index({name: x[at] for name, x in values.items()}) for at in np.ndindex(shape)],
        shape,
    )
    # The same constants enter the density of each draw as the evidence.
    densities = idata["sample_stats"]["log_density"].values
    np.testing.assert_allclose(densities, exact.log_density[visited], atol=1e-4)
    probabilities = exact.probabilities
    for order in (np.argsort(probabilities), np.arange(len(probabilities))):
        fifth = np.empty(len(order), int)
        fifth[order] = 5 * (probabilities[order].cumsum() - probabilities[order] / 2) - 1e-9
        groups = fifth[:, None] == np.arange(5)
        assert_runs_agree(groups[visited].mean(1), probabilities @ groups)
    assert_evidence(idata, special.logsumexp(exact.log_density))


def constrained():
    """A Potential of several nats, a constraint, and a prior that is not uniform."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", [0.3, 0.5, 0.6, 0.4, 0.2])
        pm.Potential("smooth", 1.3 * pt.eq(z[1:], z[:-1]).sum() - 7.0)
        pm.Potential("needs", pt.switch(z[2] > z[3], -np.inf, 0.0))
        pm.Normal("y", z * 1.5, 0.8, observed=Y[:5])
    return enumerate_posterior(model, {z: range(2)})


def categorical():
    """Variables with different numbers of values, one of which depends on data."""
    with pm.Model() as model:
        x = pm.Bernoulli("x", 0.1, observed=1)
        a = pm.Categorical("a", [0.2, 0.5, 0.3], shape=3)
        b = pm.Bernoulli("b", 0.1 + 0.6 * x + 0.1 * a[0])
        c = pm.DiscreteUniform("c", -2, 1)
        pm.Normal("y", a[1:] - a[:-1], 0.6, observed=[1.0, -0.4])
        pm.Normal("v", b + c, 0.5, observed=0.3)
    return enumerate_posterior(model, {a: range(3), b: range(2), c: range(-2, 2)})


def regression(sigma=0.7):
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("rate", 2.0, 3.0), shape=5)
        beta = pm.Normal("beta", 0.2, 1.3, shape=5)
        pm.Normal("y", X @ (z * beta), sigma() if callable(sigma) else sigma, observed=Y)
    return model


def regression_density(z, sigma):
    covariance = np.diag(np.broadcast_to(sigma, 12) ** 2) + 1.3**2 * (X * z) @ X.T
    prior = special.betaln(2 + z.sum(), 8 - z.sum()) - special.betaln(2, 3)
    return prior + stats.multivariate_normal.logpdf(Y, 0.2 * X @ z, covariance)


def collapsed_regression(sigma=0.7):
    model = regression(sigma)
    return enumerate_posterior(
        model, {model["z"]: range(2)}, log_density=lambda x: regression_density(x["z"], sigma)
    )


def uneven_regression():
    return collapsed_regression(np.linspace(0.5, 0.9, 12))


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (constrained, {}),
        (constrained, {"waste_free": False, "moves": "logistic"}),
        (categorical, {}),
        (collapsed_regression, {"moves": "logistic"}),
        (uneven_regression, {}),
        (lambda: mixtures.conjugate_mixture("normal_inverse_gamma", coupling=0.6), {}),
    ],
)
def test_posterior_and_evidence(problem, options):
    exact = problem()
    assert_exact(smc(exact.model, var_names=[rv.name for rv in exact.rvs], **options), exact)


def test_exact_count():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=6)
        pm.Potential("two", pt.switch(pt.eq(z.sum(), 2), 0.0, -np.inf))
        pm.Normal("y", z, 0.6, observed=Y[:6])
    assert_exact(smc(model), enumerate_posterior(model, {z: range(2)}))


# The references of these two leave out the coefficients, for which see the next test.
@pytest.mark.parametrize("family", sorted(set(mixtures.FAMILIES) - {"binomial", "multinomial"}))
def test_marginal_likelihoods_keep_their_constants(family):
    exact = mixtures.conjugate_mixture(family)
    split = SplitModel(exact.model, True, None, INTERPRETED)
    assert not split.moving
    for state, expected in zip(exact.states[::17], exact.log_density[::17], strict=True):
        assert sum(split.densities(state["z"], {})) == pytest.approx(expected, abs=1e-4)


def test_marginal_likelihood_keeps_binomial_coefficients():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, shape=2)
        pm.Binomial("y", 9, pm.Beta("p", 2.0, [1.0, 3.0])[z], observed=[7, 2])
    found = SplitModel(model, True, None, INTERPRETED).densities(np.array([0, 1]), {})
    expected = np.log(0.21), stats.betabinom.logpmf([7, 2], 9, 2, [1, 3]).sum()
    np.testing.assert_allclose(found, expected, atol=1e-6)


class OneMove:
    """A move of the mutation at a temperature, as a step for the harness."""

    def __init__(self, exact, move, temperature):
        self.split, self.move = SplitModel(exact.model, True, None, INTERPRETED), move
        self.temperature, sites = temperature, self.split.sites
        self.population = Particles.empty(len(exact.states), sites.count, 0)
        for row, state in enumerate(exact.states):
            sites.encode(state, self.population.labels[row])
        self.weights = exact.probabilities

    def set_rng(self, rng):
        self.mutation = Mutation(self.split, [self.move], 1, rng)

    def stop_tuning(self):
        # Many copies, since the fit heeds only the correlations that a population could show.
        rows = np.random.default_rng(0).choice(len(self.weights), 500, p=self.weights)
        self.mutation.prepare(self.population[rows], np.full(500, 1 / 500), self.temperature)

    def step(self, point):
        particle, point = self.population[:1], dict(point)
        self.split.sites.encode(point, particle.labels[0])
        self.mutation.run(particle, 0, particle)
        self.split.sites.decode(particle.labels[0], point)
        return point, []


@pytest.mark.parametrize("move", MOVES)
def test_each_move_keeps_a_tempered_posterior(move):
    def build(power):
        with pm.Model() as model:
            z = pm.Categorical("z", [0.5, 0.3, 0.2], shape=4)
            pm.Potential("data", power * 2.0 * Y[:4] * z)
            pm.Potential("smooth", power * 3.0 * pt.neq(z[1:], z[:-1]))
            pm.Potential("ends", pt.switch(z[0] + z[3] < 4, 0.0, -np.inf))
        return enumerate_posterior(model, {z: range(3)})

    exact, step = build(0.4), OneMove(build(1.0), move, 0.4)
    step.weights = exact.probabilities
    assert_invariant(step, exact, trials=3000)


@pytest.mark.parametrize("waste_free", [True, False])
def test_scale_moves_inside_particles_and_coefficients_are_drawn(waste_free):
    grid = np.linspace(0.2, 3.5, 67)
    table = np.array([[regression_density(z, sigma) for sigma in grid] for z in SUBSETS])
    table += stats.halfnorm.logpdf(grid) + np.log(0.05)
    weights, means = special.softmax(table), np.zeros(5)
    for (i, z), (j, sigma) in itertools.product(enumerate(SUBSETS), enumerate(grid)):
        precision = (X * z).T @ (X * z) / sigma**2 + np.eye(5) / 1.3**2
        means += weights[i, j] * np.linalg.solve(precision, Y @ (X * z) / sigma**2 + 0.2 / 1.3**2)

    model = regression(lambda: pm.HalfNormal("sigma"))
    idata = smc(model, 150, particles=300, waste_free=waste_free)
    found, inclusion = idata["posterior"].mean("draw"), weights.sum(1) @ SUBSETS
    assert idata["posterior"].attrs["integrated_out"] == "rate, beta"
    assert_runs_agree(found["z"].values[:, :3], inclusion[:3])
    assert_runs_agree(found["sigma"].values, weights.sum(0) @ grid)
    assert_runs_agree(found["beta"].values, means)
    assert_runs_agree(found["rate"].values, (2 + inclusion.sum()) / 10)
    assert_evidence(idata, special.logsumexp(table))


def test_nothing_integrated_out():
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", mixtures.ALPHA), shape=mixtures.ROWS)
        pm.Poisson(
            "y",
            mixtures.EXPOSURE * pm.Gamma("rate", mixtures.SHAPES, 1.2)[z],
            observed=mixtures.COUNTS,
        )
    exact = mixtures.conjugate_mixture("poisson")
    idata = smc(model, collapse=False, var_names="z")
    assert idata["posterior"].attrs["integrated_out"] == ""
    labels = np.array([state["z"] for state in exact.states])
    assert_runs_agree(idata["posterior"]["z"].values.mean(1), exact.probabilities @ labels)
    assert_evidence(idata, special.logsumexp(exact.log_density))


@pytest.mark.filterwarnings("ignore:.*need more than max_components")
@pytest.mark.parametrize("is_restaurant", [True, False])
def test_partition_priors_whose_draws_pass_the_cap(is_restaurant):
    with pm.Model() as model:
        if is_restaurant:
            values = {}
            z = pa.ChineseRestaurant("z", 0.4, 0.2, max_components=3, shape=4)
        else:
            count = pm.DiscreteUniform("K", 1, 4)
            values = {count: range(1, 5)}
            z = pa.DirichletCategorical("z", count, 0.7, max_components=3, shape=4)
        pm.Normal("y", z, 1.5, observed=Y[:4])
    assert_exact(smc(model), enumerate_posterior(model, values | {z: range(3)}))
    with pytest.warns(RuntimeWarning, match=r"\d+% of the draws .* need more than max_components"):
        smc(model, chains=2)


def test_overflowing_prior_is_reported_unless_the_data_rule_it_out(recwarn):
    def build(count):
        with pm.Model() as model:
            rate = pm.Gamma("rate", 0.001, 0.001)
            pm.Poisson("y", rate * (1 + pm.Bernoulli("z", 0.5)), observed=count)
        return model

    smc(build(5), chains=2, particles=1000)
    assert not [x for x in recwarn if "round to the edge" in str(x.message)]
    with pytest.warns(RuntimeWarning, match="prior of 'rate' round to the edge"):
        smc(build(0), chains=2)


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_partly_missing_vector_is_refused():
    with pm.Model() as model:
        pm.MvNormal("y", pm.Bernoulli("z", 0.4, shape=2), np.eye(2), observed=np.array([1, np.nan]))
    with pytest.raises(ValueError, match="'y_unobserved' has none of its own"):
        smc(model, compile_kwargs=INTERPRETED)


def test_order_constraint_and_angle():
    """The evidence is the integral of the model's density, of which the order keeps half."""
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3)
        ordered = pm.distributions.transforms.ordered
        mu = pm.Normal("mu", shape=2, transform=ordered, initval=[-1, 1])
        angle = pm.VonMises("angle", 0.0, 0.5)
        pm.Normal("y", mu.sum() + z, 1.0, observed=2.0)
        pm.Potential("pull", 2.5 * pt.cos(angle - np.pi))
    idata, joint = smc(model), np.array([0.7, 0.3]) * stats.norm.pdf(2, [0, 1], np.sqrt(3))
    posterior = idata["posterior"]
    assert (np.diff(posterior["mu"]) > 0).all()
    assert_runs_agree(posterior["z"].values.mean(1), joint[1] / joint.sum())
    assert_runs_agree(np.cos(posterior["angle"].values).mean(1), -special.i1(2) / special.i0(2))
    assert_evidence(idata, np.log(0.5 * joint.sum() * special.i0(2) / special.i0(0.5)))


def test_selection_as_written():
    idata = smc(workloads.selection().model, 10_000, chains=1, particles=300)
    assert set(idata["posterior"].data_vars) == {"z", "beta", "sigma"}
    inclusion = idata["posterior"]["z"].values.mean((0, 1))
    # From `benchmarks.references.selection`, whose chain takes five times as long as this test.
    np.testing.assert_allclose(inclusion[:3], [0.504, 0.349, 0.317], atol=0.03)


def test_report():
    idata = smc(regression(lambda: pm.HalfNormal("sigma")), 100, chains=3)
    report = idata["sample_stats"]
    estimates = report["log_marginal_likelihood"].values
    assert report["log_evidence"] == pytest.approx(np.log(np.exp(estimates).mean()))
    assert report["log_evidence_error"] == pytest.approx(stats.sem(estimates))
    assert not report["collapsed"]
    for chain in range(3):
        temperatures = report["temperature"].sel(chain=chain).dropna("stage").values
        assert (np.diff(temperatures, prepend=0) > 0).all() and temperatures[-1] == 1
        distinct = len(np.unique(idata["posterior"]["z"].values[chain], axis=0))
        assert report["diversity"].values[chain, len(temperatures) - 1] == distinct / 100
    for name in ("logistic_accept", "exchange_accept", "continuous_accept"):
        assert 0.1 < report[name].mean() < 1


def test_arviz_and_the_analysis_take_the_result():
    model = mixtures.conjugate_mixture("poisson").model
    idata = smc(model, chains=2)
    assert (az.ess(idata, var_names=["w"])["w"] > 100).all()
    z = idata["posterior"]["z"].values
    together = (z[..., None] == z[..., None, :]).mean((0, 1))
    found = pa.similarity(idata, model=model, progressbar=False)
    np.testing.assert_allclose(found, together, atol=stats.norm.isf(FALSE_ALARM) * 0.5 / 600**0.5)


def test_one_seed_one_result():
    model = regression(lambda: pm.HalfNormal("sigma"))
    first, again, other = (
        smc(model, 50, chains=3, cores=cores, random_seed=seed)
        for cores, seed in [(1, 0), (2, 0), (1, 1)]
    )
    for group in ("posterior", "sample_stats"):
        for name in first[group].data_vars:
            xr.testing.assert_equal(first[group][name], again[group][name])
    assert len({*first["posterior"]["sigma"].values[:, -1]}) == 3
    assert not first["posterior"]["sigma"].equals(other["posterior"]["sigma"])


def test_a_run_is_the_same_after_pickling():
    """That is how it reaches a worker on systems that do not fork."""
    split = SplitModel(regression(lambda: pm.HalfNormal("sigma")), True, None, {})
    job = Tempering(split, 30, 30, 0.5, True, MOVES, 1, ["beta"])
    first, again = (
        x(np.random.default_rng(0), lambda _: None)
        for x in (job, cloudpickle.loads(cloudpickle.dumps(job)))
    )
    assert first.log_evidence == again.log_evidence
    np.testing.assert_array_equal(first.collapsed["beta"], again.collapsed["beta"])


def pinned(count):
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.5, shape=count), 0.1, observed=np.ones(count))
    return model


@pytest.mark.parametrize(
    ("options", "sign"),
    [
        # Exchanges cannot change the number of ones.
        ({"moves": "exchange", "chains": 1}, "the moves hardly changed chain 0"),
        ({"moves": "exchange", "chains": 4}, "log evidence has a standard deviation"),
        ({"moves": "logistic", "particles": 2, "chains": 4}, r"a value of z\[\d+\]"),
        ({"chains": 1}, "one chain cannot confirm"),
    ],
)
def test_collapse_is_reported(options, sign):
    with pytest.warns(RuntimeWarning, match=f"The particles of 'z' have collapsed.*{sign}"):
        assert smc(pinned(40), **options)["sample_stats"]["collapsed"]


def test_concentrated_posterior_is_no_collapse():
    idata = smc(pinned(10), chains=2)
    assert idata["posterior"]["z"].all() and not idata["sample_stats"]["collapsed"]


def test_constraints_that_the_prior_seldom_meets():
    def build(count):
        with pm.Model() as model:
            z = pm.Bernoulli("z", 0.5, shape=count)
            pm.Potential("none", pt.switch(z, -np.inf, 0.0))
        return model

    with pytest.warns(RuntimeWarning, match=r"only \d+ draws from the prior were possible"):
        smc(build(9), chains=2)
    with pytest.raises(ValueError, match=r"None of 3,000 draws.*'none' is -inf"):
        smc(build(40), chains=2, cores=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pm.Normal("x"), "no free discrete variable"),
        (lambda: (pm.Bernoulli("z", 0.5), pm.Flat("x")), "'x' cannot be drawn from its prior"),
        (lambda: pm.Poisson("k", 2.0), "'k' has unbounded support"),
        (lambda: pa.Permutation("order", 4), "'order' is a .*LocallyBalancedStep"),
        (
            lambda: pm.Potential("up", pt.switch(pm.Bernoulli("z", 0.5), np.inf, 0)),
            r"'up' is \+inf",
        ),
        (
            lambda: (pm.Multinomial("s", 1, [0.5, 0.5]), pm.Categorical("z", [0.2, 0.3, 0.5])),
            "'s' is one-hot",
        ),
    ],
)
def test_unsuitable_models(build, message):
    with pm.Model() as model:
        build()
    with pytest.raises(ValueError, match=message):
        smc(model, compile_kwargs=INTERPRETED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be a positive integer"),
        ({"particles": 2.5}, "particles must be a positive integer"),
        ({"threshold": 1}, "threshold must lie between"),
        ({"moves": ["m1"]}, "moves must name"),
        ({"particles": 10**13}, "particles of 'z'.*too large for memory"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        smc(pinned(3), **options)
