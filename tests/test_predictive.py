"""Membership, log likelihoods and predictions, against SciPy and exact enumeration."""

import itertools

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_allocations as pa
from tests import user_models
from tests.harness import FALSE_ALARM, assert_mean
from tests.results import aligned_draws, joint, mixture, result, switched, without_labels


def log_likelihood(idata, model, name="y", **options):
    return pa.compute_log_likelihood(idata, "z", model, **options)["log_likelihood"][name]


@pytest.mark.parametrize("keep", [dict, without_labels])
def test_a_gaussian_mixture_with_switched_labels(keep):
    y, truth = aligned_draws()
    model, table = mixture(y), joint(truth, y)
    idata = result(model, **keep(switched(truth)))

    found = pa.membership(idata, model=model)
    assert found.dims == ("galaxy", "cluster")
    assert found.galaxy[3] == "g3"
    np.testing.assert_allclose(found, (table / table.sum(-1, keepdims=True)).mean((0, 1)))

    thinned = pa.compute_log_likelihood(idata, model=model, thin=4)
    np.testing.assert_allclose(thinned["log_likelihood"]["y"], np.log(table.sum(-1))[:, ::4])
    assert thinned["log_likelihood"]["y"].dims == ("chain", "draw", "galaxy")
    assert list(thinned["posterior"]["draw"]) == list(thinned["log_likelihood"]["draw"])
    assert not hasattr(idata, "log_likelihood")

    new = pd.Series([-2.0, 2.5, 9.0, np.nan], index=list("pqrs"))
    found = pa.predict(idata, new, model=model)
    table = np.vstack([joint(truth, new[:3]).mean((0, 1)), truth["w"].mean((0, 1))])
    np.testing.assert_allclose(found.log_density, np.log(table.sum(1)), atol=1e-12)
    np.testing.assert_allclose(found.membership, table / table.sum(1, keepdims=True))
    assert found.y.dims == ("chain", "draw", "galaxy")
    assert list(found.galaxy.values) == list("pqrs")


def test_predictive_draws_follow_the_mixture():
    y, draws = aligned_draws()
    model = mixture(y)
    idata = result(model, **switched(draws))
    found = pa.predict(idata, model=model, rows=100, random_seed=0).y.values
    w, mu, sigma = (draws[name][:, :, None] for name in ("w", "mu", "sigma"))
    levels = (w * stats.norm.cdf(found[..., None], mu, sigma)).sum(-1)
    assert stats.kstest(levels.ravel(), "uniform").pvalue > FALSE_ALARM
    assert len(np.unique(found)) == found.size
    np.testing.assert_array_equal(pa.predict(idata, model=model, rows=100, random_seed=0).y, found)


def test_multivariate_rows():
    rng = np.random.default_rng(0)
    y, new, mu = rng.normal(size=(5, 2)), rng.normal(size=(3, 2)), rng.normal(size=(1, 2, 3, 2))
    cov = stats.wishart.rvs(4, np.eye(2), 6, random_state=0).reshape(1, 2, 3, 2, 2)
    with pm.Model() as model:
        z = pm.Categorical("z", [0.2, 0.3, 0.5], shape=5)
        covariance = pa.InverseWishart("cov", nu=4, scale=np.eye(2), shape=(3, 2, 2))
        pm.MvNormal("y", pm.Normal("mu", shape=(3, 2))[z], covariance[z], observed=y)

    def density(rows):
        parts = map(
            stats.multivariate_normal.pdf, [rows] * 6, mu.reshape(6, 2), cov.reshape(6, 2, 2)
        )
        return [0.2, 0.3, 0.5] @ np.reshape(list(parts), (2, 3, -1))

    idata = result(model, mu=mu, cov=cov)
    np.testing.assert_allclose(log_likelihood(idata, model)[0], np.log(density(y)))
    found = pa.predict(idata, new, model=model)
    np.testing.assert_allclose(found.log_density, np.log(density(new).mean(0)))
    assert found.y.shape == (1, 2, 3, 2)


