"""The Markov moves of one run, which leave a tempered posterior invariant."""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from pymc_allocations.moves.exchange import Exchanges, exchange
from pymc_allocations.moves.gibbs import in_turn
from pymc_allocations.moves.logistic import Indicators, fit, propose_afresh
from pymc_allocations.moves.move import SAMPLING, Stateless
from pymc_allocations.samplers.smc.particles import Particles, resample
from pymc_allocations.samplers.smc.split import SplitModel
from pymc_allocations.samplers.smc.walk import Walk
from pymc_allocations.targets.tempered import tempered, weigh

MOVES = ("logistic", "gibbs", "exchange")

_ATTEMPTS = 4  # Logistic proposals in a sweep, which cost about as much as its other moves.
_USELESS, _REST = 0.02, 3  # Below that acceptance, they are left out of so many stages.
_MAX_WALKS = 32
_MAX_FITTED = 4000  # More particles would not improve the proposals for their cost.


class Mutation:
    def __init__(
        self, model: SplitModel, moves: Collection[str], sweeps: int, rng: np.random.Generator
    ) -> None:
        self._model, self._moves, self._sweeps = model, moves, sweeps
        terms = model.divide(model.conditional.terms)
        self._target, self._sides = tempered(model.sites, *terms, rng)
        self._walk, self._stateless = Walk(model.dimension, rng), Stateless()
        self._walks = min(math.ceil(model.dimension / 2), _MAX_WALKS)
        self._tried, self._accepted, self._resting = Counter[str](), Counter[str](), 0

    def compile(self) -> None:
        """Compile before workers fork, so that they do not each do it."""
        for term in self._model.conditional.terms:
            term.warm_up(self._model.start)
        kernels = dict(zip(MOVES, (propose_afresh, in_turn, exchange), strict=True))
        assert weigh.address and all(kernels[name].address for name in self._moves)

    def prepare(self, particles: Particles, weights: np.ndarray, temperature: float) -> None:
        """Begin a stage: fit the proposals to weighted particles."""
        if len(self._moves) > 1 and self.acceptance().get("logistic", 1.0) < _USELESS:
            self._resting = _REST + 1
        self._resting = max(self._resting - 1, 0)
        self._tried.clear()
        self._accepted.clear()
        self._sides.power[0] = self._temperature = temperature
        if self._walks:
            self._walk.fit(particles.numbers, weights)
        # Thinning by weight never misses the few particles that may hold all of it.
        rows, counts = np.unique(resample(weights, _MAX_FITTED, 0.5), return_counts=True)
        label_count = self._model.sites.label_count
        indicators = Indicators(particles.labels[rows], counts / _MAX_FITTED, label_count)
        self._exchanges = Exchanges.of(indicators) if "exchange" in self._moves else None
        self._logistic = (
            fit(indicators) if "logistic" in self._moves and not self._resting else None
        )

    def acceptance(self) -> dict[str, float]:
        """Of each kind of proposal that was made in this stage."""
        return {name: self._accepted[name] / count for name, count in self._tried.items() if count}

    def run(self, start: Particles, row: int, chain: Particles) -> None:
        """Fill `chain` with the successive states of a chain from one `row` of `start`."""
        model, z = self._model, self._target.z
        z[:], self._numbers = start.labels[row], start.numbers[row].copy()
        self._point = model.point_of(self._numbers)
        # Afresh, as sums of changes carry the rounding of the prior's huge log likelihoods.
        self._densities = model.densities(z, self._point)
        self._refresh()
        for step in range(len(chain)):
            for _ in range(self._sweeps):
                if self._walks:
                    self._move_numbers()
                self._move_labels()
            chain.put(step, z, self._numbers, self._densities)

    def _refresh(self) -> None:
        for term in self._model.uncollapsed:
            term.refresh(self._point)

    def _move_numbers(self) -> None:
        model, accepted, is_current = self._model, 0, True
        for _ in range(self._walks):
            numbers, needed = self._walk.propose(self._numbers)
            point = model.point_of(numbers)
            new, old = model.densities(self._target.z, point), self._densities
            is_current = new[0] - old[0] + self._temperature * (new[1] - old[1]) >= needed
            if is_current:
                self._numbers, self._point, self._densities = numbers, point, new
                self._walk.accept()
                accepted += 1
        if not is_current:
            model.refresh_collapsed(self._point)
        if accepted:
            self._refresh()
        self._count("continuous", self._walks, accepted)

    def _move_labels(self) -> None:
        sides, target = self._sides, self._target
        weigh(sides)
        before = sides.weighed.tolist()
        if "gibbs" in self._moves:
            in_turn(self._stateless, target, SAMPLING)
        if self._exchanges:
            self._exchanges.proposed[0] = 0
            accepted = int(exchange(self._exchanges, target))
            self._count("exchange", self._exchanges.proposed.item(), accepted)
        if "gibbs" in self._moves or self._exchanges:
            weigh(sides)
        if self._logistic:
            self._count("logistic", _ATTEMPTS, propose_afresh(self._logistic, sides, _ATTEMPTS))
        after, (prior, likelihood) = sides.weighed.tolist(), self._densities
        self._densities = prior + (after[0] - before[0]), likelihood + (after[1] - before[1])

    def _count(self, name: str, tried: int, accepted: int) -> None:
        self._tried[name] += tried
        self._accepted[name] += accepted
