"""`MarginalStep` and its moves against exact draws and quadrature, and as a step of `pm.sample`."""

import itertools
import math

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.step_methods.compound import Competence
from scipy import special, stats

import pymc_allocations as pa
from pymc_allocations.moves.independence import jump
from pymc_allocations.moves.no_u_turn import Tree, follow_trajectory
from pymc_allocations.moves.reordering import Exchanges
from pymc_allocations.moves.walker import COORDINATES, Walker, settle
from pymc_allocations.steps.fitting import Frame, fit_frame
from pymc_allocations.targets.summed import Randomness, draw_labels
from tests.harness import FALSE_ALARM, INTERPRETED, QUIET, assert_mean, enumerate_posterior
from tests.test_circuits import marginal_of
from tests.user_models import MODELS

Y = np.array([-1.2, -0.9, 1.4])
SHAPES, MEANS = np.array([1.0, 2.0, 3.0]), np.array([-0.5, 0.0, 1.0])


def sample(model, step=None, draws=1000, **options):
    step = step or pa.MarginalStep(model["z"], model=model)
    defaults = {"tune": 100, "chains": 2, "random_seed": 1, "compile_kwargs": INTERPRETED}
    return pm.sample(draws, step=step, model=model, **QUIET | defaults | options)


def student(y, components=2, centre=0.0, scale=1.0, ordered=False):
    order = {"transform": pm.distributions.transforms.ordered, "initval": np.arange(components)}
    with pm.Model() as model:
        data = pm.Data("data", y)
        w = pm.Dirichlet("w", np.ones(components))
        mu = pm.Normal("mu", centre, 30 * scale, shape=components, **order if ordered else {})
        sigma = pm.HalfNormal("sigma", 2 * scale, shape=components)
        z = pm.Categorical("z", w, shape=data.shape)
        pm.StudentT("y", nu=20, mu=mu[z], sigma=sigma[z], observed=data)
    return model


def clusters(centres, n=120):
    return np.random.default_rng(0).normal(np.resize(centres, n))


@pytest.fixture(scope="module")
def unequal():
    """A mixture whose priors differ by label, with exact draws of it by rejection."""
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", SHAPES), pm.Normal("mu", MEANS)
        sigma = pm.LogNormal("sigma", 0, 0.2)
        z = pm.Categorical("z", w, shape=3)
        pm.Normal("y", mu[z], sigma, observed=Y)
    rng, count = np.random.default_rng(0), 400_000
    w, mu = rng.dirichlet(SHAPES, count), rng.normal(MEANS, size=(count, 3))
    log_sigma = rng.normal(0, 0.2, (count, 1))
    joint = w[:, None] * stats.norm.pdf(Y[:, None], mu[:, None], np.exp(log_sigma)[..., None])
    likelihood = joint.sum(-1).prod(-1)
    kept = rng.random(count) * likelihood.max() < likelihood
    logs = np.log(w) - np.log(w).mean(1, keepdims=True)
    positions = np.hstack([logs[:, :2], mu, log_sigma])[kept]
    return model, positions, (joint / joint.sum(-1, keepdims=True))[kept]


def assert_keeps_the_law(unequal, move, trials=6000):
    model, positions, _ = unequal
    marginal = marginal_of(model, [model["z"]])
    exchanges, rng = Exchanges(marginal), np.random.default_rng(1)
    # A poor fit, so that only a right acceptance rule gives the right law.
    root = np.eye(6) + 0.08
    frame = Frame(positions.mean(0) + 0.15, 0.85 * positions.std(0), root, np.linalg.inv(root))
    order = np.arange(exchanges.size)
    walker, ends = Walker.of(marginal.state, rng, frame[:3], exchanges.left_out, order), []
    for start in positions[:trials]:
        walker.order[:], walker.known[:] = np.arange(exchanges.size), 0
        walker.current[COORDINATES] = frame.coordinates(start)
        settle(walker, 0)
        for _ in range(4):
            move(walker, exchanges)
        settle(walker, 0)
        ends.append(marginal.state.tape.inputs.copy())
    assert (~np.isclose(ends, positions[:trials])).any(1).mean() > 0.3, "did not move"

    def with_density(draws):
        return np.column_stack([draws, [marginal.log_density(x) for x in draws]])

    fresh = with_density(positions[trials:])
    assert len(fresh) > 2 * trials
    levels = stats.ks_2samp(with_density(np.array(ends)), fresh).pvalue
    assert levels.min() > FALSE_ALARM / len(levels), "changed the law"


