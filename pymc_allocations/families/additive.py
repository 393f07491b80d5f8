"""Kernels shared by the families whose statistics are plain sums of features.

Their log likelihood is the features times the first entries of `drawn`.
"""

from pymc_allocations.families.family import Block, Kernels, feature
from pymc_allocations.kernels.compile import inlined, kernel, summing, view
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


@summing
def _four_dots(a: Floats, b: Floats, c: Floats, d: Floats, member: Floats) -> tuple[float, ...]:
    of_a = of_b = of_c = of_d = 0.0
    for i in range(len(member)):
        of_a += a[i] * member[i]
        of_b += b[i] * member[i]
        of_c += c[i] * member[i]
        of_d += d[i] * member[i]
    return of_a, of_b, of_c, of_d


@view
def _run(block: Block, position: int, start: int) -> Floats:
    """The values of one of the varying features, from a site on."""
    return block.data[block.varying[position, 0], block.varying[position, 1], start:]


# Both kernels take varying features four at a time, which saves most of the memory traffic.
@kernel
def _tally(block: Block, start: int, labels: Ints, among: Ints) -> None:
    data, varying, member = block.data, block.varying, block.scratch[: len(labels)]
    fours = len(varying) - len(varying) % 4
    for label in among:
        stats, count = block.stats[label], mark(labels, label, member)
        if count == 0:
            continue
        for j in range(0, fours, 4):
            a, b = _run(block, j, start), _run(block, j + 1, start)
            totals = _four_dots(a, b, _run(block, j + 2, start), _run(block, j + 3, start), member)
            for offset in range(4):
                stats[varying[j + offset, 0], varying[j + offset, 1]] += totals[offset]
        for j in range(fours, len(varying)):
            stats[varying[j, 0], varying[j, 1]] += dot(member, _run(block, j, start))
        for j in range(len(block.constant)):
            column, index = block.constant[j, 0], block.constant[j, 1]
            stats[column, index] += count * data[column, index, 0]


@kernel
def _add_scores(block: Block, start: int, count: int, tile: Floats2, among: Ints) -> None:
    varying, factors = block.varying, block.scratch
    fours = len(varying) - len(varying) % 4
    for label in among:
        drawn, scores, constant = block.drawn[label], tile[label, :count], 0.0
        for j in range(len(varying)):
            factors[j] = drawn[varying[j, 0], varying[j, 1]]
        for j in range(0, fours, 4):
            a, b = _run(block, j, start), _run(block, j + 1, start)
            c, d = _run(block, j + 2, start), _run(block, j + 3, start)
            of_a, of_b, of_c, of_d = factors[j], factors[j + 1], factors[j + 2], factors[j + 3]
            for i in range(count):
                scores[i] = scores[i] + of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]
        for j in range(fours, len(varying)):
            add_multiple(scores, factors[j], _run(block, j, start)[:count])
        for j in range(len(block.constant)):
            column, index = block.constant[j, 0], block.constant[j, 1]
            constant += drawn[column, index] * block.data[column, index, 0]
        add_constant(scores, constant)


def additive_kernels(predictive: kernel, draw: kernel) -> Kernels:
    return Kernels(predictive, _add, _remove, _tally, draw, _add_scores)
