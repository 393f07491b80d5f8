"""The step for mixtures."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pytensor.graph.basic import Variable

from pymc_allocations.moves import M3, MOVES, Gibbs, Labels, MergeAndSplit, Move
from pymc_allocations.moves.clusters import OnClusters
from pymc_allocations.moves.gibbs import is_tiled, sweep_cost
from pymc_allocations.steps.chain import SEARCH_DRAWS, Plan
from pymc_allocations.steps.clusters import cluster_plan, default_plan
from pymc_allocations.steps.gibbs import PATIENCE, GibbsStep
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.priors import LabelPrior

# The share of a draw's work for each move that serves to change modes.
_SHARE = 0.01


class AllocationSamplerStep(GibbsStep):
    """Sample the labels of a mixture, with its conjugate parameters integrated out.

    Vectorised Gibbs sweeps do most of the work. Between them, moves on whole components leave
    bad modes; they are made much more often in the first 200 draws of warm-up.

    Parameters
    ----------
    vars : variable or list of variables
        The labels: free discrete variables, or a selection matrix ``pm.Multinomial(1, w)``.
    moves : str, Move or list of them, optional
        Any of ``"gibbs"``, ``"m1"``, ``"m2"``, ``"m3"``, ``"merge_and_split"``, ``"labels"``,
        ``"sticky"``, ``"nonreversible"``, ``"eject_absorb"``, ``"split_merge"``,
        ``"sequential_split_merge"``, ``"pruned"`` and ``"telescoping"``, or the objects of
        `pymc_allocations.moves`, which take weights and options.
        By default they are chosen from the model.
    **options
        `sweeps`, `collapse`, `support`, `disperse` and PyMC's usual arguments, as for `GibbsStep`.

    Examples
    --------
    >>> with pm.Model():
    ...     w = pm.Dirichlet("w", [1, 1, 1])
    ...     mu = pm.Normal("mu", 0, 5, shape=3)
    ...     sigma = pm.HalfNormal("sigma", 2, shape=3)
    ...     z = pm.Categorical("z", w, shape=len(y))
    ...     pm.Normal("y", mu[z], sigma[z], observed=y)
    ...     idata = pm.sample(step=pa.AllocationSamplerStep(z))
    """

    name = "allocation_sampler"

    def __init__(
        self,
        vars: Variable | Sequence[Variable],
        *,
        moves: str | Move | Sequence[str | Move] | None = None,
        **options: Any,
    ) -> None:
        self._moves = None if moves is None else _as_moves(moves)
        super().__init__(vars, **options)

    def _opens_clusters(self, prior: LabelPrior) -> bool:
        is_asked = any(isinstance(move, OnClusters) for move in self._moves or ())
        return is_asked or super()._opens_clusters(prior)

    def _plan(self, conditional: Conditional) -> Plan:
        if self._moves is None and isinstance(conditional, Clusters):
            overhead, others = self._draw_overhead(conditional), self._others(conditional)
            return default_plan(conditional, self._sweeps, overhead + 40_000, not others)
        if self._moves is None:
            return self._default_plan(conditional)
        for move in self._moves:
            if obstacle := move.obstacle(conditional):
                names = conditional.sites.names
                raise ValueError(f"{names} cannot have the move '{move.name}': {obstacle}.")
        sites = conditional.sites
        costs = [
            move.weight
            * (
                sweep_cost(conditional)
                if isinstance(move, Gibbs)
                else 3 * sites.count * conditional.cost
            )
            for move in self._moves
        ]
        sweeps = self._sweep_count(conditional, 100 + sum(costs))
        if isinstance(conditional, Clusters):
            return cluster_plan(conditional, self._moves, sweeps)
        return Plan(conditional, self._moves, sweeps)

    def _default_plan(self, conditional: Conditional) -> Plan:
        sites, sweeps = conditional.sites, self._sweeps_of_gibbs(conditional)
        if is_tiled(conditional) and conditional.collapsed:
            # Overrelaxation begins with the second sweep of a draw, and needs a few to pay.
            run = min(
                max(round(3 * self._draw_overhead(conditional) / sweep_cost(conditional)), 4), 6
            )
            sweeps = self._sweeps or max(
                sweeps, min(run, math.ceil(PATIENCE / sweep_cost(conditional)))
            )
        # Each kind, with its passes over one component's sites in an attempt.
        kinds: dict[Callable[..., Move], int] = {}
        if len(conditional.families) > len(conditional.weights):
            kinds |= {partial(M3, anchor=True): 8, MergeAndSplit: 9}
        if conditional.components.differ and conditional.components.complete:
            kinds[Labels] = 4
        budget = _SHARE * (sweep_cost(conditional) + self._draw_overhead(conditional) / sweeps)
        one_pass = sites.count / sites.label_count * conditional.cost + sites.count / 4 + 100
        moves = [
            kind(weight=min(budget / (passes * one_pass), 1)) for kind, passes in kinds.items()
        ]
        moves = [move for move in moves if not move.obstacle(conditional)]
        # A split can need luck with the scales that NUTS holds, beside which attempts are cheap.
        rate = (3 if self._others(conditional) else 1) / SEARCH_DRAWS
        searching = [rate * _search_attempts(move, sites.label_count) for move in moves]
        return Plan(
            conditional,
            [*moves, Gibbs(overrelax=True)],
            sweeps,
            searching,
            settles_quickly=is_tiled(conditional) and not self._others(conditional),
        )


def _search_attempts(move: Move, labels: int) -> float:
    """Enough attempts to offer each way out of a bad mode ten times or more."""
    if isinstance(move, MergeAndSplit):
        # Each donor with each component to split. Only one attempt in four starts well.
        return (24 if labels <= 20 else 8) * labels * (labels - 2)
    covered = isinstance(move, M3) and labels > 2  # A merge with nothing is a plain split.
    return (2 if covered else 10) * labels * (labels - 1) / 2


def _as_moves(moves: str | Move | Sequence[str | Move]) -> list[Move]:
    found = []
    for move in [moves] if isinstance(moves, str | Move) else moves:
        if not (isinstance(move, Move) or (isinstance(move, str) and move in MOVES)):
            raise ValueError(f"Unknown move {move!r}. The moves are {', '.join(map(repr, MOVES))}.")
        found.append(move if isinstance(move, Move) else MOVES[move]())
    if not found or len({move.name for move in found}) < len(found):
        raise ValueError("moves must name at least one move, and each only once; use weights.")
    return found
