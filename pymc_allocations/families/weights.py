"""The labels' own probabilities: Dirichlet weights, or a Beta rate of Bernoulli labels.

A column is one vector of weights. The single feature is each site's column, or -1 for none.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import (
    BernoulliRV,
    BetaRV,
    CategoricalRV,
    DirichletRV,
    MultinomialRV,
)

from pymc_allocations.families.additive import add_constant, mark
from pymc_allocations.families.dirichlet_multinomial import draw_log_simplex
from pymc_allocations.families.family import Block, Family, Kernels, Output, log_beta, positive
from pymc_allocations.families.reading import Reading, Use, require
from pymc_allocations.kernels.compile import inlined, kernel
from pymc_allocations.kernels.state import Floats2, Generator, Ints
from pymc_allocations.structure.monomial import Monomial


@inlined
def _column(block: Block, site: int) -> int:
    return int(block.data[0, 0, site * block.varies[0, 0]])


@inlined
def _count(block: Block, site: int, label: int, change: float) -> None:
    column = _column(block, site)
    if column >= 0:
        block.stats[label, column, 0] += change


@kernel
def _predictive(block: Block, site: int, label: int) -> float:
    c = _column(block, site)
    return math.log(block.prior[label, c, 0] + block.stats[label, c, 0]) if c >= 0 else 0.0


@kernel
def _add(block: Block, site: int, label: int) -> None:
    _count(block, site, label, 1.0)


@kernel
def _remove(block: Block, site: int, label: int) -> None:
    _count(block, site, label, -1.0)


@kernel
def _tally(block: Block, start: int, labels: Ints, among: Ints) -> None:
    if block.varies[0, 0] or len(block.stats) > 16:
        for i in range(len(labels)):
            _count(block, start + i, labels[i], 1.0)
    else:
        for label in among:
            _count(block, start, label, mark(labels, label, block.scratch))


@kernel
def _draw(block: Block, rng: Generator, reflect: int, among: Ints) -> None:
    prior, stats, drawn = block.prior, block.stats, block.drawn
    for c in range(prior.shape[1]):
        draw_log_simplex(
            rng, prior[:, c, 0], stats[:, c, 0], drawn[:, c, 0], drawn[:, c, 1], reflect
        )


@kernel
def _add_scores(block: Block, start: int, count: int, tile: Floats2, among: Ints) -> None:
    drawn = block.drawn
    for label in among:
        if not block.varies[0, 0]:
            add_constant(tile[label, :count], drawn[label, _column(block, 0), 0])
            continue
        for i in range(count):
            column = _column(block, start + i)
            if column >= 0:
                tile[label, i] += drawn[label, column, 0]


def _log_odds(centred_log_of_no: np.ndarray) -> np.ndarray:
    return -2 * centred_log_of_no


class Weights(Family):
    name = "weights"
    kernels = Kernels(_predictive, _add, _remove, _tally, _draw, _add_scores)
    shape_count = 1
    widths = (1, 1, 2)
    work = 0

    @classmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        sites = reading.sites
        own = [pair for pair in sites.parts if pair[0].rv is rv]
        require(own)
        (coding, span), count = own[0], sites.label_count
        *_, weights = reading.parameters(rv, (BernoulliRV, CategoricalRV, MultinomialRV))
        if isinstance(reading.op(rv), BernoulliRV):
            prior, lookup = reading.only(weights, BetaRV)
            require(count == 2 and coding.is_label)
        else:
            prior, lookup = reading.only(weights, DirichletRV, core=1)
            listed = coding.is_label and isinstance(reading.op(rv), CategoricalRV)
            require(count == reading.shape(prior)[-1] and (coding.one_hot or listed))
        require(lookup.site is None)
        [factor] = lookup.factors
        vectors, column = np.unique(factor.table[factor.column, 0], return_inverse=True)
        cells = vectors[:, None] * count + np.arange(count)
        factor = replace(factor, column=column.reshape(factor.column.shape), table=cells)
        site = np.arange(span.start, span.stop).reshape(coding.shape)
        return reading.use((prior,), coding.shape, Monomial((factor,), site), [])

    @classmethod
    def cell_count(cls, reading: Reading, rv: Variable) -> int:
        return math.prod(reading.shape(rv)) * (2 if isinstance(reading.op(rv), BetaRV) else 1)

    def features(self) -> Sequence[np.ndarray]:
        column = np.full((1, self.site_count), -1.0)
        column[0, self.use.site] = self.use.column
        return [column]

    def hyperparameters(self) -> list[Variable]:
        [rv], cells = self.use.parameters, self.use.cells
        parameters = self.reading.parameters(rv, (BetaRV, DirichletRV))
        if len(parameters) == 1:
            return [self.reading.at_cells(rv, parameters[0], cells)]
        no_and_yes = [self.reading.at_cells(rv, x, cells[:, 0] // 2) for x in parameters[::-1]]
        return [pt.stack(no_and_yes, axis=-1)]

    def prepare(self, *alpha: np.ndarray) -> np.ndarray:
        positive(*alpha)
        return alpha[0][..., None]

    def outputs(self, position: np.ndarray) -> list[Output]:
        [rv] = self.use.parameters
        index = position[:, 1].reshape(-1, self.use.cells.shape[1])[:, :-1]
        return [
            Output(rv, index, _log_odds if isinstance(self.reading.op(rv), BetaRV) else np.asarray)
        ]

    def log_marginal(self, prior: np.ndarray, stats: np.ndarray) -> float:
        return log_beta(prior + stats, 0) - log_beta(prior, 0)

    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return prior[..., 0] * drawn[..., 0]
