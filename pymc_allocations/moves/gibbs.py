"""Exact draws from full conditionals."""

from dataclasses import dataclass

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.moves.move import Move, Runner, Stateless
from pymc_allocations.targets.changes import sweep_sites, sweep_tiles
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import MAX_TILED_LABELS, Target


@kernel
def _all_at_once(_: Stateless, target: Target, phase: int) -> float:
    sweep_tiles(target)
    return 1.0


@kernel
def _in_turn(_: Stateless, target: Target, phase: int) -> float:
    sweep_sites(target)
    return 1.0


def is_tiled(conditional: Conditional) -> bool:
    return not conditional.is_coupled and conditional.sites.label_count <= MAX_TILED_LABELS


def sweep_cost(conditional: Conditional) -> float:
    """Rough nanoseconds for a Gibbs sweep."""
    sites = conditional.sites
    if not is_tiled(conditional):
        return sites.count * sites.label_count * (10 + conditional.cost)
    work = sum(term.family.work for term in conditional.families)
    return 500 + sites.label_count * (sites.count * (0.8 + 0.15 * work) + 60 * work)


@dataclass
class Gibbs(Move):
    """Draw every label from its full conditional.

    Where the sites are independent given the parameters, those that were integrated out are
    drawn first and then all labels at once, vectorised. Otherwise the sites take turns.

    Parameters
    ----------
    weight : float, default 1
        Sweeps over all sites, per sweep of the step.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=[pa.moves.Gibbs(weight=2), "m3"])
    """

    name = "gibbs"

    def start(self, conditional: Conditional) -> Runner:
        return Runner(_all_at_once if is_tiled(conditional) else _in_turn)
