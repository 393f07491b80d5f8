"""The table and the pictures must show what the draws hold."""

import arviz as az
import matplotlib as mpl
import numpy as np
import pymc as pm
import pytest
from matplotlib.figure import Figure
from scipy import stats

import pymc_allocations as pa
from pymc_allocations.analysis import graph, progress
from tests import user_models
from tests.harness import INTERPRETED, QUIET
from tests.results import aligned_draws, joint, mixture, result, switched, without_labels

mpl.use("agg")


@pytest.fixture(scope="module")
def fit():
    y, truth = aligned_draws(100)
    model = mixture(y)
    return y, truth, (result(model, **switched(truth)), "z", model)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_the_summary_is_that_of_the_aligned_draws(fit):
    y, truth, arguments = fit
    table = pa.summary(*arguments)
    density = stats.norm.logpdf(
        y, truth["centre"], np.take_along_axis(truth["sigma"], truth["z"], 2)
    )
    density += np.log(np.take_along_axis(truth["w"], truth["z"], 2))
    for name, draws in {
        "mu[b]": truth["mu"][..., 1],
        "gap": truth["gap"],
        "size[a]": (truth["z"] == 0).sum(-1),
        "log_density": density.sum(-1),
    }.items():
        expected = [draws.mean(), np.quantile(draws, 0.95), az.ess(draws), az.rhat(draws)]
        np.testing.assert_allclose(table.loc[name, ["mean", "q95", "ess_bulk", "r_hat"]], expected)
    assert table.loc["n_occupied", "mean"] == 3
    assert np.isnan(table.loc["n_occupied", "ess_bulk"])
    assert not any(name.startswith(("z[", "centre")) for name in table.index)
    assert table.attrs["notes"] == []


def test_the_summary_needs_no_labels(fit):
    _, truth, (idata, _, model) = fit
    table = pa.summary(result(model, **without_labels(switched(truth))), model=model)
    with_labels = pa.summary(idata, model=model)
    np.testing.assert_allclose(table.loc["mu[c]"], with_labels.loc["mu[c]"])
    # The labels are drawn afresh, so the two means differ by independent errors.
    size, expected = table.loc["size[a]"], with_labels.loc["size[a]"]
    assert abs(size["mean"] - expected["mean"]) < 4.5 * np.hypot(size.sd, expected.sd) / 200**0.5


def test_stuck_chains_are_named(fit, caplog):
    _, truth, (_, _, model) = fit
    z = truth["z"].copy()
    z[1] = np.arange(z.shape[-1]) % 3
    table = pa.summary(result(model, **truth | {"z": z}), model=model)
    assert "different partitions of 'z': chain 0 (mean log density" in caplog.text
    assert "'z' never changes in chain 1" in caplog.text
    assert table.loc["co_clustering", "r_hat"] > 1.5


def test_a_component_is_summarised_only_while_it_is_occupied():
    z = np.tile([[0, 0, 0, 0], [0, 0, 0, 1]], (2, 30, 1))
    mu = np.zeros((2, 60, 3))
    mu[..., 1] = np.where(z[..., 3], 7.0, -100.0)
    with pm.Model() as model:
        labels = pa.ChineseRestaurant("z", 1.0, max_components=3, shape=4)
        pm.Normal("y", pm.Normal("mu", shape=3)[labels], observed=np.zeros(4))
        table = pa.summary(result(model, z=z, mu=mu))
    assert table.loc["mu[1]", ["mean", "occupied"]].tolist() == [7, 0.5]
    assert "mu[2]" not in table.index


@pytest.mark.parametrize("name", ["dims_mixture", "selection_matrix", "occupancy"])
def test_other_spellings_of_a_model(name):
    model, [rv] = user_models.MODELS[name]()
    point = model.initial_point(0)
    plain = model.compile_fn(
        model.replace_rvs_by_values(model.free_RVs),
        inputs=model.value_vars,
        on_unused_input="ignore",
        **INTERPRETED,
    )
    draws = {x.name: v[None, None] for x, v in zip(model.free_RVs, plain(point), strict=True)}
    found = pa.membership(result(model, **draws), model=model).values[0]
    logp, values = model.compile_logp(**INTERPRETED), []
    for label in range(len(found)):
        labels = point[rv.name].copy()
        labels[0] = np.eye(len(found))[label] if labels.ndim == 2 else label
        values.append(np.exp(logp(point | {rv.name: labels})))
    np.testing.assert_allclose(np.sort(found), np.sort(values) / sum(values))


