"""Find a high mode of a marginal density, for a chain to start from.

Climbing alone leaves one component on two clusters and two on one. So the search goes on to take
the component that is missed least, give it half the sites of another, and climb again. Nothing
here needs to keep the posterior, as it all precedes the first draw.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from pymc.distributions.transforms import Ordered
from scipy import optimize, special

from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.kernels.tape import backward, forward
from pymc_allocations.structure.sites import Sites
from pymc_allocations.targets.marginal import Marginal

_Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

_PROBES, _IMPUTATIONS = 4, 2
_ITERATIONS, _STAGES = 20, 25  # Scales are measured anew for each stage of a climb.
_SAME_HEIGHT = 0.5
# A stage goes this many of the prior's scales at first. Unbounded, a large gain in one coordinate
# would pay for carrying others off to where the density is flat.
_REACH = 3.0


def _orders(transform: Any) -> bool:
    chained = getattr(transform, "transform_list", ())
    return isinstance(transform, Ordered) or any(map(_orders, chained))


def _is_by_row(shape: tuple[int, ...], sites: Sites) -> bool:
    """Wide components can have more numbers than there are rows."""
    is_by_label = sites.label_count in shape and sites.count not in shape
    return 2 * math.prod(shape) > sites.count and not is_by_label


class Mode(NamedTuple):
    position: np.ndarray
    scales: np.ndarray
    height: float

    @property
    def log_mass(self) -> float:
        return self.height + np.log(self.scales).sum()


class ModeSearch:
    def __init__(self, marginal: Marginal, rng: np.random.Generator) -> None:
        self._marginal, self._rng = marginal, rng
        self._tape, self._lone = marginal.state.tape, marginal.state.lone
        self._linked = marginal.state.linked
        self._sizes = np.append(self._lone.sizes, np.ones(len(self._linked.sites)))
        self._reach = np.full(marginal.size, math.inf)
        self._probes = rng.choice([-1.0, 1.0], (_PROBES, marginal.size))
        # Hyperparameters stay, as the highest point of a funnel is in its neck. So do effects of
        # single rows, which would fit the noise.
        sites, by_coordinate = marginal.sites, marginal.by_coordinate
        is_read = by_coordinate([x in marginal.read_by_labels for x, _, _ in marginal.parts])
        is_long = by_coordinate([_is_by_row(shape, sites) for _, _, shape in marginal.parts])
        is_clustered = by_coordinate(
            [sites.touches(sites.densities[rv]) for rv in marginal.parameters]
        )
        self._climbs = is_read & ~is_long & ~is_clustered
        # Latent values that are clustered, and any between them and the data, are drawn instead.
        self._latent = is_clustered | (is_clustered.any() & is_long & ~is_read)
        # Effects that other data measure begin at what those say.
        data = [sites.densities[rv] for rv in sites.graph.model.observed_RVs]
        seen = {x for term in data if not sites.touches(term) for x in sites.facts.inputs(term)}
        is_measured = by_coordinate([x in seen for x, _, _ in marginal.parts])
        self._measured = is_measured & is_read & is_long & ~is_clustered
        transforms = map(sites.graph.model.rvs_to_transforms.get, marginal.parameters)
        self._is_ordered = any(map(_orders, transforms))

    def _density(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        return self._marginal.log_density(position, True), self._tape.gradient.copy()

    @np.errstate(all="ignore")
    def run(self, position: np.ndarray, jittered: np.ndarray, labels: np.ndarray | None) -> Mode:
        """Begin at a position of finite density, or from its fit to `labels` if there are any."""
        label_free = np.zeros(len(self._tape.outputs))
        label_free[-1] = 1
        priors, scales = self._weighted(label_free), np.ones(len(position))
        for _ in range(5):
            scales = self._measure(priors, position, scales)
        self._reach = _REACH * np.maximum(scales, 1)
        for _ in range(3):
            scales = self._measure(self._density, position, scales)
        best = Mode(self.near(position, 2 * scales * jittered * self._climbs), scales, -math.inf)
        if not self._climbs.any():
            return best
        if self._measured.any():
            best = self._climb(priors, best, moving=self._measured)._replace(scales=scales)
        best = self._impute(best)
        if labels is not None:
            best = self._refit(best, self._shares_of(labels))
        best = self._climb(self._density, best)
        for _ in range(_IMPUTATIONS * self._latent.any()):
            best = self._climb(self._density, self._impute(best))
        for _ in range(3 * self._marginal.sites.label_count):
            if (better := self._improve(best)) is None:
                break
            best = better
        return best

    def near(self, position: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """A random neighbour that is not far lower."""
        floor = self._marginal.log_density(position) - 20 * len(position)
        for halvings in range(20):
            moved = position + scales * self._rng.standard_normal(len(scales)) / 2**halvings
            if self._marginal.log_density(moved) > floor:
                return moved
        return position

    def _impute(self, start: Mode) -> Mode:
        """Roughly draw the latent values. Were they all alike, a scale would shrink to zero."""
        if not self._latent.any():
            return start
        position, scales, _ = self._climb(self._density, start, moving=self._latent)
        return Mode(self.near(position, scales * self._latent), scales, -math.inf)

    def _measure(
        self, objective: _Objective, position: np.ndarray, scales: np.ndarray
    ) -> np.ndarray:
        """Better guesses of how far each coordinate goes before the objective falls by a half."""
        here = objective(position)[1]
        found = [objective(position + scales * probe) for probe in self._probes]
        changes = [slope - here for height, slope in found if math.isfinite(height)]
        if not changes:
            return scales / 10
        ratios = (np.square(scales * changes).mean(0)) ** -0.25
        ratios = np.where(np.isfinite(ratios), ratios.clip(1e-3, 1e3), 1.0)
        return np.minimum(scales * ratios, self._reach / _REACH)

    def _climb(
        self,
        objective: _Objective,
        start: Mode,
        stages: int = _STAGES,
        rival: float = -math.inf,
        moving: np.ndarray | None = None,
    ) -> Mode:
        position, scales, _ = start
        moving = self._climbs if moving is None else moving
        height, reach = objective(position)[0], self._reach
        for _ in range(stages if math.isfinite(height) else 0):
            scales = self._measure(objective, position, scales)
            moved, gain = _ascend(objective, position, scales, height, reach * moving)
            is_held = np.abs(moved - position) > 0.9 * reach
            position, height, reach = (
                moved,
                height + gain,
                np.where(is_held, 3 * reach, self._reach),
            )
            if gain < max(_SAME_HEIGHT, (rival - height) / 3):
                break
        return Mode(position, scales, height)

    def _scores(self, position: np.ndarray) -> np.ndarray:
        """By label and by class or linked site, whose parent is taken to have the same label."""
        self._marginal.log_density(position)
        staying = np.diagonal(self._linked.table, 0, 1, 2).T
        return np.fmax(np.hstack([self._lone.table, staying]), IMPOSSIBLE)

    def _shares_of(self, labels: np.ndarray) -> np.ndarray:
        lone, linked = self._lone, self._linked
        counts = np.zeros((len(lone.table), len(self._sizes)))
        units = np.append(lone.classes, len(lone.sizes) + np.arange(len(linked.sites)))
        np.add.at(counts, (labels[np.append(lone.sites, linked.sites)], units), 1)
        return counts / self._sizes

    def _refit(self, start: Mode, shares: np.ndarray) -> Mode:
        """The M step of EM, for shares that are arranged as `_scores` are."""
        tape, (alone, linked) = self._tape, np.split(shares, [len(self._lone.sizes)], axis=1)
        above = np.vstack([linked.T, np.full(len(shares), 1 / len(shares))])[self._linked.parents]
        pairs = above[:, :, None] * linked.T[:, None, :]
        self._marginal.log_density(start.position)
        seeds = np.concatenate([alone * self._lone.sizes, pairs, 1.0], axis=None)
        seeds[~np.isfinite(tape.outputs) | (seeds < 1e-12)] = 0
        return self._climb(self._weighted(seeds), start, stages=4)

    def _weighted(self, seeds: np.ndarray) -> _Objective:
        """A weighted sum of the tape's outputs."""
        tape, counted = self._tape, np.flatnonzero(seeds)
        weights = seeds[counted]

        def expected(position: np.ndarray) -> tuple[float, np.ndarray]:
            tape.inputs[:], tape.seeds[:] = position, seeds
            forward(tape)
            backward(tape)
            return weights @ tape.outputs[counted], tape.gradient.copy()

        return expected

    def _improve(self, best: Mode) -> Mode | None:
        for shares in self._splits(best):
            found = self._climb(self._density, self._refit(best, shares), rival=best.height)
            # Between rivals, chains should differ, so that R-hat shows that there are several.
            is_new = abs(found.height - best.height) > _SAME_HEIGHT
            if is_new and found.log_mass - best.log_mass > self._rng.logistic():
                return found
        return None

    def _splits(self, best: Mode) -> Iterator[np.ndarray]:
        rng, scores = self._rng, self._scores(best.position)
        shares = special.softmax(scores, axis=0)
        least_missed = np.argmax(np.log1p(-shares.clip(max=1 - 1e-12)) @ self._sizes)
        labels = np.argsort(-shares @ self._sizes)
        plans = [(least_missed, label, True) for label in labels if label != least_missed]
        plans *= 1 + 2 * self._is_ordered  # The constraint spoils many a refit.
        for donor, split, sideways in [*plans, (*rng.choice(labels, 2, replace=False), False)]:
            others = np.where(np.arange(len(scores))[:, None] == donor, -np.inf, scores)
            shares = special.softmax(others, axis=0)
            # Halve the component by which of its sites gain from a nudge of the parameters.
            nudged = best.position + 0.1 * best.scales * rng.standard_normal(len(best.scales))
            gains, weights = (
                self._scores(nudged)[split] - scores[split],
                shares[split] * self._sizes,
            )
            if not weights.sum() > 1:
                continue
            if sideways:  # What goes with the score itself would part the core from the tails.
                both = np.where(weights > 1e-9, [gains, scores[split]], 0)
                moments = np.cov(both, aweights=weights, ddof=0)
                gains = both[0] - np.nan_to_num(moments[0, 1] / moments[1, 1]) * both[1]
            leaves = gains > np.quantile(gains, 0.5, weights=weights, method="inverted_cdf")
            shares[donor], shares[split] = shares[split] * leaves, shares[split] * ~leaves
            if self._is_ordered:  # The halves must be neighbours, one way round or the other.
                rest, place = np.delete(np.arange(len(shares)), donor), split - (donor < split)
                yield from (shares[np.insert(rest, place + side, donor)] for side in (0, 1))
            else:
                yield shares


def _ascend(
    objective: _Objective,
    position: np.ndarray,
    scales: np.ndarray,
    height: float,
    reach: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Some iterations of L-BFGS from a point of known height; the best point seen and its gain."""
    best, free = (position, 0.0), np.flatnonzero(reach)
    scales, limits = scales[free], reach[free] / scales[free]

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        moved = position.copy()
        moved[free] += scales * step
        value, gradient = objective(moved)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            return 1e3, np.zeros(len(step))  # The line search can back off only from a number.
        if value - height > best[1]:
            best = moved, value - height
        return height - value, -gradient[free] * scales

    options = {"maxiter": _ITERATIONS, "gtol": 0.03}
    start, bounds = np.zeros(len(free)), optimize.Bounds(-limits, limits)
    optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return best
