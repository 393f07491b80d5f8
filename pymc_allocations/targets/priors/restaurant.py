"""`ChineseRestaurant`: the Dirichlet and Pitman-Yor processes."""

import math

import numpy as np
from pytensor.graph.basic import Variable
from scipy import special

from pymc_allocations.distributions.partitions import ChineseRestaurantRV
from pymc_allocations.families.family import InvalidPrior
from pymc_allocations.families.reading import Reading
from pymc_allocations.targets.partition import OFFSET
from pymc_allocations.targets.priors.prior import LabelPrior, finite_positive


def _checked(concentration: np.ndarray, discount: np.ndarray) -> tuple[float, float]:
    alpha, d = concentration.item(), discount.item()
    finite_positive(alpha + d, 1 - d)
    if d < 0:
        raise InvalidPrior
    return alpha, d


class Restaurant(LabelPrior):
    name = "Chinese restaurant process"

    def _read(self, reading: Reading, rv: Variable, may_write: bool) -> None:
        self.parameters = reading.parameters(rv, ChineseRestaurantRV)[:2]

    def _prepare(self, *parameters: np.ndarray) -> None:
        alpha, d = _checked(*parameters)
        self.state.numbers[OFFSET] = -d
        self.state.opening[0] = 1.0
        self.state.opening[1:-1] = alpha + d * np.arange(1, self._slots)

    def _log_marginal(self, *parameters: np.ndarray) -> float:
        (alpha, d), sizes = _checked(*parameters), self._sizes
        result = np.log(alpha + d * np.arange(1, len(sizes))).sum()
        result += special.gammaln(sizes - d).sum() - len(sizes) * math.lgamma(1 - d)
        return result + math.lgamma(alpha + 1) - math.lgamma(alpha + self.sites.count)
