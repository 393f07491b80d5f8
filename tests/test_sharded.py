"""The sharded sampler against exact answers, with its tasks run in place of being sent to Dask."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_allocations as pa
from pymc_allocations.samplers.sharded import chain, parameters, sign
from pymc_allocations.samplers.sharded.items import Item, ItemChain
from pymc_allocations.samplers.sharded.local import Local
from pymc_allocations.samplers.sharded.mixture import Mixture
from pymc_allocations.samplers.sharded.statistics import log_evidence, pool
from pymc_allocations.samplers.sharded.visit import Orders, Shard, visit
from pymc_allocations.targets.changes import load, log_ratio_of
from tests.harness import assert_mean
from tests.partitions import (
    GRID,
    SLOTS,
    Y,
    all_partitions,
    canonical,
    clustering,
    members,
    restaurant_mass,
    robust,
    subsets,
)

IN_PLACE = SimpleNamespace(
    map=lambda function, *arguments, pure: list(map(function, *arguments)),
    gather=list,
    nthreads=dict,
)


def sample(model, draws, **options):
    options = {"tune": 16, "shards": 2, "random_seed": 0, "progressbar": False} | options
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*used all its components")
        return pa.sample_sharded(model["z"], draws, client=IN_PLACE, model=model, **options)


def summaries(labels):
    """Which rows are together, within and across shards, and how many clusters there are."""
    first, second = np.triu_indices(labels.shape[-1], 1)
    clusters = 1 + (np.diff(np.sort(labels)) > 0).sum(-1, keepdims=True)
    together = labels[..., first] == labels[..., second]
    return np.concatenate([together, together.sum(-1, keepdims=True), clusters], -1)


def assert_enumerated(exact, draws):
    posterior = sample(exact.model, draws)["posterior"]
    drawn, labels = posterior["z"].values, np.array([x["z"] for x in exact.states])
    assert_mean(summaries(drawn), exact.probabilities @ summaries(labels))
    if "K" in posterior:
        counts = [x["K"] for x in exact.states]
        assert_mean(posterior["K"].values, exact.probabilities @ counts)
        for z, count in zip(drawn[0], posterior["K"].values[0], strict=True):
            exact.index({"z": z, "K": count})  # It raises if a label is past K.
    # Each row's own mean shows that labels and parameters come from one joint draw.
    means = np.diff(exact.quantiles, prepend=0) @ GRID
    of_rows = np.take_along_axis(means[range(SLOTS), members(labels, SLOTS)[0]], labels, 1)
    found = np.take_along_axis(posterior["mu"].values, drawn, -1)
    assert_mean(found, exact.probabilities @ of_rows)
    return drawn, labels


@pytest.mark.parametrize("prior", ["pitman_yor", "static", "dynamic", "fixed", "dirichlet"])
def test_exact_sweeps_sample_the_enumerated_posterior(prior):
    assert_enumerated(clustering(prior), 1500)


def test_sticks_keep_their_order():
    exact = clustering("beta_sticks")
    drawn, labels = assert_enumerated(exact, 2500)
    assert_mean(drawn.mean(-1), exact.probabilities @ labels.mean(-1))


def test_exact_sweeps_sample_a_posterior_with_nothing_conjugate():
    assert_enumerated(clustering("pitman_yor", robust), 1200)


def test_births_that_count_only_one_shard_are_rejected(monkeypatch):
    right = chain.open_and_close
    monkeypatch.setattr(chain, "open_and_close", lambda *x: right(*x[:-1], x[-1] // 2))
    with pytest.raises(AssertionError) as failure:
        assert_enumerated(clustering("pitman_yor"), 1000)
    assert "did not mix" not in str(failure.value)


def test_slots_that_follow_a_shared_slope_keep_the_posterior(monkeypatch):
    monkeypatch.setattr(parameters, "_LEAST_ROWS", 1)
    x = 5 + np.sin(np.arange(len(Y)))
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1.0, max_components=7, shape=len(Y))
        mean = pm.Normal("mu", 0, 3, shape=7)[z] + pm.Normal("slope") * x
        pm.Normal("y", mean, observed=Y + x)
    labels = all_partitions(len(Y))
    covariance = 9 * (labels[:, None] == labels[..., None]) + np.outer(x, x) + np.eye(len(Y))
    solved = np.linalg.inv(covariance) @ (Y + x)
    evidence = -0.5 * (solved @ (Y + x) + np.linalg.slogdet(covariance)[1])
    chances = special.softmax(evidence + restaurant_mass(members(labels, 7)[1], 1.0))

    posterior = sample(model, 1200)["posterior"]
    assert_mean(summaries(posterior["z"].values), chances @ summaries(labels))
    assert_mean(posterior["slope"].values, chances @ solved @ x)


def test_shared_parameters_and_hyperparameters_follow_their_posterior():
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", pm.Gamma("alpha", 4, 4), max_components=7, shape=len(Y))
        mu = pm.Normal("mu", pm.Normal("centre", 0, 1), 1.5, shape=7)
        pm.Normal("y", mu[z], pm.LogNormal("sigma", -0.3, 0.3), observed=Y)
    labels = all_partitions(len(Y))
    subset, sizes = members(labels, 7)
    alpha, centre = np.linspace(0.01, 5, 60), np.linspace(-4, 4, 33)
    sigma = np.exp(np.linspace(-1.8, 1.2, 31))
    by_alpha = np.array(
        [restaurant_mass(sizes, x) + stats.gamma.logpdf(x, 4, 0, 0.25) for x in alpha]
    )
    n, gap, variance = subsets(7).sum(1), Y - centre[:, None, None], sigma[:, None] ** 2
    total, squares = (x @ subsets(7).T for x in (gap, gap**2))
    misfit = (squares - 2.25 * total**2 / (variance + 2.25 * n)) / variance
    by_subset = -0.5 * (misfit + n * np.log(variance) + np.log1p(2.25 * n / variance))
    rest = by_subset[..., subset].sum(-1) + stats.norm.logpdf(centre)[:, None, None]
    rest += stats.norm.logpdf(np.log(sigma), -0.3, 0.3)[:, None]
    joint = special.softmax(rest + special.logsumexp(by_alpha, 0))
    chances = joint.sum((0, 1))

    posterior = sample(model, 1200)["posterior"]
    assert_mean(summaries(posterior["z"].values), chances @ summaries(labels))
    assert_mean(posterior["alpha"].values, alpha @ special.softmax(by_alpha, 0) @ chances)
    assert_mean(posterior["centre"].values, joint.sum((1, 2)) @ centre)
    assert_mean(posterior["sigma"].values, joint.sum((0, 2)) @ sigma)


def read(model):
    mixture = Mixture(model, model["z"], model.initial_point(0), {})
    program = mixture.program
    local = Local(program, program.expand(mixture.rows), np.random.default_rng(0))
    local.refresh(mixture.start)
    return mixture, local


def statistics(local, labels):
    local.z[:] = labels
    load(local.target)
    return [x.state.stats.copy() for x in local.families]


@pytest.mark.parametrize("prior", ["pitman_yor", "static"])
def test_items_follow_the_posterior_among_partitions_that_keep_them_whole(prior):
    exact, item_of = clustering(prior), np.array([0, 0, 1, 2, 2, 3, 4])
    mixture, local = read(exact.model)
    items = [
        Item(np.sum(item_of == x), [y[1] for y in statistics(local, item_of == x)], {}, [])
        for x in range(5)
    ]
    items_chain = ItemChain(mixture.program, items, mixture.start, np.random.default_rng(0))
    items_chain.settle()
    drawn = []
    for _ in range(500):
        items_chain.sweep()
        drawn.append(items_chain.labels.copy())
    labels = np.array([x["z"] for x in exact.states])
    chances = exact.probabilities * (labels[:, [0, 3]] == labels[:, [1, 4]]).all(1)
    truth = chances @ summaries(labels[:, [0, 2, 3, 5, 6]]) / chances.sum()
    assert_mean(summaries(np.array([drawn])), truth)


def every_family():
    rng, rows = np.random.default_rng(0), 12
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1.0, max_components=3, shape=rows)
        y, v = 5 + rng.normal(size=(rows, 2)), pm.InverseGamma("v", 2, 3, shape=(3, 2))
        pm.Normal("a", pm.Normal("m_a", 1, 2 * v**0.5)[z], v[z] ** 0.5, observed=y)
        pm.Normal("b", pm.Normal("m_b", 1, 2, shape=3)[z], 1 + rng.random(rows), observed=y[:, 0])
        pm.Normal("c", 4, tau=pm.Gamma("tau", 2, 3, shape=3)[z], observed=y[:, 1])
        cov = pa.InverseWishart("cov", 4, [[2, 0.5], [0.5, 1]], shape=(3, 2, 2))
        pm.MvNormal("d", pm.MvNormal("m_d", np.ones(2), 3 * cov)[z], cov[z], observed=y)
        means = pm.Normal("m_e", 1, 2, shape=(3, 2))
        pm.MvNormal("e", means[z], np.array([[2, 0.5], [0.5, 1]]), observed=y)
        pm.Poisson("f", pm.Gamma("rate", 2, 1, shape=3)[z], observed=rng.poisson(3, rows))
        pm.Binomial("g", 4, pm.Beta("p", 1, 2, shape=3)[z], observed=rng.integers(5, size=rows))
        levels = pm.Dirichlet("q", np.ones(4), shape=(3, 4))
        pm.Categorical("h", levels[z], observed=rng.integers(4, size=rows))
    return model


def test_pooled_statistics_and_evidence_agree_with_the_kernels():
    _, local = read(every_family())
    assert len({type(x.family) for x in local.families}) == 8
    labels = np.arange(12) % 3
    together, apart = statistics(local, labels.clip(max=1)), statistics(local, labels)
    gain = 0.0
    for term, before, after in zip(local.families, apart, together, strict=True):
        np.testing.assert_allclose(pool(term.family, before[1:]), after[1], atol=1e-10)
        evidence = log_evidence(term.family, term.state.prior[0], np.array([after[1], *before[1:]]))
        gain += evidence @ [1, -1, -1]
    target = local.target
    target.sites[:4], target.proposed[:4] = np.flatnonzero(labels == 2), 1
    # The kernels' prior is of labels, and one empty slot can be chosen in only one way.
    of_prior = np.diff(restaurant_mass(np.array([[4, 4, 4], [4, 8, 0]]), 1.0)).item()
    assert log_ratio_of(target, 4, 0) == pytest.approx(gain + of_prior)


def blobs(rows, conjugate=True, slots=12):
    """Sorted rows in four clusters, of which the rarest has 1% of them."""
    rng = np.random.default_rng(1)
    truth = np.sort(rng.choice(4, rows, p=[0.6, 0.3, 0.09, 0.01]))
    y = np.array([[-6, -6], [6, -6], [-6, 6], [6, 6]])[truth] + rng.normal(size=(rows, 2))
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 0.01, max_components=slots, shape=rows)
        if conjugate:
            variance = pm.InverseGamma("variance", 3, 3, shape=(slots, 2))
            mu = pm.Normal("mu", 0, 8 * variance**0.5)
            pm.Normal("y", mu[z], variance[z] ** 0.5, observed=y)
        else:
            mu = pm.Logistic("mu", 0, 4, shape=(slots, 2))
            pm.StudentT("y", 30, mu=mu[z], sigma=pm.HalfNormal("sigma", 3), observed=y)
    return model, truth


def assert_found(result, truth):
    """Each true cluster is almost one label, of its own."""
    labels = result["posterior"]["z"].values[0, -1]
    usual = np.array([np.bincount(labels[truth == x]).argmax() for x in range(4)])
    assert len(set(usual)) == 4
    assert np.mean(usual[truth] == labels) > 0.995


@pytest.mark.parametrize("conjugate", [True, False])
def test_sign_alone_finds_a_rare_cluster_in_several_rounds(conjugate, monkeypatch):
    monkeypatch.setattr(sign, "MOST_ITEMS", 8)
    model, truth = blobs(2400, conjugate)
    result = sample(model, 20, tune=2, refine=False, shards=3)
    posterior = result["posterior"]
    assert posterior.attrs["approximate"] == 1 and posterior.attrs["sign_rounds"] > 2
    assert_found(result, truth)
    largest = np.take_along_axis(
        posterior["mu"].values[0], posterior["z"].values[0, :, :1, None], 1
    )
    assert np.ptp(largest, 0).all() and np.abs(largest + 6).max() < 0.2


def test_sign_keeps_frozen_rows_together_and_the_sweeps_part_them():
    def distinct(refine):
        result = sample(clustering("pitman_yor").model, 100, refine=refine)
        assert result["posterior"].attrs["approximate"] == (not refine)
        return len(np.unique(result["posterior"]["z"].values[0], axis=1).T)

    assert distinct(False) < distinct(True) == len(Y)


def test_traffic_does_not_grow_with_the_rows():
    small, large = (
        sample(blobs(rows)[0], 5, tune=0, var_names="mu")["sample_stats"]["traffic"].median()
        for rows in (2000, 40_000)
    )
    assert large < 1.2 * small


def test_the_result_serves_predict_and_summary():
    model, truth = blobs(2000)
    result = sample(model, 20, chains=2, thin=2)
    labels = result["posterior"]["z"].values
    assert labels.shape == (2, 20, 2000) and labels.dtype == model["z"].dtype
    sizes = (labels[..., None] == np.arange(12)).sum(2)
    np.testing.assert_array_equal(result["sample_stats"]["z_sizes"], sizes)
    assert_found(result, truth)
    new = np.array([[-6.0, -6], [6, -6], [-6, 6], [6, 6], [6.5, 5.5]])
    membership = pa.predict(result, new, model=model, progressbar=False)["membership"].values
    assert canonical(membership.argmax(1)) == (0, 1, 2, 3, 3) and membership.max(1).min() > 0.99
    assert len(pa.summary(result, model=model, progressbar=False)) >= 4


def test_a_cap_that_binds_is_reported():
    model = clustering("pitman_yor").model
    with pytest.warns(RuntimeWarning, match="'z' used all its components.*max_components"):
        pa.sample_sharded(model["z"], 50, tune=0, client=IN_PLACE, progressbar=False, model=model)


def test_a_result_too_large_for_memory_is_refused_unless_the_labels_are_left_out():
    model, _ = blobs(2000)
    with pytest.raises(ValueError, match=r"too large for memory.*leave 'z' out with var_names"):
        sample(model, 10**10)
    assert list(sample(model, 2, tune=0, var_names=["mu"])["posterior"].data_vars) == ["mu"]


def test_counts_and_covariates_are_cut_into_shards():
    rng = np.random.default_rng(0)
    truth, x = rng.integers(4, size=400), rng.normal(size=400)
    y = rng.poisson(np.array([0.5, 40, 300, 2000])[truth] * np.exp(0.1 * x))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(4)), shape=400)
        rate = pm.math.exp(pm.Normal("level", 4, 3, shape=4)[z] + pm.Normal("slope") * x)
        pm.Poisson("y", rate, observed=pm.Data("counts", y))
    result = sample(model, 20)
    assert_found(result, truth)
    slopes = result["posterior"]["slope"].values
    assert abs(slopes.mean() - 0.1) < 5 * slopes.std() < 0.05


def test_a_shared_slope_is_found_although_its_covariate_is_far_from_zero():
    rng = np.random.default_rng(0)
    x = rng.normal(30, 1, 400)
    y = rng.normal(rng.choice([-10, 10], 400) + 2 * x)
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=400)
        mean = pm.Normal("level", 0, 100, shape=2)[z] + pm.Normal("slope", 0, 3) * x
        pm.Normal("y", mean, observed=y)
    slopes = sample(model, 50)["posterior"]["slope"].values
    assert abs(slopes.mean() - 2) < 0.2 and 0.03 < slopes.std() < 0.08


def test_a_categorical_outcome_with_covariates_is_cut_into_shards():
    rng = np.random.default_rng(0)
    x, y, labels = rng.normal(size=(20, 1)), rng.integers(4, size=20), np.arange(20) % 3
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1.0, max_components=3, shape=20)
        pm.Categorical("y", logit_p=pm.Normal("slope", shape=(3, 4))[z] * x, observed=y)
    mixture, _ = read(model)
    slope, rows = rng.normal(size=(3, 4)), np.array([17, 2, 9])
    [found] = mixture.program.table({"slope": slope}, labels[rows], *mixture.rows.take(rows).inputs)
    np.testing.assert_allclose(found, special.log_softmax(slope[labels] * x, 1)[rows, y[rows]])


def test_parameters_that_hardly_move_are_reported():
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 0.01, max_components=3, shape=400)
        top = pm.LogNormal("top", shape=3, initval=np.full(3, 1.001))
        pm.Uniform("y", 0, top[z], observed=np.linspace(0, 1, 400))
    with pytest.warns(RuntimeWarning, match="parameters that go with 'z' hardly moved"):
        sample(model, 20, tune=0)


def test_a_sweep_that_is_repeated_meanwhile_does_not_disturb_the_next():
    mixture, local = read(blobs(20_000)[0])
    shard = Shard(mixture.program, local.rows)

    def sizes(seed):
        labels = np.random.default_rng(seed).integers(4, size=20_000)
        return visit(shard, Orders(labels, np.full(12, -1), np.arange(3), seed))[0].sizes

    expected = list(map(sizes, range(100)))
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_array_equal(list(threads.map(sizes, range(100))), expected)


@pytest.mark.parametrize("tie", ["mean", "max", "cumsum"])
def test_a_tie_between_rows_is_refused_although_the_first_rows_hide_it(tie):
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1.0, max_components=3, shape=1000)
        effect = pm.Normal("slope") * (np.arange(1000) > 700)
        pm.Normal("y", _means()[z] + effect - getattr(effect, tie)(), observed=np.zeros(1000))
    with pytest.raises(ValueError, match="'y' cannot be cut into shards"):
        sample(model, 1)


@pytest.mark.parametrize("refine", [True, False])
def test_rows_that_no_cluster_allows_are_reported(refine):
    with pm.Model() as model:
        pm.LogNormal("y", _means()[_labels()], observed=Y)
    with pytest.raises(ValueError, match="density zero under every cluster of 'z'"):
        sample(model, 1, tune=0, refine=refine)


def _labels():
    return pa.ChineseRestaurant("z", 1.0, max_components=3, shape=len(Y))


def _means(**options):
    return pm.Normal("mu", shape=3, **options)


def _coupled():
    z = _labels()
    pm.Potential("alike", pm.math.eq(z[1:], z[:-1]).sum())
    return _means()[z]


REFUSED = {
    "symmetric Dirichlet": lambda: _means()[pm.Categorical("z", [0.2, 0.3, 0.5], shape=len(Y))],
    "the same proper prior": lambda: _means(mu=[-1, 0, 1])[_labels()],
    "only to pick one component": _coupled,
    "'coin' is discrete too": lambda: _means()[_labels()] + pm.Bernoulli("coin", 0.5),
    "'y' cannot be cut into shards": lambda: _means()[_labels()] + pm.Normal("own", shape=len(Y)),
    "must be a vector": lambda: _means()[pm.Categorical("z", [0.2, 0.3, 0.5])],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_model_that_cannot_be_sharded_is_refused(cause):
    with pm.Model() as model:
        pm.Normal("y", REFUSED[cause](), observed=Y)
    with pytest.raises(ValueError, match=cause):
        sample(model, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shards": 1}, "shards must be an integer of at least 2"),
        ({"shards": 8}, "7 rows, which are too few for 8 shards"),
        ({"tune": -1}, "tune must be"),
        ({"cores": 2}, "cores is for the default cluster"),
        ({"var_names": "nu"}, "var_names holds 'nu'"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        sample(clustering("pitman_yor").model, 1, **options)
