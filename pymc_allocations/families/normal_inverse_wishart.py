"""Multivariate normal observations under the Normal-inverse-Wishart prior.

The covariance has the prior InverseWishart(freedom, scale), and the mean has the prior
Normal(centre, covariance / strength). The prior holds the centre, the strength, the freedom and
the scale. After the mean and the count, the statistics hold whether the last of them is up to
date, the scatter about the mean, and the Cholesky factor of the posterior's scale.
"""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import MvNormalRV

from pymc_allocations.distributions.inverse_wishart import InverseWishartRV
from pymc_allocations.families.additive import add_multiple, dot
from pymc_allocations.families.family import Block, Kernels, Output, positive
from pymc_allocations.families.multivariate import (
    Multivariate,
    add_scores,
    cholesky,
    dimension,
    flatten,
    is_observed,
    shift_mean,
)
from pymc_allocations.families.reading import Reading, Use, require
from pymc_allocations.kernels.compile import helper, kernel, view
from pymc_allocations.kernels.numerics import draw_log_gamma, fill, log_rising
from pymc_allocations.kernels.state import Floats, Generator, Ints
from pymc_allocations.structure.monomial import Monomial


@view
def _parts(block: Block, label: int) -> tuple[int, Floats, Floats, Floats]:
    d, cell = dimension(block), block.stats[label, 0]
    return d, block.prior[label, 0], cell, cell[d + 2 + d * d :]


@helper
def _factorise(block: Block, label: int) -> None:
    d, prior, cell, root = _parts(block, label)
    if cell[d + 1]:
        return
    pull = prior[d] * cell[d] / (prior[d] + cell[d])
    for i in range(d):
        for j in range(i + 1):
            at = d + 2 + i * d + j
            entry = prior[at] + cell[at] + pull * (cell[i] - prior[i]) * (cell[j] - prior[j])
            rest = entry - dot(root[i * d : i * d + j], root[j * d :])
            root[i * d + j] = (
                rest / root[j * d + j] if j < i else math.sqrt(max(rest, 1e-16 * entry))
            )
    cell[d + 1] = 1.0


@view
def _gap_to_centre(block: Block, site: int, label: int) -> Floats:
    """A site's observation less the posterior's centre."""
    d, prior, cell, _ = _parts(block, label)
    gap, kept = block.scratch[:d], prior[d] / (prior[d] + cell[d])
    for j in range(d):
        gap[j] = (block.data[0, j, site] - cell[j]) + kept * (cell[j] - prior[j])
    return gap


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    if not is_observed(block, site):
        return 0.0
    _factorise(block, label)
    d, prior, cell, root = _parts(block, label)
    gap, score = _gap_to_centre(block, site, label), 0.0
    for i in range(d):
        gap[i] = (gap[i] - dot(gap[:i], root[i * d :])) / root[i * d + i]
        score -= math.log(root[i * d + i])
    share, freedom = 1 / (1 + 1 / (prior[d] + cell[d])), prior[d + 1] + cell[d] + 1
    score += log_rising(0.5 * (freedom - d), 0.5 * d) + 0.5 * d * math.log(2 * share)
    return score - 0.5 * freedom * math.log1p(share * dot(gap, gap))


@helper
def _shift(block: Block, site: int, label: int, sign: float) -> None:
    d, prior, cell, root = _parts(block, label)
    if not is_observed(block, site):
        return
    if cell[d] + sign == 0:
        fill(cell, 0.0)
        return
    if cell[d + 1]:  # A rank-one change of the factor.
        gap, strength = _gap_to_centre(block, site, label), prior[d] + cell[d]
        weight = sign * strength / (strength + sign)
        for j in range(d):
            old, lead = root[j * d + j], gap[j]
            square = old * old + weight * lead * lead
            if square < 1e-4 * old * old:  # Too much would cancel.
                cell[d + 1] = 0.0
                break
            root[j * d + j] = new = math.sqrt(square)
            for i in range(j + 1, d):
                gap[i] -= lead / old * root[i * d + j]
                root[i * d + j] = new / old * root[i * d + j] + weight * lead / new * gap[i]
            weight *= old * old / square
    gap, weight = block.scratch[:d], sign * cell[d] / (cell[d] + sign)
    for i in range(d):
        gap[i] = block.data[0, i, site] - cell[i]
        add_multiple(cell[d + 2 + i * d :], weight * gap[i], gap[: i + 1])
    shift_mean(block, site, label, sign)


@kernel
def _add(block: Block, site: int, label: int) -> None:
    _shift(block, site, label, 1.0)


@kernel
def _remove(block: Block, site: int, label: int) -> None:
    _shift(block, site, label, -1.0)


