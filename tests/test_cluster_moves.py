"""Each move that opens and closes clusters, alone, under every prior that it supports."""

import numpy as np
import pytest

import pymc_allocations as pa
from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import below
from pymc_allocations.moves import clusters as shared
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import spare_slot
from tests.harness import assert_invariant
from tests.partitions import PRIORS, clustering, conjugate, robust, unequal

ANY_PRIOR = ["gibbs", "split_merge", "sequential_split_merge", "pruned"]
RANDOM_COUNT = ["eject_absorb", "telescoping"]


def check(exact, moves, trials=4000, sweeps=12, **options):
    step = pa.AllocationSamplerStep(
        exact.model["z"], model=exact.model, moves=moves, sweeps=sweeps, disperse=False, **options
    )
    assert_invariant(step, exact, trials=trials, repeats=1)
    return step._plans[0].conditional


def supported(priors):
    pairs = [(prior, move) for prior in priors for move in ANY_PRIOR]
    return pairs + [(p, m) for p in priors for m in RANDOM_COUNT if p in ("static", "dynamic")]


@pytest.mark.parametrize(("prior", "move"), supported(PRIORS))
def test_move_alone_keeps_the_posterior(prior, move):
    # Gibbs alone does not need to treat a small Dirichlet as a prior on partitions.
    assert isinstance(check(clustering(prior), move), Clusters) or prior == "dirichlet"


@pytest.mark.parametrize("prior", PRIORS)
def test_default_schedule_keeps_the_posterior(prior):
    check(clustering(prior), None, sweeps=4)


@pytest.mark.parametrize("prior", ["pitman_yor", "static", "fixed", "sticks"])
def test_moves_on_labels_work_under_a_prior_on_partitions(prior):
    check(clustering(prior), ["m1", "m2", "m3", "labels", "sticky", "nonreversible"], sweeps=4)


@pytest.mark.parametrize(
    ("prior", "move"),
    [
        *supported(["static"]),
        ("sticks", "split_merge"),
        ("sticks", None),
        ("sticks", ["m3", "pruned"]),
    ],
)
def test_move_keeps_a_posterior_with_nothing_conjugate(prior, move):
    sweeps = 2 if move == "split_merge" else 8
    assert check(clustering(prior, robust), move, trials=1200, sweeps=sweeps).fitted


@pytest.mark.parametrize(("likelihood", "coupling"), [(unequal, 0.0), (conjugate, 0.6)])
@pytest.mark.parametrize("move", [None, "telescoping"])
def test_slots_that_may_differ_keep_their_labels(likelihood, coupling, move):
    assert check(clustering("dynamic", likelihood, coupling), move, sweeps=4).slots is None


@pytest.mark.parametrize("kind", [pa.GibbsStep, pa.AllocationSamplerStep, pa.HammingBallStep])
def test_without_collapsing_a_step_moves_only_the_labels(kind):
    exact = clustering("static")
    step = kind(exact.model["z"], model=exact.model, collapse=False, disperse=False, sweeps=2)
    assert [x.name for x in step.vars] == ["z"]
    assert_invariant(step, exact, trials=3000, repeats=1)


@kernel
def _split_off_one(space: shared.Workspace, target: Target, phase: int) -> float:
    """Opens and closes clusters of one as if the two proposals were equally likely."""
    shared.begin_attempt(space)
    site, other = below(target.rng, len(target.z)), target.z[below(target.rng, len(target.z))]
    is_alone = space.prior.sizes[target.z[site]] == 1
    target.sites[0] = site
    target.proposed[0] = other if is_alone else spare_slot(space.prior, target.rng)
    if target.proposed[0] < 0 or target.proposed[0] == target.z[site]:
        return shared.end_attempt(space, 0.0)
    return shared.end_attempt(space, shared.try_transfer(space, target, 1, 0.0))


class Wrong(shared.OnClusters):
    name = "wrong"

    def start_on(self, clusters):
        return Runner(_split_off_one, shared.Workspace.of(clusters))


def test_the_harness_rejects_a_split_without_its_proposal_probability():
    with pytest.raises(AssertionError, match="changed the law"):
        check(clustering("static"), Wrong())


def test_the_ejection_parameter_solves_its_equation():
    shapes = pa.moves.eject_absorb.ejection_shapes(10_000)
    expected = [100, 4.7016, 1, 0.4283, 0.2289, 0.1706]
    np.testing.assert_allclose(shapes[[3, 4, 9, 50, 1000, 10_000]], expected, rtol=1e-3)
