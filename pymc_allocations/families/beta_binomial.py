"""Bernoulli and binomial outcomes under a Beta prior. The features are successes and trials."""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import BernoulliRV, BetaRV, BinomialRV

from pymc_allocations.families.additive import additive_kernels
from pymc_allocations.families.family import (
    Block,
    Family,
    Output,
    feature,
    log_beta,
    positive,
    stack,
)
from pymc_allocations.families.reading import Reading, Use, are_counts, require
from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import (
    MIN_REFLECTED_SHAPE,
    clamp_log,
    draw_log_gamma,
    log_add,
    log_rising,
)
from pymc_allocations.kernels.state import Generator, Ints


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    prior, stats = block.prior[label], block.stats[label]
    score, product = 0.0, 1.0
    for c in range(len(prior)):
        successes, trials = feature(block, c, 0, site), feature(block, c, 1, site)
        alpha, beta = prior[c, 0] + stats[c, 0], prior[c, 1] + (stats[c, 1] - stats[c, 0])
        if trials == 1 and product > 1e-100:  # Many Bernoulli columns share one logarithm.
            product *= (alpha if successes else beta) / (alpha + beta)
        else:
            score += log_rising(alpha, successes) + log_rising(beta, trials - successes)
            score -= log_rising(alpha + beta, trials)
    return score + math.log(product)


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    prior, stats, drawn = block.prior, block.stats, block.drawn
    for k in among:
        for c in range(prior.shape[1]):
            alpha = prior[k, c, 0] + stats[k, c, 0]
            beta = prior[k, c, 1] + (stats[k, c, 1] - stats[k, c, 0])
            mirrored = reflect and min(alpha, beta) >= MIN_REFLECTED_SHAPE
            if mirrored:
                log_odds = 2 * math.log(alpha / beta) - drawn[k, c, 0]
            else:
                log_odds = clamp_log(draw_log_gamma(rng, alpha) - draw_log_gamma(rng, beta))
            log_no = -log_add(0.0, log_odds)
            gain = alpha * (log_odds - drawn[k, c, 0]) + (alpha + beta) * (log_no - drawn[k, c, 1])
            if not mirrored or rng.random() < math.exp(gain):
                drawn[k, c, 0], drawn[k, c, 1] = log_odds, log_no


class BetaBinomial(Family):
    name = "Beta-binomial"
    kernels = additive_kernels(_predictive, _draw)
    shape_count = 2
    widths = (2, 2, 2)

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        *size, probability = reading.parameters(rv, (BernoulliRV, BinomialRV))
        y, trials = reading.observed(rv), reading.constant(size[0]) if size else np.ones(())
        require(are_counts(y) and are_counts(trials - y))
        prior, lookup = reading.only(probability, BetaRV)
        return reading.use((prior,), y.shape, lookup, [y, trials])

    def features(self) -> Sequence[np.ndarray]:
        return [self.use.total(values, self.site_count) for values in self.use.data]

    def hyperparameters(self) -> list[Variable]:
        [rv] = self.use.parameters
        parameters = self.reading.parameters(rv, BetaRV)
        return [self.reading.at_cells(rv, x, self.use.cells) for x in parameters]

    def prepare(self, *alpha_and_beta: np.ndarray) -> np.ndarray:
        positive(*alpha_and_beta)
        return stack(*alpha_and_beta)

    def outputs(self, position: np.ndarray) -> list[Output]:
        return [Output(self.use.parameters[0], position[:, 0])]

    def log_marginal(self, prior: np.ndarray, stats: np.ndarray) -> float:
        outcomes = stack(stats[..., 0], stats[..., 1] - stats[..., 0])
        return log_beta(prior + outcomes, -1) - log_beta(prior, -1)

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return prior[..., 0] * drawn[..., 0] + prior.sum(-1) * drawn[..., 1]
