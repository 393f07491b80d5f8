"""Choose a permutation of the labels for each draw, so that the draws agree.

Every method returns `order`, in which `order[s, j]` is the label of draw `s` that becomes `j`.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from pymc_allocations.analysis.labels import Labels
from pymc_allocations.memory import check_memory

_MAX_ROUNDS = 100
_PIVOT_DRAWS = 100  # The pivot is a majority vote, which more draws would hardly change.
_MAX_ROWS, _MIN_ROWS, _MAX_PROBABILITIES = 2000, 100, 2 * 10**7


def _best(agreement: np.ndarray) -> np.ndarray:
    """For each new label, down the first axis, the old one that it takes."""
    return linear_sum_assignment(agreement, maximize=True)[1]


def _largest_first(order: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    totals = np.take_along_axis(sizes, order, 1).sum(0)
    return order[:, np.argsort(-totals, kind="stable")]


def ecr(labels: Labels, count: int) -> np.ndarray:
    """Agree on as many rows as possible with a pivot, which is each row's most frequent label."""
    fit, rows = labels.fit, np.arange(labels.fit.row_count)

    def table(offsets: np.ndarray, draw: np.ndarray) -> np.ndarray:
        return np.bincount(offsets + draw, minlength=count**2).reshape(count, count)

    voters = labels.stacked(fit.spread(_PIVOT_DRAWS))
    pivot = voters[-1].astype(np.int64)
    for _ in range(_MAX_ROUNDS):
        votes, offsets = np.zeros(count * len(rows), np.int16), count * pivot
        for draw in voters:
            starts = len(rows) * _best(table(offsets, draw)).argsort()
            votes[starts[draw] + rows] += 1
        previous, pivot = pivot, votes.reshape(count, -1).argmax(0)
        if np.array_equal(previous, pivot):
            break

    order, sizes = np.empty((2, fit.total, count), np.int64)
    offsets = count * pivot
    for i, draw in enumerate(labels.each(range(fit.total), "Relabelling")):
        agreement = table(offsets, draw)
        order[i], sizes[i] = _best(agreement), agreement.sum(0)
    return _largest_first(order, sizes)


def stephens(labels: Labels, count: int) -> np.ndarray:
    """Bring each draw's label probabilities near their mean, in Kullback-Leibler divergence."""
    fit = labels.fit
    affordable = np.clip(_MAX_PROBABILITIES // (fit.total * count), _MIN_ROWS, _MAX_ROWS)
    rows = fit.some_rows(affordable)
    check_memory(
        4 * fit.total * count * (len(rows) + count),
        f"Stephens' method on {fit.total:,} draws of {count:,} components",
        "Use pa.relabel with method='ecr'.",
    )
    probabilities = np.empty((fit.total, count, len(rows)), np.float32)
    for draw in fit.track(range(fit.total), fit.total, "Relabelling"):
        probabilities[draw] = labels.probabilities(draw, rows)[:count].clip(1e-6)

    # The raw mean may be the same for all labels, so start from one draw.
    mean, order = probabilities[-1], np.zeros((fit.total, count), np.int64)
    for _ in range(_MAX_ROUNDS):
        agreements = np.log(mean) @ probabilities.transpose(0, 2, 1)
        previous, order = order, np.array([_best(agreement) for agreement in agreements])
        if np.array_equal(previous, order):
            break
        mean = sum(x[old] for x, old in zip(probabilities, order, strict=True)) / fit.total
    return _largest_first(order, probabilities.sum(2))


def nobile_fearnside(labels: Labels, count: int) -> np.ndarray:
    """Take the draws by their number t of occupied components, which get the labels below t.

    Each agrees as well as it can with the earlier draws of its own t, and of the t before.
    """
    fit, rows = labels.fit, np.arange(labels.fit.row_count)
    sizes = np.array(
        [np.bincount(x, minlength=count) for x in labels.each(range(fit.total), "Counting")]
    )
    occupied = np.count_nonzero(sizes, axis=1)
    # Stable, so that the labels which a draw has available stay the first.
    order = np.argsort(-sizes, axis=1, kind="stable")
    votes, recent = np.zeros((2, occupied.max(), len(rows)))
    sequence, level = np.argsort(occupied, kind="stable").tolist(), 0
    for i, draw in zip(sequence, labels.each(sequence, "Relabelling"), strict=True):
        if occupied[i] > level:
            level, votes, recent = occupied[i], recent, np.zeros_like(recent)
        ranks = order[i].argsort()[draw]
        best = _best(np.array([np.bincount(ranks, x, level) for x in votes[:level]]))
        order[i, :level] = order[i, best]
        chosen = best.argsort()[ranks], rows
        votes[chosen] += 1
        recent[chosen] += 1
    return order


METHODS = {"ecr": ecr, "stephens": stephens, "nobile_fearnside": nobile_fearnside}
