"""The telescoping sampler of Frühwirth-Schnatter, Malsiner-Walli and Grün (2021)."""

from dataclasses import dataclass

import numpy as np

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import below
from pymc_allocations.kernels.state import Ints, State
from pymc_allocations.moves.clusters import Workspace, begin_attempt, end_attempt
from pymc_allocations.moves.eject_absorb import OnCount
from pymc_allocations.moves.move import Runner
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.count import redraw_count
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import COMPONENTS, OCCUPIED, USABLE, exchange
from pymc_allocations.targets.tiles import sweep_among


class _Options(State):
    space: Workspace
    among: Ints


@kernel
def _attempt(options: _Options, target: Target, phase: int) -> float:
    space, prior, order = options.space, options.space.prior, options.space.prior.order
    begin_attempt(space)
    redraw_count(prior, target)
    count, listed = prior.tally[COMPONENTS], 0
    for j in range(prior.tally[OCCUPIED], count):
        exchange(order, prior.rank, order[j], order[j + below(target.rng, prior.tally[USABLE] - j)])
    for slot in range(len(order)):
        if prior.rank[slot] < count:
            options.among[listed], prior.anchors[slot, 0] = slot, -1
            listed += 1
    sweep_among(target, options.among[:count], 0)
    return end_attempt(space, 1.0)


@dataclass
class Telescoping(OnCount):
    """Draw the number of components given the partition, then all labels among that many.

    It serves any likelihood. A cluster opens only where a prior draw lands near data, so it mixes
    slowly under vague priors and in many dimensions.

    Parameters
    ----------
    weight : float, default 1
        Sweeps over all sites, per sweep of the step.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves="telescoping")
    """

    name = "telescoping"
    keeps_to_window = False

    def start_on(self, clusters: Clusters) -> Runner:
        among = np.zeros(clusters.sites.label_count, np.int64)
        return Runner(_attempt, _Options(Workspace.of(clusters), among))
