"""What the moves that open and close clusters share."""

import math
from abc import abstractmethod

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import copy_into, log_uniform, possible
from pymc_allocations.kernels.state import Floats, Floats2, Ints, State
from pymc_allocations.moves.move import GAIN, WORK, Move, Runner
from pymc_allocations.targets.changes import finish, propose
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import Partition, log_mass, occupied
from pymc_allocations.targets.positions import extract, insert, release


class Workspace(State):
    prior: Partition
    ledger: Floats  # see `Runner`
    cost: float  # of one predictive
    entropy: float  # of the sizes, as the attempt began
    features: Floats2
    rows: Ints  # the sites of one cluster or two
    sides: Ints  # for each of `rows`: 1 if it is in the cluster that opens or closes
    shares: Floats  # by slot, and one more
    slot_at: Ints  # to go back to

    @classmethod
    def of(cls, clusters: Clusters, with_features: bool = False) -> "Workspace":
        features = clusters.features if with_features else None
        return cls.bare(clusters.prior.state, clusters.sites.count, clusters.cost, features)

    @classmethod
    def bare(
        cls, prior: Partition, count: int = 0, cost: float = 0.0, features: np.ndarray | None = None
    ) -> "Workspace":
        slots = len(prior.sizes)
        return cls(
            prior=prior,
            ledger=np.zeros(2),
            cost=cost,
            entropy=0.0,
            features=np.zeros((0, 0)) if features is None else features,
            rows=np.zeros(count, np.int64),
            sides=np.zeros(count, np.int64),
            shares=np.zeros(slots + 1),
            slot_at=np.zeros(slots, np.int64),
        )


class OnClusters(Move):
    """A move that needs a prior on partitions."""

    keeps_to_window = True

    def obstacle(self, conditional: Conditional) -> str | None:
        if isinstance(conditional, Clusters):
            return None
        return (
            "it needs labels that are DirichletCategorical or ChineseRestaurant, or else, with "
            "collapse=True, Categorical under symmetric Dirichlet weights, or under stick-breaking "
            "weights over interchangeable components"
        )

    def start(self, conditional: Conditional) -> Runner:
        assert isinstance(conditional, Clusters)
        return self.start_on(conditional)

    @abstractmethod
    def start_on(self, clusters: Clusters) -> Runner:
        """Fresh state for a chain."""


@helper
def size_entropy(prior: Partition) -> float:
    rows, total = 0.0, 0.0
    for slot in occupied(prior):
        rows += prior.sizes[slot]
        total += prior.sizes[slot] * math.log(prior.sizes[slot])
    return math.log(rows) - total / rows


@inlined
def begin_attempt(space: Workspace) -> None:
    """From here on, scores are of the likelihood alone."""
    space.prior.muted = 1
    space.entropy = size_entropy(space.prior)


@inlined
def end_attempt(space: Workspace, acceptance: float) -> float:
    space.prior.muted = 0
    space.ledger[WORK] += 400
    if acceptance:
        space.ledger[GAIN] += (size_entropy(space.prior) - space.entropy) ** 2
    return acceptance


@inlined
def charge(space: Workspace, predictives: float) -> None:
    space.ledger[WORK] += predictives * space.cost


@helper
def gather_sides(space: Workspace, target: Target, first: int, second: int) -> int:
    """List the sites of two slots in order, those of `second` as side 1. Returns how many."""
    z, count = target.z, 0
    for site in range(len(z)):
        space.rows[count], space.sides[count] = site, z[site] == second
        count += (z[site] == first) | (z[site] == second)
    space.ledger[WORK] += len(z)
    return count


@helper
def stage(space: Workspace, target: Target, count: int, destination: int) -> int:
    """Propose `destination` for side 1 of the first `count` rows. Returns how many they are."""
    moved = 0
    for j in range(count):
        if space.sides[j]:
            target.sites[moved], target.proposed[moved] = space.rows[j], destination
            moved += 1
    charge(space, 3 * moved)
    return moved


@helper
def transfer(space: Workspace, target: Target, moved: int) -> float:
    """Apply a staged split or merge. Returns its log ratio, with the chance of its position."""
    prior, source, destination = space.prior, target.z[target.sites[0]], target.proposed[0]
    copy_into(space.slot_at, prior.slot_at[: len(prior.sticks)])
    opens, log_ratio = prior.sizes[destination] == 0, -log_mass(prior)
    if not opens:
        log_ratio += extract(prior, source, target.weights)
    log_ratio += propose(target, moved)
    if opens:
        log_ratio += insert(prior, target.rng, destination, target.weights)
    else:
        release(prior, target.rng, source)
    return log_ratio + log_mass(prior)


@helper
def conclude(space: Workspace, target: Target, moved: int, keep: bool) -> None:
    """Keep or undo a `transfer`."""
    prior = space.prior
    finish(target, moved, keep)
    for position in range(0 if keep else len(prior.sticks)):
        prior.slot_at[position] = space.slot_at[position]
        prior.position[space.slot_at[position]] = position


@helper
def try_transfer(space: Workspace, target: Target, moved: int, log_ratio: float) -> float:
    """Make a staged split or merge by the Metropolis rule, given its proposal's log ratio."""
    log_ratio += transfer(space, target, moved)
    accepted = possible(log_ratio) and log_uniform(target.rng) <= log_ratio
    conclude(space, target, moved, accepted)
    return 1.0 if accepted else 0.0
