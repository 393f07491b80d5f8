"""Whole groups of rows at once: pool their statistics, and give their marginal likelihood."""

import numpy as np
from scipy import special

from pymc_allocations.families.family import Family, stack
from pymc_allocations.families.multivariate import Multivariate
from pymc_allocations.families.mvnormal_mean import TO_BASIS, MvNormalMean
from pymc_allocations.families.normal import NormalInverseGamma, NormalMean, NormalVariance
from pymc_allocations.families.normal_inverse_wishart import NormalInverseWishart

_NORMALS = (NormalInverseGamma, NormalMean, NormalVariance)


def _pooled_mean(weights: np.ndarray, means: np.ndarray) -> np.ndarray:
    total = weights.sum(0)
    return (weights / np.where(total > 0, total, 1) * means).sum(0)


def pool(family: Family, stats: np.ndarray) -> np.ndarray:
    """The statistics of the union of the groups along the first axis."""
    if isinstance(family, _NORMALS):
        count, weight, mean, squares = np.moveaxis(stats, -1, 0)
        centre = _pooled_mean(weight, mean)
        squares = squares + weight * (mean - centre) ** 2
        return stack(count.sum(0), weight.sum(0), centre, squares.sum(0))
    if not isinstance(family, Multivariate):
        return stats.sum(0)
    d, pooled = family.dimension, np.zeros(stats.shape[1:])
    count, mean = stats[..., d : d + 1], stats[..., :d]
    pooled[..., :d], pooled[..., d : d + 1] = _pooled_mean(count, mean), count.sum(0)
    if isinstance(family, NormalInverseWishart):  # Its factor is left marked as out of date.
        gap, scatter = mean - pooled[..., :d], slice(d + 2, d + 2 + d * d)
        between = np.tril(np.einsum("g...i,g...j->...ij", count * gap, gap))
        pooled[..., scatter] = stats[..., scatter].sum(0) + between.reshape(*gap.shape[1:-1], -1)
    return pooled


def log_evidence(family: Family, prior: np.ndarray, stats: np.ndarray) -> np.ndarray:
    """Of each group along the first axis under one slot's `prior`, less a sum over the rows."""
    if isinstance(family, _NORMALS):
        return _of_normals(prior, stats).sum(1)
    if isinstance(family, NormalInverseWishart):
        return _of_covariances(family.dimension, prior[0], stats[:, 0])
    if isinstance(family, MvNormalMean):
        return _of_means(family.dimension, prior[0], stats[:, 0])
    return np.array([family.log_marginal(prior[None], x[None]) for x in stats])


def _of_normals(prior: np.ndarray, stats: np.ndarray) -> np.ndarray:
    centre, spread, shape, rate, _ = prior.T
    count, weight, mean, squares = np.moveaxis(stats, -1, 0)
    kept = 1 / (1 + spread * weight)
    misfit = 0.5 * (squares + weight * kept * (mean - centre) ** 2)
    if not shape.any():
        return 0.5 * np.log(kept) - rate * misfit
    after = special.gammaln(shape + count / 2) - (shape + count / 2) * np.log(rate + misfit)
    return 0.5 * np.log(kept) + after - special.gammaln(shape) + shape * np.log(rate)


def _of_covariances(d: int, prior: np.ndarray, stats: np.ndarray) -> np.ndarray:
    def normaliser(strength: np.ndarray, freedom: np.ndarray, scale: np.ndarray) -> np.ndarray:
        determinant = np.linalg.slogdet(np.tril(scale) + np.tril(scale, -1).mT)[1]
        gammas = special.multigammaln(freedom / 2, d)
        return gammas - 0.5 * (freedom * determinant + d * np.log(strength))

    strength, freedom, scale = prior[d], prior[d + 1], prior[d + 2 :].reshape(d, d)
    count, gap = stats[:, d], stats[:, :d] - prior[:d]
    scatter = stats[:, d + 2 : d + 2 + d * d].reshape(-1, d, d)
    scatter = scatter + np.einsum("g,gi,gj->gij", strength * count / (strength + count), gap, gap)
    after = normaliser(strength + count, freedom + count, scale + scatter)
    return after - normaliser(strength, freedom, scale)


def _of_means(d: int, prior: np.ndarray, stats: np.ndarray) -> np.ndarray:
    to_basis, count = prior[2 * d + 1 :].reshape(3, d, d)[TO_BASIS], stats[:, d : d + 1]
    gap, gain = (stats[:, :d] - prior[:d]) @ to_basis.T, count * prior[d : 2 * d]
    return 0.5 * (count * gap**2 * gain / (1 + gain) - np.log1p(gain)).sum(1)
