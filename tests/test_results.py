"""Whole-run samplers return what `pm.sample` returns."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

from pymc_allocations.samplers.results import Results
from tests.harness import INTERPRETED, QUIET


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"covariate": ["a", "b"], "row": [10, 20, 30]}) as model:
        x = pm.Data("x", np.arange(6.0).reshape(3, 2), dims=("row", "covariate"))
        z = pm.Bernoulli("z", 0.5, dims="covariate")
        sigma = pm.HalfNormal("sigma")
        mu = pm.Deterministic("mu", x @ z, dims="row")
        pm.Normal("y", mu, sigma, observed=[0.0, 2.0, 3.0], dims="row")
    return model


def test_result_equals_that_of_pm_sample(model):
    with model:
        expected = pm.sample(
            5,
            tune=0,
            chains=2,
            step=pm.Metropolis(compile_kwargs=INTERPRETED),
            idata_kwargs={"include_transformed": True},
            compile_kwargs=INTERPRETED,
            **QUIET,
        )
    results = Results(model, model.initial_point(), 2, 5, compile_kwargs=INTERPRETED)
    for index in np.ndindex(2, 5):
        results.record(*index, {x: expected["posterior"][x].values[index] for x in results.needs})
    found = results.finish(xr.Dataset({"moved": (("chain", "draw"), np.ones((2, 5)))}), {"a": 1})

    assert type(found) is type(expected)
    assert set(found["posterior"].data_vars) == {"z", "sigma", "mu"}
    for group in ("posterior", "observed_data", "constant_data"):
        for name in set(expected[group].data_vars) - {"sigma_log__"}:
            xr.testing.assert_allclose(found[group][name], expected[group][name])
            assert found[group][name].dtype == expected[group][name].dtype
    assert found["sample_stats"]["moved"].sel(chain=1, draw=4) == 1
    assert found["posterior"].attrs["a"] == 1


def test_var_names_choose_what_is_read_and_stored(model):
    point = model.initial_point()
    results = Results(model, point, 1, 1, ["sigma"], INTERPRETED)
    assert results.needs == {"sigma_log__"}
    results.record(0, 0, {"sigma_log__": np.array(0.0)})
    assert list(results.finish(xr.Dataset(), {})["posterior"].data_vars) == ["sigma"]
    with pytest.raises(ValueError, match="var_names holds 'y'"):
        Results(model, point, 1, 1, ["y"])


def test_too_large_a_result_is_refused(model):
    with pytest.raises(ValueError, match=r"too large for memory.*leave 'mu' out"):
        Results(model, model.initial_point(), 4, 10**12, compile_kwargs=INTERPRETED)
