"""Split and merge with proposals for the parameters, after Jain and Neal (2007).

Their updates of the parameters need conditional conjugacy. Laplace approximations take their
place here. The move works on a point that holds a draw of every parameter.
"""

import numpy as np

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.moves.anchors import log_chance, pick_anchors
from pymc_allocations.moves.clusters import (
    Workspace,
    begin_attempt,
    conclude,
    end_attempt,
    stage,
    transfer,
)
from pymc_allocations.moves.laplace import Fit, Fitter, Posteriors, refine
from pymc_allocations.moves.move import SAMPLING, WORK, Point, Runner
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import OCCUPIED, spare_slot

_NEWTON_STEPS = 8


@kernel
def _pick(space: Workspace, target: Target) -> int:
    return pick_anchors(space, target)


@kernel
def _spare(space: Workspace, target: Target) -> int:
    return spare_slot(space.prior, target.rng)


@kernel
def _settle(space: Workspace, target: Target, count: int, destination: int, margin: float) -> float:
    """Move side 1 if the prior's log ratio, added to `margin`, is positive."""
    prior, rows = space.prior, len(target.z)
    begin_attempt(space)
    opens, moved = prior.sizes[destination] == 0, stage(space, target, count, destination)
    margin -= log_chance(rows, prior.tally[OCCUPIED], count if opens else moved)
    margin += transfer(space, target, moved)
    margin += log_chance(rows, prior.tally[OCCUPIED], moved if opens else count)
    conclude(space, target, moved, margin > 0)
    return end_attempt(space, 1.0 if margin > 0 else 0.0)


class _Move:
    def __init__(self, clusters: Clusters, scans: int) -> None:
        assert clusters.slots and clusters.slots.prior_sampler
        assert _pick.address and _spare.address and _settle.address
        self._clusters, self._slots, self._scans = clusters, clusters.slots, scans
        self.space, self._fitter = Workspace.of(clusters, with_features=True), Fitter(self._slots)
        self._prior_alone: Target | None = None

    def __call__(self, point: Point, target: Target, phase: int) -> float:
        if self._prior_alone is None:
            self._prior_alone = self._clusters.target(target.rng, without=self._clusters.terms[1:])
        calls = self._slots.calls
        self._prior_alone.z[:] = target.z
        with np.errstate(all="ignore"):
            accepted = self._attempt(point, self._prior_alone, phase)
        target.z[:] = self._prior_alone.z
        self.space.ledger[WORK] += (self._slots.calls - calls) * self._slots.cost
        return accepted

    def _attempt(self, point: Point, target: Target, phase: int) -> float:
        space, slots, rng = self.space, self._slots, target.rng
        count = _pick(space, target)
        rows, sides = space.rows[:count], space.sides[:count]
        first, kept = target.z[rows[:2]]
        splits = first == kept
        pair = np.array([kept, _spare(space, target) if splits else first])
        if pair[1] < 0:
            return 0.0

        def given(row_sides: np.ndarray | int) -> Posteriors:
            labels = target.z.copy()
            labels[rows] = pair[row_sides]
            return Posteriors(slots, point, labels, pair[: 1 + np.ndim(row_sides)])

        def chances(fit: Fit) -> np.ndarray:
            """The log probability of each side for each row."""
            weights = np.empty((2, count))
            for side, size in enumerate(fit.sizes):
                weights[side] = together.by_site(fit.centre[side])[0][rows] + np.log(size)
            weights = np.nan_to_num(weights, nan=-1e300, neginf=-1e300)
            weights -= np.logaddexp(*weights)
            weights[:, :2] = [[-np.inf, 0], [0, -np.inf]]
            return weights

        together = given(0)
        current = together.rows[pair]
        merged = refine(
            together, self._fitter.start(point, target.z, phase != SAMPLING), _NEWTON_STEPS
        )
        launch, fit = self._launch(rows, rng), merged
        for _ in range(self._scans + 1):
            fit = refine(given(launch), fit, 3)
            log_chances = chances(fit)
            launch = (np.log(rng.random(count)) < log_chances[1]).astype(int)
        if splits:
            sides[:] = launch
        apart = given(sides)
        fit = refine(apart, fit, _NEWTON_STEPS)

        two, one = (fit.draw(rng), current[:1]) if splits else (current, merged.draw(rng))
        log_ratio = (apart(two)[0] - fit.log_density(two)).sum()
        log_ratio -= log_chances[sides, np.arange(count)].sum()
        log_ratio -= (together(one)[0] - merged.log_density(one)).sum()
        margin = (log_ratio if splits else -log_ratio) + rng.exponential()
        if not _settle(space, target, count, int(pair[int(splits)]), margin):
            return 0.0
        slots.unpack((apart if splits else together).rows, point)
        slots.redraw(point, space.prior.sizes > 0, rng)
        self._clusters.sites.decode(target.z, point)
        return 1.0

    def _launch(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sides at random, or by the nearer anchor."""
        features = self.space.features[rows]
        lead = (features - features[:2].mean(0)) @ (features[0] - features[1])
        sides = lead > 0 if rng.random() < 0.8 else rng.random(len(rows)) < 0.5
        sides[:2] = True, False
        return sides.astype(int)


def fitted_runner(clusters: Clusters, scans: int) -> Runner:
    move = _Move(clusters, scans)
    return Runner(on_point=move, is_paced=True, ledger=move.space.ledger)
