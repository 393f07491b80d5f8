"""Update the parameters of the occupied clusters, then their hyperparameters, then the rest.

NUTS does badly here, because a slot's scale changes whenever it fills or empties, and a
hyperparameter that is conditioned on many unused slots can barely move.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_allocations.moves.clusters import OnClusters
from pymc_allocations.moves.laplace import Fit, Fitter, Posteriors, refine
from pymc_allocations.moves.move import SAMPLING, Point, Runner
from pymc_allocations.moves.slicing import Slicer
from pymc_allocations.targets import variances
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.interface import Target

_NEWTON_STEPS = 6


def hamiltonian(
    posteriors: Posteriors, fit: Fit, at: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A quarter turn for each cluster. Returns its end, and its log ratio."""
    count, width = at.shape
    longest = min(0.8, 1.1 * width**-0.25)
    # Some short steps, for where the fit is poor.
    spread = np.where(rng.random((count, 1)) < 0.2, 0.02, 0.7) ** rng.random((count, 1))
    step, momentum = longest * spread, rng.standard_normal(at.shape)
    density, slope = posteriors(at)
    log_ratio = 0.5 * (momentum**2).sum(1) - density
    for _ in range(math.ceil(1.5 / longest)):
        momentum += 0.5 * step * fit.pull(slope)
        at = at + step * fit.colour(momentum)
        density, slope = posteriors(at)
        momentum += 0.5 * step * fit.pull(slope)
        log_ratio[np.isinf(density)] = -np.inf
    return at, log_ratio + density - 0.5 * (momentum**2).sum(1)


def independent(
    posteriors: Posteriors, fit: Fit, at: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    proposal = fit.draw(rng)
    now, then = (posteriors(x)[0] - fit.log_density(x) for x in (at, proposal))
    return proposal, then - now


class _Update:
    def __init__(self, clusters: Clusters) -> None:
        assert clusters.slots
        self._clusters, self._slots = clusters, clusters.slots
        self._fitter = Fitter(self._slots) if clusters.fitted else None
        inputs = clusters.sites.graph.inputs
        self._slicer = Slicer([inputs[rv].name for rv in clusters.hyperparameters])
        self._density = clusters.density_of_hyperparameters
        assert self._slots.prior_sampler

    def __call__(self, point: Point, target: Target, phase: int) -> float:
        slots, rng, acceptance = self._slots, target.rng, 1.0
        is_occupied = self._clusters.prior.state.sizes > 0
        if self._fitter:
            with np.errstate(all="ignore"):
                start = self._fitter.start(point, target.z, phase != SAMPLING)
                acceptance = self._move(point, target, start, np.flatnonzero(is_occupied))
        self._slicer.update(point, lambda x: self._density(x, is_occupied), rng, phase)
        slots.redraw(point, is_occupied, rng)
        return acceptance

    def _move(self, point: Point, target: Target, start: Fit, chosen: np.ndarray) -> float:
        posteriors, rng = Posteriors(self._slots, point, target.z, chosen), target.rng
        at = posteriors.rows[chosen]
        fit = refine(posteriors, start, _NEWTON_STEPS)
        for kind in (independent, hamiltonian):
            proposal, log_ratio = kind(posteriors, fit, at, rng)
            accepted = log_ratio > -rng.exponential(size=len(chosen))
            at[accepted] = proposal[accepted]
        posteriors.rows[chosen] = at
        self._slots.unpack(posteriors.rows, point)
        return float(accepted.mean())


@dataclass
class Precisions(OnClusters):
    """Draws those of `Clusters.variances[position]`."""

    position: int
    name = "precisions"

    def start_on(self, clusters: Clusters) -> Runner:
        assert variances.update_all.address  # Compiled before workers fork.
        return Runner(variances.update, clusters.variances[self.position].state)


@dataclass
class Parameters(OnClusters):
    name = "parameters"

    def start_on(self, clusters: Clusters) -> Runner:
        return Runner(on_point=_Update(clusters))