def test_jumps_alone_keep_the_law(unequal):
    assert_keeps_the_law(unequal, lambda walker, _: jump(walker, 2))


@pytest.mark.parametrize(("step_size", "depth"), [(0.3, 10), (1.2, 10), (0.2, 2)])
def test_trajectories_alone_keep_the_law(unequal, step_size, depth):
    tree = Tree.of(6)
    assert_keeps_the_law(
        unequal, lambda walker, _: follow_trajectory(walker, tree, step_size, depth)
    )


def test_exchanges_alone_keep_the_law(unequal):
    assert_keeps_the_law(unequal, lambda walker, exchanges: exchanges.attempt(walker))


def test_a_jump_without_its_proposal_density_is_caught(unequal):
    def wrong(walker, _):
        before, state = settle(walker, 0), walker.current.copy()
        walker.current[COORDINATES], walker.known[:] = walker.rng.standard_normal(6), 0
        if -walker.rng.exponential() > settle(walker, 0) - before:
            walker.current[:], walker.known[:] = state, 0

    with pytest.raises(AssertionError, match="changed the law"):
        assert_keeps_the_law(unequal, wrong, trials=2000)


def test_gradients_follow_an_exchange(unequal):
    model, positions, _ = unequal
    marginal = marginal_of(model, [model["z"]])
    exchanges, rng, tree = Exchanges(marginal), np.random.default_rng(0), Tree.of(6)
    frame = Frame.diagonal(positions[0], np.ones(6))
    order = np.arange(exchanges.size)
    walker = Walker.of(marginal.state, rng, frame[:3], exchanges.left_out, order)
    settle(walker, 0)
    for _ in range(30):
        exchanges.attempt(walker)
        assert follow_trajectory(walker, tree, 0.01, 5) > 0.995  # Energy is conserved.


@pytest.mark.parametrize(("name", "n"), [("dawid_skene", 4), ("hmm_shift", 5)])
def test_labels_are_drawn_from_their_conditional(name, n):
    model, [z] = MODELS[name](n)
    exact, marginal = (
        enumerate_posterior(model, {z: model.wild_support["z"]}),
        marginal_of(model, [z]),
    )
    marginal.log_density(marginal.position(exact.point))
    randomness, counts = Randomness(np.random.default_rng(0)), np.zeros(len(exact.states))
    for _ in range(20_000):
        draw_labels(marginal.state, randomness)
        counts[exact.index({"z": marginal.state.labels})] += 1
    expected = 20_000 * exact.probabilities
    assert not counts[expected == 0].any()
    bins = np.unique(
        np.where(expected > 10, np.arange(len(counts)), expected.argmax()), return_inverse=True
    )[1]
    assert (
        stats.chisquare(np.bincount(bins, counts), np.bincount(bins, expected)).pvalue > FALSE_ALARM
    )


@pytest.mark.parametrize("tune", [0, 100])
def test_posterior_of_all_labellings_through_pm_sample(unequal, tune):
    model, positions, memberships = unequal
    posterior = sample(model, draws=1500, tune=tune)["posterior"]
    mu, first = posterior["mu"].values, posterior["z"].values[..., :1] == np.arange(3)
    found = [mu, mu**2, np.log(posterior["sigma"].values)[..., None], first, first * mu]
    mu, first = positions[:, 2:5], memberships[:, 0]
    exact = np.hstack([mu, mu**2, positions[:, 5:], first, first * mu])
    assert_mean(np.concatenate(found, -1), exact.mean(0))


