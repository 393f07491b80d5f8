"""The later rounds of SIGN: Gibbs sampling of items, which are rows that move together.

If all of a component's parameters are integrated out, an item is its statistics, and the chain
samples the posterior among the partitions that keep items whole. Otherwise an item is its
parameters and a sample of its rows, and the items' parameters stand in for the prior.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.moves.move import Point
from pymc_allocations.samplers.sharded.densities import Densities
from pymc_allocations.samplers.sharded.local import Local
from pymc_allocations.samplers.sharded.program import Program
from pymc_allocations.samplers.sharded.statistics import log_evidence, pool
from pymc_allocations.targets.partition import OFFSET

_SAMPLE = 100  # The rows that stand for an item with held parameters.
_SWEEPS = 3


@dataclass
class Item:
    """`stats` are by family. `point` has the item's parameters in slot 0, if it needs any."""

    size: int
    stats: Sequence[np.ndarray]
    point: Point
    sample: Sequence[np.ndarray]


Items = list[Item]


def freeze(local: Local, point: Point) -> Items:
    """An item for each occupied slot. The rows must be in random order."""
    densities, items = local.program.densities, []
    for slot in np.flatnonzero(local.sizes):
        own, sample = {}, []
        if densities:
            rows = densities.pack(point)
            densities.unpack(np.broadcast_to(rows[slot], rows.shape), own := dict(point))
        if densities and densities.are_held:
            members = np.flatnonzero(local.z == slot)[:_SAMPLE]
            sample = [x[members] for x in local.rows.inputs]
        stats = [x.state.stats[slot].copy() for x in local.families]
        items.append(Item(int(local.sizes[slot]), stats, own, sample))
    return items


@dataclass
class _Summary:
    """Values by item, how to pool them along a first axis, and the score of what is pooled."""

    values: np.ndarray
    pool: Callable[[np.ndarray], np.ndarray]
    score: Callable[[np.ndarray], np.ndarray]


def _cross_fits(densities: Densities, items: Items) -> _Summary:
    """The size of each item, and its log likelihood under the parameters of every item."""
    sizes = np.array([x.size for x in items])
    counts = sizes.clip(max=_SAMPLE)
    inputs = [np.concatenate(x) for x in zip(*(item.sample for item in items), strict=True)]
    labels, starts = np.zeros(counts.sum(), np.int64), counts.cumsum() - counts
    by_row = (np.fmax(densities.compiled(x.point, labels, *inputs)[0], IMPOSSIBLE) for x in items)
    fits = np.array([np.add.reduceat(x, starts) * sizes / counts for x in by_row])

    def score(pooled: np.ndarray) -> np.ndarray:
        # Each cluster's parameters were fitted to it, for which it pays as under BIC.
        return pooled[:, 1:].max(1) - 0.5 * densities.width * np.log1p(pooled[:, 0])

    return _Summary(np.column_stack([sizes, fits.T]), np.add.reduce, score)


