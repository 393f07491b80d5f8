"""Two sites exchange their labels, which trades rival covariates and keeps every count."""

import numpy as np

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import below
from pymc_allocations.kernels.state import Ints, Ints2, State
from pymc_allocations.moves.logistic import Indicators
from pymc_allocations.targets.changes import propose, settle
from pymc_allocations.targets.interface import Target

_MIN_RIVALRY = 0.2


class Exchanges(State):
    rivals: Ints2  # pairs of sites
    random_pairs: int
    proposed: Ints  # one entry: how many pairs had different labels

    @classmethod
    def of(cls, indicators: Indicators) -> "Exchanges":
        """Rivals are the sites that most avoid having the same label."""
        sites, labels, count = indicators.sites, indicators.labels, len(indicators.shares)
        rivalry = -np.triu(indicators.correlations) * (labels[:, None] == labels)
        pairs = np.argwhere(rivalry > _MIN_RIVALRY)
        strongest = np.argsort(-rivalry[tuple(pairs.T)], kind="stable")[: count // 2]
        rivals = np.ascontiguousarray(np.unique(sites[pairs[strongest]], axis=0))
        return cls(rivals, count // 8 + 1, np.zeros(1, np.int64))


@kernel
def exchange(state: Exchanges, target: Target) -> float:
    """Try each pair of rivals and some random pairs, and count the exchanges accepted."""
    z, rng, rivals, accepted = target.z, target.rng, state.rivals, 0.0
    for pair in range(len(rivals) + state.random_pairs):
        if pair < len(rivals):
            first, second = rivals[pair, 0], rivals[pair, 1]
        else:
            first, second = below(rng, len(z)), below(rng, len(z))
        if z[first] != z[second]:
            target.sites[0], target.sites[1] = first, second
            target.proposed[0], target.proposed[1] = z[second], z[first]
            accepted += settle(target, 2, propose(target, 2))
            state.proposed[0] += 1
    return accepted