def test_geweke_on_a_hidden_markov_chain():
    """Drawing data given the state, and stepping given the data, must sample the prior."""
    rng, steps = np.random.default_rng(0), {}
    for y in itertools.product((0, 1), repeat=3):
        with pm.Model():
            stay, logit = pm.Beta("stay", 3, 2), pm.Normal("logit", [-1.0, 0.5])
            z = pm.Bernoulli("z", 0.5, shape=3)
            pm.Potential("chain", pt.log(pt.switch(pt.eq(z[1:], z[:-1]), stay, 1 - stay)))
            pm.Bernoulli("y", logit_p=logit[z], observed=y)
            steps[y] = pa.MarginalStep(z, rng=rng.spawn(1)[0])
        steps[y].stop_tuning()
        point, _ = steps[y].step(steps[y]._default_point)
    draws = []
    for _ in range(8000):
        y = tuple(rng.random(3) < special.expit(point["logit"][point["z"]]))
        point, _ = steps[y].step(point)
        stay, z = special.expit(point["stay_logodds__"]), point["z"]
        draws.append([stay, stay * (z[0] == z[1]), z[2], *point["logit"], *point["logit"] ** 2])
    assert_mean([draws], [0.6, 0.4, 0.5, -1, 0.5, 2, 1.25])


def test_a_funnel_matches_quadrature(caplog):
    y = np.array([-0.3, 0.2, 2.9, 3.1, 0.1])
    with pm.Model() as model:
        tau = pm.LogNormal("tau", -1, 0.7)
        z = pm.Bernoulli("z", 0.5, shape=5)
        pm.Normal("y", 3 * z + pm.Normal("u", 0, tau, shape=5), 1, observed=y)
    grid = np.linspace(-6, 3, 400)
    spread = np.hypot(1, np.exp(grid))[:, None]
    weights = (stats.norm.pdf(y, 0, spread) + stats.norm.pdf(y, 3, spread)).prod(1)
    weights *= stats.norm.pdf(grid, -1, 0.7)
    idata = sample(model, draws=1500)
    found = np.log(idata["posterior"]["tau"].values)
    truth = [np.average(grid**power, weights=weights) for power in (1, 2)]
    assert_mean(np.stack([found, found**2], -1), truth)
    assert ("diverged" in caplog.text) == bool(idata["sample_stats"]["diverging"].any())


def test_hundreds_of_parameters():
    y = clusters([0, 3], 350)
    with pm.Model() as model:
        z, u = pm.Bernoulli("z", 0.5, shape=350), pm.Normal("u", shape=350)
        pm.Normal("y", 3 * z + u, 1, observed=y)
    share = special.expit(stats.norm.logpdf(y, 3, 2**0.5) - stats.norm.logpdf(y, 0, 2**0.5))
    found = sample(model, draws=400)["posterior"]["u"].values
    assert_mean(found[..., :20], (y - 3 * share)[:20] / 2)


@pytest.mark.parametrize(
    ("centre", "scale", "ordered"), [(0, 1, False), (0, 1, True), (1e9, 1, False), (0, 1e-9, False)]
)
def test_every_chain_finds_every_cluster(centre, scale, ordered):
    centres = np.array([10, 20, 26, 40, 60])
    model = student(centre + scale * clusters(centres, 250), 5, centre, scale, ordered)
    mu = sample(model, draws=30, tune=0, chains=4)["posterior"]["mu"].values
    # A mean of 50 rows has an error of 0.14, and a missed cluster shifts one by 3 or more.
    assert np.abs(np.sort((mu.mean(1) - centre) / scale) - centres).max() < 1


