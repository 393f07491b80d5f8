"""The parts of `cluster_gibbs`, apart, for rows that lie on many shards."""

import numpy as np

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.state import Ints, State
from pymc_allocations.moves.cluster_gibbs import birth, death
from pymc_allocations.moves.clusters import Workspace, begin_attempt, end_attempt
from pymc_allocations.targets.interface import DRAW, Target, each
from pymc_allocations.targets.partition import Partition, has_sticks
from pymc_allocations.targets.positions import trade_neighbours
from pymc_allocations.targets.tiles import choose_among


class Indices(State):
    values: Ints

    @classmethod
    def of(cls, values: np.ndarray) -> "Indices":
        return cls(np.ascontiguousarray(values, np.int64))


@kernel
def draw_given_labels(prior: Partition, target: Target, among: Indices) -> None:
    """The weights of some slots, and their parameters that are integrated out."""
    prior.muted = 1
    each(target, DRAW, (target.rng, 0, among.values))
    prior.muted = 0


@kernel
def draw_labels(target: Target, among: Indices) -> None:
    choose_among(target, among.values, 0)


@kernel
def find_members(target: Target, ranks: Indices, found: Indices) -> None:
    """For each slot, the site that has `ranks` earlier members. Negative labels are passed over."""
    z, left, sites = target.z, ranks.values, found.values
    for site in range(len(z)):
        slot = z[site]
        if slot >= 0:
            if left[slot] == 0:
                sites[slot] = site
            left[slot] -= 1


@kernel
def open_and_close(space: Workspace, target: Target, offered: Indices, rows: int) -> None:
    """Births and deaths among so many `rows`, of which the target holds only a few.

    It must hold every row that is alone, and those `offered`, which are uniform and independent.
    """
    begin_attempt(space)
    for site in offered.values:
        if target.rng.random() < 0.5:
            birth(space, target, site, rows)
        else:
            death(space, target, rows)
    if has_sticks(space.prior):
        trade_neighbours(space.prior, target.rng)
    end_attempt(space, 0.0)
