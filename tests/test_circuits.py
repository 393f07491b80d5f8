"""A traced density is the model's own summed over all labellings, and its gradient is its slope."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

import pymc_allocations as pa
from pymc_allocations.circuits.assembly import assemble
from pymc_allocations.circuits.circuit import Circuit
from pymc_allocations.circuits.functions import FUNCTIONS
from pymc_allocations.kernels.tape import backward, forward
from pymc_allocations.steps.marginal import linked_variables
from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.structure.sites import Sites, read_codings
from pymc_allocations.targets.marginal import Marginal
from tests.harness import enumerate_posterior, random_point
from tests.user_models import MODELS, support

Y = np.array([0.3, 0.8, 0.55])
COUNTS = np.array([0, 3, 3])
X = np.random.default_rng(0).normal(size=(3, 2))


def marginal_of(model, rvs):
    graph = ModelGraph(model, model.initial_point(0))
    sites = Sites(graph, read_codings(graph, rvs, None))
    return Marginal(sites, linked_variables(sites))


def assert_gradient(marginal, position):
    marginal.log_density(position, with_gradient=True)
    gradient = marginal.state.tape.gradient.copy()
    steps = 1e-6 * np.eye(len(position))
    slopes = [
        marginal.log_density(position + x) - marginal.log_density(position - x) for x in steps
    ]
    np.testing.assert_allclose(gradient, np.array(slopes) / 2e-6, rtol=1e-5, atol=1e-5)


def assert_sums(model, supports):
    marginal, point = marginal_of(model, list(supports)), random_point(model)
    exact = enumerate_posterior(model, supports, point)
    found = marginal.log_density(marginal.position(point))
    assert np.isfinite(found)
    np.testing.assert_allclose(found, special.logsumexp(exact.log_density), rtol=1e-7)
    assert_gradient(marginal, marginal.position(point))


@pytest.mark.parametrize(
    ("name", "n"),
    [
        ("gmm_indexed", 3),
        ("mvn_lkj_stack", 3),
        ("stick_breaking_groups", 3),
        ("dawid_skene", 4),
        ("occupancy", 5),
        ("missing_covariate", 3),
        ("dims_mixture", 3),
        ("hmm_shift", 5),
    ],
)
def test_user_models_are_summed(name, n):
    model, rvs = MODELS[name](n)
    assert_sums(model, {rv: support(model, rv) for rv in rvs})


def _multivariate(z, a, b):
    covariance = pa.InverseWishart("covariance", nu=4, scale=np.eye(2), shape=(2, 2, 2))
    pm.MvStudentT("y", nu=2 + b[0], mu=a[z, None] * np.ones(2), scale=covariance[z], observed=X)


def _precision(z, a, b):
    root = pt.set_subtensor(pt.diag(b)[1, 0], a[0])
    pm.MvNormal("y", a[z, None] * np.ones(2), tau=root @ root.T, observed=X)


def _hierarchy(z, a, b):
    walk = pm.GaussianRandomWalk("walk", sigma=b[0], init_dist=pm.Normal.dist(), shape=3)
    ordered = pm.Normal(
        "ordered", [-1, 1], transform=pm.distributions.transforms.ordered, initval=[-1, 1]
    )
    shift = pm.ZeroSumNormal("shift", shape=3) + pm.Uniform("bounded", -b[1], 2)
    pm.Laplace("y", walk.cumsum() + ordered[z] + shift + X @ a, b[z], observed=Y)


LIKELIHOODS = {
    "truncated": lambda z, a, b: pm.TruncatedNormal("y", a[z], b[z], lower=0, upper=2, observed=Y),
    "censored": lambda z, a, b: pm.Censored("y", pm.Normal.dist(a[z], b[z]), None, 0.8, observed=Y),
    "beta": lambda z, a, b: pm.Beta("y", mu=pm.math.invprobit(a[z]), nu=b[z], observed=Y),
    "weibull": lambda z, a, b: pm.Weibull("y", b[z], pt.exp(a[z]), observed=Y),
    "inflated": lambda z, a, b: pm.ZeroInflatedPoisson(
        "y", pt.sigmoid(a[z]), b[z], observed=COUNTS
    ),
    "counts": lambda z, a, b: pm.BetaBinomial("y", pt.exp(a[z]), b[z], 4, observed=COUNTS),
    "dispersed": lambda z, a, b: pm.NegativeBinomial("y", pt.exp(a[z]), b[z], observed=COUNTS),
    "dispersed alike": lambda z, a, b: pm.NegativeBinomial(
        "y", pt.exp(a[z]), b[0], observed=COUNTS
    ),
    "infinite slope": lambda z, a, b: pm.Normal(
        "y", pt.sqrt(pt.switch(a[z] > 1e6, a[z], 0)), b[z], observed=Y
    ),
    "ordinal": lambda z, a, b: pm.OrderedLogistic("y", a[z], b.cumsum(), observed=[0, 2, 1]),
    "softmax": lambda z, a, b: pm.Categorical("y", logit_p=X * a[z, None] + b, observed=[0, 1, 1]),
    "nested": lambda z, a, b: pm.NormalMixture("y", [0.3, 0.7], a[z, None] + X, b, observed=Y),
    "multivariate": _multivariate,
    "precision": _precision,
    "hierarchy": _hierarchy,
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods_are_summed(name):
    with pm.Model() as model:
        a, b = pm.Cauchy("a", 0, 1, shape=2), pm.Gamma("b", 2, 2, shape=2)
        z = pm.Bernoulli("z", pm.Beta("p", 2, 3), shape=3)
        LIKELIHOODS[name](z, a, b)
    assert_sums(model, {z: range(2)})


def test_trees_and_lone_sites_with_forbidden_transitions_are_summed():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.2, 0.3, 0.5], shape=5)
        moves = pm.Dirichlet("moves", np.ones((3, 3))) * np.triu(np.ones((3, 3)))
        pm.Potential("tree", pt.log(moves[z[[3, 3, 0]], z[[0, 1, 4]]]))
        pm.Normal("y", pm.Normal("mu", shape=3)[z], 0.01, observed=[3, -2, 0, 2, -3])
    assert_sums(model, {z: range(3)})


@pytest.mark.parametrize("chain", [False, True])
def test_many_rows_with_repeats_and_ragged_groups(chain):
    """Long tensors are cut into runs and chunks, which tiny models never reach."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(700, size=2100), rng.normal(size=(2100, 3))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=701)
        beta = pm.Normal("beta", shape=(3, 3))
        pm.Normal("y", (x * beta[z[group]]).sum(1), observed=rng.normal(size=2100).round(1))
        pm.Poisson("count", pt.exp(beta[z, 0]), observed=rng.poisson(2, 701))
        if chain:
            pm.Potential("chain", beta[z[:-1], z[1:]])
    marginal = marginal_of(model, [z])
    position = marginal.position(random_point(model))
    assert np.isfinite(marginal.log_density(position)) and marginal.agrees_with_model(position)
    assert_gradient(marginal, position)


