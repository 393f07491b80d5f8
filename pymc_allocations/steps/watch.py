"""Tell a chain that cannot move from one whose labels are simply certain."""

import math

import numpy as np

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE, below, exponentiate, possible
from pymc_allocations.targets.changes import finish, propose, put_back, score, take_out
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target

_PROBED_SITES, _PROBED_PAIRS = 2000, 200
# A change that would have been made this often is not missing by chance.
_EXPECTED_CHANGES = 25
# Restlessness of a site that coupled terms hold in place, and of one with a single possible label.
_PINNED, _FORCED = -1.0, -2.0


@kernel
def _restlessness(target: Target, site: int) -> float:
    """The conditional probability of another label, unless all others are impossible."""
    current, weights = target.z[site], target.weights
    take_out(target, site)
    allowed, free = 0, 0
    for label in range(len(weights)):
        allowed += possible(score(target, site, label))
        free += possible(weights[label])
    put_back(target, site, current)
    total = exponentiate(weights)
    if free > 1:
        return 1 - weights[current] / total
    return _PINNED if allowed > 1 else _FORCED


@kernel
def _pair_log_ratio(target: Target, first: int, second: int) -> float:
    """Of trading two sites' labels or, if they are equal, of giving both another."""
    z, labels = target.z, target.label_count
    other = (z[first] + 1 + below(target.rng, labels - 1)) % labels
    target.sites[0], target.proposed[0] = first, other if z[first] == z[second] else z[second]
    target.sites[1], target.proposed[1] = second, other if z[first] == z[second] else z[first]
    log_ratio = propose(target, 2)
    finish(target, 2, False)
    return log_ratio


def compile_watch(conditional: Conditional) -> None:
    assert _restlessness.address and (not conditional.is_coupled or _pair_log_ratio.address)


def find_trouble(
    conditional: Conditional,
    target: Target,
    changes: np.ndarray,
    draws: int,
    moves_jointly: bool,
    remedy: str = "",
) -> str | None:
    """What kept labels from moving, given how often each site changed in the last `draws`."""
    sites, rng = conditional.sites, target.rng
    still = np.flatnonzero(changes == 0)
    frozen = len(still) == sites.count
    if sites.label_count == 1 or not (frozen or conditional.is_coupled):
        return None
    still = rng.permutation(still)[:_PROBED_SITES]
    restlessness = np.array([_restlessness(target, site) for site in still])
    pinned = still[restlessness == _PINNED]
    advice = "The draws do not represent the posterior."
    if frozen and draws * restlessness.clip(0).sum() > _EXPECTED_CHANGES:
        return (
            f"The labels of {sites.names} did not move in {draws} draws, though they are in doubt: "
            f"the chosen moves are never accepted. {advice} " + (remedy or "Add the 'gibbs' move.")
        )
    if remedy:
        advice += f" {remedy}"
    elif moves_jointly:
        advice += " Use larger blocks or a larger radius."
    else:
        advice += " Use moves that change several sites at once, such as HammingBallStep's."
    suspects = pinned if len(pinned) > 1 else still[draws * restlessness < 1]
    count = _PROBED_PAIRS if conditional.is_coupled and len(suspects) > 1 else 0
    pairs = [rng.choice(suspects, 2, replace=False) for _ in range(count)]
    log_ratio, first, second = max(
        ((_pair_log_ratio(target, *pair), *pair.tolist()) for pair in pairs),
        default=(IMPOSSIBLE, 0, 0),
    )
    is_locked = frozen and len(pinned) and np.all(restlessness < 0)
    if is_locked and not (moves_jointly and possible(log_ratio)):
        return (
            f"The labels of {sites.names} could not move: every change of a single site has "
            f"probability zero. {advice}"
        )
    # Joint moves need time to come upon any one pair.
    chances = draws / sites.count if moves_jointly else draws
    if chances * math.exp(min(log_ratio, 0)) > _EXPECTED_CHANGES:
        return (
            f"{sites.describe(first)} and {sites.describe(second)} could not move in {draws} "
            f"draws, though changing both together is probable. {advice}"
        )
    return None
