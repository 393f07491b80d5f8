"""Exact posteriors over partitions, worked out with scipy and none of the package's kernels."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pymc_allocations as pa
from tests.harness import Exact

Y = np.array([-1.6, -1.1, -0.2, 0.3, 1.2, 1.5, 2.9])
NEAL = np.array([-1.48, -1.40, -1.16, -1.08, -1.02, 0.14, 0.51, 0.53, 0.78])
SLOTS = 4  # Few enough that the cap binds.
COUNTS = np.arange(1, SLOTS + 1)
GRID = np.linspace(-12, 12, 4801)
STOP, GO = 0.7, 1 + 0.3 * np.arange(1, SLOTS + 1)


def canonical(labels):
    """Labels in order of first appearance."""
    seen = {}
    return tuple(seen.setdefault(label, len(seen)) for label in np.asarray(labels).tolist())


@cache
def all_partitions(rows):
    found = [()]
    for _ in range(rows):
        found = [(*x, label) for x in found for label in range(max(x, default=-1) + 2)]
    return np.array(found)


def subsets(rows):
    """Row `m` marks the members of the subset whose bits are those of `m`."""
    return (np.arange(2**rows)[:, None] >> np.arange(rows)) & 1


def members(labels, slots):
    """Each slot's subset, and its size."""
    is_member = labels[..., None, :] == np.arange(slots)[:, None]
    return is_member @ 2 ** np.arange(labels.shape[-1]), is_member.sum(-1)


def finite_mass(sizes, count, c):
    mass = special.gammaln(count * c) - special.gammaln(count * c + sizes.sum(-1))
    mass = mass + (special.gammaln(sizes + c) - special.gammaln(c)).sum(-1)
    return np.where(sizes[..., count:].any(-1), -np.inf, mass)


def restaurant_mass(sizes, alpha, d=0.0):
    """Of the partition, whatever its labels."""
    clusters, rows = (sizes > 0).sum(-1), sizes.sum(-1)
    opening = np.append([0, 0], np.log(alpha + d * np.arange(1, sizes.shape[-1])).cumsum())
    within = (special.gammaln(np.maximum(sizes, 1) - d) - special.gammaln(1 - d)).sum(-1)
    return opening[clusters] + within - np.log(special.poch(alpha + 1, rows - 1))


def stick_mass(sizes, stop, go, used, leftover=0):
    beyond = (sizes.sum(-1, keepdims=True) - sizes.cumsum(-1) + leftover)[..., :used]
    return (special.betaln(stop + sizes[..., :used], go + beyond) - special.betaln(stop, go)).sum(
        -1
    )


def broken(sticks):
    return sticks * pt.concatenate([[1], pt.cumprod(1 - sticks)[:-1]])


def _labels(kind, *parameters):
    return kind("z", *parameters, max_components=SLOTS, shape=len(Y))


# Each adds labels to the model, and returns their log mass by value of K (or None) and by state.
def pitman_yor(sizes):
    _labels(pa.ChineseRestaurant, 0.8, 0.3)
    return {
        None: restaurant_mass(sizes, 0.8, 0.3) - np.log(special.perm(SLOTS, (sizes > 0).sum(1)))
    }


def static(sizes):
    _labels(pa.DirichletCategorical, 1 + pm.Poisson("K", 1.5), 0.7)
    return {k - 1: stats.poisson.logpmf(k - 1, 1.5) + finite_mass(sizes, k, 0.7) for k in COUNTS}


def dynamic(sizes):
    count = pm.DiscreteUniform("K", 1, SLOTS)
    _labels(pa.DirichletCategorical, count, 2.5 / count)
    return {k: finite_mass(sizes, k, 2.5 / k) for k in COUNTS}


def fixed(sizes):
    _labels(pa.DirichletCategorical, 3, 0.7)
    return {None: finite_mass(sizes, 3, 0.7)}


def dirichlet(sizes):
    pm.Categorical("z", pm.Dirichlet("w", np.full(SLOTS, 0.3)), shape=len(Y))
    return {None: finite_mass(sizes, SLOTS, 0.3)}


