"""One run: reweight, resample and move particles, until the likelihood has its full power."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from pymc_allocations.samplers.smc.mutation import Mutation
from pymc_allocations.samplers.smc.particles import Particles, diversity, resample
from pymc_allocations.samplers.smc.split import NO_DENSITY, SplitModel
from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.changes import load

MAX_STAGES = 2000
_PRIOR_PATIENCE = 20  # The most draws from the prior for each particle, if many are impossible.
# Without the waste-free variant, moves end when diversity gains less, or exceeds the second.
_LEAST_GAIN, _ENOUGH = 0.02, 0.95


@dataclass
class Census:
    """How many draws from the prior were made, and what became of them.

    Attributes
    ----------
    capped
        Those that needed more than `max_components`.
    overflows
        For each number of a particle, those in which its transform made it infinite.
    """

    overflows: np.ndarray
    tried: int = 0
    possible: int = 0
    capped: int = 0


@dataclass
class Run:
    """The final particles, and how they came about.

    Attributes
    ----------
    collapsed
        For each particle, a draw of the variables that are integrated out.
    """

    particles: Particles
    collapsed: dict[str, np.ndarray]
    log_evidence: float
    census: Census
    stages: list[dict[str, float]]


@dataclass
class Tempering:
    """The settings of `sample_smc`. Calling it makes a run."""

    model: SplitModel
    draws: int
    particles: int
    threshold: float
    waste_free: bool
    moves: Collection[str]
    sweeps: int
    needs: Collection[str]

    def __call__(self, rng: np.random.Generator, report: Callable[[float], None]) -> Run:
        mutation = Mutation(self.model, self.moves, self.sweeps, rng)
        particles, census = self._from_prior(rng)
        log_evidence = math.log(census.possible / census.tried)
        temperature, stages = 0.0, list[dict[str, float]]()
        move = self._keep_whole_chains if self.waste_free else self._move_until_diverse
        while temperature < 1:
            if len(stages) == MAX_STAGES:
                raise ValueError(
                    f"After {MAX_STAGES} stages the temperature of {self.model.sites.names} is "
                    f"only {temperature:.3g}. Lower threshold, or narrow the priors."
                )
            report(temperature)
            step = next_step(particles.log_likelihood, 1 - temperature, self.threshold)
            temperature = 1.0 if step == 1 - temperature else temperature + step
            log_weights = step * particles.log_likelihood
            log_evidence += special.logsumexp(log_weights) - math.log(len(particles))
            weights = special.softmax(log_weights)
            mutation.prepare(particles, weights, temperature)
            count = self.draws if temperature == 1 else self.particles
            particles, memory = move(mutation, particles, weights, count, rng)
            stages.append(
                {
                    "temperature": temperature,
                    "diversity": diversity(particles.labels),
                    "memory": memory,
                    **{f"{name}_accept": x for name, x in mutation.acceptance().items()},
                }
            )
        collapsed = self._draw_collapsed(particles, rng)
        report(1.0)
        return Run(particles, collapsed, log_evidence, census, stages)

    def _empty(self, count: int) -> Particles:
        return Particles.empty(count, self.model.sites.count, self.model.dimension)

    def _from_prior(self, rng: np.random.Generator) -> tuple[Particles, Census]:
        """Possible draws. Their share is the first factor of the evidence."""
        model, sites, particles = self.model, self.model.sites, self._empty(self.particles)
        labels, census = np.zeros(sites.count, np.int64), Census(np.zeros(model.dimension, int))
        point: Point = {}
        for draw in itertools.islice(model.prior.draws(rng), _PRIOR_PATIENCE * self.particles):
            census.tried += 1
            if draw is None:
                census.capped += 1
                continue
            sites.encode(draw, labels)
            numbers = model.numbers_of(draw)
            census.overflows += np.isinf(numbers)
            point, is_listed = model.point_of(numbers), labels.min() >= 0
            if not (is_listed and labels.max() < sites.label_count and np.isfinite(numbers).all()):
                continue
            if (densities := model.densities(labels, point)) != NO_DENSITY:
                particles.put(census.possible, labels, numbers, densities)
                census.possible += 1
                if census.possible == self.particles:
                    break
        if census.capped == census.tried:
            raise ValueError(
                f"All {census.tried:,} draws from the prior of {sites.names} need more than "
                "max_components. Raise it, or give the prior less weight on so many."
            )
        if not census.possible:
            raise ValueError(
                f"None of {census.tried:,} draws from the prior is possible: the log density of "
                f"{model.culprits(labels, point)} is -inf or NaN. Check the data and the "
                f"constraints, bring the prior of {sites.names} closer to them, or raise particles."
            )
        return particles[: census.possible], census

    def _keep_whole_chains(
        self,
        mutation: Mutation,
        old: Particles,
        weights: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[Particles, float]:
        """Waste-free SMC (Dau and Chopin 2022): few ancestors, and every state of their chains."""
        chains, new = min(math.ceil(2 * math.sqrt(count)), count), self._empty(count)
        ancestors, ends = resample(weights, chains, rng.random()), np.arange(chains + 1) * count
        ends //= chains
        for ancestor, start, end in zip(ancestors, ends, ends[1:], strict=False):
            mutation.run(old, ancestor, new[start:end])
        return new, _correlation(old.log_likelihood[ancestors], new.log_likelihood[ends[1:] - 1])

    def _move_until_diverse(
        self,
        mutation: Mutation,
        old: Particles,
        weights: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[Particles, float]:
        """Schäfer and Chopin's rule, on the labels and on the continuous variables."""
        new = old[resample(weights, count, rng.random())]
        first, before = new.log_likelihood.copy(), _diversities(new)
        while True:
            for row in range(count):
                mutation.run(new, row, new[row : row + 1])
            after = _diversities(new)
            if np.all((after - before < _LEAST_GAIN) | (after > _ENOUGH)):
                return new, _correlation(first, new.log_likelihood)
            before = after

    def _draw_collapsed(
        self, particles: Particles, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        model, conditional = self.model, self.model.conditional
        names = [model.sites.graph.inputs[rv].name for rv in conditional.collapsed]
        likes = {name: model.start[name] for name in names if name in self.needs}
        drawn = {name: np.empty((len(particles), *x.shape), x.dtype) for name, x in likes.items()}
        target = conditional.target(rng)
        for row in range(len(particles) if drawn else 0):
            point = model.point_of(particles.numbers[row])
            model.refresh_collapsed(point)
            target.z[:] = particles.labels[row]
            load(target)
            conditional.record(target, point)
            for name, values in drawn.items():
                values[row] = point[name]
        return drawn


def next_step(log_likelihood: np.ndarray, most: float, threshold: float) -> float:
    """The rise in temperature after which the effective share of the particles is `threshold`."""
    gaps = log_likelihood - log_likelihood.max()

    def excess(log_step: float) -> float:
        weights = np.exp(math.exp(log_step) * gaps)
        return weights.mean() ** 2 / np.square(weights).mean() - threshold

    # On the log scale, since a wide prior can need steps of any order of magnitude.
    if excess(math.log(most)) >= 0:
        return most
    return min(math.exp(optimize.brentq(excess, -700, math.log(most), xtol=1e-6)), most)


def _diversities(particles: Particles) -> np.ndarray:
    return np.array([diversity(particles.labels), diversity(particles.numbers)])


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """NaN if either varies by rounding at most."""
    spreads = [np.ptp(x) for x in (first, second)]
    if min(spreads) <= 1e-9 * (1 + np.abs(first).max()):
        return math.nan
    return np.corrcoef(first / spreads[0], second / spreads[1])[0, 1]
