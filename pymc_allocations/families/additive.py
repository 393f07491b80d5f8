"""Kernels shared by the families whose statistics are plain sums of features.

Their log likelihood is the features times the first entries of `drawn`.
"""

from pymc_allocations.families.family import Block, Kernels, feature
from pymc_allocations.kernels.compile import inlined, kernel, summing
from pymc_allocations.kernels.state import Floats, Floats2, Ints


@inlined
def _shift(block: Block, site: int, label: int, sign: float) -> None:
    stats = block.stats[label]
    for column in range(stats.shape[0]):
        for index in range(stats.shape[1]):
            # Rounding must not leave a negative sum.
            total = stats[column, index] + sign * feature(block, column, index, site)
            stats[column, index] = max(total, 0.0)


@kernel
def _add(block: Block, site: int, label: int) -> None:
    _shift(block, site, label, 1.0)


@kernel
def _remove(block: Block, site: int, label: int) -> None:
    _shift(block, site, label, -1.0)


@summing
def mark(labels: Ints, label: int, member: Floats) -> float:
    """Set `member` to 1 where `labels` is `label` and to 0 elsewhere; return the count."""
    count = 0.0
    for i in range(len(labels)):
        member[i] = 1.0 if labels[i] == label else 0.0
        count += member[i]
    return count


@summing
def dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@inlined
def add_multiple(totals: Floats, factor: float, values: Floats) -> None:
    for i in range(len(values)):
        totals[i] += factor * values[i]


@inlined
def add_constant(totals: Floats, value: float) -> None:
    for i in range(len(totals)):
        totals[i] += value


@kernel
def _tally(block: Block, start: int, labels: Ints) -> None:
    data, varies, stats, member = block.data, block.varies, block.stats, block.scratch
    for label in range(len(stats)):
        count = mark(labels, label, member)
        if count == 0:
            continue
        for column in range(data.shape[0]):
            for index in range(data.shape[1]):
                values = data[column, index, start : start + len(labels)]
                total = dot(values, member) if varies[column, index] else count * values[0]
                stats[label, column, index] += total


@kernel
def _add_scores(block: Block, start: int, count: int, tile: Floats2) -> None:
    data, varies, drawn = block.data, block.varies, block.drawn
    for label in range(len(drawn)):
        scores, constant = tile[label, :count], 0.0
        for column in range(data.shape[0]):
            for index in range(data.shape[1]):
                values = data[column, index, start : start + count]
                if varies[column, index]:
                    add_multiple(scores, drawn[label, column, index], values)
                else:
                    constant += drawn[label, column, index] * values[0]
        add_constant(scores, constant)


def additive_kernels(predictive: kernel, draw: kernel) -> Kernels:
    return Kernels(predictive, _add, _remove, _tally, draw, _add_scores)