def test_a_long_table_of_answers():
    row, item, answer = np.array([[0, 0, 1, 3, 3, 3], [0, 1, 1, 0, 1, 2], [1, 0, 1, 1, 1, 0]])
    p = np.random.default_rng(0).random((1, 4, 2, 3))
    with pm.Model() as model:
        z = pm.Categorical("z", [0.3, 0.7], shape=4)
        rate = pm.Beta("p", 1, 1, shape=(2, 3))[z[pm.Data("row", row)], pm.Data("item", item)]
        pm.Bernoulli("y", rate, observed=answer)
    each, idata = stats.bernoulli.pmf(answer, p[0][..., item]), result(model, p=p)
    expected = np.transpose([each[..., row == i].prod(-1) @ [0.3, 0.7] for i in (0, 1, 3)])
    found = log_likelihood(idata, model)
    np.testing.assert_allclose(found[0], np.log(expected))
    assert list(found.z_dim_0) == [0, 1, 3]

    data = {"row": [0, 1, 1], "item": [1, 0, 1], "y": [1, 1, 0]}
    found = pa.predict(idata, data, model=model, rows=2)
    np.testing.assert_allclose(found.log_density, np.log(expected.mean(0)[[1, 0]]))
    with pytest.raises(ValueError, match="Pass rows="):
        pa.predict(idata, data, model=model)


def test_covariates_of_new_rows_must_be_given():
    x, slopes = np.arange(4.0), np.array([[[1.0, -2.0]]])

    def fit(container):
        with pm.Model() as model:
            z = pm.Categorical("z", [0.4, 0.6], shape=4)
            pm.Normal("y", pm.Normal("slope", shape=2)[z] * container("x", x), observed=x)
        return result(model, slope=slopes), model

    idata, model = fit(pm.Data)
    found = pa.predict(idata, {"x": [2.0], "y": [1.0]}, model=model)
    assert np.exp(found.log_density) == pytest.approx(stats.norm.pdf(1, [2, -4]) @ [0.4, 0.6])
    with pytest.raises(ValueError, match="'x' has a value for each fitted row"):
        pa.predict(idata, -x, model=model)
    with pytest.raises(ValueError, match="'age' is not among the data"):
        pa.predict(idata, {"age": x}, model=model)
    idata, model = fit(lambda _, values: values)
    with pytest.raises(ValueError, match=r"Put it in pm\.Data"):
        pa.predict(idata, -x, model=model)


def test_a_covariate_is_not_mistaken_for_an_array_by_label():
    x = np.array([1.0, 2.0])
    with pm.Model() as model:
        z = pm.Categorical("z", [0.4, 0.6], shape=2)
        pm.Normal("y", pm.Normal("slope", shape=2)[z] * x, observed=x)
    with pytest.raises(ValueError, match=r"Put it in pm\.Data"):
        pa.predict(result(model, slope=x[None, None]), -x, model=model)


def test_new_rows_keep_what_their_label_does_not_touch():
    x, slopes = np.arange(1.0, 5), np.array([[[1.0, -2.0]]])
    with pm.Model(coords={"row": range(4), "column": ["u", "v"]}) as model:
        z = pm.Categorical("z", [0.4, 0.6], dims="row")
        line = pm.Normal("slope", shape=2)[z] * pm.Data("x", x)
        means = pt.stack([pt.ones_like(line), line], 1)
        pm.Normal("y", means, observed=np.ones((4, 2)), dims=("row", "column"))
    table = pd.DataFrame({"v": [3.0, 1.0], "u": [0.5, 2.0]})
    found = pa.predict(result(model, slope=slopes), {"x": [0.0, 2.0], "y": table}, model=model)
    mixed = stats.norm.pdf([[3], [1]], [[0, 0], [2, -4]]) @ [0.4, 0.6]
    np.testing.assert_allclose(np.exp(found.log_density), mixed * stats.norm.pdf([0.5, 2], 1), 1e-6)


