"""Workloads with priors that users choose for their meaning, so that little is conjugate.

Each is written once, with a switch: with explicit labels, or with them summed out by hand as an
expert would for NUTS.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import sparse, special, stats

from benchmarks.workloads import GRID, Draws, Workload


@dataclass(frozen=True)
class Untuned(Workload):
    summed: pm.Model
    start: dict[str, np.ndarray]  # for the peer, near the main mode, so that it is never in another


def _both(build: Callable[[bool], None]) -> tuple[pm.Model, pm.Model]:
    models = pm.Model(), pm.Model()
    for model, summed in zip(models, (False, True), strict=True):
        with model:
            build(summed)
    return models


def _untuned(
    y: np.ndarray, build: Callable[[bool], None], monitor: Callable[[Draws], np.ndarray], **start
) -> Untuned:
    model, summed = _both(build)
    return Untuned({"y": y}, model, monitor, summed, start)


def experts(n: int = 500, seed: int = 0) -> Untuned:
    """Three regressions on two covariates, and a softmax gate that chooses among them."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    slopes = np.array([[-2.0, 1.0, 0.5], [0.5, -1.5, 0.0], [3.0, 0.5, -1.0]])
    gates = np.array([[0.0, 0.0, 0.0], [0.2, 1.2, 0.0], [-0.3, 0.0, 1.2]])
    truth = (x @ gates.T + rng.gumbel(size=(n, 3))).argmax(1)
    y = (x * slopes[truth]).sum(1) + np.array([0.6, 0.8, 0.7])[truth] * rng.normal(size=n)

    def build(summed: bool) -> None:
        gate = pm.Normal("gate", 0.0, 1.5, shape=(3, 3))
        beta = pm.Normal("beta", 0.0, 3.0, shape=(3, 3))
        sigma = pm.HalfNormal("sigma", 2.0, shape=3)
        if summed:
            joint = pt.special.log_softmax(x @ gate.T, axis=1)
            joint += pm.logp(pm.Normal.dist(x @ beta.T, sigma), y[:, None])
            pm.Potential("y", pt.logsumexp(joint, axis=1).sum())
        else:
            z = pm.Categorical("z", pm.math.softmax(x @ gate.T, axis=1))
            pm.Normal("y", (x * beta[z]).sum(1), sigma[z], observed=y)

    def first_rows_density(d: Draws) -> np.ndarray:
        f = stats.norm.pdf(y[:5], d["beta"] @ x[:5].T, d["sigma"][..., None])
        return (special.softmax(d["gate"] @ x[:5].T, axis=-2) * f).sum(-2)

    return _untuned(y, build, first_rows_density, beta=slopes, gate=gates, sigma=np.ones(3))


def lkj(n: int = 500, seed: int = 0) -> Untuned:
    """Three Gaussians in five dimensions, each with an LKJ covariance."""
    rng = np.random.default_rng(seed)
    centres = 2.5 * np.eye(5)[:3] + 0.5 * rng.normal(size=(3, 5))
    roots = 0.8 * np.eye(5) + 0.3 * np.tril(rng.normal(size=(3, 5, 5)), -1)
    truth = rng.choice(3, size=n, p=[0.45, 0.3, 0.25])
    y = centres[truth] + (roots[truth] @ rng.normal(size=(n, 5, 1)))[..., 0]

    def build(summed: bool) -> None:
        w = pm.Dirichlet("w", np.full(3, 2.0))
        mu = pm.Normal("mu", 0.0, 3.0, shape=(3, 5))
        scales = pm.HalfNormal.dist(2.0, shape=5)
        chols = [
            pm.expand_packed_triangular(
                5, pm.LKJCholeskyCov(f"chol_{k}", n=5, eta=2, sd_dist=scales, compute_corr=False)
            )
            for k in range(3)
        ]
        if summed:  # One solve for all rows is many times faster than pm.Mixture of MvNormals.
            white = [
                pt.linalg.solve_triangular(chols[k], (y - mu[k]).T, lower=True) for k in range(3)
            ]
            squares = pt.stack([pt.sqr(x).sum(0) for x in white])
            offsets = pt.log(w) - pt.stack([pt.log(pt.diagonal(c)).sum() for c in chols])
            pm.Potential("y", pt.logsumexp(offsets[:, None] - squares / 2, axis=0).sum())
        else:
            z = pm.Categorical("z", w, shape=n)
            pm.MvNormal("y", mu[z], chol=pt.stack(chols)[z], observed=y)

    def first_rows_log_density(d: Draws) -> np.ndarray:
        chol = np.zeros((*d["w"].shape, 5, 5))
        chol[..., *np.tril_indices(5)] = np.stack([d[f"chol_{k}"] for k in range(3)], -2)
        white = np.linalg.solve(chol, y[:5].T - d["mu"][..., None])
        offsets = np.log(d["w"]) - np.log(np.diagonal(chol, 0, -2, -1)).sum(-1)
        return special.logsumexp(offsets[..., None] - np.square(white).sum(-2) / 2, axis=-2)

    return _untuned(y, build, first_rows_log_density, mu=centres)


