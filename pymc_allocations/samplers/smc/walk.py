"""Proposals for the continuous variables, from a Student t fitted to the particles.

A Crank-Nicolson step of length 1 is an independent draw from the t, and a short one is a random
walk. Each is reversible under the t, and lengths are chosen by how far they last carried particles.
"""

import math
from collections.abc import Iterator

import numpy as np

_FREEDOM = 8
_LENGTHS = 2.0 ** -np.arange(0, 8, 0.5)
_EXPLORATION = 0.15  # The share of proposals whose length is uniform.
_BATCH = 1024


class Walk:
    def __init__(self, dimension: int, rng: np.random.Generator) -> None:
        self._dimension, self._rng = dimension, rng
        self._tried, self._accepted = np.ones(len(_LENGTHS)), np.ones(len(_LENGTHS))

    def fit(self, numbers: np.ndarray, weights: np.ndarray) -> None:
        """Begin a stage."""
        self._mean = weights @ numbers
        gaps = (numbers - self._mean) * np.sqrt(weights)[:, None]
        # A population that is small for its dimension tells little about correlations.
        doubt = min(self._dimension * np.square(weights).sum(), 1.0)
        scales = np.sqrt(np.square(gaps).sum(0))
        scales = np.where(scales > 1e-14 * np.abs(self._mean), scales, 1.0)
        standard = gaps / scales
        root = np.linalg.cholesky((1 - doubt) * standard.T @ standard + doubt * np.eye(len(scales)))
        self._root, self._whitening = scales[:, None] * root, np.linalg.inv(root) / scales

        reach = _LENGTHS**2 * (self._accepted + 1e-9) / np.maximum(self._tried, 1)
        chances = _EXPLORATION / len(reach) + (1 - _EXPLORATION) * reach / reach.sum()
        self._noise = self._noises(chances)
        self._tried[:] = self._accepted[:] = 0

    def _noises(self, chances: np.ndarray) -> Iterator[tuple[int, float, np.ndarray, float]]:
        rng = self._rng
        while True:
            yield from zip(
                rng.choice(len(chances), _BATCH, p=chances).tolist(),
                rng.chisquare(self._dimension + _FREEDOM, _BATCH).tolist(),
                rng.standard_normal((_BATCH, self._dimension)),
                rng.standard_exponential(_BATCH).tolist(),
                strict=True,
            )

    def propose(self, numbers: np.ndarray) -> tuple[np.ndarray, float]:
        """New numbers, and the least gain in log density at which they are to be accepted."""
        self._rung, chi_square, normal, exponential = next(self._noise)
        length, before = _LENGTHS[self._rung], self._whitening @ (numbers - self._mean)
        spread = _FREEDOM + before @ before
        after = math.sqrt(1 - length**2) * before + length * math.sqrt(spread / chi_square) * normal
        self._tried[self._rung] += 1
        gain = 0.5 * (self._dimension + _FREEDOM) * math.log(spread / (_FREEDOM + after @ after))
        return self._mean + self._root @ after, gain - exponential

    def accept(self) -> None:
        """Note that the last proposal was accepted."""
        self._accepted[self._rung] += 1
