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
        self.sizes, self._trial, self._density = sizes[self.chosen], dict(point), density

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.rows[self.chosen] = values
        self.slots.unpack(self.rows, self._trial)
        density, gradient = self._density(self._trial)
        return self.guarded(density[self.chosen], self.slots.pack(gradient)[self.chosen])


class _Metric:
    """The root of each slot's last fit, as if for one row. It depends on no current parameter."""

    def __init__(self) -> None:
        self._roots: np.ndarray | None = None

    def update(
        self, posteriors: _Posteriors, point: Point, rng: np.random.Generator, refit: bool
    ) -> float:
        chosen, sizes = posteriors.chosen, posteriors.sizes
        at, scaling = posteriors.rows[chosen], np.sqrt(sizes)[:, None, None, None]
        roots = np.ones((*at.shape, 1, 1)) if self._roots is None else self._roots[chosen]
        fit, kinds = Fit(at.copy(), roots / scaling, sizes), [hamiltonian]
        if refit:
            fit, kinds = refine(posteriors, fit, _NEWTON_STEPS), [independent, hamiltonian]
            roots = fit.root * scaling
            self._roots = np.repeat(roots[[sizes.argmax()]], len(posteriors.rows), 0)
            self._roots[chosen] = roots
        for kind in kinds:
            proposal, log_ratio = kind(posteriors, fit, at, rng)
            accepted = log_ratio > -rng.exponential(size=len(at))
            at[accepted] = proposal[accepted]
        posteriors.rows[chosen] = at
        posteriors.slots.unpack(posteriors.rows, point)
        return float(np.average(accepted, weights=sizes))


class Parameters:
    """The occupied slots, all at once, and then the shared variables."""

    def __init__(self, densities: Densities) -> None:
        self._densities, self._of_slots, self._of_shared = densities, _Metric(), _Metric()

    def update(
        self,
        point: Point,
        sizes: np.ndarray,
        likelihood: Callable[[Point], Likelihood],
        rng: np.random.Generator,
        refit: bool,
    ) -> float:
        """Returns the share accepted. The empty slots must be drawn again afterwards."""
        densities, shares = self._densities, []

        def of_slots(trial: Point) -> tuple[np.ndarray, Any]:
            return densities.posterior(trial, likelihood(trial), sizes > 0)[::2]

        def of_shared(trial: Point) -> tuple[np.ndarray, Any]:
            by_slot, rest, gradient = densities.posterior(trial, likelihood(trial), sizes > 0)
            return by_slot.sum(keepdims=True) + rest, gradient

        # An extreme draw from the prior could spoil gradients, although it is masked.
        rows = densities.pack(point)
        densities.unpack(np.where(sizes[:, None] > 0, rows, rows[sizes.argmax()]), point)
        with np.errstate(all="ignore"):
            if densities.are_held:
                posteriors = _Posteriors(densities, point, sizes, of_slots)
                shares.append(self._of_slots.update(posteriors, point, rng, refit))
            if densities.shared.width:
                rows = sizes.sum(keepdims=True)
                posteriors = _Posteriors(densities.shared, point, rows, of_shared)
                shares.append(self._of_shared.update(posteriors, point, rng, refit))
        return float(np.mean(shares))
