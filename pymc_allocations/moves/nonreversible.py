"""The non-reversible sampler of Ascolani and Zanella (2025)."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import below, other_than
from pymc_allocations.kernels.state import Ints, Ints2, State
from pymc_allocations.moves.move import Runner
from pymc_allocations.moves.pairs import BetweenComponents
from pymc_allocations.targets.changes import propose, settle
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

_REVERSALS_PER_SWEEP = 0.5
_MAX_LABELS = 4096


class _Flow(State):
    upward: Ints2  # by lower and higher label: whether sites flow to the higher; -1 until drawn
    members: Ints  # the sites, sorted by label
    starts: Ints  # where each label's members begin


@helper
def _sort_members(flow: _Flow, z: Ints) -> None:
    starts = flow.starts
    for label in range(len(starts)):
        starts[label] = 0
    for label in z:
        starts[label] += 1
    for label in range(1, len(starts)):
        starts[label] += starts[label - 1]
    for site in range(len(z)):
        starts[z[site]] -= 1
        flow.members[starts[z[site]]] = site


@helper
def _transfer(flow: _Flow, position: int, source: int, destination: int) -> None:
    """Pass a member across every boundary between two labels."""
    members, starts = flow.members, flow.starts
    while source != destination:
        if source < destination:
            source += 1
            starts[source] -= 1
            edge = starts[source]
        else:
            edge = starts[source]
            starts[source] += 1
            source -= 1
        members[position], members[edge] = members[edge], members[position]
        position = edge


@kernel
def _attempt(flow: _Flow, target: Target, phase: int) -> float:
    rng, z, starts, accepted = target.rng, target.z, flow.starts, 0.0
    _sort_members(flow, z)
    for _ in range(len(z)):
        first = z[below(rng, len(z))]
        second = other_than(rng, target.label_count, first)
        low, high = min(first, second), max(first, second)
        upward = flow.upward[low, high] > 0 if flow.upward[low, high] >= 0 else rng.random() < 0.5
        upward ^= rng.random() * len(z) < _REVERSALS_PER_SWEEP
        source, destination = (low, high) if upward else (high, low)
        giving, receiving = (
            starts[source + 1] - starts[source],
            starts[destination + 1] - starts[destination],
        )
        moved = 0.0
        if giving:
            position = starts[source] + below(rng, giving)
            target.sites[0], target.proposed[0] = flow.members[position], destination
            moved = settle(target, 1, propose(target, 1) + math.log(giving / (receiving + 1)))
            if moved:
                _transfer(flow, position, source, destination)
        upward ^= moved == 0
        flow.upward[low, high] = upward ^ (rng.random() * len(z) < _REVERSALS_PER_SWEEP)
        accepted += moved
    return accepted / len(z)


@dataclass
class NonReversible(BetweenComponents):
    """Move rows one at a time between two components, in the same direction until one is refused.

    Component sizes then drift instead of diffusing, which helps where components overlap.

    Parameters
    ----------
    weight : float, default 1
        Per sweep, this many steps for every row.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=[pa.moves.NonReversible(weight=2)])
    """

    name = "nonreversible"

    def obstacle(self, conditional: Conditional) -> str | None:
        if conditional.sites.label_count > _MAX_LABELS:
            return f"it keeps a direction for each pair of labels, and takes at most {_MAX_LABELS}"
        return super().obstacle(conditional)

    def start(self, conditional: Conditional) -> Runner:
        labels, sites = conditional.sites.label_count, conditional.sites.count
        upward = np.full((labels, labels), -1)
        return Runner(
            _attempt, _Flow(upward, np.zeros(sites, np.int64), np.zeros(labels + 1, np.int64))
        )
