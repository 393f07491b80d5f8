"""Normal observations with an unknown mean, an unknown variance, or both.

One set of kernels serves all three. The mean has the prior Normal(centre, spread * variance),
with a spread of 0 if it is known. The variance has the prior InverseGamma(shape, rate), with a
shape of 0 if it is known; the rate's place then holds the precision.

Features and statistics are a count, a total weight, a weighted mean, and the weighted squares
about that mean, so nothing cancels however far the components lie from zero or each other.
"""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import InvGammaRV, NormalRV

from pymc_allocations.families.additive import dot, mark
from pymc_allocations.families.family import (
    Block,
    Family,
    InvalidPrior,
    Kernels,
    Output,
    feature,
    positive,
    stack,
)
from pymc_allocations.families.reading import GAMMA_PRIORS, Reading, Use, require
from pymc_allocations.kernels.compile import inlined, kernel, summing
from pymc_allocations.kernels.numerics import IMPOSSIBLE, clamp_log, log_rising, next_log_gamma
from pymc_allocations.kernels.state import Floats, Floats2, Generator, Ints
from pymc_allocations.structure.monomial import Factor, Monomial

COUNT, WEIGHT, MEAN, SQUARES = range(4)
CENTRE, SPREAD, SHAPE, RATE, KNOWN_LOG_VARIANCE = range(5)
DRAWN_MEAN, LOG_VARIANCE, PRECISION = range(3)


@inlined
def _row(block: Block, c: int, site: int) -> tuple[float, float, float, float]:
    count, weight = feature(block, c, COUNT, site), feature(block, c, WEIGHT, site)
    return count, weight, feature(block, c, MEAN, site), feature(block, c, SQUARES, site)


@inlined
def _merge(cell: Floats, count: float, weight: float, mean: float, squares: float) -> None:
    """Pool a group of observations with a cell; negative counts, weights and squares remove it."""
    before, total = cell[WEIGHT], cell[WEIGHT] + weight
    cell[COUNT] += count
    if cell[COUNT] == 0 or total <= 0:
        cell[WEIGHT] = cell[MEAN] = cell[SQUARES] = 0.0
        return
    gap, share = mean - cell[MEAN], weight / total
    cell[WEIGHT] = total
    cell[MEAN] += share * gap
    cell[SQUARES] = max(cell[SQUARES] + squares + before * share * gap * gap, 0.0)


@inlined
def _posterior(prior: Floats, cell: Floats) -> tuple[float, float, float, float]:
    """Centre, spread, shape and rate given the cell's observations."""
    kept, gap = 1 / (1 + prior[SPREAD] * cell[WEIGHT]), cell[MEAN] - prior[CENTRE]
    rate = prior[RATE] + 0.5 * (cell[SQUARES] + cell[WEIGHT] * kept * gap * gap)
    return cell[MEAN] - kept * gap, prior[SPREAD] * kept, prior[SHAPE] + 0.5 * cell[COUNT], rate


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    prior, stats = block.prior[label], block.stats[label]
    score, widening = 0.0, 1.0
    last_shape, last_count, rising = 0.0, 0.0, 0.0
    for c in range(len(prior)):
        count, weight, mean, squares = _row(block, c, site)
        centre, spread, shape, rate = _posterior(prior[c], stats[c])
        wider = 1 + spread * weight
        misfit = 0.5 * (squares + weight * (mean - centre) ** 2 / wider)
        # Columns share logarithms and gamma functions where they can.
        if not 1e-100 < widening < 1e100:
            score, widening = score - 0.5 * math.log(widening), 1.0
        widening *= wider
        if prior[c, SHAPE] == 0:
            score -= 0.5 * count * prior[c, KNOWN_LOG_VARIANCE] + prior[c, RATE] * misfit
            continue
        if shape != last_shape or count != last_count:
            last_shape, last_count, rising = shape, count, log_rising(shape, 0.5 * count)
        score += rising - shape * math.log(1 + misfit / rate)
        if count == 1 and 1e-100 < rate + misfit < 1e100:
            widening *= rate + misfit
        else:
            score -= 0.5 * count * math.log(rate + misfit)
    return score - 0.5 * math.log(widening)


@kernel
def _add(block: Block, site: int, label: int) -> None:
    for c in range(len(block.data)):
        count, weight, mean, squares = _row(block, c, site)
        _merge(block.stats[label, c], count, weight, mean, squares)


@kernel
def _remove(block: Block, site: int, label: int) -> None:
    for c in range(len(block.data)):
        count, weight, mean, squares = _row(block, c, site)
        _merge(block.stats[label, c], -count, -weight, mean, -squares)


@inlined
def _is_plain(block: Block, c: int) -> bool:
    """Whether sites differ in their mean alone."""
    return block.varies[c, COUNT] + block.varies[c, WEIGHT] + block.varies[c, SQUARES] == 0