class ItemChain:
    """A chain on partitions of items, of which each begins as a cluster of its own.

    Attributes
    ----------
    labels
        The cluster of each item. After `settle` they are slots, with the largest cluster first.
    """

    def __init__(self, program: Program, items: Items, start: Point, rng: np.random.Generator):
        self._program, self._items, self._rng = program, items, rng
        self._sizes = np.array([x.size for x in items])
        self._opening = np.asarray(program.partition["opening"])
        offset = np.asarray(program.partition["numbers"])[OFFSET]

        def prior(sizes: np.ndarray) -> np.ndarray:
            return special.gammaln(sizes + offset) - special.gammaln(1 + offset)

        self._summaries = [_Summary(self._sizes, np.add.reduce, prior)]
        if program.densities and program.densities.are_held:
            self._summaries.append(_cross_fits(program.densities, items))
        else:
            for position, term in enumerate(program.families):
                term = term.on(np.zeros((0, 0, 0)))
                term.refresh(items[self._sizes.argmax()].point or start)
                values = np.array([x.stats[position] for x in items])
                evidence = partial(log_evidence, term.family, term.state.prior[0])
                self._summaries.append(_Summary(values, partial(pool, term.family), evidence))
        self._take(np.arange(len(items)))

    def _take(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._pooled = [x.values.copy() for x in self._summaries]
        self._scores = np.zeros(len(labels))
        for cluster in np.unique(labels):
            self._recount(cluster)

    def _recount(self, cluster: int) -> None:
        members, self._scores[cluster] = self.labels == cluster, 0.0
        for summary, pooled in zip(self._summaries, self._pooled, strict=True):
            if members.any():
                pooled[cluster] = summary.pool(summary.values[members])
                self._scores[cluster] += summary.score(pooled[cluster : cluster + 1])[0]

    def _gains(self, cluster: int, others: np.ndarray) -> np.ndarray:
        """The change in the log posterior if a cluster joins each of others, but for `opening`."""
        gains = -self._scores[others] - self._scores[cluster]
        for summary, pooled in zip(self._summaries, self._pooled, strict=True):
            pairs = np.stack(np.broadcast_arrays(pooled[others], pooled[cluster]))
            gains += summary.score(summary.pool(pairs))
        return gains

    def sweep(self, capped: bool = True) -> None:
        """Draw the cluster of each item in turn."""
        labels, last = self.labels, self._program.capacity - 1
        for item in self._rng.permutation(len(labels)):
            before, labels[item] = labels[item], -1
            others = np.unique(labels[labels >= 0])
            alone = np.setdiff1d(np.arange(len(others) + 1), others)[0]
            labels[item] = alone
            for cluster in {before, alone}:
                self._recount(cluster)
            if len(others):
                opening = self._opening[len(others) if capped else min(len(others), last)]
                with np.errstate(divide="ignore"):
                    weights = np.append(self._gains(alone, others), np.log(opening))
                chosen = np.argmax(weights + self._rng.gumbel(size=len(weights)))
                labels[item] = np.append(others, alone)[chosen]
                self._recount(labels[item])

    def settle(self) -> None:
        """Leave the start, which may have more clusters than the prior allows."""
        for _ in range(_SWEEPS):
            self.sweep(capped=False)
        while len(used := np.unique(self.labels)) > self._program.capacity:
            gains = np.array([self._gains(cluster, used) for cluster in used])
            np.fill_diagonal(gains, -np.inf)
            first, second = used[list(np.unravel_index(gains.argmax(), gains.shape))]
            self.labels[self.labels == first] = second
            self._recount(second)
        order = np.argsort(-np.bincount(self.labels, self._sizes), kind="stable")
        self._take(order.argsort()[self.labels])

    def clusters(self) -> dict[int, Item]:
        """Each cluster as one item, with the parameters of its largest member."""
        found = {}
        for cluster in np.unique(self.labels).tolist():
            members = [self._items[x] for x in np.flatnonzero(self.labels == cluster)]
            sizes = np.array([x.size for x in members])
            stats = [
                pool(term.family, np.array([x.stats[position] for x in members]))
                for position, term in enumerate(self._program.families)
            ]
            counts = sizes.clip(max=_SAMPLE)
            chances = np.repeat(sizes / counts, counts) / sizes.sum()
            kept = self._rng.choice(len(chances), min(sizes.sum(), _SAMPLE), False, chances)
            samples = zip(*(x.sample for x in members), strict=True)
            sample = [np.concatenate(x)[kept] for x in samples]
            found[cluster] = Item(int(sizes.sum()), stats, members[sizes.argmax()].point, sample)
        return found


def regroup(program: Program, items: Items, start: Point, seed: int) -> tuple[np.ndarray, Items]:
    """Cluster some items. Returns the new item of each, and the new items."""
    chain = ItemChain(program, items, start, np.random.default_rng(seed))
    chain.settle()
    return chain.labels, list(chain.clusters().values())
