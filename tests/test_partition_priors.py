"""The distributions on partitions, what the steps read from a model of one, and `auto_steps`."""

import itertools
import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_allocations as pa
from benchmarks.clusters import blobs, clustering, warmed_up
from benchmarks.workloads import WORKLOADS
from pymc_allocations.targets.clusters import Clusters
from tests.harness import FALSE_ALARM, INTERPRETED, QUIET, assert_mean
from tests.partitions import Y, broken, finite_mass, members, restaurant_mass

STATES = np.array(list(itertools.product(range(4), repeat=4)))
SIZES = members(STATES, 4)[1]
LABELLINGS = np.array([1, 4, 12, 24, 24])[(SIZES > 0).sum(1)]


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.parametrize(
    ("kind", "parameters", "expected"),
    [
        (pa.DirichletCategorical, (3, 0.6), finite_mass(SIZES, 3, 0.6)),
        (pa.ChineseRestaurant, (1.2,), restaurant_mass(SIZES, 1.2) - np.log(LABELLINGS)),
        (pa.ChineseRestaurant, (-0.2, 0.5), restaurant_mass(SIZES, -0.2, 0.5) - np.log(LABELLINGS)),
    ],
)
def test_density_and_draws(kind, parameters, expected):
    with pm.Model(coords={"row": list("abcd")}) as model:
        z = kind("z", *parameters, max_components=4, dims="row")
    logp = model.compile_logp(**INTERPRETED)
    np.testing.assert_allclose([logp({"z": x}) for x in STATES], expected, rtol=1e-6)
    assert np.exp(expected).sum() == pytest.approx(1)
    assert np.isfinite(logp(model.initial_point()))
    assert logp({"z": np.array([0, 0, 4, 0])}) == logp({"z": np.array([0, -1, 0, 0])}) == -np.inf
    draws = pm.draw(z, 10_000, random_seed=0, **INTERPRETED)
    counts, kept = np.bincount(draws @ 4 ** np.arange(4)[::-1], minlength=256), expected > -np.inf
    assert stats.chisquare(counts[kept], 10_000 * np.exp(expected[kept])).pvalue > FALSE_ALARM


def test_a_prior_draw_past_the_cap_is_an_error():
    with pytest.raises(ValueError, match="max_components is 3"):
        pm.draw(pa.ChineseRestaurant.dist(50, max_components=3, shape=40), **INTERPRETED)


@pytest.mark.parametrize(
    ("kind", "parameters", "cap", "message"),
    [
        (pa.DirichletCategorical, (5,), 4, "n_components must be an integer from 1"),
        (pa.DirichletCategorical, (2, [1, 2]), 4, "concentration must be a scalar"),
        (pa.DirichletCategorical, (2, 0), 4, "concentration must be positive"),
        (pa.ChineseRestaurant, (1, 1), 4, "discount must be"),
        (pa.ChineseRestaurant, (0,), 4, "concentration must exceed"),
        (pa.ChineseRestaurant, (1,), 2.5, "max_components must be a positive integer"),
    ],
)
def test_bad_parameters(kind, parameters, cap, message):
    with pytest.raises(ValueError, match=message):
        kind.dist(*parameters, max_components=cap, shape=3)


def _shifted(size):
    return pm.Normal.dist(np.arange(5.0), size=size)


def _conditional(z):
    return pa.AllocationSamplerStep(z, compile_kwargs=INTERPRETED)._plans[0].conditional


