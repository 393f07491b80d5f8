"""Data as people hold them, through `auto_steps`, for each kind of step that it chooses."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_allocations as pa
from tests.harness import FALSE_ALARM, assert_mean

Y = np.array([-3.0, -2.0, -2.0, 0.0, 1.0, 2.0, 3.0, 3.0])
X = np.random.default_rng(0).normal(size=(8, 4)).round()


def conjugate(y, shift=0.0, scale=1.0, c=2.0):
    z = pm.Categorical("z", pm.Dirichlet("w", np.full(3, c)), shape=8)
    sigma = pt.sqrt(pm.InverseGamma("variance", 3, 2 * scale**2, shape=3))
    pm.Normal("y", pm.Normal("mu", shift, 2 * sigma)[z], sigma[z], observed=y)


def robust(y, shift=0.0, scale=1.0, c=2.0):
    z = pm.Categorical("z", pm.Dirichlet("w", np.full(3, c)), shape=8)
    pm.StudentT("y", 5, mu=pm.Normal("mu", shift, 2 * scale, shape=3)[z], sigma=scale, observed=y)


def open_normal(y, shift=0.0, scale=1.0, c=1.0):
    z = pa.ChineseRestaurant("z", c, max_components=8, shape=8)
    mu, tau = pm.Normal("mu", shift, 2 * scale, shape=8), pm.Gamma("tau", 3, 2 * scale**2, shape=8)
    pm.Normal("y", mu[z], tau=tau[z], observed=y)


def selection(y, shift=0.0, scale=1.0, c=2.0):
    z = pm.Bernoulli("z", pm.Beta("w", c, c), shape=4)
    pm.Normal("y", shift + X @ (z * pm.Normal("beta", 0, scale, shape=4)), 2 * scale, observed=y)


MODELS = [conjugate, robust, open_normal, selection]


def labels(build, y, draws, seed=0, **options):
    with pm.Model() as model, pytensor.config.change_flags(mode="FAST_COMPILE"):
        build(y, **options)
        [step] = pa.auto_steps()
    point, found = model.initial_point(0), []
    step.set_rng(seed)
    for draw in range(draws + draws // 10):
        step.tune = draw < draws // 10
        point, _ = step.step(point)
        found.append(point["z"])
    assert all(np.isfinite(value).all() for value in point.values())
    return np.array(found[-draws:])


def together(z):
    """The share of sites that have the first one's label, and whether the last is among them."""
    return np.stack([(z == z[:, :1]).mean(1), z[:, -1] == z[:, 0]], -1)[None]


def test_containers_give_the_same_draws():
    expected = labels(robust, Y, 20)
    for y in (
        Y.astype(int).tolist(),
        Y.astype("float32"),
        pd.Series(Y, index=list("hgfedcba")).astype("Int64"),
        xr.DataArray(Y, dims="row"),
        np.ma.masked_invalid(Y),
    ):
        np.testing.assert_array_equal(labels(robust, y, 20), expected)


@pytest.mark.parametrize("build", MODELS)
def test_offsets_scales_and_single_precision_give_the_same_posterior(build):
    clean = together(labels(build, Y, 1000))
    with pytensor.config.change_flags(floatX="float32"):
        single = labels(build, Y, 1000, 1)
    shifted = labels(build, Y + 1e9, 1000, 2, shift=np.float64(1e9))
    for z in (single, shifted, labels(build, Y * 1e-9, 1000, 3, scale=1e-9)):
        assert_mean(together(z) - clean, [0, 0])


@pytest.mark.parametrize("build", [conjugate, open_normal])
def test_an_outlier_at_a_million_standard_deviations_stands_alone(build):
    z = labels(build, np.append(Y[:-1], 1e6), 300)
    assert stats.binom.sf((z[:, :-1] == z[:, -1:]).any(1).sum(), 300, 0.01) > FALSE_ALARM


@pytest.mark.parametrize("build", MODELS)
def test_a_tiny_concentration_keeps_weak_data_together(build):
    assert together(labels(build, Y / 3, 300, c=0.001))[0, :, 0].mean() > 0.95
