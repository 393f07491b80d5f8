"""What warm-up learns: a normal approximation of the posterior, and a step size."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAX_DENSE = 300  # Beyond it, a dense matrix costs more than most gradients.


class Frame(NamedTuple):
    """The normal law of `centre + scales * (root @ u)`; an empty root is the identity."""

    centre: np.ndarray
    scales: np.ndarray
    root: np.ndarray
    inverse: np.ndarray

    @classmethod
    def diagonal(cls, centre: np.ndarray, scales: np.ndarray) -> "Frame":
        return cls(centre, scales, np.zeros((0, 0)), np.zeros((0, 0)))

    def coordinates(self, positions: np.ndarray) -> np.ndarray:
        return _turned((positions - self.centre) / self.scales, self.inverse)

    def position(self, coordinates: np.ndarray) -> np.ndarray:
        return self.centre + self.scales * _turned(coordinates, self.root)

    def gradient(self, by_coordinates: np.ndarray) -> np.ndarray:
        return _turned(by_coordinates, self.inverse) / self.scales

    def misfit(self, positions: np.ndarray, gradients: np.ndarray) -> float:
        """Fisher's divergence: a standard normal has the gradient `-u` at `u`."""
        by_coordinates = _turned(gradients * self.scales, self.root)
        return np.square(by_coordinates + self.coordinates(positions)).mean()


def _turned(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return vectors @ matrix if len(matrix) else vectors


def _powers(matrix: np.ndarray) -> Callable[[float], np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    return lambda power: (vectors * values.clip(1e-14 * values[-1]) ** power) @ vectors.T


def _fit(positions: np.ndarray, gradients: np.ndarray, before: np.ndarray, dense: bool) -> Frame:
    scales = np.sqrt((positions - positions[0]).std(0) / (gradients - gradients[0]).std(0))
    scales = np.where(np.isfinite(scales) & (scales > 0), scales, before)
    # Far from the typical set, the gradient would point to a centre that swamps the digits.
    mean, slope = positions.mean(0), (gradients.mean(0) * scales).clip(-10, 10)
    if not dense:
        return Frame.diagonal(mean + scales * slope, scales)
    ridge = 1e-6 * np.eye(len(scales))
    spread = np.cov((positions - mean) / scales, rowvar=False) + ridge
    curvature = _powers(np.cov(gradients * scales, rowvar=False) + ridge)
    # The geometric mean of the positions' covariance and the inverse of the gradients'.
    inner = _powers(curvature(0.5) @ spread @ curvature(0.5))(0.5)
    covariance = _powers(curvature(-0.5) @ inner @ curvature(-0.5))
    return Frame(mean + scales * (covariance(1) @ slope), scales, covariance(0.5), covariance(-0.5))


@np.errstate(all="ignore")
def fit_frame(positions: np.ndarray, gradients: np.ndarray, before: Frame) -> Frame:
    """Minimise the misfit, which for a normal posterior is exact after a draw for each dimension.

    Correlations are fitted only if that is better on draws that were held out.
    """
    (count, size), dense = positions.shape, False
    if not np.isfinite(np.square(gradients).sum() + np.square(positions).sum()):
        return before
    if 1 < size <= _MAX_DENSE and (split := 3 * count // 4) > size + 5:
        trials = (
            _fit(positions[:split], gradients[:split], before.scales, x) for x in (False, True)
        )
        plain, full = (x.misfit(positions[split:], gradients[split:]) for x in trials)
        dense = full < plain
    return _fit(positions, gradients, before.scales, dense)


class StepSize:
    """Stochastic approximation whose gain falls only when the error changes sign (Kesten's rule).

    `settled` is usable at any time, since PyMC 5 does not say when tuning will end.
    """

    def __init__(self, start: float, target: float) -> None:
        self._log = self._mean = math.log(start)
        self._target, self._reversals, self._error = target, 0, 0.0

    @property
    def trial(self) -> float:
        return math.exp(self._log)

    @property
    def settled(self) -> float:
        return math.exp(self._mean)

    def update(self, acceptance: float) -> None:
        error = acceptance - self._target
        self._reversals += error * self._error < 0
        self._log = max(self._log + error / (1 + self._reversals) ** 0.6, -300.0)
        self._mean += (self._log - self._mean) / (1 + self._reversals)
        self._error = error