def test_a_covariate_of_zero_leaves_an_entry_in_its_row():
    data = {"who": np.array([0, 0, 1, 1, 2, 2]), "x": np.array([0.0, 1, 2, 0, 0, 0])}
    y, slopes = np.linspace(-1, 1, 6), np.array([1.0, -2.0])
    with pm.Model() as model:
        who, x = (pm.Data(*item) for item in data.items())
        z = pm.Categorical("z", [0.4, 0.6], shape=3)
        pm.Normal("y", pm.Normal("slope", shape=2)[z[who]] * x, observed=y)
    idata = result(model, slope=slopes[None, None])
    entries = stats.norm.pdf(y, slopes[:, None] * data["x"])
    expected = np.log([0.4, 0.6] @ entries.reshape(2, 3, 2).prod(-1))
    [found] = pa.compute_log_likelihood(idata, model=model)["log_likelihood"].data_vars.values()
    np.testing.assert_allclose(found[0, 0], expected, 1e-6)
    found = pa.predict(idata, data | {"y": y}, model=model, rows=3).log_density
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("arange", [np.arange, pt.arange])
def test_new_rows_pick_from_a_table_of_means(arange):
    def predict(covariate):
        with pm.Model() as model:
            z = pm.Categorical("z", [0.4, 0.6], shape=4)
            means = covariate(pm.Data("x", np.arange(4.0)))[:, None] * pm.Normal("slope", shape=2)
            pm.Normal("y", means[arange(4), z], observed=np.ones(4))
        idata = result(model, slope=np.array([[[1.0, -2.0]]]))
        return np.exp(pa.predict(idata, {"x": [2.0], "y": [1.0]}, model=model).log_density)

    assert predict(lambda x: x) == pytest.approx(stats.norm.pdf(1, [2, -4]) @ [0.4, 0.6])
    with pytest.raises(ValueError, match="a statistic of 'x' over all rows"):
        predict(lambda x: x - x.mean())


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_imputed_entries_of_a_vector_are_not_scored_as_data():
    with pm.Model() as model:
        means = pm.Bernoulli("z", 0.4, shape=2)[:, None] * np.ones(2)
        pm.MvNormal("y", means, np.eye(2), observed=np.array([[1, np.nan], [0, 2]]))
    with pytest.raises(ValueError, match="'y_observed' includes its imputed entries"):
        pa.compute_log_likelihood(result(model, y_unobserved=np.ones((1, 1, 1))), model=model)


def test_rows_whose_label_is_known_keep_their_own_likelihood():
    y, known = np.array([0.5, -1.0, 2.0]), np.array([1])
    with pm.Model() as model:
        labels = pt.concatenate([known, pm.Categorical("z", [0.4, 0.6], shape=2)])
        mu = pm.Normal("mu", shape=2)
        pm.Normal("y", mu[labels], observed=y)
        pm.Normal("aside", mu.sum(), observed=[0.0, 1.0])
    idata, each = result(model, mu=np.array([[[0.0, 3.0]]])), stats.norm.pdf(y[:, None], [0, 3])
    expected = np.log([each[0, 1], *each[1:] @ [0.4, 0.6]])
    np.testing.assert_allclose(log_likelihood(idata, model)[0, 0], expected)
    np.testing.assert_allclose(
        log_likelihood(idata, model, "aside")[0, 0], stats.norm.logpdf([3, 2])
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("spike_and_slab", "likelihood couples the rows of 'gamma': a term of 'y'"),
        ("nonempty_clusters", "prior couples the rows of 'z'"),
    ],
)
def test_coupled_rows_are_counted_but_not_left_out(name, message):
    model, [rv] = user_models.MODELS[name](6)
    draws = {x.name: pm.draw(x, 8, 0, mode="FAST_COMPILE")[None] for x in model.free_RVs}
    idata = result(model, **draws)
    with pytest.raises(ValueError, match=message):
        pa.compute_log_likelihood(idata, model=model)
    counted = (draws[rv.name] == 1).mean((0, 1))
    np.testing.assert_allclose(pa.membership(idata, model=model)[:, 1], counted)


# A conjugate mixture small enough to enumerate: y ~ N(mu[z], 1), with mu ~ N(0, 1).
Y, NEW, SLOTS = np.array([-0.9, -0.4, 1.1]), 2.0, 4


def fixed_weights(labels):
    return np.log([0.1, 0.2, 0.3, 0.4])[labels].sum()


def three_components(labels):
    sizes = np.bincount(labels, minlength=SLOTS)
    ways = special.gammaln(len(labels) + 1) - special.gammaln(sizes + 1).sum()
    if sizes[3]:
        return -np.inf
    return stats.dirichlet_multinomial.logpmf(sizes[:3], [0.7] * 3, len(labels)) - ways


def pitman_yor(labels):
    total, sizes = 0.0, np.zeros(SLOTS)
    for seated, label in enumerate(labels):
        tables = np.count_nonzero(sizes)
        weight = sizes[label] - 0.3 if sizes[label] else (0.8 + 0.3 * tables) / (SLOTS - tables)
        total += np.log(weight / (seated + 0.8))
        sizes[label] += 1
    return total


