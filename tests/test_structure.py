"""Graph analysis on random expressions, against evaluating them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings

from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.structure.sites import Sites, read_codings
from pymc_allocations.structure.terms import split_densities
from tests.expressions import SHAPE, expressions, random_model
from tests.harness import INTERPRETED, model_logp, random_point


def read(model):
    point = random_point(model)
    graph = ModelGraph(model, point)
    return point, Sites(graph, read_codings(graph, [model["z"]], None))


@settings(max_examples=150)
@given(expressions)
def test_summands_add_up_and_change_only_with_their_sites(expression):
    model, rng = random_model(expression), np.random.default_rng(0)
    (point, sites), logp = read(model), model_logp(model)
    summands = split_densities(sites, Dependences(sites), sites.densities.items())
    evaluate = sites.graph.function([x.tensor for x in summands], INTERPRETED, [sites.labels])
    for site in range(sites.count):
        before = rng.integers(3, size=sites.count)
        after = before.copy()
        after[site] = (before[site] + rng.integers(1, 3)) % 3
        total = 0.0
        for summand, old, new in zip(
            summands, evaluate(point, before), evaluate(point, after), strict=True
        ):
            dependence = summand.dependence
            depends = np.broadcast_to(dependence.sets.toarray()[dependence.ids, site], old.shape)
            np.testing.assert_allclose(new[~depends], old[~depends], atol=1e-9)
            total += np.sum(new - old)
        ends = [logp(point | {"z": labels.reshape(SHAPE)}) for labels in (before, after)]
        assert total == pytest.approx(ends[1] - ends[0], abs=1e-5)


BAND = np.eye(12) + np.eye(12, k=1)


@pytest.mark.parametrize(
    ("density", "widest"),
    [
        (lambda z, a: a[z], 1),
        (lambda z, a: (a[z] - a[z.T.T]).sum() / 3, 1),
        (lambda z, a: z.ravel() @ np.arange(12.0), 1),
        (lambda z, a: 2.0 * pm.logp(pm.Normal.dist(0, pt.exp(a)[z]), 1) * np.arange(4), 1),
        (lambda z, a: pm.logp(pm.Normal.dist(0, a[z] + 9), 1), 1),
        (lambda z, a: pm.logp(pm.Censored.dist(pm.Normal.dist(0, pt.exp(a)[z]), 0, 1), 1), 1),
        (lambda z, a: pt.logsumexp(a[z][..., None] * np.arange(3), axis=-1), 1),
        (lambda z, a: pt.switch(pt.any(z > 1), -np.inf, 0), 1),
        (lambda z, a: a[0] * (pt.eq(z[1:], z[:-1]).sum() + pt.eq(z[:, 1:], z[:, :-1]).sum()), 2),
        (lambda z, a: pt.outer(a, a)[z.ravel()[:, None], z.ravel()], 2),
        (lambda z, a: pt.sin(BAND @ z.ravel()), 2),
        (lambda z, a: pt.sin((BAND * z.ravel()).sum(1)), 2),
        (lambda z, a: pt.sin(z @ np.ones(4)), 4),
        (lambda z, a: pt.sin(z - z.mean()), 12),
        (lambda z, a: pt.sort(z, axis=0), 12),
        (lambda z, a: a[0] * pt.ones(12)[: z[0, 0]] * z[1, 1], 2),
        (
            lambda z, a: pt.sin(
                pytensor.scan(lambda x, s: s + x, z[0], 0 * a[0], return_updates=False)
            ),
            4,
        ),
    ],
)
def test_locality_is_found(density, widest):
    with pm.Model() as model:
        z = pm.Categorical("z", np.ones(3) / 3, shape=(3, 4))
        pm.Potential("term", density(z, pm.Normal("a", shape=3)))
    _, sites = read(model)
    summands = split_densities(sites, Dependences(sites), sites.densities.items())
    assert max(x.dependence.widest for x in summands) == widest


def test_dense_dependence_is_stored_once():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=30_000)
        pm.Potential("term", pt.sin(z - z.mean()))
    _, sites = read(model)
    assert Dependences(sites)(sites.densities[model["term"]]).sets.nnz == 30_000
