"""Update the parameters that are not integrated out, wherever their likelihood is summed.

Each evaluation may be a round trip to the workers. So Laplace fits are made only while tuning,
and afterwards serve as the metric of a short Hamiltonian trajectory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_allocations.moves.laplace import Fit, Posteriors, refine
from pymc_allocations.moves.move import Point
from pymc_allocations.moves.parameters import hamiltonian, independent
from pymc_allocations.samplers.sharded.densities import Densities, Likelihood

_NEWTON_STEPS = 20
_LEAST_ROWS = 20  # A smaller cluster may soon be another, and follows as the largest does.


class _Posteriors(Posteriors):
    """Of the `chosen` rows of a layout, under a function that gives densities and a gradient."""

    def __init__(
        self,
        layout: Any,
        point: Point,
        sizes: np.ndarray,
        density: Callable[[Point], tuple[np.ndarray, Any]],
    ) -> None:
        self.slots, self.rows, self.chosen = layout, layout.pack(point), np.flatnonzero(sizes)
        self.sizes, self.trial, self._density = sizes[self.chosen], dict(point), density

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.rows[self.chosen] = values
        self.slots.unpack(self.rows, self.trial)
        density, gradient = self._density(self.trial)
        return self.guarded(density[self.chosen], self.slots.pack(gradient)[self.chosen])


class _Metric:
    """The root of each slot's last fit, as if for one row. It depends on no current parameter."""

    def __init__(self) -> None:
        self.roots: np.ndarray | None = None

    def update(
        self, posteriors: _Posteriors, point: Point, rng: np.random.Generator, refit: bool
    ) -> float:
        chosen, sizes = posteriors.chosen, posteriors.sizes
        at, scaling = posteriors.rows[chosen], np.sqrt(sizes)[:, None, None, None]
        roots = np.ones((*at.shape, 1, 1)) if self.roots is None else self.roots[chosen]
        fit, kinds = Fit(at.copy(), roots / scaling, sizes), [hamiltonian]
        if refit:
            fit, kinds = refine(posteriors, fit, _NEWTON_STEPS), [independent, hamiltonian]
            roots = fit.root * scaling
            self.roots = np.repeat(roots[[sizes.argmax()]], len(posteriors.rows), 0)
            self.roots[chosen] = roots
        for kind in kinds:
            proposal, log_ratio = kind(posteriors, fit, at, rng)
            accepted = log_ratio > -rng.exponential(size=len(at))
            at[accepted] = proposal[accepted]
        posteriors.rows[chosen] = at
        posteriors.slots.unpack(posteriors.rows, point)
        return float(np.average(accepted, weights=sizes))


class Parameters:
    """The occupied slots, all at once, and then the shared variables.

    A shared slope and the clusters' intercepts can be too correlated to move in turn. So the slots
    follow the shared variables along fixed lines, which is a shear, and preserves volume.
    """

    def __init__(self, densities: Densities) -> None:
        self._densities, self._of_slots, self._of_shared = densities, _Metric(), _Metric()
        self._slopes = np.zeros((densities.count, densities.width, densities.shared.width))

    def update(
        self,
        point: Point,
        sizes: np.ndarray,
        likelihood: Callable[[Point], Likelihood],
        rng: np.random.Generator,
        refit: bool,
    ) -> float:
        """Returns the lesser share accepted. The empty slots must be drawn again afterwards."""
        densities, shares = self._densities, []

        def of_slots(trial: Point) -> tuple[np.ndarray, Any]:
            return densities.posterior(trial, likelihood(trial), sizes > 0)[::2]

        # An extreme draw from the prior could spoil gradients, although it is masked.
        rows = densities.pack(point)
        densities.unpack(np.where(sizes[:, None] > 0, rows, rows[sizes.argmax()]), point)
        with np.errstate(all="ignore"):
            if densities.are_held:
                posteriors = _Posteriors(densities, point, sizes, of_slots)
                shares.append(self._of_slots.update(posteriors, point, rng, refit))
            if densities.shared.width:
                if refit:
                    self._fit_slopes(_Posteriors(densities, point, sizes, of_slots), point, sizes)
                shares.append(self._update_shared(point, sizes, likelihood, rng, refit))
        return min(shares)

    def _fit_slopes(self, posteriors: _Posteriors, point: Point, sizes: np.ndarray) -> None:
        """How each slot's mode moves with the shared variables, if its curvature is known."""
        roots, of_shared = self._of_slots.roots, self._of_shared.roots
        if roots is None or of_shared is None or roots.shape[1] > 1:
            return
        shared, chosen = self._densities.shared, posteriors.chosen
        at, start, changes = posteriors.rows[chosen], shared.pack(point), []
        steps = 0.01 * np.sqrt((of_shared**2).sum(-1).ravel() / sizes.sum())
        before = posteriors(at)[1]
        for column, step in enumerate(steps):
            shifted = start.copy()
            shifted[0, column] += step
            shared.unpack(shifted, posteriors.trial)
            density, after = posteriors(at)
            changes.append(np.where(np.isfinite(density)[:, None], after - before, 0.0) / step)
        root = roots[chosen, 0] / np.sqrt(posteriors.sizes)[:, None, None]
        slopes = np.nan_to_num(root @ root.mT @ np.stack(changes, -1), posinf=0, neginf=0)
        is_large = posteriors.sizes >= _LEAST_ROWS
        self._slopes[:] = slopes[posteriors.sizes.argmax()] * is_large.any()
        self._slopes[chosen[is_large]] = slopes[is_large]

    def _update_shared(
        self,
        point: Point,
        sizes: np.ndarray,
        likelihood: Callable[[Point], Likelihood],
        rng: np.random.Generator,
        refit: bool,
    ) -> float:
        densities, shared, is_occupied = self._densities, self._densities.shared, sizes > 0
        rows, start, slopes = densities.pack(point), shared.pack(point), self._slopes[is_occupied]

        def follow(trial: Point) -> None:
            moved = rows.copy()
            moved[is_occupied] += slopes @ (shared.pack(trial) - start)[0]
            densities.unpack(moved, trial)

        def density(trial: Point) -> tuple[np.ndarray, Any]:
            follow(trial)
            by_slot, rest, gradient = densities.posterior(trial, likelihood(trial), is_occupied)
            through_slots = np.tensordot(densities.pack(gradient)[is_occupied], slopes)
            total = shared.pack(gradient) + (through_slots if slopes.any() else 0.0)
            shared.unpack(total, gradient := dict(gradient))
            return by_slot.sum(keepdims=True) + rest, gradient

        posteriors = _Posteriors(shared, point, sizes.sum(keepdims=True), density)
        share = self._of_shared.update(posteriors, point, rng, refit)
        follow(point)
        return share
