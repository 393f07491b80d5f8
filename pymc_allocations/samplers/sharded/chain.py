"""The chain on all rows, as its coordinator sees it.

A sweep draws the weights and the parameters of the occupied slots, and the workers then draw all
labels. One uniform row of each cluster, its anchor, stays put, so no cluster opens or closes
there. That happens here instead, to a few rows whose labels the workers report, given the
statistics of all the others. Each part leaves the posterior invariant.
"""

from typing import Any

import numpy as np

from pymc_allocations.moves.across_shards import Indices, open_and_close
from pymc_allocations.moves.clusters import Workspace
from pymc_allocations.moves.concentration import marginal_density
from pymc_allocations.moves.move import SAMPLING, TUNING, Point
from pymc_allocations.moves.slicing import Slicer
from pymc_allocations.samplers.sharded.cluster import Shards
from pymc_allocations.samplers.sharded.densities import Likelihood
from pymc_allocations.samplers.sharded.local import Components, Local
from pymc_allocations.samplers.sharded.mixture import Mixture
from pymc_allocations.samplers.sharded.parameters import Parameters
from pymc_allocations.samplers.sharded.sign import Sign
from pymc_allocations.samplers.sharded.statistics import pool
from pymc_allocations.samplers.sharded.visit import Orders, likelihood, visit
from pymc_allocations.targets.interface import RESTORE
from pymc_allocations.targets.partition import KERNELS

_OFFERS = 40  # Attempts to open or close a cluster, in a sweep.
_FIRST_FITS = 3


