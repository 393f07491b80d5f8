"""Categorical and multinomial outcomes under a Dirichlet prior. The features count each level."""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import CategoricalRV, DirichletRV, MultinomialRV

from pymc_allocations.families.additive import additive_kernels
from pymc_allocations.families.family import Block, Family, Output, feature, log_beta, positive
from pymc_allocations.families.reading import Reading, Use, are_counts, require
from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import clamp_log, draw_log_gamma, log_rising, next_log_gamma
from pymc_allocations.kernels.state import Generator, Ints


@helper
def draw_log_simplex(
    rng: Generator,
    alpha: np.ndarray,
    counts: np.ndarray,
    logs: np.ndarray,
    centred: np.ndarray,
    reflect: int,
) -> None:
    """Draw log probabilities, and the same less their mean, which is PyMC's simplex transform."""
    top, shape = -math.inf, 0.0
    for j in range(len(alpha)):
        shape += alpha[j] + counts[j]
    # Times an independent total, the last probabilities are independent Gamma variables.
    log_total = draw_log_gamma(rng, shape) if reflect else 0.0
    for j in range(len(alpha)):
        logs[j] = next_log_gamma(rng, alpha[j] + counts[j], logs[j] + log_total, reflect)
        top = max(top, logs[j])
    total, mean = 0.0, 0.0
    for j in range(len(alpha)):
        logs[j] = clamp_log(logs[j] - top)
        total += math.exp(logs[j])
        mean += logs[j] / len(alpha)
    for j in range(len(alpha)):
        centred[j] = logs[j] - mean
        logs[j] -= math.log(total)


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    prior, stats, score = block.prior[label], block.stats[label], 0.0
    for c in range(prior.shape[0]):
        seen, trials = 0.0, 0.0
        for level in range(prior.shape[1]):
            count, alpha = feature(block, c, level, site), prior[c, level] + stats[c, level]
            score += log_rising(alpha, count)
            seen += alpha
            trials += count
        score -= log_rising(seen, trials)
    return score


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    prior, stats, drawn = block.prior, block.stats, block.drawn
    levels = prior.shape[2]
    for k in among:
        for c in range(prior.shape[1]):
            draw_log_simplex(
                rng, prior[k, c], stats[k, c], drawn[k, c, :levels], drawn[k, c, levels:], reflect
            )


class DirichletMultinomial(Family):
    name = "Dirichlet-multinomial"
    kernels = additive_kernels(_predictive, _draw)
    shape_count = 1

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        *size, probabilities = reading.parameters(rv, (CategoricalRV, MultinomialRV))
        prior, lookup = reading.only(probabilities, DirichletRV, core=1)
        y, levels = reading.observed(rv), reading.shape(prior)[-1]
        require(are_counts(y) and y.size * (1 if size else levels) < 10**8)
        if size:
            require(y.shape[-1] == levels and np.all(y.sum(-1) == reading.constant(size[0])))
            return reading.use((prior,), y.shape[:-1], lookup, [y])
        require(np.all(y < levels))
        return reading.use((prior,), y.shape, lookup, [y[..., None] == np.arange(levels)])

    @classmethod
    def cell_count(cls, reading: Reading, rv: Variable) -> int:
        return math.prod(reading.shape(rv)[:-1])

    @property
    def widths(self) -> tuple[int, int, int]:
        levels = self.use.data[0].shape[1]
        return levels, levels, 2 * levels

    @property
    def work(self) -> int:
        return len(self.use.cells) * self.widths[0]

    def features(self) -> Sequence[np.ndarray]:
        return [self.use.total(counts, self.site_count) for counts in self.use.data[0].T]

    def hyperparameters(self) -> list[Variable]:
        [rv] = self.use.parameters
        [alpha] = self.reading.parameters(rv, DirichletRV)
        return [self.reading.at_cells(rv, alpha, self.use.cells, core=1)]

    def prepare(self, *alpha: np.ndarray) -> np.ndarray:
        positive(*alpha)
        return alpha[0]

    def outputs(self, position: np.ndarray) -> list[Output]:
        return [Output(self.use.parameters[0], position[:, self.widths[0] : -1])]

    def log_marginal(self, prior: np.ndarray, stats: np.ndarray) -> float:
        return log_beta(prior + stats, -1) - log_beta(prior, -1)

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return (prior * drawn[..., : self.widths[0]]).sum(-1)