def test_draws_from_the_steps_of_pymc():
    y = np.array([-3.1, -2.9, -3.0, 3.0, 3.1])
    with pm.Model():
        mu = pm.Normal("mu", 0, 3, shape=2, initval=[3.0, -3.0])
        z = pm.Categorical("z", [0.5, 0.5], shape=5, initval=[1, 1, 1, 0, 0])
        pm.Normal("y", mu[z], 0.3, observed=y)
        steps = [
            pm.Metropolis([mu], compile_kwargs=INTERPRETED),
            pm.CategoricalGibbsMetropolis([z], compile_kwargs=INTERPRETED),
        ]
        idata = pm.sample(20, tune=5, chains=1, step=steps, random_seed=0, **QUIET)
        found = pa.compute_log_likelihood(pa.relabel(idata), thin=2)
    assert (found["posterior"]["z"] == [0, 0, 0, 1, 1]).all()
    assert found["sample_stats"].sizes["draw"] == 10
    assert found["log_likelihood"]["y"].dims[2:] == idata["observed_data"]["y"].dims


def test_compiled_graphs_agree_and_slow_work_shows_progress(fit, monkeypatch, capsys):
    y, truth, arguments = fit
    monkeypatch.setattr(graph, "_COMPILING", 0)
    monkeypatch.setattr(progress, "_PATIENCE", -1)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    found = pa.compute_log_likelihood(*arguments)["log_likelihood"]["y"]
    np.testing.assert_allclose(found, np.log(joint(truth, y).sum(-1)))
    assert "Log likelihood" in capsys.readouterr().err


def test_plot_density(fit, ax):
    _, truth, arguments = fit
    assert pa.plot_density(*arguments, ax=ax) is ax
    grid, curve = ax.lines[0].get_data()
    densities = joint(truth, grid).sum(-1)
    np.testing.assert_allclose(curve, densities.mean((0, 1)))
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(np.quantile(densities, 0.95, axis=(0, 1)).max())


def test_plot_similarity(fit, ax):
    assert pa.plot_similarity(*fit[2], ax=ax) is ax
    names = [tick.get_text() for tick in ax.get_yticklabels()]
    expected = pa.similarity(*fit[2]).sel(galaxy=names, galaxy_other=names)
    np.testing.assert_allclose(ax.images[0].get_array(), expected)


def test_plot_membership(fit, ax):
    assert pa.plot_membership(*fit[2], ax=ax) is ax
    names = [tick.get_text() for tick in ax.get_xticklabels()]
    tops = np.transpose([patch.get_data().values for patch in ax.patches])
    np.testing.assert_allclose(tops, pa.membership(*fit[2]).sel(galaxy=names).cumsum("cluster"))


def test_plot_allocations(fit, ax):
    idata = fit[2][0]
    assert pa.plot_allocations(*fit[2], ax=ax) is ax
    z = idata["posterior"]["z"].sel(galaxy=[tick.get_text() for tick in ax.get_yticklabels()])
    colours = np.array(mpl.colormaps["tab10"](z.values.reshape(200, -1).T))
    np.testing.assert_allclose(ax.images[0].get_array(), colours)


def test_plot_n_components(ax):
    with pm.Model() as model:
        pa.DirichletCategorical("z", pm.DiscreteUniform("K", 1, 3), max_components=3, shape=2)
        z = np.array([[[0, 0], [0, 1], [1, 1], [2, 2]]])
        assert pa.plot_n_components(result(model, K=np.array([[1, 2, 3, 3]]), z=z), ax=ax) is ax
    assert [bar.get_height() for bar in ax.patches] == [0.75, 0.25, 0, 0.25, 0.25, 0.5]


def test_plot_inclusion(fit, ax):
    with pm.Model(coords={"gene": list("pqr")}) as model:
        pm.Bernoulli("on", 0.5, dims="gene")
        idata = result(model, on=np.array([[[0, 1, 1], [0, 1, 0]], [[1, 1, 0], [0, 1, 1]]]))
        assert pa.plot_inclusion(idata, top=2, ax=ax) is ax
    assert [bar.get_height() for bar in ax.patches] == [1, 0.5]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["q", "r"]
    with pytest.raises(ValueError, match="'z' takes 3 values"):
        pa.plot_inclusion(*fit[2])
