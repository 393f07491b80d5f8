"""Relabelling must undo known permutations, keep every density, and refuse the rest."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_allocations as pa
from tests.harness import INTERPRETED
from tests.results import aligned_draws, mixture, result, switched, without_labels

Y = np.array([-2.0, -1.5, 0.1, 0.3, 2.0, 2.2, 0.7])


@pytest.mark.parametrize(
    ("method", "keep"),
    [("ecr", dict), ("stephens", dict), ("nobile_fearnside", dict), (None, without_labels)],
)
def test_known_permutations_are_undone(method, keep):
    y, truth = aligned_draws()
    model, draws = mixture(y), keep(switched(truth))
    idata = result(model, **draws)
    before = idata.copy(deep=True) if isinstance(idata, xr.DataTree) else idata.copy()
    found = pa.relabel(idata, model=model, method=method)
    assert type(found) is type(idata)
    for name in draws:
        np.testing.assert_array_equal(found["posterior"][name], truth[name])
        assert found["posterior"][name].dims == idata["posterior"][name].dims
    assert list(found["posterior"]["cluster"].values) == list("abc")
    assert idata["posterior"].identical(before["posterior"])


def test_variables_added_to_the_posterior_are_reported():
    y, truth = aligned_draws()
    model, draws = mixture(y), switched(truth)
    with pytest.warns(UserWarning, match="does not define 'twice'"):
        pa.relabel(result(model, twice=2 * draws["mu"], **draws), model=model)


def test_a_round_trip_through_netcdf(tmp_path):
    y, truth = aligned_draws()
    model = mixture(y)
    result(model, **switched(truth)).to_netcdf(tmp_path / "raw.nc")
    pa.relabel(az.from_netcdf(tmp_path / "raw.nc"), model=model).to_netcdf(tmp_path / "new.nc")
    loaded = az.from_netcdf(tmp_path / "new.nc")
    np.testing.assert_array_equal(loaded["posterior"]["z"], truth["z"])
    expected = pa.membership(result(model, **truth), model=model)
    xr.testing.assert_allclose(pa.membership(loaded, model=model), expected)


def markov_chain():
    moves = pm.Dirichlet("moves", 1 + 4 * np.eye(3))
    z = pm.Categorical("z", np.ones(3) / 3, shape=len(Y))
    pm.Potential("chain", pt.log(moves[z[:-1], z[1:]]))
    pm.Normal("y", pm.Normal("mu", shape=3)[z], observed=Y)


def coin():
    z = pm.Bernoulli("z", pm.Beta("p", 2, 2), shape=len(Y))
    pm.Normal("y", pm.Normal("mu", shape=2)[z], observed=Y)


def separate_means():
    z = pm.DiscreteUniform("z", 1, 3, shape=len(Y))
    pm.Normal("y", pt.stack([pm.Normal(f"mu_{k}") for k in range(3)])[z - 1], observed=Y)


def selection_matrix():
    z = pm.Multinomial("z", 1, pm.Dirichlet("w", np.ones(3)), shape=(len(Y), 3))
    pm.Normal("y", z @ pm.Normal("mu", shape=3), observed=Y)


def three_columns_and_softmax():
    z = pm.Categorical("z", pm.math.softmax(pm.Normal("logit", shape=3), axis=0), shape=len(Y))
    mu = pm.Normal("column", shape=3)[:, None] + pm.Normal("mu", shape=(3, 3))
    pm.Normal("y", mu[:, z], observed=np.outer([1, 2, 3], Y))


def two_samples():
    mu = pm.Normal("mu", shape=3)
    for name, data in (("z", Y), ("other", Y[:4])):
        pm.Normal(
            f"y_{name}", mu[pm.Categorical(name, [1 / 3] * 3, shape=len(data))], observed=data
        )


def random_count():
    count = pm.DiscreteUniform("K", 1, 5)
    z = pa.DirichletCategorical("z", count, max_components=5, shape=len(Y))
    pm.Normal("y", pm.Normal("mu", shape=5)[z], observed=Y)


def restaurant():
    z = pa.ChineseRestaurant("z", 1.0, max_components=len(Y), shape=len(Y))
    pm.Normal("y", pm.Normal("mu", shape=len(Y))[z], observed=Y)


def prior_draws(build):
    with pm.Model() as model:
        build()
    values = pm.draw(model.free_RVs, 20, random_seed=0, **INTERPRETED)
    pairs = zip(model.free_RVs, values, strict=True)
    return model, {rv.name: x.reshape(2, 10, *x.shape[1:]) for rv, x in pairs}


@pytest.mark.parametrize(
    "build",
    [
        markov_chain,
        coin,
        separate_means,
        selection_matrix,
        three_columns_and_softmax,
        two_samples,
        random_count,
        restaurant,
    ],
)
def test_every_draw_keeps_its_density(build):
    model, draws = prior_draws(build)
    found = pa.relabel(result(model, **draws), "z", model)["posterior"]
    assert (found["z"].values != draws["z"]).any()
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    logp = plain.compile_logp(**INTERPRETED)
    for index in np.ndindex(2, 10):
        before = logp({name: x[index] for name, x in draws.items()})
        assert np.isfinite(before)
        assert logp({name: found[name].values[index] for name in draws}) == pytest.approx(before)


def test_a_varying_number_of_components_keeps_their_meaning():
    rng, shape = np.random.default_rng(0), (2, 40)
    partitions = np.array([[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 2, 1, 1, 1], [0, 0, 0, 2, 1, 1, 3]])
    truth = partitions[rng.integers(3, size=shape)]
    order = rng.random((*shape, len(Y))).argsort(-1)
    with pm.Model() as model:
        restaurant()
        z = np.take_along_axis(order.argsort(-1), truth, 2)
        found = pa.relabel(result(model, z=z, mu=order.astype(float)))["posterior"]
    np.testing.assert_array_equal(found["z"], truth)
    np.testing.assert_array_equal(np.take_along_axis(found["mu"].values, truth, 2), truth)


def with_means(**options):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=len(Y))
    mu = pm.Normal("mu", shape=3, **options)
    pm.Normal("y", mu[z], observed=Y)
    return mu


def stick_breaking():
    z = pm.Categorical("z", pm.StickBreakingWeights("w", 2.0, K=2), shape=len(Y))
    pm.Normal("y", pm.Normal("mu", shape=3)[z], observed=Y)


@pytest.mark.parametrize(
    ("build", "culprit"),
    [
        (lambda: with_means(mu=[-1, 0, 1]), "mu"),
        (lambda: with_means(transform=pm.distributions.transforms.ordered), "mu"),
        (lambda: pm.Potential("pull", -(with_means()[2] ** 2)), "pull"),
        (stick_breaking, "w"),
    ],
)
def test_labels_that_the_model_tells_apart_are_refused(build, culprit):
    model, draws = prior_draws(build)
    draws["mu"].sort(-1)
    with pytest.raises(ValueError, match=f"'z' are not exchangeable.*'{culprit}'"):
        pa.relabel(result(model, **draws), model=model)


def test_errors_name_their_cause():
    model, draws = prior_draws(random_count)
    idata = result(model, **draws)
    with pytest.raises(ValueError, match="components of 'z' varies"):
        pa.relabel(idata, model=model, method="ecr")
    with pytest.raises(ValueError, match="method must be one of 'ecr'"):
        pa.relabel(idata, model=model, method="sort")
    with pytest.raises(ValueError, match="'mu' is not a free discrete variable"):
        pa.relabel(idata, "mu", model)
    with pytest.raises(ValueError, match="needs the draws of 'z'"):
        pa.relabel(result(model, **without_labels(draws)), model=model)
    with pytest.raises(ValueError, match=r"'z' has shape \(3,\) in the result"):
        pa.relabel(result(model, **draws | {"z": draws["z"][..., :3]}), model=model)
    with pytest.raises(TypeError, match=r"result of pm\.sample"):
        pa.relabel(draws, model=model)
    model, draws = prior_draws(two_samples)
    with pytest.raises(ValueError, match="several label variables: 'z', 'other'"):
        pa.relabel(result(model, **draws), model=model)
