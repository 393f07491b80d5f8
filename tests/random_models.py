"""Small random models with several discrete variables, and a check of every target on them."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

import pymc_allocations as pa
from pymc_allocations.kernels.compile import kernel
from pymc_allocations.targets.changes import log_ratio_of, put_back, take_out
from pymc_allocations.targets.interface import Target
from tests.expressions import BINARY, LEAVES, SHAPE, UNARY
from tests.harness import INTERPRETED, model_logp, random_point

_DATA = np.array([[0.3, -1.2, 2.0], [1.1, 0.0, -0.4]])
_WEIGHTS = np.array([0.2, 0.3, 0.5])

# Each adds a variable, and returns labels of `SHAPE` with values 0, 1 and 2 that follow from it.
SOURCES = [
    lambda name, a: pm.Categorical(name, _WEIGHTS, shape=SHAPE),
    lambda name, a: pm.Categorical(name, pt.special.softmax(a * _DATA[..., None], -1)),
    lambda name, a: pm.Categorical(name, _WEIGHTS, shape=3)[None] + np.zeros(SHAPE, int),
    lambda name, a: pm.Categorical(name, _WEIGHTS, shape=2)[np.array([[0, 1, 1], [1, 0, 1]])],
    lambda name, a: pm.Bernoulli(name, logit_p=a, shape=SHAPE) * 2,
    lambda name, a: pm.Bernoulli(name, 0.4, shape=(2, *SHAPE)).sum(0),
    lambda name, a: pm.DiscreteUniform(name, -1, 1, shape=SHAPE) + 1,
    lambda name, a: (np.arange(6).reshape(SHAPE) > pm.DiscreteUniform(name, 0, 5)).astype("int64"),
    lambda name, a: pm.Binomial(name, [1, 2, 2], 0.4, shape=SHAPE),
    lambda name, a: pm.Truncated(name, pm.Poisson.dist(1.2), upper=2, shape=SHAPE),
    lambda name, a: pm.Multinomial(name, 1, _WEIGHTS, shape=(*SHAPE, 3)).argmax(-1),
    lambda name, a: pa.ChineseRestaurant(name, pt.exp(a[0]), 0.2, max_components=3, shape=SHAPE),
    lambda name, a: pa.DirichletCategorical(
        name, pm.DiscreteUniform(f"{name}_count", 1, 3), 0.6, max_components=3, shape=SHAPE
    ),
]
# Each adds a density of a tensor of `SHAPE`.
DENSITIES = [
    lambda name, x: pm.Potential(name, x),
    lambda name, x: pm.Potential(name, -0.3 * x.sum()),
    lambda name, x: pm.Potential(name, pt.sin(x.sum(0))),
    lambda name, x: pm.Potential(name, pt.switch(x.sum() > 9.123, -np.inf, 0.0)),
    lambda name, x: pm.Potential(name, pt.switch(x < -1.234, -np.inf, x)),
    lambda name, x: pm.Normal(name, x, 1.5, observed=_DATA),
    lambda name, x: pm.Normal(name, x[0], x[1] + 1.234, observed=_DATA),
    lambda name, x: pm.Normal(name, x.sum(1)),
    lambda name, x: pm.Poisson(name, 0.1 + x**2, observed=np.abs(_DATA).round()),
    lambda name, x: pm.Bernoulli(name, logit_p=pt.tanh(x), observed=_DATA > 0),
    lambda name, x: pm.Categorical(name, logit_p=pt.tanh(x), observed=[2, 0]),
    lambda name, x: pm.MvNormal(name, x, np.eye(3) + 0.5, observed=_DATA),
    lambda name, x: pm.Uniform(name, x - 3.456, x + 3.456, observed=_DATA),
]


def random_model(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        options = list(options.values()) if isinstance(options, dict) else options
        return options[rng.integers(len(options))]

    def expression(depth):
        kind = rng.random() if depth else 0
        if kind < 0.3:
            return pick(LEAVES)(pick(labels), a)
        if kind < 0.7:
            return pick(UNARY)(expression(depth - 1))
        return pick(BINARY)(expression(depth - 1), expression(depth - 1))

    with pm.Model() as model:
        a = pm.Normal("a", shape=3)
        labels = [pick(SOURCES)(f"z{i}", a) for i in range(rng.integers(1, 4))]
        for i in range(rng.integers(1, 3)):
            pick(DENSITIES)(f"y{i}", expression(rng.integers(4)))
    return model


@kernel
def _weigh_labels(target: Target, site: int) -> None:
    take_out(target, site)
    put_back(target, site, target.z[site])


def _check_conditional(logp, point, sites, target, site):
    """Gibbs sweeps weigh all labels of a site at once, by other kernels."""
    count = np.concatenate([np.broadcast_to(x.count, x.size) for x in sites.codings])[site]
    labels, proposal, expected = target.z.copy(), dict(point), []
    for labels[site] in range(count):
        sites.decode(labels, proposal)
        expected.append(np.nan_to_num(logp(proposal), nan=-np.inf, neginf=-np.inf))
    _weigh_labels(target, site)
    found = special.softmax(target.weights)[:count]
    np.testing.assert_allclose(found, special.softmax(expected), atol=1e-5)


def check_random_model(seed, changes=25):
    """Compare random changes on each target with the model's own log density.

    Returns the kinds of term that were checked.
    """
    model, rng, kinds = random_model(seed), np.random.default_rng(seed), set()
    logp, point = model_logp(model), random_point(model, seed)
    if not np.isfinite(logp(point)):
        return kinds
    discrete = [rv for rv in model.free_RVs if "int" in rv.dtype]
    step = pa.GibbsStep(discrete, model=model, collapse=False, compile_kwargs=INTERPRETED)
    for conditional in (plan.conditional for plan in step._plans):
        target, sites, current = conditional.target(rng), conditional.sites, logp(point)
        conditional.enter(point, target)
        kinds |= {term.kind for term in conditional.terms}
        limits = np.concatenate([np.broadcast_to(x.count, x.size) for x in sites.codings])
        for _ in range(changes):
            count = min(rng.choice([1, 1, 2, 3, sites.count]), sites.count)
            chosen = target.sites[:count] = rng.choice(sites.count, count, replace=False)
            labels, proposal = target.z.copy(), dict(point)
            labels[chosen] = target.proposed[:count] = rng.integers(limits[chosen])
            sites.decode(labels, proposal)
            expected = logp(proposal) - current
            keep = np.isfinite(expected) and rng.random() < 0.5
            found = log_ratio_of(target, int(count), int(keep))
            if np.isfinite(expected):
                np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-5)
            else:
                assert found < -1e200, f"{found} for an impossible change of {sites.names}"
            if keep:
                point, current = proposal, current + expected
        _check_conditional(logp, point, sites, target, int(rng.integers(sites.count)))
    return kinds
