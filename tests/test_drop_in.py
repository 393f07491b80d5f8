"""What works with PyMC's own steps works with ours, through `pm.sample`."""

import os
import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_allocations as pa
from tests.harness import QUIET

Y = np.random.default_rng(0).normal(np.repeat([-2.0, 2.0], 15))


def mixture(y=Y, components=2, centre=0.0, nuts=False):
    with pm.Model(
        coords={"component": list("abcdefgh")[:components], "row": range(len(y))}
    ) as model:
        data = pm.Data("data", y, dims="row")
        w = pm.Dirichlet("w", np.ones(components), dims="component")
        mu = pm.Normal("mu", centre, 5, dims="component")
        z = pm.Categorical("z", w, dims="row")
        pm.Deterministic("fit", mu[z], dims="row")
        pm.Normal("y", mu[z], pm.HalfNormal("sigma") if nuts else 1, observed=data, dims="row")
    return model


def sample(model, step=None, draws=40, **options):
    step = step or pa.AllocationSamplerStep(model["z"], model=model)
    defaults = {"tune": 40, "chains": 2, "random_seed": 1}
    return pm.sample(draws, step=step, model=model, **QUIET | defaults | options)


def assert_same(first, second):
    for name in first["posterior"].data_vars:
        np.testing.assert_array_equal(first["posterior"][name], second["posterior"][name])


@pytest.mark.parametrize("nuts", [False, True])
def test_one_seed_gives_one_result_however_chains_run(nuts):
    model = mixture(nuts=nuts)
    moves = [pa.moves.Gibbs(overrelax=True), "sticky", "nonreversible", pa.moves.M3(weight=0.37)]
    step = pa.AllocationSamplerStep(model["z"], model=model, moves=moves)
    first = sample(model, step)
    assert not np.array_equal(*first["posterior"]["mu"].values)
    assert_same(first, sample(model, step))
    for method in ("fork", "spawn"):
        assert_same(first, sample(model, step, cores=2, mp_ctx=method))


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("length", [30, 12])
def test_set_data_between_runs(length, cores):
    model, new = mixture(), Y[-length:] + 3
    step = pa.AllocationSamplerStep(model["z"], model=model)
    sample(model, step)
    pm.set_data({"data": new}, model=model, coords={"row": range(length)})
    assert_same(sample(model, step, cores=cores), sample(mixture(new)))


def test_results_are_ordinary():
    model = mixture(nuts=True)
    idata = sample(
        model,
        draws=150,
        tune=150,
        progressbar=True,
        compute_convergence_checks=True,
        target_accept=0.9,
    )
    assert idata["posterior"]["z"].dims == ("chain", "draw", "row")
    assert list(idata["posterior"]["component"].values) == ["a", "b"]
    assert idata["sample_stats"]["lp"].values.all()
    assert "mu[a]" in az.summary(idata, var_names=["mu"]).index
    predicted = pm.sample_posterior_predictive(idata, model=model, progressbar=False, random_seed=0)
    means = predicted["posterior_predictive"]["y"].mean(("chain", "draw")).values
    assert means[:15].mean() < -1 and means[15:].mean() > 1
    # PyMC 5 can now list 'y' twice, which must not stop a step from reading the model.
    assert len(pa.GibbsStep(model["z"], model=model).vars) == 3


def test_var_names():
    assert set(sample(mixture(), var_names=["mu"])["posterior"].data_vars) == {"mu"}


def test_interrupt_keeps_the_draws_so_far():
    def interrupt(trace, draw):
        if len(trace) == 65:
            raise KeyboardInterrupt

    model = mixture()
    kept = sample(model, chains=1, callback=interrupt)["posterior"]["mu"].values
    np.testing.assert_array_equal(kept, sample(model, chains=1)["posterior"]["mu"].values[:, :25])


def test_two_steps_and_unblocked_steps():
    with pm.Model() as model:
        labels = [pm.Bernoulli(name, 0.3, shape=4) for name in "ab"]
        compound = pa.GibbsStep(labels, blocked=False)
    stats = sample(model, compound)["sample_stats"]
    assert {"a_gibbs_accept", "b_changed"} <= set(stats.data_vars)


