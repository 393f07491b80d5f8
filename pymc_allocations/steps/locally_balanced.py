"""The step for models in which few of many sites are in doubt, and for pairings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.moves.balancing import UNIFORM, Balancing
from pymc_allocations.moves.gibbs import Gibbs
from pymc_allocations.moves.informed_blocks import BLOCK_SIZE, InformedBlocks, InformedSwaps
from pymc_allocations.moves.informed_flips import InformedFlips
from pymc_allocations.moves.informed_links import InformedLinks
from pymc_allocations.moves.informed_matching import InformedMatching
from pymc_allocations.moves.informed_permutation import InformedTranspositions
from pymc_allocations.moves.move import Move, Point
from pymc_allocations.moves.pair_walk import PairWalk
from pymc_allocations.steps.base import LabelStep
from pymc_allocations.steps.chain import TUNING_INTERVAL, Plan
from pymc_allocations.steps.pairings import find_pairing_start, find_pairing_trouble
from pymc_allocations.steps.watch import find_trouble
from pymc_allocations.structure.sites import Sites, read_codings
from pymc_allocations.structure.support import is_pairing
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.factors import FactorsTerm
from pymc_allocations.targets.interface import MAX_TILED_LABELS, Term
from pymc_allocations.targets.layout import affected_sites, cliques
from pymc_allocations.targets.pair_table import PairingConditional

_NEIGHBORHOODS = ("flip", "swap")
_MOST_AFFECTED = 32  # Sites that a flip reweighs on average, beyond which blocks are cheaper.


def _as_names(neighborhood: str | Sequence[str] | None) -> frozenset[str] | None:
    if neighborhood is None:
        return None
    names: Any = _NEIGHBORHOODS if neighborhood == "both" else neighborhood
    names = names if isinstance(names, list | tuple | set) else [names]
    if not names or not all(name in _NEIGHBORHOODS for name in names):
        raise ValueError(f"neighborhood must be 'flip', 'swap' or 'both', not {neighborhood!r}.")
    return frozenset(names)


def _needs_swaps(term: Term) -> bool:
    """Whether a coupled term may let sites stand in for each other, or forbid single flips."""
    if not isinstance(term, FactorsTerm) or term.arity > 2:
        return True
    if term.state.table.min(initial=0) < 0.5 * IMPOSSIBLE:
        return True
    leaves = graph_inputs([summand.tensor for summand in term.summands])
    data = (x.data for x in leaves if isinstance(x, Constant) and isinstance(x.data, np.ndarray))
    return any(np.isneginf(x).any() for x in data)


class LocallyBalancedStep(LabelStep):
    """Propose changes in proportion to a function of how much they improve (Zanella 2020).

    The work goes to the sites that are in doubt. It samples `Permutation` and `Matching` too.
    The number of proposals in a draw is tuned in warm-up; ``sample_stats`` records it, with their
    acceptance.

    Parameters
    ----------
    vars : variable or list of variables
        Free discrete variables.
    balancing : str or callable, default "barker"
        The weight g(r) of a neighbour that is r times as probable as the current state:
        ``"barker"`` for r / (1 + r), ``"sqrt"``, ``"min"`` for min(1, r), ``"max"``, or a positive
        function with g(r) = r g(1 / r). ``"uniform"`` is the uninformed random walk.
    neighborhood : {"flip", "swap", "both"} or list of these, optional
        A flip gives one site another value, and a swap lets two sites trade theirs. Swaps alone
        never change how many sites have each value. By default there are flips, and also swaps
        where sites can stand in for each other or are constrained. Permutations and matchings
        have moves of their own.
    **options
        `sweeps`, `collapse`, `support`, `disperse` and PyMC's usual arguments, as for `GibbsStep`.

    Examples
    --------
    >>> with pm.Model():
    ...     rho = pa.Permutation("rho", n)
    ...     pm.Potential("weights", pt.as_tensor(log_w)[np.arange(n), rho].sum())
    ...     idata = pm.sample(step=pa.LocallyBalancedStep(rho))
    """

    name = "locally_balanced"
    moves_pairings = True

    def __init__(
        self,
        vars: Variable | Sequence[Variable],
        *,
        balancing: str | Callable[[float], float] = "barker",
        neighborhood: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self._balancing, self._neighborhood = Balancing.of(balancing), _as_names(neighborhood)
        super().__init__(vars, **options)

    def _condition(
        self, sites: Sites, point: Point, kind: type[Conditional] = Conditional
    ) -> Conditional:
        coding = sites.codings[0]
        if not is_pairing(coding.rv):
            conditional = super()._condition(sites, point, kind)
            for term in conditional.coupled:
                term.warm_up(self._default_point)
            return conditional
        if len(coding.shape) > 1:
            raise ValueError(
                f"{sites.names} is a batch of shape {coding.shape}, and this step moves one "
                "permutation or matching at a time. Make each a variable of its own."
            )
        [own] = read_codings(sites.graph, [coding.rv], None)
        if coding.low != own.low or not np.array_equal(coding.values, own.values):
            raise ValueError(f"The values of {sites.names} are known. Leave it out of support=.")
        if not all(map(sites.facts.fixed, sites.draws[coding.rv].owner.inputs[2:])):
            raise ValueError(f"The size of {sites.names} is random, and must be fixed.")
        # The moves keep the constraint, within which the variable's own density is level.
        sites.densities[coding.rv] = pt.zeros(())
        return super()._condition(sites, point, PairingConditional)

    def _plan(self, conditional: Conditional) -> Plan:
        if isinstance(conditional, PairingConditional):
            return self._plan_pairing(conditional)
        sites, names, sweeps = conditional.sites, self._neighborhood, self._sweeps or 1
        flips = names is None or "flip" in names
        swaps = "swap" in names if names else any(map(_needs_swaps, conditional.coupled))
        if not flips and sites.count == 1:
            raise ValueError(f"{sites.names} has one site, so nothing to swap with. Allow 'flip'.")
        if sites.label_count == 1:
            return Plan(conditional, [Gibbs()], 1)  # Only what is integrated out can change.
        swaps, work = swaps and sites.count > 1, self._least_work(conditional)

        affected = None
        if flips and self._balancing.kind != UNIFORM and sites.label_count <= MAX_TILED_LABELS:
            affected = affected_sites(conditional, min(_MOST_AFFECTED, max(1, 0.75 * sites.count)))
        moves: list[Move] = []
        if affected is not None:
            moves.append(InformedFlips(self._balancing, work / (1 + swaps), affected))
        if affected is None or swaps:
            together = cliques(conditional, BLOCK_SIZE) if swaps else np.arange(sites.count)
            moves.append(
                InformedSwaps(self._balancing, work / 2, together, False, True)
                if moves
                else InformedBlocks(self._balancing, work, together, flips, swaps)
            )
        advice = "Try HammingBallStep." if flips and swaps else "Use neighborhood='both'."
        return Plan(
            conditional,
            moves,
            sweeps,
            moves_jointly=swaps,
            tuning_interval=TUNING_INTERVAL,
            find_trouble=partial(find_trouble, remedy=advice),
        )

    def _plan_pairing(self, conditional: PairingConditional) -> Plan:
        sites, table, is_partial = conditional.sites, conditional.table, conditional.is_partial
        names = self._neighborhood
        if names and (is_partial or "flip" in names) and all(map(is_pairing, self._labels)):
            raise ValueError(f"{sites.names} has moves of its own. Leave out neighborhood=.")
        work = self._least_work(conditional, table.refresh_cost if table else 0)
        move = InformedLinks(self._balancing, work, is_partial)
        if table and len(conditional.terms) == 1:
            informed = InformedMatching if is_partial else InformedTranspositions
            kind = PairWalk if self._balancing.kind == UNIFORM else informed
            move = kind(self._balancing, work, is_partial, table)
        return Plan(
            conditional,
            [move],
            self._sweeps or 1,
            find_start=find_pairing_start,
            find_trouble=find_pairing_trouble,
        )

    def _least_work(self, conditional: Conditional, refresh_cost: float = 0) -> float:
        """Enough that the moves take half of a draw's time, unless the user counts the sweeps."""
        return 0.0 if self._sweeps else self._draw_overhead(conditional) + refresh_cost
