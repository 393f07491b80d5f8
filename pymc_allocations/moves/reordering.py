"""Exchange the parameters of two components, where the priors tell components apart.

A `Walker` keeps its coordinates and changes its `order`, so what was fitted in one labelling
serves in all. An order is a linear map of unit Jacobian, so any order is a valid proposal.
"""

import itertools
import math

import numpy as np

from pymc_allocations.moves.labels import is_simplex
from pymc_allocations.moves.walker import DENSITY, Walker, settle
from pymc_allocations.structure.components import find_components
from pymc_allocations.targets.marginal import Marginal

_OUT_OF_REACH = 50.0  # A fall in the log density.


class Exchanges:
    """Where each label's values lie in a `Walker`'s extended vector of `size` entries."""

    def __init__(self, marginal: Marginal) -> None:
        sites, self._marginal = marginal.sites, marginal
        self._labels, axes = sites.label_count, find_components(sites).all_axes
        self.left_out = np.full(marginal.size, marginal.size)
        self.size = marginal.size + 1
        self._places: list[tuple[np.ndarray, list[int]]] = []
        for rv, (_, span, shape) in zip(marginal.parameters, marginal.parts, strict=True):
            places = np.arange(span.start, span.stop).reshape(shape)
            if is_simplex(sites.graph, rv, len(shape) - 1):
                last = self.size + np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
                self.left_out[places], self.size = last, self.size + last.size
                places = np.concatenate([places, last], axis=-1)
            own = [i for i, n in enumerate(places.shape) if (rv, i) in axes and n == self._labels]
            if own:
                self._places.append((places, own))
        self._orders: dict[tuple[int, int], np.ndarray] = {}

    def _order(self, first: int, second: int) -> np.ndarray:
        if (first, second) not in self._orders:
            labels, order = np.arange(self._labels), np.arange(self.size)
            labels[[first, second]] = second, first
            for places, axes in self._places:
                moved = places
                for axis in axes:
                    moved = moved.take(labels, axis)
                order[places] = moved
            self._orders[first, second] = order
        return self._orders[first, second]

    def extended(self, position: np.ndarray) -> np.ndarray:
        values = -np.bincount(self.left_out, position, self.size)
        values[: len(position)] = position
        return values

    def matter(self, position: np.ndarray) -> bool:
        """Whether an exchange is within reach, and no symmetry, which would only blur a trace."""
        density, values = self._marginal.log_density, self.extended(position)
        pairs = itertools.combinations(range(self._labels), 2)
        found = np.array([density(values[self._order(*x)[: len(position)]]) for x in pairs])
        here = density(position)
        differ = ~np.isclose(found, here, rtol=1e-11, atol=1e-8)
        return bool(np.any(differ & (found > here - _OUT_OF_REACH)))

    def attempt(self, walker: Walker) -> bool:
        rng, order, before = walker.rng, walker.order.copy(), walker.current[DENSITY, 0]
        first, second = divmod(
            int(rng.integers(self._labels * (self._labels - 1))), self._labels - 1
        )
        walker.order[:] = order[self._order(first, second + (second >= first))]
        walker.known[:] = 0
        if -rng.exponential() < settle(walker, 0) - before:
            return True
        walker.order[:], walker.current[DENSITY, 0], walker.known[:] = order, before, 0
        return False