def test_starts_are_dispersed_unless_chosen():
    def first_labels(model, step_options=(), **options):
        step = pa.AllocationSamplerStep(
            model["z"], model=model, moves="labels", **dict(step_options)
        )
        return sample(model, step, draws=1, tune=0, **options)["posterior"]["z"].values[:, 0]

    model, chosen = mixture(components=3), np.arange(30) // 29
    dispersed = first_labels(model)
    assert len(np.unique(dispersed[0])) > 1 and not np.array_equal(*dispersed)
    assert np.ptp(first_labels(model, {"disperse": False})[0]) == 0
    assert np.ptp(first_labels(model, initvals={"z": chosen})[0, :29]) == 0
    assert model.rvs_to_initial_values[model["z"]] is None


@pytest.mark.parametrize(
    ("y", "components"), [(Y, 1), (Y[:1], 3), (Y[:3], 8), (np.full(20, 1.5), 3)]
)
def test_degenerate_mixtures(y, components):
    fit = sample(mixture(y, components), draws=1000)["posterior"]["fit"].values
    assert np.abs(fit.mean() - y.mean()) < 0.3


def test_data_near_1e9_give_the_same_posterior():
    def draws(offset, gap):
        with pm.Model() as model:
            var = pm.InverseGamma("var", 2, 2, shape=2)
            mu = pm.Normal("mu", offset + np.array([0, gap]), pt.sqrt(var / 0.1))
            z = pm.Categorical("z", pm.Dirichlet("w", [1, 1]), shape=30)
            pm.Normal("y", mu[z], pt.sqrt(var[z]), observed=offset + Y + np.repeat([0, gap], 15))
        return sample(model, draws=200, tune=200)["posterior"]["var"].values

    np.testing.assert_allclose(draws(1e9, 0), draws(0, 0), rtol=1e-4)
    np.testing.assert_allclose(draws(0, 1e9), draws(0, 1e3), rtol=1e-4)


@pytest.mark.parametrize("hold", [list, pd.Series, np.float32, np.int8, np.bool_])
def test_data_as_users_hold_them(hold):
    def draws(y):
        with pm.Model() as model:
            z = pm.Categorical("z", [0.5, 0.5], shape=30)
            pm.Normal("y", pm.Normal("mu", shape=2)[z], observed=y)
        return sample(model)

    y = (Y > 0).astype(float)
    assert_same(draws(hold(y)), draws(y))


def test_explain_names_what_was_found():
    model = mixture(nuts=True)
    text = pa.AllocationSamplerStep(model["z"], model=model).explain()
    for expected in (
        "30 sites, 2 labels",
        "'mu' integrated out",
        "m3",
        "'sigma' could not be",
        "Left to",
    ):
        assert expected in text


def _run(*arguments, cwd):
    env = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, check=True
    ).stdout


def test_demo_runs_anywhere_and_a_second_process_compiles_nothing(tmp_path):
    _run("-m", "pymc_allocations", cwd=tmp_path)
    lines = _run("-m", "pymc_allocations", cwd=tmp_path).splitlines()
    ours = [line for line in lines if line.startswith("[cache]") and "run_schedule" in line]
    assert any("data loaded" in line for line in ours)
    assert not [line for line in lines if "saved" in line and "pytensor" not in line]
    rows = [line.split() for line in lines if line[:1].isdigit()]
    assert [round(float(row[2])) for row in rows if row[1] == "mean"] == [10, 21, 33]
    assert all(float(row[-1]) < 1.02 for row in rows)


def test_importing_changes_nothing_in_pymc(tmp_path):
    script = (
        "import sys, pymc; before = list(pymc.STEP_METHODS), set(vars(pymc)), set(sys.modules)\n"
        "import pymc_allocations\n"
        "print(before[:2] == (list(pymc.STEP_METHODS), set(vars(pymc))),"
        " 'matplotlib' in set(sys.modules) - before[2])"
    )
    assert _run("-c", script, cwd=tmp_path).split()[-2:] == ["True", "False"]
