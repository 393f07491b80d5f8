"""The ejection and absorption of Nobile and Fearnside (2007)."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.optimize import elementwise

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import below, draw_log_gamma, log_rising, other_than
from pymc_allocations.kernels.state import Floats, State
from pymc_allocations.moves.clusters import (
    OnClusters,
    Workspace,
    begin_attempt,
    end_attempt,
    gather_sides,
    stage,
)
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.changes import propose, settle
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.count import labelled_mass, redraw_count, set_count
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import BONUS, COMPONENTS, OCCUPIED, Partition, spare_slot

_EMPTY_CHANCE = 0.2  # That an ejection leaves one of its two components empty.
_EVEN = 100.0  # The shape for three rows or fewer, which cannot have so low a chance.


def ejection_shapes(rows: int) -> np.ndarray:
    """The parameter `a` for each size up to `rows`, from equation (25) of the paper."""

    def excess(log_shape: np.ndarray, size: np.ndarray) -> np.ndarray:
        a = np.exp(log_shape)
        return special.betaln(a, a + size) - special.betaln(a, a) - np.log(_EMPTY_CHANCE / 2)

    sizes = np.unique(np.geomspace(4, max(rows, 4), 200).round())
    roots = elementwise.find_root(excess, (-10.0, 10.0), args=(sizes,)).x
    return np.exp(np.interp(np.arange(rows + 1), sizes, roots, left=np.log(_EVEN)))


class _Options(State):
    space: Workspace
    shapes: Floats


@inlined
def _ejecting(prior: Partition, count: int) -> float:
    return 0.0 if count == len(prior.sizes) else 1.0 if count == 1 else 0.5


@inlined
def _slot(prior: Partition, component: int) -> int:
    """The slot of one of the K components, or -1 for an empty one."""
    return prior.order[component] if component < prior.tally[OCCUPIED] else -1


@helper
def _log_mass(prior: Partition, count: int) -> float:
    return labelled_mass(prior, count) + prior.tally[OCCUPIED] * math.log(prior.numbers[BONUS])


@kernel
def _attempt(options: _Options, target: Target, phase: int) -> float:
    space, prior, rng = options.space, options.space.prior, target.rng
    begin_attempt(space)
    if prior.count_is_summed:
        redraw_count(prior, target)
    count = prior.tally[COMPONENTS]
    ejects, chosen = rng.random() < _ejecting(prior, count), below(rng, count)
    if not ejects and count == 1:
        return end_attempt(space, 0.0)
    source = _slot(prior, chosen)
    destination = -1 if ejects else _slot(prior, other_than(rng, count, chosen))
    size = gather_sides(space, target, destination, source)
    a = options.shapes[size]
    if ejects:
        share = 1 / (1 + math.exp(draw_log_gamma(rng, a) - draw_log_gamma(rng, a)))
        for j in range(size):
            space.sides[j] = rng.random() < share
    destination = destination if destination >= 0 else spare_slot(prior, rng)
    moved = stage(space, target, size, destination)
    if moved and destination < 0:
        return end_attempt(space, 0.0)

    fewer, proposed = (count, count + 1) if ejects else (count - 1, count - 1)
    log_ratio = math.log((1 - _ejecting(prior, fewer + 1)) / _ejecting(prior, fewer))
    log_ratio += log_rising(2 * a, float(size))
    log_ratio -= log_rising(a, float(moved)) + log_rising(a, float(size - moved))
    log_ratio = (log_ratio if ejects else -log_ratio) - _log_mass(prior, count)
    log_ratio += propose(target, moved)
    accepted = settle(target, moved, log_ratio + _log_mass(prior, proposed))
    if accepted:
        set_count(prior, proposed)
    return end_attempt(space, accepted)


class OnCount(OnClusters):
    """A move that changes the number of components."""

    def obstacle(self, conditional: Conditional) -> str | None:
        if isinstance(conditional, Clusters) and conditional.prior.takes_count:
            return None
        return (
            "it needs collapse=True, and DirichletCategorical labels whose n_components is a "
            "random variable, or one shifted by a constant, that no other free variable or "
            "likelihood depends on"
        )


@dataclass
class EjectAbsorb(OnCount):
    """Let a component eject a random share of its rows into a new one, or absorb another.

    It changes the number of components by one. The share is Beta(a, a), with `a` solved for as in
    the paper. It ignores the data, so it is rarely accepted in many dimensions.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", "m3", "eject_absorb"])
    """

    name = "eject_absorb"

    def obstacle(self, conditional: Conditional) -> str | None:
        if isinstance(conditional, Clusters) and not conditional.slots:
            return super().obstacle(conditional) or "it needs interchangeable components"
        return super().obstacle(conditional)

    def start_on(self, clusters: Clusters) -> Runner:
        space = Workspace.of(clusters)
        options = _Options(space, ejection_shapes(clusters.sites.count))
        return Runner(_attempt, options, ledger=space.ledger)
