"""Every move alone, with no Gibbs sweep to hide behind, on every kind of target."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_allocations as pa
from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import below, fill, shuffle_front
from pymc_allocations.moves import MOVES, Move
from pymc_allocations.moves.clusters import OnClusters
from pymc_allocations.moves.labels import carried
from pymc_allocations.moves.move import Runner, Stateless
from pymc_allocations.moves.pairs import pick_pair
from pymc_allocations.targets.changes import gather, propose, settle
from pymc_allocations.targets.interface import Target
from tests.harness import INTERPRETED, QUIET, assert_invariant, assert_samples, enumerate_posterior
from tests.mixtures import CENTRES, Y, conjugate_mixture

ON_LABELS = [name for name, kind in MOVES.items() if not issubclass(kind, OnClusters)]


def _constrained():
    """Nothing conjugate, a forbidden label, and a constraint that only the general path reads."""
    with pm.Model() as model:
        p = np.array([[0.5, 0.0, 0.5], *[[0.2, 0.3, 0.5]] * 4])
        z = pm.Categorical("z", p)
        pm.StudentT("y", nu=4, mu=pt.as_tensor(CENTRES)[z], sigma=2, observed=Y)
        pm.Potential("spread", pt.switch(pt.sort(z)[1] < pt.sort(z)[4], 0.0, -np.inf))
    return enumerate_posterior(model, {z: range(3)})


@cache
def posterior(kind):
    if kind == "general":
        return _constrained()
    return conjugate_mixture("normal_inverse_gamma", coupling=0.7 if kind == "coupled" else 0)


def _step(exact, moves, **options):
    return pa.AllocationSamplerStep(
        exact.rvs, model=exact.model, moves=moves, disperse=False, **options
    )


@pytest.mark.parametrize("kind", ["collapsed", "coupled", "general"])
@pytest.mark.parametrize(
    "move", [*ON_LABELS, pa.moves.Sticky(beta=0.5), pa.moves.M3(anchor=True)], ids=str
)
def test_move_alone_keeps_the_posterior(move, kind):
    exact = posterior(kind)
    assert_invariant(_step(exact, move, sweeps=4), exact, trials=15_000)


@pytest.mark.parametrize("move", ["m1", "m2", "m3", "merge_and_split", "sticky", "nonreversible"])
def test_move_alone_explores_the_posterior(move):
    exact = posterior("collapsed")
    assert_samples(_step(exact, move), exact)


@pytest.mark.parametrize("kind", ["coupled", "general"])
def test_default_schedule(kind):
    exact = posterior(kind)
    assert_samples(_step(exact, None), exact)


@kernel
def _m2_without_its_correction(_: Stateless, target: Target, phase: int) -> float:
    source, destination = pick_pair(target)
    giving = gather(target, 0, source)
    count = min(1 + below(target.rng, giving), giving)
    shuffle_front(target.rng, target.sites[:giving], count)
    fill(target.proposed[:count], destination)
    return settle(target, count, propose(target, count))


@kernel
def _nothing(_: Stateless, target: Target, phase: int) -> float:
    return 1.0


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [(_m2_without_its_correction, "changed the law"), (_nothing, "did not move")],
)
def test_harness_rejects_a_bad_kernel(attempt, complaint):
    class Bad(Move):
        name = "bad"

        def start(self, conditional):
            return Runner(attempt)

    exact = posterior("collapsed")
    with pytest.raises(AssertionError, match=complaint):
        assert_invariant(_step(exact, Bad(), sweeps=4), exact)
    with pytest.raises(AssertionError):
        assert_samples(_step(exact, Bad()), exact)


def test_acceptance_is_reported_and_beta_is_tuned_in_warm_up_only():
    with pm.Model():
        z = pm.Categorical("z", [0.3, 0.3, 0.4], shape=200)
        pm.Normal("y", pm.Normal("mu", 0, 0.3, shape=3)[z], observed=np.linspace(-1, 1, 200))
        step = pa.AllocationSamplerStep(z, moves=ON_LABELS)
        stats = pm.sample(100, tune=100, step=step, chains=1, random_seed=0, **QUIET)[
            "sample_stats"
        ]
    rates = {move: float(stats[f"z_{move}_accept"].mean()) for move in ON_LABELS}
    assert all(0 <= rate <= 1 for rate in rates.values())
    assert rates["gibbs"] == 1 and rates["m3"] > 0 and rates["nonreversible"] > 0
    assert float(stats["z_sticky_accept"].mean()) == pytest.approx(0.234, abs=0.1)
    assert np.ptp(stats["z_sticky_beta"].values) == 0


@pytest.mark.parametrize("scale", ["known", "random"])
def test_default_schedule_leaves_the_merged_and_split_mode(scale):
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(4), [60, 40, 30, 80])
    y = 1.5 * rng.normal(size=(4, 30))[truth] + rng.normal(size=(len(truth), 30))
    start = np.where(truth == 1, 0, truth)
    start[-40:] = 1
    with pm.Model():
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(4)), shape=len(y), initval=start)
        sigma = 1 if scale == "known" else pm.HalfNormal("sigma", 2, shape=4)[z, None]
        pm.Normal("y", pm.Normal("mu", 0, 20, shape=(4, 30))[z], sigma, observed=y)

        def found(moves):
            step = pa.AllocationSamplerStep(z, moves=moves)
            last = pm.sample(1, tune=200, step=step, chains=4, random_seed=0, **QUIET)["posterior"][
                "z"
            ]
            return [
                np.array_equal(x[:, None] == x, truth[:, None] == truth) for x in last.values[:, 0]
            ]

        assert all(found(None))
        assert not any(found("gibbs"))


@pytest.mark.parametrize("move", ["m2", "nonreversible"])
def test_overrelaxation_beside_a_move_that_may_not_propose(move):
    with pm.Model() as model:
        z = pm.Categorical("z", [0.7, 0.3], shape=2)
    exact = enumerate_posterior(model, {z: range(2)})
    step = _step(exact, [move, pa.moves.Gibbs(overrelax=True, weight=2)], sweeps=4)
    assert_invariant(step, exact, trials=40_000, repeats=1)


def test_labels_move_carries_transformed_parameters():
    y = np.random.default_rng(0).normal(np.repeat([-3, 3], [20, 10]), np.repeat([0.3, 1], [20, 10]))
    with pm.Model():
        z = pm.Categorical("z", pm.Dirichlet("w", [1, 2]), shape=30)
        mu, scale = pm.Normal("mu", [-0.5, 0.5], 3), pm.HalfNormal("scale", 2, shape=2)
        pm.StudentT("y", 5, mu=mu[z], sigma=scale[z], observed=y)
        step = pa.AllocationSamplerStep(z, compile_kwargs=INTERPRETED)
    assert {rv.name for rv in carried(step._plans[0].conditional)} == {"w", "mu", "scale"}
    assert "labels" in step.explain()
