"""Slice sampling of a point's entries, one after another (Neal 2003)."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymc_allocations.moves.move import SAMPLING, Point

_MAX_WIDTHS = 20


def _slice_step(
    density: Callable[[float], float], start: float, width: float, rng: np.random.Generator
) -> float:
    """Stepping out and shrinking."""
    level = density(start) - rng.exponential()
    low, left = start - width * rng.random(), int(_MAX_WIDTHS * rng.random())
    high, right = low + width, _MAX_WIDTHS - 1 - left
    while left and density(low) > level:
        low, left = low - width, left - 1
    while right and density(high) > level:
        high, right = high + width, right - 1
    while (value := rng.uniform(low, high)) != start and not density(value) > level:
        low, high = (value, high) if value < start else (low, value)
    return value


class Slicer:
    """Updates the variables with these `names`, and tunes a width for each entry."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._widths: dict[tuple[str, int], float] = defaultdict(lambda: 2.0)

    def update(
        self, point: Point, density: Callable[[Point], float], rng: np.random.Generator, phase: int
    ) -> None:
        def along(name: str, position: int, value: float) -> float:
            point[name].flat[position] = value
            return density(point)

        for name in self._names:
            point[name] = point[name].copy()
            for position, start in enumerate(point[name].ravel().tolist()):
                width = self._widths[name, position]
                with np.errstate(all="ignore"):
                    value = _slice_step(partial(along, name, position), start, width, rng)
                point[name].flat[position] = value
                if phase != SAMPLING:
                    self._widths[name, position] += 0.1 * (4 * abs(value - start) - width)
