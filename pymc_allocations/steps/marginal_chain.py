"""One chain on a marginal density: its warm-up, its schedule of moves, and what it reports."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from pymc_allocations.moves.independence import jump
from pymc_allocations.moves.no_u_turn import MAX_DEPTH, Tree, follow_trajectory
from pymc_allocations.moves.reordering import Exchanges
from pymc_allocations.moves.walker import COORDINATES, GRADIENT, Walker, settle
from pymc_allocations.steps.fitting import Frame, StepSize, fit_frame
from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.marginal import Marginal
from pymc_allocations.targets.summed import Randomness, draw_labels

_FIRST_FIT, _GROWTH = (
    8,
    1.6,
)  # Iterations before the first fit; each later one comes that much later.
_ROUGH_ITERATIONS, _ROUGH_DEPTH = 40, 6  # Long trajectories in a poor frame are wasted.
# Iterations before the first draw, however short PyMC's tuning is; more on a hard posterior.
_WARM_UP, _LONG_WARM_UP = 200, 560
TUNING_DRAWS = 70  # What is left for PyMC's tuning.
_CHEAP = 4e4  # Nanoseconds: a trajectory that costs no more than PyMC takes to record a draw.
_TRIES = 12
_SETTLING = 20  # Iterations that a step size needs after a fit.
_MAX_REMEMBERED = 4 * 10**6  # Numbers
_TARGET_ACCEPT, _MAX_TARGET_ACCEPT = 0.8, 0.975
_PATIENCE = 1e6  # The most nanoseconds that a draw should take for the sake of more trajectories.


class Report(NamedTuple):
    """The stats of a draw. The acceptance of a move that was not made is NaN."""

    independence_accept: float
    nuts_accept: float
    nuts_steps: float
    exchange_accept: float
    step_size: float
    diverging: bool


class Schedule(NamedTuple):
    """The moves of a draw after tuning; a quarter of a trajectory is one in every fourth draw."""

    tries: int  # of its one jump
    trajectories: float
    # The share with a shorter step, which can enter and leave the narrow parts of a posterior.
    careful: float


class MarginalChain:
    """Its `schedule` is chosen when tuning ends, and nothing adapts after that."""

    def __init__(
        self,
        marginal: Marginal,
        exchanges: Exchanges,
        rng: np.random.Generator,
        target_accept: float | None,
    ) -> None:
        self._marginal, self._exchanges, self._rng = marginal, exchanges, rng
        self._randomness, self._tree = Randomness(rng), Tree.of(marginal.size)
        self._order = np.arange(exchanges.size)
        self._target, self._raises_target = target_accept or _TARGET_ACCEPT, target_accept is None
        self._step_size = StepSize(0.5, self._target)
        self._history: deque[np.ndarray] = deque(maxlen=max(_MAX_REMEMBERED // marginal.size, 100))
        self._iterations, self._last_fit, self._next_fit = 0, 0, _FIRST_FIT
        self._jumped = self._steps = self._divergences = 0.0  # Since the last fit.
        self._exchanging, self._has_diverged, self._due = False, False, 0.0
        self.schedule: Schedule | None = None

    def warm_up(self, position: np.ndarray, scales: np.ndarray) -> None:
        self._use(Frame.diagonal(position, scales), position)
        while self._iterations < _WARM_UP and not self._is_fitted():
            self._tune()
        is_hard = self._has_diverged or self._mean_steps() > 8
        while self._iterations < _LONG_WARM_UP and is_hard and not self._is_fitted():
            self._tune()

    def _is_fitted(self) -> bool:
        """Whether more tuning would gain next to nothing."""
        is_measured = self._iterations >= self._last_fit + 2 * _SETTLING
        return is_measured and self._jump_acceptance() > 0.7 and not self._has_diverged

    def _jump_acceptance(self) -> float:
        return self._jumped / (self._iterations - self._last_fit)

    def move_to(self, point: Point) -> None:
        position, values = self._marginal.position(point), np.empty(len(self._order))
        values[self._order] = self._exchanges.extended(position)
        self._place(values[: len(position)])

    def _place(self, position: np.ndarray) -> None:
        self._walker.current[COORDINATES] = self._frame.coordinates(position)
        self._walker.known[:] = 0
        settle(self._walker, 0)

    def _use(self, frame: Frame, position: np.ndarray) -> None:
        self._frame, left_out = frame, self._exchanges.left_out
        self._walker = Walker.of(self._marginal.state, self._rng, frame[:3], left_out, self._order)
        self._exchanging = self._exchanging or self._exchanges.matter(position)
        self._place(position)

    def _tune(self) -> Report:
        walker, frame = self._walker, self._frame
        exchanged = self._exchanges.attempt(walker) if self._exchanging else math.nan
        jumped, step_size = jump(walker, 1), self._step_size.trial
        depth = _ROUGH_DEPTH if self._iterations < _ROUGH_ITERATIONS else MAX_DEPTH
        accepted = follow_trajectory(walker, self._tree, step_size, depth)
        steps, diverged = self._tree.report.tolist()
        self._step_size.update(accepted)
        position = frame.position(walker.current[COORDINATES])
        self._history.append(np.array([position, frame.gradient(walker.current[GRADIENT])]))
        self._iterations += 1
        self._jumped += jumped
        self._steps += steps
        # While the step size is being found, a divergence says nothing of the posterior.
        is_settled = self._iterations > max(self._last_fit + _SETTLING / 2, 2 * _ROUGH_ITERATIONS)
        self._divergences += diverged and is_settled and step_size < 1.2 * self._step_size.settled
        self._has_diverged |= self._divergences > 0
        if self._iterations == self._next_fit:
            self._refit(position)
        return Report(jumped, accepted, steps, float(exchanged), step_size, bool(diverged))

    def _refit(self, position: np.ndarray) -> None:
        while len(self._history) > 0.7 * self._iterations + 2:  # The earliest were on their way.
            self._history.popleft()
        positions, gradients = np.swapaxes(self._history, 0, 1)
        self._use(fit_frame(positions, gradients, self._frame), position)
        if self._raises_target and self._divergences:
            self._target = min((1 + self._target) / 2, _MAX_TARGET_ACCEPT)
        self._step_size = StepSize(self._step_size.settled, self._target)
        self._last_fit, self._next_fit = self._iterations, math.ceil(_GROWTH * self._iterations)
        self._jumped = self._steps = self._divergences = 0.0

    def _choose_schedule(self) -> Schedule:
        acceptance, cost = self._jump_acceptance(), self._marginal.cost * self._mean_steps()
        is_wary = self._has_diverged or (cost < _CHEAP and acceptance <= 0.7)
        if acceptance > 0.35 and not is_wary:
            # Trajectories still reach the tails that jumps miss.
            return Schedule(_TRIES, 1 / 8 if acceptance > 0.7 else 1 / 4, 0.1)
        # A small model whose trajectories are short of its slowest direction can afford several.
        positions = np.array(self._history)[:, 0]
        with np.errstate(all="ignore"):
            strides = np.square(np.diff(positions, axis=0)).mean(0) / (2 * positions.var(0))
        wanted = 0.5 / np.nan_to_num(strides).min().clip(0.2) ** 2
        tries = _TRIES if acceptance > 0.35 else int(acceptance > 0.1)
        return Schedule(
            tries, max(int(min(wanted, _PATIENCE / cost)), 1), 0.25 if is_wary else 0.03
        )

    def _mean_steps(self) -> float:
        return self._steps / (self._iterations - self._last_fit)

    def _sample(self) -> Report:
        self.schedule = tries, trajectories, careful = self.schedule or self._choose_schedule()
        walker, step_size = self._walker, self._step_size.settled
        exchanged = self._exchanges.attempt(walker) if self._exchanging else math.nan
        accepted, steps, diverged = math.nan, 0.0, False
        count, self._due = divmod(self._due + trajectories, 1)
        for _ in range(int(count)):
            shrunk = step_size / 8 ** max(1 - self._rng.random() / careful, 0)
            accepted = follow_trajectory(walker, self._tree, shrunk, MAX_DEPTH)
            length, failed = self._tree.report.tolist()
            steps, diverged = max(steps, length), diverged or bool(failed)
        jumped = jump(walker, tries) if tries else math.nan
        return Report(jumped, accepted, steps, float(exchanged), step_size, diverged)

    def advance(self, point: dict[str, np.ndarray], tune: bool) -> Report:
        """Update `point` in place."""
        stats = self._tune() if tune and not self._is_fitted() else self._sample()
        while self._iterations < self._last_fit + _SETTLING:  # Tuning may end with any draw.
            self._tune()
        state = self._marginal.state
        settle(self._walker, 0)
        draw_labels(state, self._randomness)
        self._marginal.write(state.tape.inputs, point)
        self._marginal.sites.decode(state.labels, point)
        return stats