@summing
def _squares_about(mean: float, values: Floats, member: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += member[i] * (values[i] - mean) ** 2
    return total


@kernel
def _tally(block: Block, start: int, labels: Ints, among: Ints) -> None:
    data, stats, member = block.data, block.stats, block.scratch
    few_labels = len(among) <= 32
    for c in range(len(data)):
        if not (few_labels and _is_plain(block, c)):
            for i in range(len(labels)):
                count, weight, mean, squares = _row(block, c, start + i)
                _merge(stats[labels[i], c], count, weight, mean, squares)
    for label in among if few_labels else among[:0]:
        size = mark(labels, label, member)
        for c in range(len(data) if size else 0):
            if _is_plain(block, c):
                count, weight, _, within = _row(block, c, 0)
                values = data[c, MEAN, start : start + len(labels)]
                mean = dot(values, member) / size
                squares = size * within + weight * _squares_about(mean, values, member)
                _merge(stats[label, c], size * count, size * weight, mean, squares)


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    prior, stats, drawn = block.prior, block.stats, block.drawn
    for k in among:
        for c in range(prior.shape[1]):
            centre, spread, shape, rate = _posterior(prior[k, c], stats[k, c])
            log_variance, precision = prior[k, c, KNOWN_LOG_VARIANCE], prior[k, c, RATE]
            if prior[k, c, SHAPE] > 0:
                log_rate = math.log(rate)
                unscaled = next_log_gamma(rng, shape, log_rate - drawn[k, c, LOG_VARIANCE], reflect)
                log_variance = clamp_log(log_rate - unscaled)
                precision = math.exp(-log_variance)
            if reflect and stats[k, c, COUNT]:
                gap = (centre - drawn[k, c, DRAWN_MEAN]) * math.sqrt(
                    drawn[k, c, PRECISION] / precision
                )
            else:
                gap = math.sqrt(spread / precision) * rng.standard_normal()
            drawn[k, c, DRAWN_MEAN] = centre + gap
            drawn[k, c, LOG_VARIANCE], drawn[k, c, PRECISION] = log_variance, precision


@kernel
def _add_scores(block: Block, start: int, count: int, tile: Floats2, among: Ints) -> None:
    data, drawn = block.data, block.drawn
    for k in among:
        scores = tile[k, :count]
        for c in range(drawn.shape[1]):
            centre, values = drawn[k, c, DRAWN_MEAN], data[c, MEAN, start : start + count]
            per_count, per_square = -0.5 * drawn[k, c, LOG_VARIANCE], -0.5 * drawn[k, c, PRECISION]
            if _is_plain(block, c):
                constant = per_count * data[c, COUNT, 0] + per_square * data[c, SQUARES, 0]
                curvature = per_square * data[c, WEIGHT, 0]
                for i in range(count):
                    scores[i] += constant + curvature * (values[i] - centre) ** 2
                continue
            counts, weights = data[c, COUNT, start:], data[c, WEIGHT, start:]
            squares = data[c, SQUARES, start:]
            for i in range(count):
                misfit = squares[i] + weights[i] * (values[i] - centre) ** 2
                scores[i] += per_count * counts[i] + per_square * misfit


class _Normal(Family):
    """The data of a use are values and weights."""

    kernels = Kernels(_predictive, _add, _remove, _tally, _draw, _add_scores)
    widths = (5, 4, 3)

    def features(self) -> Sequence[np.ndarray]:
        use, (values, weights) = self.use, self.use.data
        count, weight = use.total(1.0, self.site_count), use.total(weights, self.site_count)
        if use.is_table(self.site_count):
            return (
                count,
                weight,
                use.total(values, self.site_count),
                np.broadcast_to(0.0, count.shape),
            )
        mean = use.total(weights / weight[use.column, use.site] * values, self.site_count)
        squares = weights * (values - mean[use.column, use.site]) ** 2
        return count, weight, mean, use.total(squares, self.site_count)

    def prepare(self, *hyperparameters: np.ndarray) -> np.ndarray:
        centre, spread, shape, rate = hyperparameters
        positive(shape, rate)
        if not (np.isfinite(centre + spread).all() and (spread >= 0).all()):
            raise InvalidPrior
        return stack(centre, spread, shape, rate, 0.0)

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        centre, spread, shape, rate, _ = np.moveaxis(prior, -1, 0)
        mean, log_variance, precision = np.moveaxis(drawn, -1, 0)
        misfit = precision * (mean - centre) ** 2 / np.where(spread > 0, spread, 1)
        of_mean = -0.5 * (misfit + log_variance * (spread > 0) * (shape > 0))
        return of_mean - (shape * log_variance + rate * precision) * (shape > 0)

    def _variance_output(self, rv: Variable, index: np.ndarray) -> Output:
        is_variance = isinstance(self.reading.op(rv), InvGammaRV)
        return Output(rv, index, np.asarray if is_variance else np.negative)


def weights_of(reading: Reading, sigma: Monomial) -> tuple[np.ndarray, Monomial]:
    known, others = reading.split_known(sigma)
    require(np.all(known > 0))
    return known**-2.0, others


def pick_variance(reading: Reading, sigma: Monomial) -> tuple[Variable, Factor, Monomial]:
    rv, factor, others = reading.pick(sigma, GAMMA_PRIORS)
    require(factor.power == (0.5 if isinstance(reading.op(rv), InvGammaRV) else -0.5))
    return rv, factor, others


class NormalMean(_Normal):
    name = "Normal means"

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        (mu, sigma), y = reading.parameters(rv, NormalRV), reading.observed(rv)
        means, lookup = reading.only(mu, NormalRV)
        weights, scale = weights_of(reading, reading.read(sigma))
        return reading.use((means,), y.shape, lookup, [y, weights], [scale])

    def hyperparameters(self) -> list[Variable]:
        [rv] = self.use.parameters
        prior = self.reading.parameters(rv, NormalRV)
        return [*(self.reading.at_cells(rv, x, self.use.cells) for x in prior), *self.use.given]

    def prepare(self, *hyperparameters: np.ndarray) -> np.ndarray:
        centre, prior_sigma, sigma = hyperparameters
        positive(prior_sigma, np.abs(centre) + 1)
        # A label whose scale is out of range is impossible for as long as it is.
        valid = (sigma > 1e-150) & (sigma < 1e150)
        variance = np.where(valid, sigma, 1.0) ** 2
        log_variance = np.where(valid, np.log(variance), -2 * IMPOSSIBLE)
        return stack(centre, prior_sigma**2 / variance, 0.0, 1 / variance, log_variance)

    def outputs(self, position: np.ndarray) -> list[Output]:
        return [Output(self.use.parameters[0], position[:, DRAWN_MEAN])]


class NormalVariance(_Normal):
    name = "Normal variances"

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        (mu, sigma), y = reading.parameters(rv, NormalRV), reading.observed(rv)
        scale = reading.read(sigma)
        variances, factor, others = pick_variance(reading, scale)
        weights, others = weights_of(reading, others)
        require(not others.factors)
        if reading.sites.facts.fixed(mu):
            y, mu = y - reading.constant(mu), pt.zeros(())
        lookup = Monomial((factor,), scale.site)
        return reading.use((variances,), y.shape, lookup, [y, weights], [reading.read(mu)])

    def hyperparameters(self) -> list[Variable]:
        prior = self.reading.gamma_prior(self.use.parameters[0], self.use.cells)
        return [*self.use.given, pt.zeros(()), *prior]

    def outputs(self, position: np.ndarray) -> list[Output]:
        return [self._variance_output(self.use.parameters[0], position[:, LOG_VARIANCE])]


def _prior_of_means(reading: Reading, means: Variable) -> tuple[Variable, np.ndarray, Monomial]:
    """The variances in the prior of `means`, the entry in each, and the rest of its scale."""
    scale = reading.read(reading.parameters(means, NormalRV)[1])
    require(scale.site is None)
    variances, factor, others = pick_variance(reading, scale)
    return variances, factor.entries(reading.shape(means)).ravel(), others


class NormalInverseGamma(_Normal):
    name = "Normal-inverse-gamma"

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        (mu, sigma), y = reading.parameters(rv, NormalRV), reading.observed(rv)
        (means, lookup), scale = reading.only(mu, NormalRV), reading.read(sigma)
        variances, factor, others = pick_variance(reading, scale)
        weights, others = weights_of(reading, others)
        in_prior, entries, _ = _prior_of_means(reading, means)
        require(in_prior is variances and not others.factors)
        reading.require_paired(entries, cls.cell_count(reading, variances), lookup, factor)
        return reading.use((means, variances), y.shape, lookup * others, [y, weights])

    def hyperparameters(self) -> list[Variable]:
        (means, variances), reading, cells = self.use.parameters, self.reading, self.use.cells
        _, entries, others = _prior_of_means(reading, means)
        centre = reading.at_cells(means, reading.parameters(means, NormalRV)[0], cells)
        relative = reading.monomial_at(others, reading.shape(means), cells)
        return [centre, relative * abs(relative), *reading.gamma_prior(variances, entries[cells])]

    def outputs(self, position: np.ndarray) -> list[Output]:
        means, variances = self.use.parameters
        order = np.argsort(_prior_of_means(self.reading, means)[1])
        of_variances = self._variance_output(variances, position[order, LOG_VARIANCE])
        return [Output(means, position[:, DRAWN_MEAN]), of_variances]
