"""The range of a discrete distribution, from its Op and the bounds of its parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.distributions.censored import CensoredRV
from pymc.distributions.discrete import DiscreteUniformRV, DiscreteWeibullRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RandomVariable

from pymc_allocations.distributions.pairings import PairingRV
from pymc_allocations.distributions.partitions import PartitionRV
from pymc_allocations.structure.bounds import Bounds, Interval, hull
from pymc_allocations.structure.facts import Facts
from pymc_allocations.structure.ops import REARRANGING, bare, op_of

_COUNTS = (random.PoissonRV, random.NegBinomialRV, DiscreteWeibullRV)


def support_bounds(draw: Variable, facts: Facts, bounds: Bounds) -> Interval | None:
    """Limits on the values of a random draw, or None if its distribution does not show any."""

    def of_draw(variable: Variable) -> Interval | None:
        variable = bare(variable)
        if isinstance(op_of(variable), REARRANGING):
            inner = of_draw(variable.owner.inputs[0])
            return inner and hull(inner)
        return of_op(variable.owner.op, variable.owner.inputs) if variable.owner else None

    def of_op(op: Any, inputs: Sequence[Variable]) -> Interval | None:
        if isinstance(op, RandomVariable):
            return of_distribution(op, inputs[2:])
        if isinstance(op, TruncatedRV | CensoredRV):
            truncated = isinstance(op, TruncatedRV)
            base = of_op(op.base_rv_op, inputs[:-2]) if truncated else of_draw(inputs[0])
            low, high = base or (-np.inf, np.inf)
            lower, upper = bounds(inputs[-2]), bounds(inputs[-1])
            return np.clip(low, lower[0], upper[0]), np.clip(high, lower[1], upper[1])
        if isinstance(op, MixtureRV):
            parts: list[Any] = [of_draw(component) for component in inputs[2:]]
            return None if any(part is None for part in parts) else hull(*parts)
        if isinstance(op, PairingRV):
            return op.lowest, bounds(inputs[-1])[1] - 1
        if isinstance(op, DiracDeltaRV):
            return bounds(inputs[-1])
        if type(op).__name__ == "DiscreteMarkovChainRV":  # Of pymc_extras, which may be absent.
            shape = facts.shape(inputs[0])
            return (0, shape[-1] - 1) if shape else None
        return (0, np.inf) if isinstance(op, _COUNTS) else None

    def of_distribution(op: RandomVariable, parameters: Sequence[Variable]) -> Interval | None:
        if isinstance(op, random.BernoulliRV):
            return 0, 1
        if isinstance(op, random.CategoricalRV):
            shape = facts.shape(parameters[0])
            return (0, shape[-1] - 1) if shape else None
        if isinstance(op, PartitionRV):
            return 0, hull(bounds(parameters[-1]))[1] - 1
        if isinstance(op, DiscreteUniformRV):
            return bounds(parameters[0])[0], bounds(parameters[1])[1]
        if isinstance(op, random.BinomialRV | random.BetaBinomialRV):
            return 0, bounds(parameters[0])[1]
        if isinstance(op, random.MultinomialRV):
            return 0, hull(bounds(parameters[0]))[1]
        if isinstance(op, random.HyperGeometricRV):
            return 0, np.minimum(bounds(parameters[0])[1], bounds(parameters[2])[1])
        if isinstance(op, random.GeometricRV):
            return 1, np.inf
        return (0, np.inf) if isinstance(op, _COUNTS) else None

    return of_draw(draw)


def is_pairing(rv: Variable) -> bool:
    """Whether a variable is a permutation or a matching."""
    return isinstance(op_of(rv), PairingRV)


def is_partition(rv: Variable) -> bool:
    """Whether a variable is `DirichletCategorical` or `ChineseRestaurant`."""
    return isinstance(op_of(rv), PartitionRV)


def is_selection_matrix(draw: Variable, bounds: Bounds) -> bool:
    """Whether every row of a random draw is one-hot."""
    draw = bare(draw)
    if not isinstance(op_of(draw), random.MultinomialRV):
        return False
    return hull(bounds(draw.owner.inputs[2])) == (1, 1)