def negative_binomial(n: int = 1000, seed: int = 0) -> Untuned:
    """Three overdispersed counts."""
    rng = np.random.default_rng(seed)
    means, shapes = np.array([3.0, 20.0, 90.0]), np.array([5.0, 8.0, 10.0])
    truth = rng.choice(3, size=n, p=[0.4, 0.35, 0.25])
    y = rng.poisson(rng.gamma(shapes[truth], (means / shapes)[truth]))

    def build(summed: bool) -> None:
        w = pm.Dirichlet("w", np.full(3, 2.0))
        mu = pm.LogNormal("mu", 3.0, 1.5, shape=3)
        alpha = pm.Gamma("alpha", 3.0, 0.4, shape=3)
        if summed:  # Equal counts are scored once.
            values, repeats = np.unique(y, return_counts=True)
            joint = pm.logp(pm.NegativeBinomial.dist(mu=mu, alpha=alpha), values[:, None])
            pm.Potential("y", (repeats * pt.logsumexp(pt.log(w) + joint, axis=1)).sum())
        else:
            z = pm.Categorical("z", w, shape=n)
            pm.NegativeBinomial("y", mu=mu[z], alpha=alpha[z], observed=y)

    def probabilities(d: Draws) -> np.ndarray:
        alpha, mu = d["alpha"][..., None], d["mu"][..., None]
        f = stats.nbinom.pmf([1, 8, 20, 45, 100], alpha, alpha / (alpha + mu))
        return (d["w"][..., None] * f).sum(-2)

    return _untuned(y, build, probabilities, mu=means, alpha=shapes)


def occupancy(n: int = 400, seed: int = 0) -> Untuned:
    """Sites visited four times, with two covariates of presence and one of detection."""
    rng = np.random.default_rng(seed)
    x, wind = np.column_stack([np.ones(n), rng.normal(size=(n, 2))]), rng.normal(size=(n, 4))
    truth = rng.random(n) < special.expit(x @ [0.2, 1.0, -0.7])
    y = (rng.random((n, 4)) < truth[:, None] * special.expit(-0.4 - 0.8 * wind)).astype(int)

    def build(summed: bool) -> None:
        beta = pm.Normal("beta", 0.0, 1.5, shape=3)
        alpha = pm.Normal("alpha", 0.0, 1.5, shape=2)
        presence, detection = x @ beta, alpha[0] + alpha[1] * wind
        if summed:
            present = presence - pt.softplus((1 - 2 * y) * detection).sum(1)
            seen = y.any(1)
            total = present[seen].sum() + pt.softplus(present[~seen]).sum()
            pm.Potential("y", total - pt.softplus(presence).sum())
        else:
            z = pm.Bernoulli("z", logit_p=presence, initval=np.ones(n, int))
            pm.Bernoulli("y", z[:, None] * pm.math.invlogit(detection), observed=y)

    def coefficients(d: Draws) -> np.ndarray:
        return np.concatenate([d["beta"], d["alpha"]], -1)

    return _untuned(y, build, coefficients)


