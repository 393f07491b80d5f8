"""The start of a permutation or a matching, and the check that it moves."""

from collections.abc import Collection

import numpy as np
from pytensor.graph.basic import Variable
from scipy import optimize

from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.moves.balancing import Balancing
from pymc_allocations.moves.informed_links import InformedLinks
from pymc_allocations.moves.move import SAMPLING
from pymc_allocations.steps.diagnosis import no_feasible_state
from pymc_allocations.steps.start import violations
from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.changes import load, log_ratio_of
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.pair_table import PairingConditional

_REPAIR_SWEEPS, _PROBES = 2000, 500


def _noisy_best(conditional: PairingConditional, rng: np.random.Generator) -> np.ndarray | None:
    """The best assignment under Gumbel noise: dispersed, plausible, and allowed by the table."""
    count, labels = conditional.sites.count, conditional.sites.label_count
    scores = conditional.table.scores() if conditional.table else np.zeros((count, labels))
    scores[scores < 0.5 * IMPOSSIBLE] = -np.inf
    scores -= np.log(rng.standard_exponential(scores.shape))
    if conditional.is_partial:  # Each row gets a column of its own that stands for no link.
        scores = np.hstack([scores, np.where(np.eye(count, dtype=bool), scores[:, :1], -np.inf)])
        scores[:, 0] = -np.inf
    try:
        chosen = optimize.linear_sum_assignment(scores, maximize=True)[1]
    except ValueError:
        return None
    return np.where(chosen < labels, chosen, 0)


def find_pairing_start(
    conditional: Conditional, target: Target, point: Point, dispersed: Collection[Variable]
) -> None:
    """As `find_start`."""
    assert isinstance(conditional, PairingConditional)
    sites, first = conditional.sites, int(conditional.is_partial)
    conditional.enter(point, target)
    given = target.z.copy()
    uses = np.bincount(given, minlength=sites.label_count)[first:]
    if uses.max() > 1:
        raise ValueError(
            f"The start of {sites.names} holds the value {uses.argmax()} more than once. "
            "Check its initval."
        )
    if not dispersed and not violations(target):
        return
    if (scattered := _noisy_best(conditional, target.rng)) is not None:
        for candidate in (scattered, given):
            target.z[:] = candidate
            load(target)
            if not violations(target):
                return
        # Metropolis' rule accepts whatever violates fewer constraints.
        target.z[:] = scattered
        walk = InformedLinks(Balancing.of("uniform"), 0, conditional.is_partial).start(conditional)
        assert walk.attempt
        for _ in range(_REPAIR_SWEEPS):
            load(target)
            if not violations(target):
                return
            walk.attempt(walk.state, target, SAMPLING)
    raise no_feasible_state(sites, point, target.z)


def find_pairing_trouble(
    conditional: Conditional, target: Target, changes: np.ndarray, draws: int, moves_jointly: bool
) -> str | None:
    """As `find_trouble`: a frozen variable is reported if every exchange tried is forbidden."""
    z, sites = target.z, conditional.sites
    if changes.any() or sites.count < 3:
        return None
    for row in np.flatnonzero(z)[:_PROBES] if getattr(conditional, "is_partial", False) else ():
        target.sites[0], target.proposed[0] = row, 0
        if log_ratio_of(target, 1, 0) > 0.5 * IMPOSSIBLE:
            return None  # Unlinking is possible, and leads anywhere.
    forbidden = False
    for _ in range(_PROBES):
        rows = target.rng.choice(sites.count, 2, replace=False)
        if z[rows[0]] != z[rows[1]]:
            target.sites[:2], target.proposed[:2] = rows, z[rows[::-1]]
            if log_ratio_of(target, 2, 0) > 0.5 * IMPOSSIBLE:
                return None
            forbidden = True
    if not forbidden:
        return None
    return (
        f"{sites.names} did not move in {draws} draws, and every exchange of two entries that was "
        "tried has probability zero. Unless only one state is feasible, the draws do not "
        "represent the posterior. Replace the hard constraints by finite penalties."
    )
