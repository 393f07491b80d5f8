"""The sticky move: every site keeps its label with weight exp(beta), against 1 for each other."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import log_uniform, other_than
from pymc_allocations.kernels.state import Floats, State
from pymc_allocations.moves.move import SAMPLING, Runner
from pymc_allocations.moves.pairs import BetweenComponents
from pymc_allocations.targets.changes import propose, settle
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

# Optimal for random-walk flips (Sun, Dai and Schuurmans 2022).
_TARGET_ACCEPTANCE = 0.234


class _Stickiness(State):
    rate: Floats  # one entry: the probability that a site changes
    adapts: int
    steps: int


@helper
def _pick_sites(target: Target, rate: float) -> int:
    """Jump from one changed site to the next, given that there is at least one."""
    rng, site_count, log_stay = target.rng, len(target.z), math.log1p(-rate)
    position = math.log1p(rng.random() * math.expm1(site_count * log_stay)) / log_stay
    count = 0
    while position < site_count:
        site = int(position)
        target.sites[count] = site
        target.proposed[count] = other_than(rng, target.label_count, target.z[site])
        count += 1
        position = site + 1 + log_uniform(rng) / log_stay
    return count


@kernel
def _attempt(state: _Stickiness, target: Target, phase: int) -> float:
    site_count, rate = len(target.z), state.rate
    # An attempt more or fewer keeps a lone binary site from flipping an even number of times.
    attempts, accepted = int(min(1 / rate[0], site_count) + 2 * target.rng.random()), 0.0
    for _ in range(attempts):
        count = _pick_sites(target, rate[0])
        log_ratio = propose(target, count)
        accepted += settle(target, count, log_ratio)
        if state.adapts and phase != SAMPLING:
            state.steps += 1
            error = math.exp(min(log_ratio, 0.0)) - _TARGET_ACCEPTANCE
            tuned = rate[0] * math.exp(error * state.steps**-0.6)
            rate[0] = min(max(tuned, 1 / site_count), 1 - 1 / target.label_count)
    return accepted / attempts


@dataclass
class Sticky(BetweenComponents):
    """Propose new labels for all rows at once, each keeping its own with weight ``exp(beta)``.

    A proposal costs in proportion to the rows that it changes, and a sweep makes enough of them
    to try every row about once. ``sample_stats`` records beta.

    Parameters
    ----------
    beta : float, optional
        Not negative. By default it is tuned in warm-up towards an acceptance of 0.234, with at
        least one row expected to change.
    weight : float, default 1
        Sweeps over all sites, per sweep of the step.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=[pa.moves.Sticky(beta=6.0)])
    """

    beta: float | None = None
    name = "sticky"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta is not None and not 0 <= self.beta < 500:
            raise ValueError(f"The beta of move 'sticky' must be in [0, 500), not {self.beta}.")

    def start(self, conditional: Conditional) -> Runner:
        others = conditional.sites.label_count - 1
        rate = np.array([others / (math.exp(self.beta or 0) + others)])
        if self.beta is None:
            rate = rate.clip(max=1 / conditional.sites.count)
        state = _Stickiness(rate, self.beta is None, 0)
        return Runner(_attempt, state, stats={"beta": lambda: math.log(others * (1 / rate[0] - 1))})