def raters(n: int = 300, seed: int = 0) -> Untuned:
    """Dawid and Skene: four of six raters put each item in one of three classes."""
    rng = np.random.default_rng(seed)
    skill = np.array([rng.dirichlet(row, 6) for row in 2 + 10 * np.eye(3)]).swapaxes(0, 1)
    truth = rng.choice(3, size=n, p=[0.5, 0.3, 0.2])
    item, rater = np.repeat(np.arange(n), 4), rng.random((n, 6)).argsort(1)[:, :4].ravel()
    y = (np.log(skill[rater, truth[item]]) + rng.gumbel(size=(4 * n, 3))).argmax(1)

    def build(summed: bool) -> None:
        w = pm.Dirichlet("w", np.full(3, 2.0))
        confusion = pm.Dirichlet("confusion", 1 + 4 * np.eye(3), shape=(6, 3, 3))
        if summed:  # Equal patterns of votes are scored once.
            votes = sparse.coo_array((np.ones(4 * n), (item, 3 * rater + y)), shape=(n, 18))
            patterns, repeats = np.unique(votes.toarray(), axis=0, return_counts=True)
            joint = patterns @ pt.log(confusion).transpose(0, 2, 1).reshape((18, 3)) + pt.log(w)
            pm.Potential("y", (repeats * pt.logsumexp(joint, axis=1)).sum())
        else:
            z = pm.Categorical("z", w, shape=n)
            pm.Categorical("y", confusion[rater, z[item]], observed=y)

    def prevalence_and_accuracy(d: Draws) -> np.ndarray:
        return np.concatenate([d["w"], np.diagonal(d["confusion"][..., 0, :, :], 0, -2, -1)], -1)

    return _untuned(y, build, prevalence_and_accuracy, confusion=skill)


def hmm(n: int = 500, seed: int = 0) -> Untuned:
    """A hidden Markov chain of three Gaussian states."""
    rng = np.random.default_rng(seed)
    means = np.array([-2.0, 0.5, 3.0])
    truth = np.cumsum(rng.choice(3, size=n, p=[0.88, 0.07, 0.05])) % 3
    y = means[truth] + np.array([1.0, 0.8, 1.2])[truth] * rng.normal(size=n)

    def build(summed: bool) -> None:
        moves = pm.Dirichlet("moves", 1 + 4 * np.eye(3))
        mu = pm.Normal("mu", 0.0, 5.0, shape=3)
        sigma = pm.HalfNormal("sigma", 2.0, shape=3)
        if summed:  # The scaled forward algorithm, with no logarithm inside the loop.
            emitted = pt.exp(pm.logp(pm.Normal.dist(mu, sigma), y[:, None]))

            def advance(emission: pt.TensorVariable, last: pt.TensorVariable, p: pt.TensorVariable):
                return (last[:, None] * p).sum(0) * emission / last.sum()

            filtered = pytensor.scan(
                advance, [emitted[1:]], [emitted[0]], [moves], return_updates=False
            )
            pm.Potential("y", pt.log(emitted[0].sum()) + pt.log(filtered.sum(1)).sum())
        else:
            z = pm.Categorical("z", np.ones(3) / 3, shape=n)
            pm.Potential("chain", pt.log(moves[z[:-1], z[1:]]).sum())
            pm.Normal("y", mu[z], sigma[z], observed=y)

    def density_and_persistence(d: Draws) -> np.ndarray:
        f = stats.norm.pdf(GRID, d["mu"][..., None], d["sigma"][..., None]).mean(-2)
        return np.concatenate([f, np.trace(d["moves"], 0, -2, -1)[..., None]], -1)

    return _untuned(y, build, density_and_persistence, mu=means, sigma=np.ones(3))


UNTUNED: dict[str, Callable[..., Untuned]] = {
    f.__name__: f for f in (experts, lkj, negative_binomial, occupancy, raters, hmm)
}