PRIORS = {
    fixed_weights: lambda: pm.Categorical("z", [0.1, 0.2, 0.3, 0.4], shape=3),
    three_components: lambda: pa.DirichletCategorical("z", 3, 0.7, max_components=SLOTS, shape=3),
    pitman_yor: lambda: pa.ChineseRestaurant("z", 0.8, 0.3, max_components=SLOTS, shape=3),
}


def enumerated(prior, y):
    """All labellings, and p(labels, y) with the means integrated out."""
    states = np.array(list(itertools.product(range(SLOTS), repeat=len(y))))
    covariances = np.eye(len(y)) + (states[:, None] == states[..., None])
    densities = [stats.multivariate_normal.pdf(y, cov=cov) for cov in covariances]
    return states, np.exp([prior(x) for x in states]) * densities


@pytest.mark.parametrize("prior", PRIORS)
def test_exact_leave_one_out_and_prediction(prior):
    rng, (states, weights) = np.random.default_rng(0), enumerated(prior, Y)
    z = rng.choice(states, (20, 100), p=weights / weights.sum())
    members = z[..., None] == np.arange(SLOTS)
    precision = 1 + members.sum(2)
    mu = rng.normal((members * Y[:, None]).sum(2) / precision, precision**-0.5)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", shape=SLOTS)[PRIORS[prior]()], observed=Y)
    idata = pa.compute_log_likelihood(result(model, z=z, mu=mu), model=model)

    # The mean of 1 / p(y_i | draw) is 1 / p(y_i | the other rows).
    exact = weights.sum() / [enumerated(prior, np.delete(Y, i))[1].sum() for i in range(3)]
    ratios = np.exp(-idata["log_likelihood"]["y"].values)
    assert_mean(ratios, 1 / exact)
    loo = az.loo(idata, pointwise=True)
    errors = stats.sem(ratios, axis=(0, 1)) * exact * stats.norm.isf(FALSE_ALARM / 6)
    found = loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i
    assert (np.abs(found - np.log(exact)) < errors).all()

    larger, with_new = enumerated(prior, np.append(Y, NEW))
    alone = (larger[:, :3] != larger[:, 3:]).all(1)
    expected = np.array([with_new.sum(), with_new[alone].sum()]) / weights.sum()
    found = pa.predict(idata, [NEW], model=model)
    found = np.exp(found.log_density.item()) * np.array([1, found.new_cluster.item()])
    # Each draw's density lies between 0 and the peak of the normal, which bounds its variance.
    errors = np.sqrt(expected * (stats.norm.pdf(0) - expected) / z[..., 0].size)
    assert (np.abs(found - expected) < errors * stats.norm.isf(FALSE_ALARM / 4)).all()


@pytest.mark.parametrize(
    ("observe", "pmf"),
    [
        (
            lambda rate, y: pm.ZeroInflatedPoisson("y", 0.8, rate, observed=y),
            lambda y, rate: 0.2 * (y == 0) + 0.8 * stats.poisson.pmf(y, rate),
        ),
        (
            lambda rate, y: pm.Truncated("y", pm.Poisson.dist(rate), upper=9, observed=y),
            lambda y, rate: stats.poisson.pmf(y, rate) / stats.poisson.cdf(9, rate),
        ),
        (
            lambda rate, y: pm.CustomDist(
                "y", rate, logp=lambda y, rate: pm.logp(pm.Poisson.dist(rate), y), observed=y
            ),
            stats.poisson.pmf,
        ),
    ],
)
def test_distributions_built_from_others(observe, pmf):
    y, rates = np.array([0, 3, 7, 1]), np.array([1.0, 6.0])
    with pm.Model() as model:
        z = pm.Categorical("z", [0.4, 0.6], shape=4)
        observe(pm.Gamma("rate", 2, 1, shape=2)[z], y)
    idata, expected = result(model, rate=rates[None, None]), pmf(y[:, None], rates) @ [0.4, 0.6]
    np.testing.assert_allclose(np.exp(log_likelihood(idata, model)[0, 0]), expected)
    np.testing.assert_allclose(
        np.exp(pa.predict(idata, y[:3], model=model).log_density), expected[:3]
    )
