"""Poisson counts and exponential times, with exposures, under a Gamma prior on the rate.

Both have the log likelihood `events * log(rate) - time * rate`.
"""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import ExponentialRV, InvGammaRV, PoissonRV
from scipy import special

from pymc_allocations.families.additive import additive_kernels
from pymc_allocations.families.family import Block, Family, Output, feature, positive, stack
from pymc_allocations.families.reading import GAMMA_PRIORS, Reading, Use, are_counts, require
from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import clamp_log, log_rising, next_log_gamma
from pymc_allocations.kernels.state import Generator, Ints
from pymc_allocations.structure.monomial import Monomial


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    prior, stats, score = block.prior[label], block.stats[label], 0.0
    for c in range(len(prior)):
        events, time = feature(block, c, 0, site), feature(block, c, 1, site)
        shape, rate = prior[c, 0] + stats[c, 0], prior[c, 1] + stats[c, 1]
        score += log_rising(shape, events) - shape * math.log1p(time / rate)
        score -= events * math.log(rate + time)
    return score


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    prior, stats, drawn = block.prior, block.stats, block.drawn
    for k in among:
        for c in range(prior.shape[1]):
            shape, log_rate = (
                prior[k, c, 0] + stats[k, c, 0],
                math.log(prior[k, c, 1] + stats[k, c, 1]),
            )
            unscaled = next_log_gamma(rng, shape, drawn[k, c, 0] + log_rate, reflect)
            drawn[k, c, 0] = clamp_log(unscaled - log_rate)
            drawn[k, c, 1] = -math.exp(drawn[k, c, 0])


class GammaRate(Family):
    name = "Gamma rate"
    kernels = additive_kernels(_predictive, _draw)
    shape_count = 1
    widths = (2, 2, 2)

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        [parameter] = reading.parameters(rv, (PoissonRV, ExponentialRV))
        is_count, y = isinstance(reading.op(rv), PoissonRV), reading.observed(rv)
        rate = reading.read(parameter) ** (1 if is_count else -1)
        prior, factor, others = reading.pick(rate, GAMMA_PRIORS)
        exposure, others = reading.split_known(others)
        inverted = isinstance(reading.op(prior), InvGammaRV)
        require(factor.power == (-1 if inverted else 1) and not others.factors)
        unexposed = (exposure == 0) & (y == 0) & is_count
        require(
            np.all((exposure > 0) | unexposed) and (are_counts(y) if is_count else np.all(y >= 0))
        )
        data = [y, exposure] if is_count else [np.ones(()), y * exposure]
        return reading.use((prior,), y.shape, Monomial((factor,), rate.site), data)

    def features(self) -> Sequence[np.ndarray]:
        return [self.use.total(values, self.site_count) for values in self.use.data]

    def hyperparameters(self) -> list[Variable]:
        return self.reading.gamma_prior(self.use.parameters[0], self.use.cells)

    def prepare(self, *shape_and_rate: np.ndarray) -> np.ndarray:
        positive(*shape_and_rate)
        return stack(*shape_and_rate)

    def outputs(self, position: np.ndarray) -> list[Output]:
        [rv] = self.use.parameters
        inverted = isinstance(self.reading.op(rv), InvGammaRV)
        return [Output(rv, position[:, 0], np.negative if inverted else np.asarray)]

    def log_marginal(self, prior: np.ndarray, stats: np.ndarray) -> float:
        shape, rate = np.moveaxis(np.stack([prior + stats, prior]), -1, 0)
        after, before = (special.gammaln(shape) - shape * np.log(rate)).sum((1, 2))
        return after - before

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return (prior * drawn).sum(-1)