@pytest.mark.parametrize("by_potential", [False, True])
def test_clustered_latent_values_do_not_start_in_the_funnel(by_potential):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5, shape=2), pm.HalfNormal("tau")
        z = pm.Bernoulli("z", 0.5, shape=60)
        if by_potential:
            u = pm.Flat("u", shape=60)
            pm.Potential("prior", pm.logp(pm.Normal.dist(mu[z], tau), u))
        else:
            u = pm.Normal("u", mu[z], tau)
        pm.Normal("y", u, 0.3, observed=clusters([-3, 3], 60))
    posterior = sample(model, draws=30, tune=0, chains=3)["posterior"]
    assert np.abs(np.sort(posterior["mu"].values.mean(1)) - [-3, 3]).max() < 0.7
    assert posterior["tau"].min() > 0.3


def test_a_bad_mode_is_left():
    model = student(clusters([-10, 0, 10]), 3)
    start = {"mu": [-10.5, -9.5, 5.0], "sigma": [1.0, 1.0, 5.0], "w": [1 / 6, 1 / 6, 2 / 3]}
    step = pa.MarginalStep(model["z"], model=model, disperse=False)
    mu = sample(model, step, draws=30, initvals=start)["posterior"]["mu"].values
    assert np.abs(np.sort(mu.mean(1)) - [-10, 0, 10]).max() < 1


def test_nothing_adapts_after_tuning_and_alike_labels_stay_put():
    model = student(clusters([-4, 4]))
    idata = sample(model, draws=400)
    found = idata["sample_stats"]
    assert not np.ptp(found["z_step_size"].values, axis=1).any()
    assert (found["z_independence_accept"].mean("draw") > 0.5).all()
    assert not np.ptp(np.sign(idata["posterior"]["mu"].values), axis=1).any()


def test_the_fit_of_a_normal_is_exact():
    rng = np.random.default_rng(0)
    root, centre = rng.normal(size=(4, 4)) + 2 * np.eye(4), rng.normal(size=4)
    positions = 0.5 * rng.normal(size=(30, 4)) @ root.T
    gradients = (centre - positions) @ np.linalg.inv(root @ root.T)
    frame = fit_frame(positions, gradients, Frame.diagonal(np.zeros(4), np.ones(4)))
    fitted = frame.scales[:, None] * frame.root
    np.testing.assert_allclose(frame.centre, centre, atol=1e-2)
    np.testing.assert_allclose(fitted @ fitted.T, root @ root.T, atol=1e-2)


def test_one_seed_gives_one_result_and_new_data_are_read():
    model = student(clusters([-4, 4], 30))
    step = pa.MarginalStep(model["z"], model=model)
    first = sample(model, step, draws=20)["posterior"]["mu"].values
    assert not np.array_equal(*first)
    for options in ({}, {"cores": 2, "mp_ctx": "fork"}):
        np.testing.assert_array_equal(first, sample(model, step, 20, **options)["posterior"]["mu"])
    with model:
        pm.set_data({"data": clusters([20, 30], 40)})
    posterior = sample(model, step, draws=20)["posterior"]
    assert posterior["z"].shape[-1] == 40 and posterior["mu"].min() > 15


def test_a_pickled_step_makes_the_same_draw():
    model = student(clusters([-4, 4], 30))
    step, point = pa.MarginalStep(model["z"], model=model, rng=0), model.initial_point()
    copy = cloudpickle.loads(cloudpickle.dumps(step))
    np.testing.assert_array_equal(copy.step(point)[0]["mu"], step.step(point)[0]["mu"])
    cloudpickle.loads(cloudpickle.dumps(step)).step(point)  # Also one that has been used.


def test_a_default_call_in_single_precision():
    with pytensor.config.change_flags(floatX="float32"), student(clusters([-4, 4])):
        idata = pm.sample(
            200, step=pa.auto_steps(), chains=2, cores=1, random_seed=0, compile_kwargs=INTERPRETED
        )
    mu = idata["posterior"]["mu"].values
    assert mu.dtype == "float32" and not idata["sample_stats"]["diverging"].any()
    assert np.abs(np.sort(mu.mean(1)) - [-4, 4]).max() < 1


