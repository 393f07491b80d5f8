"""Multivariate normal observations with normal means, given their covariance.

In the basis that whitens the covariance and diagonalises the prior, the coordinates are
independent. The prior holds the centre, the variances in that basis, the log of the normalising
constant, and three matrices: the whitening alone, the change to that basis, and its inverse.
"""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import MvNormalRV, NormalRV

from pymc_allocations.families.additive import dot
from pymc_allocations.families.family import Block, InvalidPrior, Kernels, Output, positive
from pymc_allocations.families.multivariate import (
    Multivariate,
    add_scores,
    cholesky,
    dimension,
    flatten,
    is_observed,
    shift_mean,
)
from pymc_allocations.families.reading import Reading, Use
from pymc_allocations.kernels.compile import kernel, view
from pymc_allocations.kernels.numerics import IMPOSSIBLE, copy_into
from pymc_allocations.kernels.state import Floats, Generator, Ints

WHITENING, TO_BASIS, FROM_BASIS = range(3)


@view
def _matrix_row(prior: Floats, d: int, matrix: int, row: int) -> Floats:
    start = 2 * d + 1 + (matrix * d + row) * d
    return prior[start : start + d]


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    if not is_observed(block, site):
        return 0.0
    d, prior, cell = dimension(block), block.prior[label, 0], block.stats[label, 0]
    from_mean, mean_gap = block.scratch[:d], block.scratch[d : 2 * d]
    for j in range(d):
        mean = cell[j] if cell[d] else prior[j]
        from_mean[j], mean_gap[j] = block.data[0, j, site] - mean, mean - prior[j]
    score = prior[2 * d]
    for j in range(d):
        row, kept = _matrix_row(prior, d, TO_BASIS, j), 1 / (1 + cell[d] * prior[d + j])
        gap, variance = dot(row, from_mean) + kept * dot(row, mean_gap), 1 + kept * prior[d + j]
        score -= 0.5 * (math.log(variance) + gap * gap / variance)
    return score


@kernel
def _add(block: Block, site: int, label: int) -> None:
    shift_mean(block, site, label, 1.0)


@kernel
def _remove(block: Block, site: int, label: int) -> None:
    shift_mean(block, site, label, -1.0)


@kernel
def _tally(block: Block, start: int, labels: Ints, among: Ints) -> None:
    for i in range(len(labels)):
        shift_mean(block, start + i, labels[i], 1.0)


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    d = dimension(block)
    mean_gap, in_basis = block.scratch[:d], block.scratch[d : 2 * d]
    for label in among:
        prior, cell, drawn = block.prior[label, 0], block.stats[label, 0], block.drawn[label, 0]
        for j in range(d):
            drawn[j] = cell[j] if cell[d] else prior[j]
            mean_gap[j] = drawn[j] - prior[j]
        for j in range(d):
            kept = 1 / (1 + cell[d] * prior[d + j])
            noise = math.sqrt(kept * prior[d + j]) * rng.standard_normal()
            in_basis[j] = noise - kept * dot(_matrix_row(prior, d, TO_BASIS, j), mean_gap)
        for j in range(d):
            drawn[j] += dot(_matrix_row(prior, d, FROM_BASIS, j), in_basis)
        copy_into(drawn[d:], prior[2 * d : 2 * d + 1 + d * d])


class MvNormalMean(Multivariate):
    name = "multivariate Normal means"
    kernels = Kernels(_predictive, _add, _remove, _tally, _draw, add_scores)

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        (mu, cov), y = reading.parameters(rv, MvNormalRV), reading.observed(rv)
        means, lookup = reading.only(mu, (MvNormalRV, NormalRV), core=1)
        return reading.use((means,), y.shape[:-1], lookup, [y], [reading.read(cov, 2)], core=2)

    @property
    def widths(self) -> tuple[int, int, int]:
        d = self.dimension
        return 2 * d + 1 + 3 * d * d, d + 1, d + 1 + d * d

    def hyperparameters(self) -> list[Variable]:
        [rv], reading, cells, d = self.use.parameters, self.reading, self.use.cells, self.dimension
        centre, spread = reading.parameters(rv, (MvNormalRV, NormalRV))
        if isinstance(reading.op(rv), NormalRV):
            sigma = reading.at_cells(rv, spread, cells, core=1)
            spread = (sigma * abs(sigma))[..., None] * np.eye(d)
        else:
            spread = pt.broadcast_to(spread, (*reading.shape(rv), d)).reshape((-1, d, d))[cells]
        return [reading.at_cells(rv, centre, cells, core=1), spread, *self.use.given]

    def prepare(self, *hyperparameters: np.ndarray) -> np.ndarray:
        centre, prior_covariance, covariance = hyperparameters
        positive(np.abs(centre) + 1, np.abs(prior_covariance) + 1)
        root, log_constant = np.empty(prior_covariance.shape), np.empty(centre.shape[:2])
        for label, matrix in enumerate(covariance[0]):
            try:
                root[0, label] = cholesky(matrix)
                positive(np.diag(root[0, label]))
                log_constant[0, label] = -np.log(np.diag(root[0, label])).sum()
            except InvalidPrior:  # The label is impossible for as long as this lasts.
                root[0, label], log_constant[0, label] = np.eye(self.dimension), IMPOSSIBLE
        whitening = np.tril(np.linalg.inv(root))
        basis, scales, _ = np.linalg.svd(whitening @ cholesky(prior_covariance))
        return flatten(
            centre, scales**2, log_constant, whitening, basis.mT @ whitening, root @ basis
        )

    def outputs(self, position: np.ndarray) -> list[Output]:
        return [Output(self.use.parameters[0], position[:, : self.dimension])]

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        d = self.dimension
        to_basis = prior[..., 2 * d + 1 :].reshape(*prior.shape[:2], 3, d, d)[..., TO_BASIS, :, :]
        gap = np.einsum("...ij,...j", to_basis, drawn[..., :d] - prior[..., :d])
        return -0.5 * (gap**2 / prior[..., d : 2 * d]).sum(-1)
