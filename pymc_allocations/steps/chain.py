"""One chain's updates of one group of variables."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.moves.move import SEARCHING, TUNING, Move, Point, Schedule, run_schedule
from pymc_allocations.steps.start import compile_start, find_start
from pymc_allocations.steps.watch import compile_watch, find_trouble
from pymc_allocations.targets.changes import draw_collapsed, load
from pymc_allocations.targets.conditional import Conditional

SEARCH_DRAWS = 200
TUNING_INTERVAL = 8
_FIRST_CHECK = 10  # Draws before the first look for frozen labels; each later one waits 4x longer.


@dataclass
class Plan:
    """What a step does to a group of variables in every draw.

    Attributes
    ----------
    searching
        For the first moves, the attempts per draw early in tuning, if that is more than usual.
    moves_jointly
        Whether the moves can cross states of probability zero.
    settles_quickly
        Whether the search is all the warm-up that the model needs, as nothing in it adapts.
    tuning_interval
        After the search, only one tuning draw in so many moves the labels.
    """

    conditional: Conditional
    moves: Sequence[Move]
    sweeps: int
    searching: Sequence[float] = ()
    moves_jointly: bool = False
    settles_quickly: bool = False
    tuning_interval: int = 1
    find_start: Callable[..., None] = find_start
    find_trouble: Callable[..., str | None] = find_trouble

    def compile(self, point: Point) -> list[str]:
        """Compile all that a chain needs, before workers fork. Returns the names of its stats."""
        chain = Chain(self, np.random.default_rng(0))
        for term in self.conditional.terms:
            term.warm_up(point)
        compile_start()
        compile_watch(self.conditional)
        assert load.address and draw_collapsed.address and run_schedule.address
        return chain.stat_names


class Chain:
    def __init__(self, plan: Plan, rng: np.random.Generator) -> None:
        self._plan, self._conditional = plan, plan.conditional
        self._target = plan.conditional.target(rng)
        self._runners = [move.start(plan.conditional) for move in plan.moves]
        self._sweeps = [plan.sweeps] * (SEARCHING + 1)
        if plan.settles_quickly:
            self._sweeps[TUNING], self._sweeps[SEARCHING] = 1, math.ceil(plan.sweeps / 2)
        rates = np.tile([float(move.weight) for move in plan.moves], (SEARCHING + 1, 1))
        for position, attempts in enumerate(plan.searching):
            rates[SEARCHING, position] = max(
                rates[SEARCHING, position], attempts / self._sweeps[SEARCHING]
            )
        self._schedule = Schedule.of(self._runners, rates, plan.conditional.sites.count)
        self._on_point = [(i, x.on_point) for i, x in enumerate(self._runners) if x.on_point]
        self._prepare = [x.prepare for x in self._runners if x.prepare]
        self._extra = [report for runner in self._runners for report in runner.stats.values()]
        self._resting, self._watched, self._patience = 0, 0, _FIRST_CHECK

        prefix = plan.conditional.sites.codings[0].rv.name
        pairs = list(zip(plan.moves, self._runners, strict=True))
        names = [f"{move.name}_accept" for move in plan.moves]
        names += [f"{move.name}_{stat}" for move, runner in pairs for stat in runner.stats]
        self.stat_names = [f"{prefix}_{name}" for name in (*names, "changed")]

    def start(self, point: Point, dispersed: Collection[Variable]) -> None:
        """Replace the labels in `point` by a feasible start."""
        self._plan.find_start(self._conditional, self._target, point, dispersed)
        self._conditional.sites.decode(self._target.z, point)

    def advance(self, point: Point, phase: int) -> list[float]:
        """Update `point` in place, and return the stats."""
        self._resting = (self._resting + 1) % self._plan.tuning_interval if phase == TUNING else 0
        if self._resting:
            return [math.nan] * len(self.stat_names)
        self._conditional.enter(point, self._target)
        for prepare in self._prepare:
            prepare(phase)
        changed = run_schedule(self._schedule, self._target, self._sweeps[phase], phase)
        self._conditional.record(self._target, point)
        stats = self._schedule.acceptance.tolist()
        for position, move in self._on_point:
            stats[position] = move(point, self._target, phase)
        self._watched += 1
        return [*stats, *(report() for report in self._extra), changed]

    def trouble(self, now: bool) -> str | None:
        """Why labels are stuck, if they are and it is time to look."""
        if self._watched < self._patience and not (now and self._watched):
            return None
        changes, draws = self._schedule.changes, self._watched
        found = self._plan.find_trouble(
            self._conditional, self._target, changes, draws, self._plan.moves_jointly
        )
        changes[:], self._watched = 0, 0
        self._patience = 2**62 if found else 4 * self._patience
        return found