class Chain:
    """Starts from SIGN's partition. Without `refine`, only SIGN's own chain changes that.

    Rows go by their position in `Shards.order`. The chain knows the labels of a few: those offered
    a cluster of their own, and for each cluster a uniform choice among its other rows, which
    stands for them all.

    Attributes
    ----------
    point
        All variables but the labels, in the order of the slots.
    acceptance
        Of the last update of the parameters that are not integrated out.
    """

    def __init__(
        self, mixture: Mixture, shards: Shards, sign: Sign, refine: bool, rng: np.random.Generator
    ) -> None:
        self._sign = None if refine else sign
        self._mixture, self._shards, self._rng = mixture, shards, rng
        self._program, self._prior = mixture.program, mixture.prior
        self.point, self.acceptance, self._sweeps = dict(mixture.start), np.nan, 0
        room = mixture.rows.take(np.zeros(_OFFERS + self._program.slot_count, int))
        self._local = Local(self._program, self._program.expand(room), rng, self._prior.state)
        self._space = Workspace.bare(self._prior.state)
        self._position = np.empty_like(shards.order)
        self._position[shards.order] = np.arange(len(shards.order))

        densities, inputs = self._program.densities, mixture.sites.graph.inputs
        self._parameters = Parameters(densities) if densities else None
        self._needs_rows = bool(densities and densities.needs_rows)
        self._concentrations = Slicer([inputs[rv].name for rv in mixture.concentrations])
        self._hyperparameters = Slicer([inputs[rv].name for rv in mixture.hyperparameters])
        self._enter(sign, _FIRST_FITS)

    def _enter(self, sign: Sign, fits: int) -> None:
        """Take up the partition of SIGN's chain, with the parameters that its items came with."""
        self._labels = sign.labels()
        self._visit(self._labels, np.full(len(self._local.sizes), -1), fetch=False)
        if densities := self._program.densities:
            items, rows = sign.chain.clusters(), densities.pack(self.point)
            for slot, item in items.items():
                rows[slot] = densities.pack(item.point)[0]
            if not self._sweeps:
                self.point |= max(items.values(), key=lambda x: x.size).point
            densities.unpack(rows, self.point)
        self._finish()  # The start's number of components may be too few.
        for _ in range(fits):
            self._update(TUNING, refit=True)
        if self._sign and self._needs_rows:  # No sweep will look at the rows.
            self._is_possible = bool(np.isfinite(self._likelihood(self.point)[0]).all())

    def advance(self, tuning: bool, fetch: bool) -> None:
        """Make one sweep. A `draw` with labels needs `fetch`."""
        self._sweeps, sign = self._sweeps + 1, self._sign
        while True:
            if sign is None:
                self._sweep(fetch)
            else:
                before = sign.chain.labels.copy()
                sign.chain.sweep()
                if not np.array_equal(before, sign.chain.labels):
                    self._enter(sign, 1)
            self._update(TUNING if tuning else SAMPLING, tuning and self._sweeps.bit_count() == 1)
            if sign is None:
                self._open_and_close()
            self._local.record(self.point)
            self._finish()
            if self._prior.allows(self.point):  # As in the steps, the chain goes on until it is.
                return

    def draw(self, with_labels: bool) -> tuple[Point, np.ndarray]:
        """The state as a point of the model, and the size of each label."""
        if not self._is_possible:
            raise ValueError(
                f"Some rows have density zero under every cluster of '{self._mixture.name}'. Check "
                "the data, or give the parameters an initval at which all rows are possible."
            )
        point, slot_of = dict(self.point), self._slot_of
        self._mixture.slots.permute(point, slot_of)
        if with_labels:
            slots = np.concatenate(self._labels)
            slots[self._changed] = self._changed_to
            label_of = slot_of.argsort().astype(slots.dtype)
            point[self._mixture.name] = label_of.take(slots).take(self._position)
        return point, self._local.sizes[slot_of]

    def _sweep(self, fetch: bool) -> None:
        # The least of exponentials with these rates falls on a uniform row of each cluster.
        order = np.argsort(self._rng.exponential(1 / self._stands_for))
        slots, first = np.unique(self._local.z[order], return_index=True)
        anchors = np.full(len(self._local.sizes), -1)
        anchors[slots] = self._known[order[first]]
        self._prior.state.anchors[:, 0] = anchors
        self._visit([self._local.components(self.point)] * self._shards.count, anchors, fetch)

    def _visit(
        self, sources: list[Components] | list[Any], anchors: np.ndarray, fetch: bool
    ) -> None:
        shards, rng, starts = self._shards, self._rng, self._shards.bounds[:-1]
        asked, self._offered = np.unique(rng.integers(shards.bounds[-1], size=_OFFERS), False, True)
        by_shard = np.split(asked, asked.searchsorted(starts[1:]))
        seeds = rng.integers(2**62, size=shards.count).tolist()
        orders = [
            (Orders(source, anchors - start, own - start, seed),)
            for source, start, own, seed in zip(sources, starts, by_shard, seeds, strict=True)
        ]
        reports, labels = shards.label(visit, orders, fetch, keep=self._needs_rows)
        self._labels = labels if fetch else self._labels
        self._changed = self._changed_to = np.zeros(0, int)
        self._is_possible = all(x.is_possible for x in reports)

        sizes, local = np.array([x.sizes for x in reports]), self._local
        self._prior.state.saved[:] = total = sizes.sum(0)
        for slot in np.flatnonzero(total != local.sizes).tolist():
            KERNELS[RESTORE](self._prior.state, slot)
        self._stats = []
        for position, term in enumerate(local.families):
            stats = np.zeros((shards.count, *term.state.stats.shape))
            stats[sizes > 0] = np.concatenate([x.stats[position] for x in reports])
            self._stats.append(pool(term.family, stats))

        answers = np.concatenate([x.answers for x in reports])
        np.subtract.at(
            sizes, (np.repeat(np.arange(shards.count), list(map(len, by_shard))), answers), 1
        )
        [slots] = np.nonzero(others := sizes.sum(0))
        shard = (sizes.cumsum(0)[:, slots] <= rng.integers(others[slots])).sum(0)
        members = np.array([x.members for x in reports])[shard, slots] + starts[shard]
        self._known = np.append(asked, members)
        self._stands_for = np.append(np.ones(len(asked)), others[slots])
        local.z.fill(-1)
        local.z[: len(self._known)] = np.append(answers, slots)

    def _condition(self) -> None:
        """Take up the point's hyperparameters. Statistics may cache what depends on them."""
        self._local.refresh(self.point)
        for term, stats in zip(self._local.families, self._stats, strict=True):
            term.state.stats[:] = stats

    def _begin(self) -> None:
        """`LabelPrior.begin`, which expects slots to have been put in their sticks' order."""
        state = self._prior.state
        self._prior.refresh(self.point)
        kept = state.slot_at.copy(), state.position.copy()
        self._prior.begin(self.point, self._rng)
        state.slot_at[:], state.position[:] = kept

    def _finish(self) -> None:
        self._prior.refresh(self.point)
        slot_of = self._prior.finish(self._local.target, self.point)
        self._slot_of = self._local.target.labels if slot_of is None else slot_of.copy()
        self._begin()

    def _likelihood(self, point: Point) -> Likelihood:
        if self._program.densities and not self._needs_rows:
            return self._program.densities.from_statistics(point, self._stats)
        by_slot, gradients = zip(*self._shards.given_labels(likelihood, point), strict=True)
        return np.sum(by_slot, 0), [np.sum(x, 0) for x in zip(*gradients, strict=True)]

    def _update(self, phase: int, refit: bool) -> None:
        """All parameters, given the labels."""
        mixture, local, point, rng = self._mixture, self._local, self.point, self._rng
        densities, is_occupied = self._program.densities, local.sizes > 0
        self._condition()
        if not (densities or mixture.hyperparameters or mixture.concentrations):
            return
        local.record(point)
        if mixture.concentrations:
            terms = [self._prior, *local.families]
            density = marginal_density(mixture.density_of_concentrations, terms)
            self._concentrations.update(point, density, rng, phase)
            self._finish()  # The number of components was summed out.
            self._condition()
            local.record(point)
        if self._parameters:
            self.acceptance = self._parameters.update(
                point, local.sizes, self._likelihood, rng, refit
            )
        self._hyperparameters.update(
            point, lambda x: mixture.density_of_hyperparameters(x, is_occupied), rng, phase
        )
        if densities and densities.are_held:
            densities.redraw(point, is_occupied, rng)
        self._condition()

    def _open_and_close(self) -> None:
        local, count = self._local, len(self._known)
        rows = self._mixture.rows.take(self._shards.order[np.resize(self._known, len(local.z))])
        for term, features in zip(local.families, rows.features, strict=True):
            term.state.data[*term.state.varying.T] = features
        local.rows.inputs = rows.inputs
        local.tabulate(self.point, local.target.labels)
        open_and_close(self._space, local.target, Indices.of(self._offered), len(self._position))
        self._changed, self._changed_to = self._known, local.z[:count].copy()
