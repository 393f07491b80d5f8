"""Changes of labels on any target: of one site, and of several with undo."""

from pymc_allocations.kernels.compile import helper, inlined, kernel
from pymc_allocations.kernels.numerics import (
    choose,
    exponentiate,
    fill,
    largest,
    log_uniform,
    possible,
)
from pymc_allocations.kernels.state import Ints
from pymc_allocations.targets.interface import (
    ALTERNATIVES,
    CLEAR,
    COUPLING,
    DRAW,
    DRAW_COUPLED,
    JOIN,
    LEAVE,
    RELABEL,
    RESET,
    RESTORE,
    SAVE,
    SCORE,
    TALLY,
    TILE,
    Target,
    each,
    is_coupled,
    total,
)


@inlined
def score(target: Target, site: int, label: int) -> float:
    return total(target, SCORE, (site, label))


@inlined
def join(target: Target, site: int, label: int) -> None:
    each(target, JOIN, (site, label))


@inlined
def leave(target: Target, site: int, label: int) -> None:
    each(target, LEAVE, (site, label))


@inlined
def clear(target: Target, label: int) -> None:
    each(target, CLEAR, (label,))


@inlined
def coupling(target: Target, sites: Ints) -> float:
    return total(target, COUPLING, (target.z, sites))


@inlined
def relabel(target: Target, site: int, label: int) -> None:
    """Change a label in `z` and in the coupled terms only."""
    if label != target.z[site]:
        each(target, RELABEL, (target.z, site, label))
        target.z[site] = label


@helper
def recount(target: Target) -> None:
    """Rebuild all statistics from `z`."""
    for label in range(target.label_count):
        clear(target, label)
    for start in range(0, len(target.z), TILE):
        each(target, TALLY, (start, target.z[start : start + TILE], target.labels))
    each(target, RESET, (target.z,))


@helper
def take_out(target: Target, site: int) -> None:
    """Let a site leave, and put the log weight of each label for it in `target.weights`."""
    weights, offset = target.weights, 0.0
    leave(target, site, target.z[site])
    fill(weights, 0.0)
    if is_coupled(target):
        each(target, ALTERNATIVES, (target.z, site, weights))
        # In an infeasible state, what all labels violate would swamp the scores.
        offset = largest(weights)
    for label in range(len(weights)):
        weights[label] = (weights[label] - offset) + score(target, site, label)


@inlined
def put_back(target: Target, site: int, label: int) -> None:
    join(target, site, label)
    relabel(target, site, label)


@helper
def sweep_sites(target: Target) -> None:
    """Draw each site in turn from its conditional."""
    for site in range(len(target.z)):
        take_out(target, site)
        put_back(target, site, choose(target.rng, target.weights, exponentiate(target.weights)))


@helper
def begin(target: Target, count: int) -> None:
    """Note the labels of `target.sites[:count]`, and save the components that they are in."""
    for j in range(count):
        target.previous[j] = target.z[target.sites[j]]
        save(target, target.previous[j])


@inlined
def save(target: Target, label: int) -> None:
    """Make `finish` answer for a component."""
    if not target.touched[label]:
        target.touched[label] = 1
        each(target, SAVE, (label,))


@helper
def relabel_all(target: Target, count: int) -> float:
    """Give the sites of the change their proposed labels; return the coupled terms' log ratio."""
    sites = target.sites[:count]
    before = coupling(target, sites)
    for j in range(count):
        relabel(target, sites[j], target.proposed[j])
    return coupling(target, sites) - before


@helper
def propose(target: Target, count: int) -> float:
    """Apply the change in `target.sites` and `target.proposed`, and return its log ratio."""
    begin(target, count)
    log_ratio = 0.0
    # All leave first, so that no site is subtracted from statistics that a distant one has joined.
    for j in range(count):
        leave(target, target.sites[j], target.previous[j])
        log_ratio -= score(target, target.sites[j], target.previous[j])
    for j in range(count):
        save(target, target.proposed[j])
        log_ratio += score(target, target.sites[j], target.proposed[j])
        join(target, target.sites[j], target.proposed[j])
    return log_ratio + relabel_all(target, count)


@helper
def finish(target: Target, count: int, keep: bool) -> None:
    """End a change by keeping or undoing it."""
    for label in range(target.label_count):
        if target.touched[label] and not keep:
            each(target, RESTORE, (label,))
        target.touched[label] = 0
    for j in range(0 if keep else count):
        relabel(target, target.sites[j], target.previous[j])


@helper
def settle(target: Target, count: int, log_ratio: float) -> float:
    """End a change by the Metropolis rule. Returns 1 if it was accepted, else 0."""
    accepted = possible(log_ratio) and log_uniform(target.rng) <= log_ratio
    finish(target, count, accepted)
    return 1.0 if accepted else 0.0


@helper
def gather(target: Target, count: int, label: int) -> int:
    """Append the sites with `label` to the first `count` of `target.sites`; return the count."""
    z, sites = target.z, target.sites
    for site in range(len(z)):
        if z[site] == label:
            sites[count] = site
            count += 1
    return count


@kernel
def load(target: Target) -> int:
    """Take up labels that were written to `z`. Returns 0 instead if one is out of range."""
    z, count, outside = target.z, target.label_count, False
    for site in range(len(z)):
        outside |= (z[site] < 0) | (z[site] >= count)
    if outside:
        return 0
    recount(target)
    return 1


@kernel
def draw_collapsed(target: Target) -> None:
    each(target, DRAW, (target.rng, 0, target.labels))
    each(target, DRAW_COUPLED, (target.rng,))


@kernel
def log_ratio_of(target: Target, count: int, keep: int) -> float:
    """The log ratio of the change in `target.sites` and `target.proposed`."""
    log_ratio = propose(target, count)
    finish(target, count, keep != 0)
    return log_ratio