def test_logits_far_in_the_tails_keep_their_digits():
    with pm.Model() as model:
        logit = pm.Flat("logit")
        z = pm.Bernoulli("z", np.full(2, 0.5))
        pm.Bernoulli("y", logit_p=logit + z, observed=[0, 1])
        pm.Potential("sum", pt.logsumexp(logit * np.array([1.0, -1.0])))
    marginal = marginal_of(model, [z])
    for logit, side in ((900.0, -1), (-900.0, 1)):
        expected = np.log((1 + np.exp(side)) / 2)
        np.testing.assert_allclose(marginal.log_density(np.array([logit])), expected, rtol=1e-9)


@pytest.mark.parametrize(
    "function",
    [pt.exp, pt.log, pt.log1p, pt.expm1, pt.sqrt, pt.tanh, pt.erf, pt.erfc, pt.erfcx, pt.sin,
     pt.cos, pt.arctan, pt.gammaln, pt.sigmoid, pt.softplus, pt.log1mexp, pt.log10, pt.abs],
    ids=lambda function: str(function(pt.dscalar()).owner.op),
)  # fmt: skip
def test_functions_and_their_slopes(function):
    middle = np.array([-20.3, -2.5, -0.4, 0.02, 0.3, 0.9, 1.7, 12.0, 30.0])
    x = np.concatenate([middle, [0, 1e-310, 1e-18, 650, 1e300, np.inf, -np.inf, np.nan]])
    op, circuit = function(pt.dscalar()).owner.op.scalar_op, Circuit(len(x))
    tape = assemble(circuit, FUNCTIONS[type(op)](circuit, circuit.inputs))
    tape.inputs[:], tape.seeds[:] = x, 1
    forward(tape)
    backward(tape)
    with np.errstate(all="ignore"):
        exact = np.vectorize(op.impl, otypes=[float])
        expected, steps = exact(x), 1e-6 * np.abs(middle)
        slopes = (exact(middle + steps) - exact(middle - steps)) / (2 * steps)
    kept = np.isfinite(expected) & np.isfinite(x) | (function in (pt.exp, pt.log, pt.log1p))
    np.testing.assert_allclose(tape.outputs[kept], expected[kept], rtol=1e-12, atol=1e-300)
    kept = np.flatnonzero(np.isfinite(slopes))
    np.testing.assert_allclose(tape.gradient[kept], slopes[kept], rtol=1e-5, atol=1e-9)
