"""The prior of one label given the others, under `DirichletCategorical` and `ChineseRestaurant`."""

import numpy as np

from pymc_allocations.analysis.fit import Fit
from pymc_allocations.distributions.partitions import ChineseRestaurantRV
from pymc_allocations.structure.ops import bare


class Urn:
    """Log weights by label and row, which are not normalised."""

    def __init__(self, fit: Fit) -> None:
        node = bare(fit.graph.draws[fit.coding.rv]).owner
        parameters = node.op.dist_params(node)[:2]
        self._fit, self._is_restaurant = fit, isinstance(node.op, ChineseRestaurantRV)
        self._needs = fit.graph.needs(parameters)
        self._evaluate = fit.graph.evaluator(parameters, fit.total)

    def _parameters(self, draw: int) -> list[float]:
        return [x.item() for x in self._evaluate(self._fit.point(draw, self._needs))]

    def available(self, draw: int) -> int:
        """How many labels, from 0 up, a row can take."""
        return self._fit.label_count if self._is_restaurant else int(self._parameters(draw)[0])

    def for_new_row(self, draw: int) -> np.ndarray:
        """The weights of one more row."""
        sizes = np.bincount(self._fit.stored_labels(draw), minlength=self._fit.label_count)
        return self._weights(sizes[:, None], draw)

    def for_each_row(self, draw: int) -> np.ndarray:
        """The weights of each row when it is taken out."""
        labels = self._fit.stored_labels(draw)
        used, position = np.unique(labels, return_inverse=True)
        sizes = np.bincount(labels, minlength=self._fit.label_count)[:, None]
        without_one = sizes - (np.arange(len(sizes))[:, None] == used)
        return self._weights(without_one, draw)[:, position]

    def _weights(self, sizes: np.ndarray, draw: int) -> np.ndarray:
        if self._is_restaurant:
            concentration, discount = self._parameters(draw)
            occupied = np.count_nonzero(sizes, axis=0)
            opening = np.where(occupied, concentration + discount * occupied, 1.0)
            share = opening / np.maximum(len(sizes) - occupied, 1)
            return np.log(np.where(sizes > 0, sizes - discount, share))
        count, concentration = self._parameters(draw)
        allowed = np.arange(len(sizes))[:, None] < count
        return np.where(allowed, np.log(sizes + concentration), -np.inf)
