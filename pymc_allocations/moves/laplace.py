"""Approximate the posteriors of some clusters' parameters, all at once.

A fit depends on the clusters' rows and never on their current parameters, so moves can use it
as a proposal or as a metric without a correction.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.slots import Slots

_FULL_WIDTH = 12  # Wider components get a diagonal curvature, probed one variable at a time.
_MAX_LOG_STEP = 2.0  # For transformed values, which are mostly logarithms.


class Posteriors:
    """The log posteriors of the `chosen` slots given `labels`, as a function of their rows."""

    def __init__(self, slots: Slots, point: Point, labels: np.ndarray, chosen: np.ndarray) -> None:
        self.slots, self._point, self._labels, self._chosen = slots, point, labels, chosen
        self.rows = slots.pack(point)
        self.sizes = np.bincount(labels, minlength=len(self.rows))[chosen]

    def by_site(self, values: np.ndarray) -> list[np.ndarray]:
        self.rows[self._chosen] = values
        return self.slots.evaluate(self._point, self.rows, self._labels)

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With their gradients. Where either is not finite, they are -inf and 0."""
        likelihoods, priors, gradient = self.by_site(values)
        density = (np.bincount(self._labels, likelihoods, len(priors)) + priors)[self._chosen]
        return self.guarded(density, gradient[self._chosen])

    @staticmethod
    def guarded(density: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spoilt = ~np.isfinite(density + gradient.sum(1))
        density[spoilt], gradient[spoilt] = -np.inf, 0.0
        return density, gradient


@dataclass
class Fit:
    """Independent Student's t coordinates, times a block-diagonal `root`, about a `centre`."""

    centre: np.ndarray  # by slot and column
    root: np.ndarray  # by slot and block, a square matrix
    sizes: np.ndarray

    def _blocked(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.root.shape[:3])

    def colour(self, noise: np.ndarray) -> np.ndarray:
        return np.einsum("sbij,sbj->sbi", self.root, self._blocked(noise)).reshape(noise.shape)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient with respect to the noise."""
        pulled = np.einsum("sbij,sbi->sbj", self.root, self._blocked(gradient))
        return pulled.reshape(gradient.shape)

    @property
    def scale(self) -> np.ndarray:
        return np.sqrt((self.root**2).sum(-1)).reshape(self.centre.shape)

    @property
    def _freedom(self) -> np.ndarray:
        return 3.0 + self.sizes[:, None]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self.centre + self.colour(rng.standard_t(self._freedom, self.centre.shape))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        gap, nu = self._blocked(values - self.centre)[..., None], self._freedom
        noise = np.linalg.solve(self.root, gap).reshape(values.shape)
        each = -0.5 * ((nu + 1) * np.log1p(noise**2 / nu) + np.log(nu)) - special.betaln(
            nu / 2, 0.5
        )
        return each.sum(1) - np.linalg.slogdet(self.root)[1].sum(1)


def _root(
    posteriors: Posteriors, at: np.ndarray, slope: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Of the inverse curvature, from differences of gradients, made positive definite."""
    count, width = at.shape
    is_full, step = width <= _FULL_WIDTH, 0.2 * scale
    curvature = np.empty((count, 1, width, width) if is_full else (count, width, 1, 1))
    for span in [slice(j, j + 1) for j in range(width)] if is_full else posteriors.slots.spans:
        shifted = at.copy()
        shifted[:, span] += step[:, span]
        change = slope - posteriors(shifted)[1]
        if is_full:
            curvature[:, 0, span.start] = change / step[:, span]
        else:
            curvature[:, span, 0, 0] = change[:, span] / step[:, span]
    old = scale.reshape(curvature.shape[:3])
    relative = np.abs(np.diagonal(curvature, axis1=2, axis2=3)) * old**2
    unit = old / np.sqrt(np.nan_to_num(relative, nan=1.0).clip(1e-2, 1e8))
    if not is_full:
        return unit[..., None]
    standard = np.nan_to_num(curvature * unit[..., None] * unit[..., None, :]).clip(-2, 2)
    values, vectors = np.linalg.eigh(standard + standard.mT)
    return unit[..., None] * vectors / np.sqrt(np.abs(values / 2).clip(1e-3))[..., None, :]


def refine(posteriors: Posteriors, start: Fit, steps: int) -> Fit:
    """Take up to so many damped Newton steps from the fit of other rows."""
    sizes, at = (
        posteriors.sizes,
        np.broadcast_to(start.centre, (len(posteriors.sizes), posteriors.slots.width)).copy(),
    )
    scale = start.scale * np.sqrt(start.sizes / sizes)[:, None]
    limit = np.where(posteriors.slots.is_transformed, _MAX_LOG_STEP, np.inf)
    density, slope = posteriors(at)
    for _ in range(steps):
        fit = Fit(at, _root(posteriors, at, slope, scale), sizes)
        scale, pulled = fit.scale, fit.pull(slope)
        step = fit.colour(pulled).clip(-limit, limit)
        if (pulled**2).mean(1).max() < 0.5:
            return Fit(at + step, fit.root, sizes)
        for _ in range(5):
            trial, trial_slope = posteriors(at + step)
            better = trial >= density
            at[better] += step[better]
            density[better], slope[better] = trial[better], trial_slope[better]
            if better.all():
                break
            step *= np.where(better, 0.0, 0.25)[:, None]
    return fit


def pooled_fit(slots: Slots, point: Point, labels: np.ndarray) -> Fit:
    """Of one cluster that holds all rows, from which the fits of others start."""
    largest = np.bincount(labels).argmax(keepdims=True)
    posteriors = Posteriors(slots, point, np.full_like(labels, largest[0]), largest)
    centre = posteriors.rows[largest]
    root = 1e-3 * (1 + 1e-3 * np.abs(centre))[..., None, None]
    return refine(posteriors, Fit(centre, root, posteriors.sizes), 100)


class Fitter:
    """Fits from one start, which is renewed now and then while the chain tunes."""

    def __init__(self, slots: Slots) -> None:
        self._slots, self._uses = slots, 0
        assert slots.compiled is not None  # Compiled before workers fork.

    def start(self, point: Point, labels: np.ndarray, tuning: bool) -> Fit:
        self._uses += 1
        if self._uses == 1 or (tuning and self._uses.bit_count() == 1):
            self._start = pooled_fit(self._slots, point, labels)
        return self._start
