"""What the two multivariate normal families share.

Each site has at most one observation. The features are its coordinates and then a count. The
statistics begin with the mean and the count; `drawn` with the mean, the log of the normalising
constant, and the inverse of the covariance's Cholesky factor.
"""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.families.additive import add_multiple
from pymc_allocations.families.family import Block, Family, InvalidPrior
from pymc_allocations.families.reading import Reading, Use, require
from pymc_allocations.kernels.compile import inlined, kernel
from pymc_allocations.kernels.numerics import fill
from pymc_allocations.kernels.state import Floats2, Ints


@inlined
def dimension(block: Block) -> int:
    return block.data.shape[1] - 1


@inlined
def is_observed(block: Block, site: int) -> bool:
    return block.data[0, dimension(block), site] > 0


@inlined
def shift_mean(block: Block, site: int, label: int, sign: float) -> None:
    """Add or remove a site's observation in a component's mean and count."""
    d, cell = dimension(block), block.stats[label, 0]
    if not is_observed(block, site):
        return
    cell[d] += sign
    for j in range(d):
        cell[j] = cell[j] + sign * (block.data[0, j, site] - cell[j]) / cell[d] if cell[d] else 0.0


@kernel
def add_scores(block: Block, start: int, count: int, tile: Floats2, among: Ints) -> None:
    d, data = dimension(block), block.data[0]
    whitened, counts = block.scratch[:count], data[d, start:]
    for label in among:
        drawn, scores = block.drawn[label, 0], tile[label, :count]
        add_multiple(scores, drawn[d], counts[:count])
        for row in range(d):
            fill(whitened, 0.0)
            for j in range(row + 1):
                entry, centre, values = drawn[d + 1 + row * d + j], drawn[j], data[j, start:]
                for i in range(count if entry else 0):
                    whitened[i] += entry * (values[i] - centre)
            for i in range(count):
                scores[i] -= 0.5 * counts[i] * whitened[i] ** 2


def cholesky(matrices: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        raise InvalidPrior from None


def flatten(*arrays: np.ndarray) -> np.ndarray:
    """Join arrays by column and label along one last axis."""
    return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)


class Multivariate(Family):
    def __init__(self, reading: Reading, use: Use) -> None:
        super().__init__(reading, use)
        require(len(use.cells) == 1 and np.bincount(use.site).max() == 1)
        self.dimension: int = use.data[0].shape[1]
        require(reading.shape(use.parameters[0])[-1] == self.dimension)

    @classmethod
    def cell_count(cls, reading: Reading, rv: Variable) -> int:
        return math.prod(reading.shape(rv)[:-1])

    @property
    def work(self) -> int:
        return 1 + self.dimension**2 // 4

    def features(self) -> Sequence[np.ndarray]:
        return [self.use.total(values, self.site_count) for values in (*self.use.data[0].T, 1.0)]