@pytest.mark.parametrize(
    ("mean", "interchangeable"),
    [
        (lambda mu, z: mu[z], True),
        (lambda mu, z: (pm.Normal("shift") + 2 * mu)[z], True),
        (lambda mu, z: pm.Normal("own", mu, shape=5)[z], True),
        (lambda mu, z: mu[z] + mu[0], False),
        (lambda mu, z: (mu - mu.mean())[z], False),
        (lambda mu, z: mu.cumsum()[z], False),
        (lambda mu, z: mu[z] + z, False),
        (lambda mu, z: mu[z // 2], False),
        (lambda mu, z: (mu + np.arange(5))[z], False),
        (lambda mu, z: (pm.Potential("p", -(mu**2).max()), mu[z])[1], False),
        (lambda mu, z: pm.CustomDist("own", dist=_shifted, shape=5)[z], False),
        (lambda mu, z: pm.Flat("flat", shape=5)[z], False),
        (lambda mu, z: pm.Normal("longer", shape=6)[z], False),
        (lambda mu, z: pm.Dirichlet("simplex", np.ones(5))[z], False),
        (
            lambda mu, z: pm.Laplace(
                "l", 0, 1, shape=5, transform=pm.distributions.transforms.ordered, initval=range(5)
            )[z],
            False,
        ),
    ],
)
def test_slots_are_permuted_only_if_the_graph_proves_them_interchangeable(mean, interchangeable):
    with pm.Model():
        z = pa.ChineseRestaurant("z", 1.0, max_components=5, shape=len(Y))
        pm.Normal("y", mean(pm.Normal("mu", shape=5), z), observed=Y)
        assert (_conditional(z).slots is not None) == interchangeable


@pytest.mark.parametrize(
    ("weights", "is_read"),
    [
        (lambda v: broken(pt.set_subtensor(v[-1], 1)), True),
        (lambda v: (x := v * pt.exp(pt.log1p(-v).cumsum()) / (1 - v)) / x.sum(), True),
        (lambda v: pt.concatenate([broken(v)[:-1], [1 - broken(v)[:-1].sum()]]), True),
        (lambda v: v / v.sum(), False),
        (lambda v: (x := broken(pt.minimum(v, 0.999))) / x.sum(), False),
        (lambda v: (x := broken(v) + 1e-6) / x.sum(), False),
    ],
)
def test_sticks_built_by_hand(weights, is_read):
    with pm.Model():
        z = pm.Categorical("z", weights(pm.Beta("v", 1, 2, shape=6)), shape=len(Y))
        pm.Normal("y", pm.Normal("mu", shape=6)[z], observed=Y)
        assert isinstance(_conditional(z), Clusters) == is_read


def _draws(model, count=300):
    [step], point = pa.auto_steps(model), model.initial_point(0)
    step.set_rng(0)
    points = [point := step.step(point)[0] for _ in range(count)]
    return {name: np.array([x[name] for x in points]) for name in point}


def test_precisions_beyond_a_fixed_count_follow_their_prior():
    with pm.Model() as model:
        z = pa.DirichletCategorical("z", 3, max_components=5, shape=7)
        tau = pm.Gamma("tau", 2, 0.2, shape=5)
        pm.Normal("y", pm.Normal("mu", 0, 5, shape=5)[z], tau=tau[z], observed=Y)
    assert_mean(np.exp(_draws(model)["tau_log__"])[None, :, 3:], [10, 10])


def test_a_count_that_follows_from_a_continuous_variable():
    with pm.Model() as model:
        count = pt.floor(pm.Uniform("u", 1, 4, default_transform=None))
        pa.DirichletCategorical("z", count, max_components=4, shape=2)
        with pytest.raises(ValueError, match="n_components must be an integer"):
            pa.DirichletCategorical.dist(model["u"], max_components=4, shape=2)
    draws = _draws(model, 2000)
    assert (draws["z"].max(1) < np.floor(draws["u"])).all()
    assert_mean(draws["u"][None], 2.5)


def test_a_default_count_past_the_cap_moves_inside_it():
    with pm.Model() as model:
        pa.DirichletCategorical("z", pm.DiscreteUniform("K", 1, 30), max_components=3, shape=2)
    assert_mean(_draws(model, 1000)["K"][None], 2)


def test_certain_clusters_with_an_outlier_and_a_constant_column_raise_no_alarm():
    y = np.column_stack([np.repeat([-30.0, 0, 30], [5, 5, 1]), np.full(11, 0.1)])
    with pm.Model() as model:
        z = pa.ChineseRestaurant("z", 1e-6, max_components=9, shape=11)
        pm.Normal("y", pm.Normal("mu", 0, 30, shape=(9, 2))[z], observed=y)
        [step] = pa.auto_steps()
    assert not step._plans[0].conditional.features[:, 1].any()
    assert not _warnings(step, model)


def _warnings(step, model):
    point, messages = model.initial_point(0), []
    step.set_rng(0)
    for draw in range(300):
        step.tune = draw < 50
        point, [stats] = step.step(point)
        messages += [stats["warning"].message] if stats["warning"] else []
    return messages


@pytest.mark.parametrize(
    ("labels", "binds"),
    [
        (lambda: pa.ChineseRestaurant("z", 2.0, max_components=3, shape=7), True),
        (
            lambda: pa.DirichletCategorical("z", 1 + pm.Poisson("K", 2), max_components=3, shape=7),
            True,
        ),
        (
            lambda: pa.DirichletCategorical(
                "z", pm.DiscreteUniform("K", 1, 3), max_components=3, shape=7
            ),
            False,
        ),
        (lambda: pm.Categorical("z", pm.StickBreakingWeights("w", 2, 2), shape=7), True),
    ],
)
def test_a_cap_that_binds_is_reported(labels, binds):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2, shape=3)[labels()], 0.3, observed=Y)
        [step] = pa.auto_steps()
    assert ["'z' used all its components" in x for x in _warnings(step, model)] == [True] * binds