def sticks(sizes):
    pm.Categorical("z", pm.StickBreakingWeights("w", 1.3, SLOTS - 1), shape=len(Y))
    return {None: stick_mass(sizes, 1, 1.3, SLOTS - 1)}


def beta_sticks(sizes):
    weights = broken(pt.concatenate([pm.Beta("v", STOP, GO[:-1]), [1]]))
    pm.Categorical("z", weights, shape=len(Y))
    return {None: stick_mass(sizes, STOP, GO[:-1], SLOTS - 1)}


PRIORS = {
    f.__name__: f for f in (pitman_yor, static, dynamic, fixed, dirichlet, sticks, beta_sticks)
}


# Each adds a likelihood, and returns the log density of the means by slot, row and grid point.
def conjugate(z):
    pm.Normal("y", pm.Normal("mu", 0, 1.5, shape=SLOTS)[z], 0.8, observed=Y)
    return stats.norm.logpdf(GRID, 0, 1.5), stats.norm.logpdf(Y[:, None], GRID, 0.8)


def robust(z):
    pm.StudentT("y", 4, mu=pm.Logistic("mu", 0, 0.8, shape=SLOTS)[z], sigma=0.7, observed=Y)
    return stats.logistic.logpdf(GRID, 0, 0.8), stats.t.logpdf(Y[:, None], 4, GRID, 0.7)


def unequal(z):
    """The slots have different priors."""
    centres = np.array([-1.0, 0.5, 2.0, 0.0])
    pm.Normal("y", pm.Normal("mu", centres, 1.2)[z], 0.8, observed=Y)
    return stats.norm.logpdf(GRID, centres[:, None], 1.2), stats.norm.logpdf(Y[:, None], GRID, 0.8)


@dataclass
class ExactClusters(Exact):
    """Labelled states, each started with means from their exact conditional."""

    quantiles: np.ndarray = None  # by slot, subset and grid point

    def start(self, index, rng):
        subset = members(self.states[index]["z"], SLOTS)[0]
        cells = (self.quantiles[range(SLOTS), subset] < rng.random((SLOTS, 1))).sum(1)
        means = GRID[cells] + (GRID[1] - GRID[0]) * (rng.random(SLOTS) - 0.5)
        return self.point | self.states[index] | {"mu": means}

    def views(self):
        """The partition too, since relabelling alone must not pass for moving or for mixing."""
        partitions = [canonical(state["z"]) for state in self.states]
        counts = [state.get("K", 0) for state in self.states]
        clusters = np.max(partitions, 1) * (SLOTS + 1) + counts
        return [np.unique(partitions, axis=0, return_inverse=True)[1], clusters, *super().views()]


@cache
def clustering(prior, likelihood=conjugate, coupling=0.0):
    labels = np.array(list(itertools.product(range(SLOTS), repeat=len(Y))))
    subset, sizes = members(labels, SLOTS)
    with pm.Model() as model:
        masses = PRIORS[prior](sizes)
        z = model["z"]
        log_prior, by_row = likelihood(z)
        if coupling:
            pm.Potential("alike", coupling * pt.eq(z[1:], z[:-1]).sum())
    joint = np.broadcast_to(log_prior, (SLOTS, len(GRID)))[:, None] + subsets(len(Y)) @ by_row
    marginal = special.logsumexp(joint, -1)[range(SLOTS), subset].sum(1)
    marginal += coupling * (labels[:, 1:] == labels[:, :-1]).sum(1)
    states, density = [], []
    for count, mass in masses.items():
        kept = np.isfinite(mass)
        states += [
            {"z": x} | ({} if count is None else {"K": np.array(count)}) for x in labels[kept]
        ]
        density += list((mass + marginal)[kept])
    rvs, quantiles = [model[name] for name in states[0]], special.softmax(joint, -1).cumsum(-1)
    return ExactClusters(model, rvs, model.initial_point(0), states, np.array(density), quantiles)
