"""The base of the steps that move labels given the continuous variables."""

import math
import numbers
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable

from pymc_allocations.moves.concentration import Concentration
from pymc_allocations.moves.move import SAMPLING, SEARCHING, TUNING, Point
from pymc_allocations.steps.chain import SEARCH_DRAWS, Chain, Plan
from pymc_allocations.steps.diagnosis import check_model, free_variables, require_discrete
from pymc_allocations.steps.explanation import explain
from pymc_allocations.steps.hooks import Step
from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.structure.groups import grouped
from pymc_allocations.structure.sites import Sites, Support, check_support, read_codings
from pymc_allocations.structure.support import is_pairing, is_partition
from pymc_allocations.targets.conditional import Conditional

_MAX_SWEEPS = 16


class LabelStep(Step):
    """Updates discrete variables, one group of them after another.

    Subclasses say in `_plan` which moves a group gets.
    """

    moves_pairings = False
    _was_tuning: bool
    _draws: int
    _chains: list[Chain] | None

    def __init__(
        self,
        vars: Variable | Sequence[Variable],
        *,
        sweeps: int | None = None,
        collapse: bool = True,
        support: Support | None = None,
        disperse: bool = True,
        model: pm.Model | None = None,
        rng: Any = None,
        blocked: bool = True,
        initial_point: Point | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model = model = pm.modelcontext(model)
        self._labels, self._moving = self._sort(free_variables(vars, model))
        for rv in () if self.moves_pairings else filter(is_pairing, self._labels):
            raise ValueError(
                f"'{rv.name}' is a {rv.owner.op.name}, and the moves of {type(self).__name__} "
                "would not keep its entries distinct. Give it to LocallyBalancedStep."
            )
        if not (sweeps is None or (isinstance(sweeps, numbers.Integral) and sweeps > 0)):
            raise ValueError(f"sweeps must be a positive integer, not {sweeps!r}.")
        self._sweeps, self._support, self._disperse = sweeps, support, disperse
        self._compile_kwargs = dict(compile_kwargs or {})
        self._collapse = collapse
        self._available = [
            rv
            for rv in model.free_RVs
            if collapse and rv.dtype not in discrete_types and rv not in self._moving
        ]
        self._plans: list[Plan] = []
        self.set_rng(rng)

        point = self._read_model(initial_point)
        # Later readings, of other data, must take over the same variables as this one.
        self._available = self._taken_over()
        owned = dict.fromkeys(self._labels + self._moving + self._available)
        self.vars = [model.rvs_to_values[rv] for rv in owned]
        if all(plan.settles_quickly for plan in self._plans):
            self.default_tune_steps = SEARCH_DRAWS  # PyMC 6 takes the most that any step asks for.
        names = [name for plan in self._plans for name in plan.compile(point)]
        self._no_stats: dict[str, Any] = dict.fromkeys(names, math.nan) | {"warning": None}
        self._declare_stats(names)

    @abstractmethod
    def _plan(self, conditional: Conditional) -> Plan:
        """Choose the moves for one group of variables."""

    def _sort(self, variables: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        """The discrete variables, and the continuous ones that the step's moves can update."""
        for rv in variables:
            require_discrete(rv)
        return variables, []

    def _others(self, conditional: Conditional) -> set[Variable]:
        """The variables that other steps sample."""
        return set(self._model.free_RVs) - {*self._labels, *self._moving, *conditional.taken_over}

    def _draw_overhead(self, conditional: Conditional) -> float:
        """Rough nanoseconds that a draw costs apart from the moves."""
        return 22_000 + 6 * conditional.sites.count + (120_000 if self._others(conditional) else 0)

    def _sweep_count(self, conditional: Conditional, sweep_cost: float) -> int:
        """Enough sweeps that the moves take most of the time."""
        worthwhile = math.ceil(self._draw_overhead(conditional) / sweep_cost)
        return int(self._sweeps or min(worthwhile, _MAX_SWEEPS))

    def explain(self) -> str:
        """Describe the structure found, what is integrated out, the moves, and what is slow.

        Returns
        -------
        str
            A few lines, for printing.

        Examples
        --------
        >>> print(pa.AllocationSamplerStep(z).explain())
        """
        if not self._plans:
            self._read_model()
        owned = {self._model.values_to_rvs[value] for value in self.vars}
        others = [rv for rv in self._model.free_RVs if rv not in owned]
        return explain(type(self).__name__, self._plans, others)

    def _read_model(self, point: Point | None = None) -> Point:
        """Plan for today's data and the shapes of `point`; return the point that was used."""
        self._default_point = self._model.initial_point(0)
        point = point or self._default_point
        graph, plans = ModelGraph(self._model, point), list[Plan]()
        check_support(self._support, self._labels)
        # Partitions come first, since they may take over their number of components.
        partitions = list(filter(is_partition, self._labels))
        for rvs in (partitions, [rv for rv in self._labels if rv not in partitions]):
            taken = {rv for plan in plans for rv in plan.conditional.taken_over}
            codings = read_codings(graph, [rv for rv in rvs if rv not in taken], self._support)
            plans += [self._read_group(Sites(graph, x), point) for x in grouped(graph, codings)]
        self._graph, self._plans = graph, plans
        return point

    def _read_group(self, sites: Sites, point: Point) -> Plan:
        check_model(sites, point)
        plan = self._plan(self._condition(sites, point))
        if plan.conditional.concentrations:
            plan.moves = [*plan.moves, Concentration()]
        return plan

    def _condition(
        self, sites: Sites, point: Point, kind: type[Conditional] = Conditional
    ) -> Conditional:
        return kind(
            sites, point, self._available, self._compile_kwargs, self._collapse, self._moving
        )

    def _taken_over(self) -> list[Variable]:
        return list(dict.fromkeys(rv for plan in self._plans for rv in plan.conditional.taken_over))

    def _start(self, point: Point) -> list[Chain]:
        if not (self._plans and self._graph.is_current(point)):
            self._read_model(point)
        if lost := set(self._available) - set(self._taken_over()):
            raise ValueError(
                f"With the new data, '{lost.pop().name}' can no longer be integrated out. "
                "Check the data, or create the step again."
            )
        dispersed = {rv for rv in self._labels if self._disperse and self._is_default(rv, point)}
        chains = [Chain(plan, self.rng) for plan in self._plans]
        for chain, plan in zip(chains, self._plans, strict=True):
            chain.start(point, dispersed & {x.rv for x in plan.conditional.sites.codings})
        return chains

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        """Make one draw. PyMC calls this."""
        point = dict(point)  # The keys keep their order, and the arrays are never written to.
        if self._chains is None:
            self._chains = self._start(point)
        phase = SAMPLING if not self.tune else SEARCHING if self._draws < SEARCH_DRAWS else TUNING
        tuning_ended, self._was_tuning = self._was_tuning and not self.tune, self.tune
        self._draws += 1
        stats = dict(self._no_stats)
        for chain in self._chains:
            stats.update(zip(chain.stat_names, chain.advance(point, phase), strict=True))
            if not self.tune and (message := chain.trouble(now=tuning_ended)):
                stats["warning"] = SamplerWarning(WarningType.CONVERGENCE, message, "error")
        if len(stats) > len(self._no_stats):  # New data brought new moves.
            stats = {name: stats[name] for name in self._no_stats}
        return point, [stats]

    def set_rng(self, rng: Any) -> None:
        """Begin a chain. PyMC 5 calls this."""
        super().set_rng(rng)
        self._chains = None
        self._was_tuning, self._draws = False, 0

    def __getstate__(self) -> dict[str, Any]:
        # Compiled terms hold addresses, so another process reads the model again.
        return self.__dict__ | {"_graph": None, "_plans": [], "_chains": None}