@kernel
def _tally(block: Block, start: int, labels: Ints, among: Ints) -> None:
    for i in range(len(labels)):
        _shift(block, start + i, labels[i], 1.0)


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    """Bartlett's construction, arranged so that every matrix is lower triangular.

    With the scale `root @ root.T`, the covariance's factor is `root @ inv(noise)`.
    """
    for label in among:
        _factorise(block, label)
        d, prior, cell, root = _parts(block, label)
        drawn = block.drawn[label, 0]
        whitening, factor = drawn[d + 1 :], drawn[d + 1 + d * d :]
        noise, freedom, strength = whitening, prior[d + 1] + cell[d], prior[d] + cell[d]
        for i in range(d):
            for j in range(i):
                noise[i * d + j] = rng.standard_normal()
            log_half_square = draw_log_gamma(rng, 0.5 * (freedom - d + 1 + i))
            noise[i * d + i] = math.sqrt(2 * math.exp(max(log_half_square, -200.0)))
        for i in range(d):
            _divide_row(root[i * d : i * d + i + 1], noise, d, factor[i * d :])
        for i in range(d):
            _divide_row(noise[i * d : i * d + i + 1], root, d, whitening[i * d :])
        standard, drawn[d] = block.scratch[:d], 0.0
        for i in range(d):
            standard[i] = rng.standard_normal() / math.sqrt(strength)
            centre = cell[i] - prior[d] / strength * (cell[i] - prior[i])
            drawn[i] = centre + dot(standard[: i + 1], factor[i * d :])
            factor[i * d + i] = math.log(factor[i * d + i])
            drawn[d] -= factor[i * d + i]


@helper
def _divide_row(row: Floats, lower: Floats, d: int, result: Floats) -> None:
    """Solve `result @ lower = row` for a row that ends at the diagonal; they may be one array."""
    for j in range(len(row)):
        result[j] = row[j]
    for j in range(len(row) - 1, -1, -1):
        result[j] /= lower[j * d + j]
        add_multiple(result, -result[j], lower[j * d : j * d + j])


def _prior_of_means(reading: Reading, means: Variable) -> tuple[Variable, np.ndarray, Monomial]:
    """The covariances in the prior of `means`, the entry in each, and their scalar factors."""
    spread = reading.read(reading.parameters(means, MvNormalRV)[1], 2)
    covariances, factor, others = reading.pick(spread, InverseWishartRV)
    cores = {reading.sites.facts.dimensions(x.source)[-2:] for x in others.factors}
    require(spread.site is None and factor.power == 1 and cores <= {(1, 1)})
    return covariances, factor.entries(reading.shape(means)[:-1]).ravel(), others


class NormalInverseWishart(Multivariate):
    name = "Normal-inverse-Wishart"
    kernels = Kernels(_predictive, _add, _remove, _tally, _draw, add_scores)

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        (mu, cov), y = reading.parameters(rv, MvNormalRV), reading.observed(rv)
        means, lookup = reading.only(mu, MvNormalRV, core=1)
        covariances, scale = reading.only(cov, InverseWishartRV, core=2)
        in_prior, entries, _ = _prior_of_means(reading, means)
        require(in_prior is covariances)
        count = math.prod(reading.shape(covariances)[:-2])
        reading.require_paired(entries, count, lookup, scale.factors[0])
        return reading.use(
            (means, covariances), y.shape[:-1], lookup * Monomial((), scale.site), [y]
        )

    @property
    def widths(self) -> tuple[int, int, int]:
        d = self.dimension
        return d + 2 + d * d, d + 2 + 2 * d * d, d + 1 + 2 * d * d

    def hyperparameters(self) -> list[Variable]:
        (means, covariances), reading, cells = self.use.parameters, self.reading, self.use.cells
        _, entries, others = _prior_of_means(reading, means)
        freedom, scale = reading.parameters(covariances, InverseWishartRV)
        freedom = pt.shape_padright(freedom, 2)
        relative = reading.monomial_at(others, reading.shape(means)[:-1], cells, core=2)
        return [
            reading.at_cells(means, reading.parameters(means, MvNormalRV)[0], cells, core=1),
            pt.broadcast_to(1 / relative[..., 0, 0].astype("float64"), cells.shape),
            reading.at_cells(covariances, freedom, entries[cells], core=2)[..., 0, 0],
            reading.at_cells(covariances, scale, entries[cells], core=2),
        ]

    def prepare(self, *hyperparameters: np.ndarray) -> np.ndarray:
        centre, strength, freedom, scale = hyperparameters
        diagonal = np.diagonal(cholesky(scale), axis1=-2, axis2=-1)
        positive(np.abs(centre) + 1, strength, freedom - self.dimension + 1, diagonal)
        return flatten(*hyperparameters)

    def outputs(self, position: np.ndarray) -> list[Output]:
        (means, covariances), d = self.use.parameters, self.dimension
        order = np.argsort(_prior_of_means(self.reading, means)[1])
        factors = position[order, -d * d :].reshape(-1, d, d)
        return [
            Output(means, position[:, :d]),
            Output(covariances, factors[:, *np.tril_indices(d)]),
        ]

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        d, square = self.dimension, (*prior.shape[:2], self.dimension, self.dimension)
        whitening = np.tril(drawn[..., d + 1 : d + 1 + d * d].reshape(square))
        log_diagonal = np.diagonal(drawn[..., -d * d :].reshape(square), axis1=-2, axis2=-1)
        gap = np.einsum("...ij,...j", whitening, drawn[..., :d] - prior[..., :d])
        trace = (whitening @ prior[..., d + 2 :].reshape(square) * whitening).sum((-2, -1))
        powers = prior[..., d + 1, None] + 1 + np.arange(d)
        return -(powers * log_diagonal).sum(-1) - 0.5 * (trace + prior[..., d] * (gap**2).sum(-1))
