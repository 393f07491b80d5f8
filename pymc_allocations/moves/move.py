"""What every move is, and the compiled loop that runs a schedule of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from pymc_allocations.kernels.compile import call, kernel
from pymc_allocations.kernels.numerics import copy_into
from pymc_allocations.kernels.state import Floats, Floats2, Ints, Ints2, State
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

# What a chain is doing. The search is the start of tuning, when it may still be in a bad mode.
SAMPLING, TUNING, SEARCHING = range(3)

WORK, GAIN = range(2)  # The entries of a ledger.

Point = dict[str, np.ndarray]


class Stateless(State):
    """The state of a move that needs none."""


@dataclass
class Runner:
    """A move in one chain.

    `attempt(state, target, phase)` is a kernel that returns the share of its proposals that were
    accepted. A move that needs more than the target gives `on_point` instead, which changes a
    point in place once a draw and returns the same.
    """

    attempt: kernel | None = None
    state: State = field(default_factory=Stateless)
    on_point: Callable[[Point, Target, int], float] | None = None
    # Called with the phase before the sweeps of each draw, once the terms are refreshed.
    prepare: Callable[[int], None] | None = None
    # Whether `on_point` is called as often as the move's weight says, and not once a draw.
    is_paced: bool = False
    # Running totals: work in rough nanoseconds, and squared jumps of a summary of the partition.
    ledger: np.ndarray | None = None
    # Further entries for `sample_stats`.
    stats: Mapping[str, Callable[[], float]] = field(default_factory=dict)


@dataclass
class Move(ABC):
    """A move, made `weight` times in every sweep; a weight of 0.1 means every tenth sweep."""

    weight: float = field(default=1.0, kw_only=True)
    name: ClassVar[str]
    # Whether it can work within a few usable slots of a prior on partitions.
    keeps_to_window: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 < self.weight < math.inf:
            raise ValueError(
                f"The weight of move '{self.name}' must be positive, not {self.weight}."
            )

    def obstacle(self, conditional: Conditional) -> str | None:
        """Why the model cannot support the move, if it cannot."""
        return None

    @abstractmethod
    def start(self, conditional: Conditional) -> Runner:
        """Fresh state for a chain."""

    def describe(self, conditional: Conditional) -> str:
        return self.name


class Schedule(State):
    moves: Ints2  # kernel and state addresses
    rates: Floats2  # attempts per sweep, by phase and move
    due: Floats  # fractions of an attempt, carried between sweeps
    attempts: Floats
    acceptance: Floats  # in the last draw; NaN for a move that was not made
    before: Ints  # the labels as the draw began
    changes: Ints  # by site, the number of draws that changed it

    @classmethod
    def of(cls, runners: Sequence[Runner], rates: np.ndarray, site_count: int) -> "Schedule":
        """The runners must outlive the schedule."""
        moves = [(x.attempt.address if x.attempt else 0, int(x.state)) for x in runners]
        due, attempts, acceptance = np.zeros((3, len(runners)))
        before, changes = np.zeros((2, site_count), np.int64)
        return cls(np.array(moves), rates, due, attempts, acceptance, before, changes)


@kernel
def run_schedule(schedule: Schedule, target: Target, sweeps: int, phase: int) -> int:
    """Make the moves of one draw, and return how many sites changed."""
    moves, due, attempts, acceptance = (
        schedule.moves,
        schedule.due,
        schedule.attempts,
        schedule.acceptance,
    )
    z, before, changes = target.z, schedule.before, schedule.changes
    copy_into(before, z)
    last = -1
    for m in range(len(moves)):
        attempts[m] = acceptance[m] = 0.0
    for _ in range(sweeps):
        for m in range(len(moves)):
            due[m] += schedule.rates[phase, m]
            while due[m] >= 1 and moves[m, 0]:
                due[m] -= 1
                attempts[m] += 1
                target.repeats, last = m == last, m
                acceptance[m] += call(moves[m, 0], (moves[m, 1], target, phase))
    for m in range(len(moves)):
        acceptance[m] /= attempts[m]
    changed = 0
    for site in range(len(z)):
        changes[site] += z[site] != before[site]
        changed += z[site] != before[site]
    return changed
