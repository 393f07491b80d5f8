"""Exact draws from full conditionals."""

from dataclasses import dataclass

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.state import State
from pymc_allocations.moves.ball_paths import Paths, path_cost, path_runner
from pymc_allocations.moves.cluster_gibbs import cluster_runner
from pymc_allocations.moves.move import Move, Runner, Stateless
from pymc_allocations.targets.changes import sweep_sites
from pymc_allocations.targets.clusters import TYPICAL_CLUSTERS, Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import MAX_TILED_LABELS, Target
from pymc_allocations.targets.layout import Rows, find_chains
from pymc_allocations.targets.tiles import sweep_tiles

_RUNS_PER_TURN = 16  # A sweep with the parameters integrated out costs as much as dozens without.


class _Options(State):
    overrelax: int
    opens_in_turn: int
    runs: int


@kernel
def _all_at_once(options: _Options, target: Target, phase: int) -> float:
    if options.opens_in_turn and not target.repeats:
        if options.runs % _RUNS_PER_TURN == 0:
            sweep_sites(target)
        options.runs += 1
    sweep_tiles(target, options.overrelax * target.repeats)
    return 1.0


@kernel
def in_turn(_: Stateless, target: Target, phase: int) -> float:
    sweep_sites(target)
    return 1.0


def is_tiled(conditional: Conditional) -> bool:
    """Whether a sweep is vectorised throughout."""
    return not conditional.is_coupled and conditional.sites.label_count <= MAX_TILED_LABELS


def _overfits(conditional: Conditional) -> bool:
    """Whether components have so few rows each that drawn parameters would hold on to them."""
    parameters = sum(term.family.work for term in conditional.families)
    return 2 * parameters * conditional.sites.label_count > conditional.sites.count


def _chains(conditional: Conditional) -> Rows | None:
    return None if isinstance(conditional, Clusters) else find_chains(conditional)


def sweep_cost(conditional: Conditional) -> float:
    """Rough nanoseconds for a Gibbs sweep."""
    sites = conditional.sites
    if chains := _chains(conditional):
        return path_cost(conditional, chains, 1, 1)
    if not is_tiled(conditional):
        return sites.count * sites.label_count * (10 + sum(x.cost for x in conditional.coupled))
    if isinstance(conditional, Clusters):
        return 1500 + min(sites.label_count, TYPICAL_CLUSTERS) * _label_cost(conditional)
    return 500 + sites.label_count * _label_cost(conditional)


def _label_cost(conditional: Conditional) -> float:
    work = sum(term.family.work for term in conditional.families)
    return conditional.sites.count * (1.1 + 0.12 * work) + 60 * work


@dataclass
class Gibbs(Move):
    """Draw every label from its full conditional.

    Where the sites are independent given the parameters, those that were integrated out are
    drawn first and then all labels at once, vectorised. Otherwise the sites take turns, with the
    parameters integrated out; so they also do now and then, if parameters are many for the rows.

    A Markov chain is drawn whole, by forward filtering and backward sampling.

    Parameters
    ----------
    overrelax : bool, default False
        In a run of vectorised sweeps, let all but the first move parameters and labels to the
        opposite side of their conditionals. That is as exact, and mixes several times faster
        where components overlap. The default schedule of `AllocationSamplerStep` does it.
    weight : float, default 1
        Sweeps over all sites, per sweep of the step.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=[pa.moves.Gibbs(weight=2), "m3"])
    """

    overrelax: bool = False
    name = "gibbs"
    keeps_to_window = True

    def start(self, conditional: Conditional) -> Runner:
        if isinstance(conditional, Clusters):
            if not is_tiled(conditional):
                return Runner(in_turn)
            return cluster_runner(conditional, self.overrelax, _label_cost(conditional))
        if chains := find_chains(conditional):
            return path_runner(Paths.of(conditional, chains, 1, range(1, 2)))
        # Counts alone are cheap to integrate out, and a rate that is drawn can stick near zero.
        only_weights = conditional.is_coupled and conditional.families == conditional.weights
        if only_weights or conditional.sites.label_count > MAX_TILED_LABELS:
            return Runner(in_turn)
        return Runner(_all_at_once, _Options(self.overrelax, _overfits(conditional), 0))

    def describe(self, conditional: Conditional) -> str:
        if _chains(conditional):
            return "gibbs (whole chains, by forward-backward)"
        return "gibbs (overrelaxed)" if self.overrelax and is_tiled(conditional) else "gibbs"