@pytest.mark.parametrize("move", ["eject_absorb", "telescoping", "split_merge"])
def test_a_move_that_the_prior_cannot_support_is_refused_by_name(move):
    with pm.Model(), pytest.raises(ValueError, match=f"'z' cannot have the move '{move}'"):
        pa.AllocationSamplerStep(pm.Categorical("z", [0.2, 0.8], shape=4), moves=move)


@pytest.mark.parametrize("start", [1, 20])
@pytest.mark.parametrize("likelihood", ["conjugate", "half_normal"])
def test_the_default_finds_clusters_in_thirty_dimensions(likelihood, start):
    truth, y = blobs(4, 30, seed=0)
    model = clustering(y, "finite", likelihood)
    step = pa.AllocationSamplerStep([model["z"], model["K"]], disperse=False, model=model)
    z = warmed_up(model, step, np.arange(len(y)) % start, seed=0)["z"]
    assert len({*z}) == len({*zip(z, truth, strict=True)}) == 4


def test_one_seed_gives_one_result_after_another_chain_and_after_pickling():
    with pm.Model() as model:
        z = pm.Categorical("z", pm.StickBreakingWeights("w", pm.Gamma("alpha", 2, 2), 7), shape=7)
        pm.StudentT("y", 4, mu=pm.Logistic("mu", 0, 0.8, shape=8)[z], sigma=0.7, observed=Y)
        [step] = pa.auto_steps()

    def chain(step):
        point = model.initial_point(0)
        step.set_rng(5)
        for _ in range(30):
            point, _ = step.step(point)
        return point

    first = chain(step)
    np.testing.assert_equal(chain(step), first)
    np.testing.assert_equal(chain(pickle.loads(cloudpickle.dumps(step))), first)


@pytest.mark.parametrize(
    ("name", "sizes", "kind"),
    [
        ("dirichlet_process", {"n": 50}, pa.AllocationSamplerStep),
        ("selection", {"n": 20, "p": 10}, pa.HammingBallStep),
        ("potts", {"side": 5}, pa.GibbsStep),
        ("factorial_hmm", {"steps": 10, "chains": 3}, pa.HammingBallStep),
    ],
)
def test_auto_steps_chooses_from_the_structure(name, sizes, kind):
    assert [type(step) for step in pa.auto_steps(WORKLOADS[name](**sizes).model)] == [kind]


def test_auto_steps_keeps_wide_components_with_the_allocation_sampler():
    with pm.Model():
        z = pm.Categorical("z", [0.5, 0.5], shape=4)
        means, sigma = pm.Normal("mu", shape=(2, 30))[z], pm.HalfNormal("sigma")
        pm.Normal("y", means, sigma, observed=np.eye(4, 30))
        assert [type(step) for step in pa.auto_steps()] == [pa.AllocationSamplerStep]


def test_auto_steps_serves_unrelated_variables_and_leaves_the_rest():
    with pm.Model():
        pm.Normal("x")
        assert pa.auto_steps() == []
        pm.Poisson("count", 3)
        pm.Bernoulli("coin", 0.3)
        pa.Permutation("order", 4)
        pa.DirichletCategorical("z", pm.DiscreteUniform("K", 1, 3), max_components=3, shape=4)
        steps = pa.auto_steps()
        assert sorted(x.name for step in steps for x in step.vars) == ["K", "coin", "order", "z"]
        posterior = pm.sample(50, tune=50, chains=1, step=steps, random_seed=0, **QUIET)[
            "posterior"
        ]
    assert all(np.ptp(x.values) > 0 for x in posterior.values())
