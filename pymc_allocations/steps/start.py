"""Find a chain's first labels: dispersed where the user chose none, and always feasible."""

from collections.abc import Collection, Iterator

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import (
    IMPOSSIBLE,
    choose,
    exponentiate,
    possible,
    shuffle_front,
)
from pymc_allocations.steps.diagnosis import no_feasible_state
from pymc_allocations.structure.graph import Point
from pymc_allocations.targets.changes import (
    clear,
    coupling,
    join,
    load,
    score,
    sweep_sites,
)
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.tiles import sweep_tiles

_SEEDING_SITES = 2000  # Enough to place the components; the others then follow all at once.
_PATIENCE = 3  # Sweeps without fewer violations, before a start is given up.


@kernel
def _scatter(target: Target) -> None:
    """Let sites join empty components one by one, in random order."""
    order, weights = target.sites, target.weights
    for site in range(len(order)):
        order[site] = site
    count = min(len(order), _SEEDING_SITES) if len(target.tile) else len(order)
    shuffle_front(target.rng, order, count)
    for label in range(len(weights)):
        clear(target, label)
    for site in order[:count]:
        for label in range(len(weights)):
            weights[label] = score(target, site, label)
        target.z[site] = choose(target.rng, weights, exponentiate(weights))
        join(target, site, target.z[site])
    if count < len(order):
        sweep_tiles(target, 0)


@kernel
def violations(target: Target) -> float:
    """How many elements of the density are zero."""
    z, log_density = target.z, 0.0
    for site in range(len(z)):
        target.sites[site] = site
        log_density += min(score(target, site, z[site]), 0.0)
    log_density += coupling(target, target.sites)
    return 0.0 if possible(log_density) else log_density / IMPOSSIBLE


@kernel
def _repair(target: Target) -> None:
    """In an infeasible state, a conditional favours the labels that violate least."""
    sweep_sites(target)


def compile_start() -> None:
    """Compile before workers fork, so that they do not each do it."""
    for function in (_scatter, violations):
        assert function.address


def find_start(
    conditional: Conditional, target: Target, point: Point, dispersed: Collection[Variable]
) -> None:
    """Put feasible labels in `target`, from `point` or at random for the `dispersed` variables."""
    sites = conditional.sites
    conditional.enter(point, target)
    sites.check_range(point, target.z)
    given = target.z.copy()

    def candidates() -> Iterator[np.ndarray | int]:
        if dispersed:
            # The weights would send most sites to whichever components come first.
            scattered = conditional.target(
                target.rng, without=[*conditional.weights, *conditional.coupled]
            )
            _scatter(scattered)
            for coding, span in sites.parts:
                if coding.rv not in dispersed:
                    scattered.z[span] = given[span]
            yield scattered.z
        yield from (given, 0, sites.label_count - 1)

    for candidate in candidates():
        target.z[:] = candidate
        load(target)
        history = [violations(target)]
        while history[-1] and (len(history) <= _PATIENCE or history[-1] < history[-1 - _PATIENCE]):
            _repair(target)
            load(target)
            history.append(violations(target))
        if not history[-1]:
            return
    raise no_feasible_state(sites, point, target.z)
