"""The step that moves the continuous variables with the labels summed out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable

from pymc_allocations.moves.independence import jump
from pymc_allocations.moves.no_u_turn import follow_trajectory
from pymc_allocations.moves.reordering import Exchanges
from pymc_allocations.moves.walker import settle
from pymc_allocations.steps.diagnosis import (
    check_model,
    free_variables,
    no_feasible_state,
    require_discrete,
)
from pymc_allocations.steps.hooks import Step
from pymc_allocations.steps.marginal_chain import TUNING_DRAWS, MarginalChain, Report
from pymc_allocations.steps.marginal_watch import Watch
from pymc_allocations.steps.modes import ModeSearch
from pymc_allocations.structure.graph import ModelGraph, Point
from pymc_allocations.structure.groups import parts_of
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites, Support, quoted, read_codings
from pymc_allocations.targets.marginal import Marginal


class NotSummableError(ValueError):
    """The labels cannot be summed out of the model."""


def linked_variables(sites: Sites) -> list[Variable]:
    """The other free variables that densities link to the sites, directly or not."""
    part, own = parts_of(sites.graph), [coding.rv for coding in sites.codings]
    reached = {part[rv] for rv in own}
    return [rv for rv in part if part[rv] in reached and rv not in own]


def _has_own_step(rv: Variable) -> bool:
    """Whether `pm.sample` prefers another step to NUTS, as for BART, whose density is a dummy."""
    methods = vars(pm).get("STEP_METHODS", STEP_METHODS)  # PyMC 5 reads it from its root.
    return any(x._competence(rv, True)[0] > Competence.PREFERRED for x in methods)


class MarginalStep(Step):
    """Move the continuous variables with the labels summed out, then draw the labels given them.

    The labels must be independent given the continuous variables, or form Markov chains or trees.
    The step takes over every continuous variable that is linked to them. It alternates NUTS with
    independent proposals from a fit to the posterior, as far as warm-up shows those to pay.
    `auto_steps` chooses it where it applies, so name it only to set its options.

    Parameters
    ----------
    vars : variable or list of variables
        The labels: free discrete variables with equally many values each.
    target_accept : float, optional
        As for ``pm.NUTS``. By default it is 0.8, and is raised if warm-up meets divergences.
    support, model, rng, initial_point, compile_kwargs
        As for `GibbsStep`.
    disperse : bool, default True
        Perturb the start of the variables that have not been given initial values.

    Raises
    ------
    ValueError
        If the labels cannot be summed out. The message says why.

    Examples
    --------
    >>> with pm.Model():
    ...     w = pm.Dirichlet("w", [2, 2, 2])
    ...     mu = pm.Normal("mu", 0, 5, shape=3)
    ...     sigma = pm.HalfNormal("sigma", 2, shape=3)
    ...     z = pm.Categorical("z", w, shape=len(y))
    ...     pm.StudentT("y", nu=5, mu=mu[z], sigma=sigma[z], observed=y)
    ...     idata = pm.sample(step=pa.MarginalStep(z, target_accept=0.9))
    """

    name = "allocation_marginal"
    default_tune_steps = TUNING_DRAWS
    _chain: MarginalChain | None
    _written: list[bytes]

    def __init__(
        self,
        vars: Variable | Sequence[Variable],
        *,
        target_accept: float | None = None,
        support: Support | None = None,
        disperse: bool = True,
        model: pm.Model | None = None,
        rng: Any = None,
        blocked: bool = True,
        initial_point: Point | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model = model = pm.modelcontext(model)
        self._labels = free_variables(vars, model)
        for rv in self._labels:
            require_discrete(rv)
        if not (target_accept is None or 0 < target_accept < 1):
            raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
        self._target_accept, self._support, self._disperse = target_accept, support, disperse
        self._read: tuple[Marginal, Exchanges] | None = None
        marginal = self._read_model(initial_point)[0]
        self.vars = [model.rvs_to_values[rv] for rv in [*self._labels, *marginal.parameters]]
        self._value_names = [x.name for x, _, _ in marginal.parts]

        prefix = self._labels[0].name
        # ArviZ looks for "diverging", which would collide with that of another step.
        flag = "diverging" if len(self.vars) == len(model.free_RVs) else f"{prefix}_diverging"
        self._declare_stats([f"{prefix}_{name}" for name in Report._fields[:-1]], [flag])
        self.set_rng(rng)
        assert jump.address and follow_trajectory.address and settle.address  # Before workers fork.

    def _read_model(self, point: Point | None = None) -> tuple[Marginal, Exchanges]:
        """For today's data and the shapes of `point`."""
        if self._read and self._read[0].sites.graph.is_current(point or self._default_point):
            return self._read
        self._default_point = self._model.initial_point(0)
        point = point or self._default_point
        graph = ModelGraph(self._model, point)
        codings = read_codings(graph, self._labels, self._support)
        try:
            if len({len(coding.values) for coding in codings}) > 1:
                raise Unreadable("they differ in their numbers of values")
            check_model(sites := Sites(graph, codings), point)
            if not (parameters := linked_variables(sites)):
                raise Unreadable("it has no continuous variable to move")
            if discrete := [rv for rv in parameters if rv.dtype in discrete_types]:
                raise Unreadable(f"it also holds the discrete {quoted(discrete)}")
            if claimed := list(filter(_has_own_step, parameters)):
                raise Unreadable(f"it also holds {quoted(claimed)}, which another step must move")
            marginal = Marginal(sites, parameters)
            position = marginal.position(point)
            nudge = np.random.default_rng(0).normal(0, 0.3, marginal.size)
            if not all(map(marginal.agrees_with_model, (position, position + nudge))):
                raise Unreadable("its log density could not be reproduced")
        except Unreadable as reason:
            raise NotSummableError(
                f"{quoted(self._labels)} cannot be summed out of the model: {reason}. "
                "Use pa.auto_steps(), which then chooses another step."
            ) from None
        self._read = marginal, Exchanges(marginal)
        return self._read

    @property
    def distinct_sites(self) -> int:
        """How many sites are summed, with rows of equal data counting once."""
        state = (self._read or self._read_model())[0].state
        return len(state.lone.sizes) + len(state.linked.sites)

    def explain(self) -> str:
        """Describe the structure found and the moves.

        Returns
        -------
        str
            A few lines, for printing.

        Examples
        --------
        >>> print(pa.MarginalStep(z).explain())
        """
        marginal = (self._read or self._read_model())[0]
        sites, lone, linked = marginal.sites, marginal.state.lone, marginal.state.linked
        lines = [
            f"MarginalStep on {sites.names}: {sites.count:,} sites, {sites.label_count:,} labels"
        ]
        if len(lone.sites):
            lines.append(f"  summed out: {len(lone.sites):,} rows, as {len(lone.sizes):,} sums")
        if len(linked.sites):
            lines.append(
                f"  summed out: {len(linked.sites):,} linked sites, by the forward algorithm"
            )
        lines.append(
            f"  {quoted(marginal.parameters)} ({marginal.size:,} numbers): NUTS, and independent "
            "proposals if warm-up finds a good fit"
        )
        owned = {*self._labels, *marginal.parameters}
        if others := [rv for rv in self._model.free_RVs if rv not in owned]:
            lines.append(f"Left to other steps: {quoted(others)}")
        return "\n".join(lines)

    def _start(self, point: Point) -> MarginalChain:
        marginal, exchanges = self._read_model(point)
        sites, position = marginal.sites, marginal.position(point)
        sites.encode(point, labels := np.zeros(sites.count, np.int64))
        sites.check_range(point, labels)
        if marginal.log_density(position) == -math.inf:
            raise no_feasible_state(sites, point, labels)
        jittered = [self._disperse and self._is_default(rv, point) for rv in marginal.parameters]
        mode = (search := ModeSearch(marginal, self.rng)).run(
            position,
            marginal.by_coordinate(jittered),
            labels if np.ptp(labels) and not self._is_default(self._labels[0], point) else None,
        )
        chain = MarginalChain(marginal, exchanges, self.rng, self._target_accept)
        chain.warm_up(search.near(mode.position, mode.scales), mode.scales)
        self._watch = Watch(marginal)
        return chain

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        """Make one draw. PyMC calls this."""
        point = dict(point)  # The keys keep their order, and the arrays are never written to.
        if self._chain is None:
            self._chain = self._start(point)
        elif self._written != self._values(point):  # By another step.
            self._chain.move_to(point)
        found = self._chain.advance(point, self.tune)
        self._written = self._values(point)
        message = None if self.tune else self._watch.trouble(found)
        warning = message and SamplerWarning(WarningType.CONVERGENCE, message, "error")
        return point, [dict(zip(self.stats_dtypes_shapes, (*found, warning), strict=True))]

    def _values(self, point: Point) -> list[bytes]:
        return [point[name].tobytes() for name in self._value_names]

    def set_rng(self, rng: Any) -> None:
        """Begin a chain. PyMC 5 calls this."""
        super().set_rng(rng)
        self._chain, self._written = None, []

    def __getstate__(self) -> dict[str, Any]:
        # A tape is reached by address, so another process reads the model again.
        return self.__dict__ | dict.fromkeys(["_read", "_chain", "_watch"])