def test_divergences_are_reported(caplog):
    with pm.Model() as model:
        mu, z = pm.Normal("mu", [-1.0, 1.0]), pm.Bernoulli("z", 0.5, shape=3)
        pm.Potential("wall", pt.switch(mu[0] < -0.9, 0, -np.inf))
        pm.Normal("y", mu[z], observed=Y)
    idata = sample(model, draws=50)
    assert idata["sample_stats"]["diverging"].any() and "of 'mu' diverged" in caplog.text
    assert idata["posterior"]["mu"][..., 0].max() < -0.9


def test_a_stuck_chain_is_reported(caplog):
    with pm.Model() as model:
        mu, z = pm.Normal("mu", [-1.0, 1.0]), pm.Bernoulli("z", 0.5, shape=3)
        pm.Potential("point", pt.switch(pt.eq(mu[0], -1), 0, -np.inf))
        pm.Normal("y", mu[z], observed=Y)
    sample(model, draws=60, chains=1)
    assert "'mu' did not move" in caplog.text


def test_auto_steps_sums_out_only_what_it_should():
    def kinds(model, **options):
        return [type(step).__name__ for step in pa.auto_steps(model, **options)]

    with student(Y) as model:
        pm.Normal("apart")
        [step] = pa.auto_steps()
        assert isinstance(step, pa.MarginalStep) and "other steps: 'apart'" in step.explain()
        assert "z_diverging" in step.stats_dtypes_shapes
    assert kinds(MODELS["hmm_shift"]()[0]) == ["MarginalStep"]
    assert kinds(MODELS["hmm_shift"]()[0], collapse=False) == ["GibbsStep"]
    for mean in (lambda mu: mu, pt.floor):  # Conjugate, and with no gradient.
        with pm.Model() as model:
            z = pm.Bernoulli("z", 0.5, shape=3)
            pm.Normal("y", mean(pm.Normal("mu", shape=2))[z], observed=Y)
        assert kinds(model) == ["AllocationSamplerStep"]
    with pm.Model() as model:  # Conjugate, with five distinct rows.
        z = pm.Bernoulli("z", 0.5, shape=5000)
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=2)[z], observed=np.arange(5000) % 5)
    assert kinds(model) == ["MarginalStep"]


def test_a_variable_with_a_step_of_its_own_is_left_to_it(monkeypatch):
    class Special(pm.Slice):
        @staticmethod
        def competence(var, has_grad):
            return Competence.IDEAL if var.name == "sigma" else Competence.INCOMPATIBLE

    monkeypatch.setitem(vars(pm), "STEP_METHODS", [pm.NUTS, Special])
    with student(Y) as model, pytest.raises(ValueError, match="'sigma', which another step"):
        pa.MarginalStep(model["z"])


@pytest.mark.parametrize(
    ("mean", "cause"),
    [
        (lambda z, mu: mu * z.sum(), "neither independent nor in chains"),
        (lambda z, mu: mu * (z + pt.roll(z, 1)), "neither independent nor in chains"),
        (lambda z, mu: mu * z + pm.Poisson("n", 1), "the discrete 'n'"),
        (lambda z, mu: pt.floor(mu) * z, "it uses floor"),
        (lambda z, mu: z, "no continuous variable"),
    ],
)
def test_refusals_name_their_cause(mean, cause):
    with pm.Model():
        z = pm.Bernoulli("z", 0.5, shape=3)
        pm.Normal("y", mean(z, pm.Normal("mu")), observed=Y)
        with pytest.raises(ValueError, match=f"'z' cannot be summed out.*{cause}"):
            pa.MarginalStep(z)
        with pytest.raises(ValueError, match="target_accept"):
            pa.MarginalStep(z, target_accept=math.nan)
