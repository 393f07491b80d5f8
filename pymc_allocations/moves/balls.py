"""Hamming balls, as tables of offsets that are added to a centre modulo the number of labels."""

import math
from collections.abc import Iterable

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import below
from pymc_allocations.kernels.state import Generator, Ints, Ints2, State


def ball_size(sites: int, radius: int, labels: int) -> int:
    return sum(math.comb(sites, j) * (labels - 1) ** j for j in range(min(radius, sites) + 1))


def _offsets(sites: int, radius: int, labels: int) -> np.ndarray:
    """In reflected order, so that neighbours in the table differ little, and in late places."""
    table = np.zeros((1, 0), np.int64)
    for _ in range(sites):
        counts = np.where((table > 0).sum(1) < radius, labels, 1)
        parent = np.repeat(np.arange(len(table)), counts)
        digit = np.arange(len(parent)) - (counts.cumsum() - counts)[parent]
        digit = np.where(parent % 2, counts[parent] - 1 - digit, digit)
        table = np.column_stack([table[parent], digit])
    return table


class Balls(State):
    offsets: Ints2  # all the tables, padded to the largest block
    first: Ints2  # by block size and radius, where a table begins
    sizes: Ints2
    least_radius: int
    most_radius: int
    label_count: int

    @classmethod
    def of(cls, block_sizes: Iterable[int], radii: range, labels: int) -> "Balls":
        keys = sorted({(size, min(radius, size)) for size in block_sizes for radius in radii})
        widest, tables = keys[-1][0], list[np.ndarray]()
        first, sizes = np.zeros((2, widest + 1, radii[-1] + 1), np.int64)
        for size, radius in keys:
            table = _offsets(size, radius, labels)
            first[size, radius], sizes[size, radius] = sum(map(len, tables)), len(table)
            tables.append(np.pad(table, ((0, 0), (0, widest - size))))
        return cls(np.concatenate(tables), first, sizes, radii[0], radii[-1], labels)


@helper
def draw_ball(balls: Balls, rng: Generator, z: Ints, sites: Ints, centre: Ints) -> tuple[int, int]:
    """Draw a radius, and a centre within it of the sites' labels. Returns its table's rows."""
    radius = balls.least_radius + below(rng, balls.most_radius - balls.least_radius + 1)
    radius = min(radius, len(sites))
    first, size = balls.first[len(sites), radius], balls.sizes[len(sites), radius]
    row = first + below(rng, size)
    for place in range(len(sites)):
        centre[place] = label_in(balls, row, place, z[sites[place]])
    return first, size


@inlined
def label_in(balls: Balls, row: int, place: int, centre: int) -> int:
    label = centre + balls.offsets[row, place]
    return label if label < balls.label_count else label - balls.label_count
