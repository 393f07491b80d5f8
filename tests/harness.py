"""Compare any step with the enumerated posterior of a tiny model.

Every tolerance is a quantile of the Monte Carlo error, at the level `FALSE_ALARM`.
"""

import itertools
from dataclasses import dataclass

import arviz as az
import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode
from scipy import special, stats

from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.changes import log_ratio_of

FALSE_ALARM = 1e-5
QUIET = {"progressbar": False, "compute_convergence_checks": False, "cores": 1}
# Tiny graphs are quicker interpreted than compiled.
INTERPRETED = {"mode": Mode(linker="py", optimizer="fast_compile")}


@dataclass
class Exact:
    """A law on the states of `rvs`, with the model's other variables at `point`."""

    model: pm.Model
    rvs: list
    point: Point
    states: list[dict]
    log_density: np.ndarray

    @property
    def probabilities(self):
        return special.softmax(self.log_density)

    def __post_init__(self):
        self._index = {self._key(state): i for i, state in enumerate(self.states)}

    def _key(self, point):
        return tuple(np.asarray(point[rv.name], np.int64).tobytes() for rv in self.rvs)

    def index(self, point):
        return self._index[self._key(point)]

    def start(self, index, rng):
        """A point in a state."""
        return self.point | self.states[index]

    def views(self):
        """Ways to number the states, each with a law to keep. A step must change the first."""
        return [np.arange(len(self.states))]


def random_point(model, seed=0):
    """The initial point, with the continuous variables moved off it."""
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(value + 0.4 * rng.normal(size=value.shape), value.dtype)
        if value.dtype.kind == "f"
        else value
        for name, value in model.initial_point(0).items()
    }


def model_logp(model):
    return model.compile_logp(**INTERPRETED)


def enumerate_posterior(model, supports, point=None, log_density=None):
    """`supports` maps each variable to the values of one element, or to its one-hot rows.

    The law is the model's own given `point`, unless `log_density(state)` supplies another.
    """
    point = point or random_point(model)
    if log_density is None:
        logp = model_logp(model)

        def log_density(state):
            return logp(point | state)

    def values_of(rv, support):
        like, support = point[rv.name], np.asarray(support)
        picks = itertools.product(support, repeat=like.size // support[0].size)
        return [np.reshape(pick, like.shape).astype(like.dtype) for pick in picks]

    names = [rv.name for rv in supports]
    combinations = itertools.product(*itertools.starmap(values_of, supports.items()))
    states = [dict(zip(names, values, strict=True)) for values in combinations]
    with np.errstate(all="ignore"):
        densities = np.array([float(log_density(state)) for state in states])
    return Exact(
        model, list(supports), point, states, np.nan_to_num(densities, nan=-np.inf, neginf=-np.inf)
    )


def assert_invariant(step, exact, trials=8000, repeats=2, seed=0):
    """From exact draws, `repeats` steps must keep the law, and must move."""
    rng, probabilities = np.random.default_rng(seed), exact.probabilities
    step.set_rng(rng.spawn(1)[0])
    step.stop_tuning()
    starts, ends = rng.choice(len(probabilities), trials, p=probabilities), []
    step.step(exact.start(starts[0], rng))  # The first step of a chain finds its start.
    for start in starts:
        point = exact.start(start, rng)
        for _ in range(repeats):
            point, _ = step.step(point)
        ends.append(exact.index(point))
    assert probabilities[ends].all(), "reached an impossible state"
    views = exact.views()
    assert np.mean(views[0][starts] != views[0][ends]) > 0.02, "did not move"
    for view in views:
        _assert_law(view[ends], np.bincount(view, probabilities))


def _assert_law(ends, probabilities):
    """Fine bins find a single wrong state; coarse ones, a small bias towards or from the modes."""
    trials = len(ends)
    order = np.argsort(probabilities)
    counts, expected = np.bincount(ends, minlength=len(order))[order], trials * probabilities[order]
    for width in (20, trials / 6):
        bins = np.unique((expected.cumsum() - expected) // width, return_inverse=True)[1]
        observed, pooled = np.bincount(bins, counts), np.bincount(bins, expected)
        if len(pooled) > 1:
            assert stats.chisquare(observed, pooled).pvalue > FALSE_ALARM, "changed the law"


def assert_mean(draws, truth):
    """`draws` are by chain, draw and quantity."""
    draws = np.asarray(draws, float).reshape(*np.shape(draws)[:2], -1)
    limit = stats.norm.isf(FALSE_ALARM / 2 / draws.shape[-1])
    for quantity, expected in zip(np.moveaxis(draws, -1, 0), np.ravel(truth), strict=True):
        assert float(az.ess(quantity)) > 100, "did not mix"
        assert abs(quantity.mean() - expected) < limit * np.ravel(az.mcse(quantity))[0]


def assert_samples(step, exact, draws=4000, **options):
    """Through `pm.sample`, the chains must visit groups of states as often as they should."""
    posterior = pm.sample(
        draws, tune=300, step=step, chains=2, random_seed=0, model=exact.model, **QUIET | options
    )["posterior"]
    values = {rv.name: posterior[rv.name].values for rv in exact.rvs}
    visited = np.array(
        [
            [
                exact.index({name: x[chain, draw] for name, x in values.items()})
                for draw in range(draws)
            ]
            for chain in range(2)
        ]
    )
    probabilities, groups = exact.probabilities, []
    assert probabilities[visited].all(), "reached an impossible state"
    for order in (np.argsort(probabilities), np.arange(len(probabilities))):
        tenth = np.empty(len(order), int)
        tenth[order] = np.minimum(
            10 * (probabilities[order].cumsum() - probabilities[order] / 2), 9
        )
        groups += [tenth == i for i in range(10) if 0.02 < probabilities[tenth == i].sum() < 0.98]
    assert groups
    assert_mean(
        np.stack([group[visited] for group in groups], -1), np.array(groups) @ probabilities
    )
    return posterior


def assert_ratios(step, exact, changes=60, seed=0):
    """The target's log ratios, kept or undone, must be those of the enumerated law."""
    rng, [plan] = np.random.default_rng(seed), step._plans
    conditional, target = plan.conditional, plan.conditional.target(rng)
    current = rng.choice(np.flatnonzero(np.isfinite(exact.log_density)))
    conditional.enter(exact.point | exact.states[current], target)
    for _ in range(changes):
        count = min(rng.choice([1, 1, 2, 3, len(target.z)]), len(target.z))
        target.sites[:count] = rng.choice(len(target.z), count, replace=False)
        target.proposed[:count] = rng.integers(target.label_count, size=count)
        labels, point = target.z.copy(), {}
        labels[target.sites[:count]] = target.proposed[:count]
        conditional.sites.decode(labels, point)
        expected = exact.log_density[exact.index(point)] - exact.log_density[current]
        keep = np.isfinite(expected) and rng.random() < 0.5
        found = log_ratio_of(target, int(count), int(keep))
        if np.isfinite(expected):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
        else:
            assert found < -1e200
        current = exact.index(point) if keep else current
