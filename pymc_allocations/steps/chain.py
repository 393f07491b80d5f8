"""One chain's updates of one group of variables."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.moves.move import (
    SAMPLING,
    SEARCHING,
    TUNING,
    Move,
    Point,
    Schedule,
    run_schedule,
)
from pymc_allocations.steps.pacing import Pacer
from pymc_allocations.steps.start import compile_start, find_start
from pymc_allocations.steps.watch import compile_watch, find_trouble
from pymc_allocations.targets.changes import draw_collapsed, load
from pymc_allocations.targets.conditional import Conditional

SEARCH_DRAWS = 200
TUNING_INTERVAL = 8
_MAX_EXCURSION = 100_000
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
    overhead
        The work of a draw apart from its sweeps. If it is given, warm-up sets the rates of the
        moves that keep a ledger.
    """

    conditional: Conditional
    moves: Sequence[Move]
    sweeps: int
    searching: Sequence[float] = ()
    moves_jointly: bool = False
    settles_quickly: bool = False
    tuning_interval: int = 1
    overhead: float = 0.0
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
        self._pacer = Pacer(self._runners, plan.overhead / plan.sweeps)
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
        # A chain that is watched only within a set keeps its law, restricted to that set.
        for _ in range(_MAX_EXCURSION):
            stats = self._draw(point, phase)
            if self._conditional.finish(self._target, point, phase != SAMPLING):
                break
        else:
            raise ValueError(
                f"The weights of {self._conditional.sites.names} keep summing to less than 1. "
                "Divide them by their sum, or use more sticks."
            )
        self._watched += 1
        if self._plan.overhead and phase != SAMPLING:
            self._pacer.count(self._schedule)
        return stats

    def _draw(self, point: Point, phase: int) -> list[float]:
        schedule, target = self._schedule, self._target
        self._conditional.begin(point, target)
        for prepare in self._prepare:
            prepare(phase)
        changed = run_schedule(schedule, target, self._sweeps[phase], phase)
        self._conditional.record(target, point)
        stats = schedule.acceptance.tolist()
        for position, move in self._on_point:
            attempts = 1
            if self._runners[position].is_paced:
                attempts, schedule.due[position] = divmod(schedule.due[position], 1)
            if attempts:
                schedule.attempts[position] = attempts
                total = sum(move(point, target, phase) for _ in range(int(attempts)))
                stats[position] = total / attempts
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
