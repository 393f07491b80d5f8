"""Choose a step for each discrete variable from the structure of the model."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import pymc as pm
from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable

from pymc_allocations.families import Weights
from pymc_allocations.families.conjugacy import collapse as find_families
from pymc_allocations.steps.allocation import AllocationSamplerStep
from pymc_allocations.steps.base import LabelStep
from pymc_allocations.steps.diagnosis import check_model
from pymc_allocations.steps.gibbs import GibbsStep
from pymc_allocations.steps.hamming_ball import HammingBallStep
from pymc_allocations.steps.hooks import Step
from pymc_allocations.steps.locally_balanced import LocallyBalancedStep
from pymc_allocations.steps.marginal import MarginalStep, NotSummableError, linked_variables
from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.graph import ModelGraph, Point
from pymc_allocations.structure.groups import grouped, parts_of
from pymc_allocations.structure.sites import Coding, Sites, read_codings
from pymc_allocations.structure.support import is_pairing, is_partition
from pymc_allocations.structure.terms import split_densities
from pymc_allocations.targets.clusters import is_open, read_label_prior
from pymc_allocations.targets.marginal import find_forest

# Past these, a variable is a count, and a random walk is cheaper than listing its values.
_MAX_VALUES, _MAX_TABLE = 10_000, 5 * 10**8
_WIDE = 12
_MAX_BALL_LABELS = 16
_MANY_ROWS, _REPEATS = 4000, 5
_MAX_SUMMED_LABELS = 24  # A gradient of the sum costs as much as this many given the labels.


def auto_steps(model: pm.Model | None = None, *, collapse: bool = True) -> list[Step]:
    """Choose the best of this package's steps for each discrete variable of a model.

    `pm.sample` assigns the rest: continuous variables, unbounded counts, variables whose
    distribution does not show its values, and those with more than 10,000 values.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the model of the context.
    collapse : bool, default True
        Let the steps also take over the parameters that they can integrate out or move better
        than NUTS. If False, they change only discrete variables.

    Returns
    -------
    list of steps
        For ``pm.sample(step=...)``; empty if the model has no variable for them.

    Examples
    --------
    >>> with model:
    ...     steps = pa.auto_steps()
    ...     print(steps[0].explain())
    ...     idata = pm.sample(step=steps)
    """
    model = pm.modelcontext(model)
    discrete = [rv for rv in model.free_RVs if rv.dtype in discrete_types]
    if not discrete:
        return []
    point = model.initial_point(0)
    graph, codings = ModelGraph(model, point), []
    for rv in discrete:
        with contextlib.suppress(ValueError):  # Its values cannot be listed.
            [coding] = read_codings(graph, [rv], None)
            values = len(coding.values)
            if is_pairing(rv) or (values <= _MAX_VALUES and values * coding.size <= _MAX_TABLE):
                codings.append(coding)

    steps: list[Step] = []
    for related in _related(graph, codings):
        if collapse and (summing := _marginal_step(graph, point, related)):
            steps.append(summing)
            continue
        by_kind: dict[type[LabelStep], list[Variable]] = defaultdict(list)
        for group in grouped(graph, related):
            by_kind[_best_kind(Sites(graph, group))] += [coding.rv for coding in group]
        # A step on a partition may take over its number of components, so it comes first.
        for kind in sorted(by_kind, key=lambda kind: kind is not AllocationSamplerStep):
            taken = {value for step in steps for value in step.vars}
            if rvs := [rv for rv in by_kind[kind] if model.rvs_to_values[rv] not in taken]:
                steps.append(kind(rvs, collapse=collapse, model=model))
    return steps


def _related(graph: ModelGraph, codings: Sequence[Coding]) -> list[list[Coding]]:
    part, parts = parts_of(graph), defaultdict(list)
    for coding in codings:
        parts[part[coding.rv]].append(coding)
    return list(parts.values())


def _marginal_step(
    graph: ModelGraph, point: Point, codings: Sequence[Coding]
) -> MarginalStep | None:
    """The step that sums the labels out, if they can be and that is the better way."""
    rvs = [coding.rv for coding in codings]
    if any(is_pairing(rv) or is_partition(rv) for rv in rvs):
        return None
    if len({len(x.values) for x in codings}) > 1:
        return None
    sites = Sites(graph, codings)
    if sites.count <= 1 or not 1 < sites.label_count <= _MAX_SUMMED_LABELS:
        return None
    parameters = linked_variables(sites)
    if any(rv.dtype in discrete_types for rv in parameters):
        return None
    check_model(sites, point)  # Faults in the data are told by name, before priors are read.
    prior = read_label_prior(sites, parameters, may_write=True)
    if prior and is_open(prior, point):  # Components that fill and empty need moves on clusters.
        return None
    families = find_families(sites, parameters, lambda family, _: family)
    # Gibbs sweeps are quicker on a conjugate model, unless most of many rows repeat others.
    is_conjugate = not set(parameters).difference(*(x.use.parameters for x in families))
    is_counts = all(rv.dtype in discrete_types for rv in graph.model.observed_RVs)
    if is_conjugate and not (is_counts and sites.count >= _MANY_ROWS):
        return None
    # In many dimensions, moves with parameters integrated out are the surer way from a bad mode.
    collapsed = [rv for x in families if not isinstance(x, Weights) for rv in x.use.parameters]
    width = sum(sites.facts.size(graph.inputs[rv]) or 0 for rv in collapsed) / sites.label_count
    if width > _WIDE and not is_conjugate:
        return None
    try:
        step = MarginalStep(rvs, model=graph.model)
    except NotSummableError:
        return None
    return None if is_conjugate and _REPEATS * step.distinct_sites > sites.count else step


def _best_kind(sites: Sites) -> type[LabelStep]:
    first: Variable = sites.codings[0].rv
    if is_pairing(first):
        return LocallyBalancedStep
    if is_partition(first):
        return AllocationSamplerStep
    summands = split_densities(sites, Dependences(sites), sites.densities.items())
    coupled = [x for x in summands if x.dependence.widest > 1]
    if not coupled:
        return AllocationSamplerStep if sites.count > 1 else GibbsStep
    if len(sites.codings[0].shape) == len(sites.codings) == 1 and find_forest(sites, coupled):
        return GibbsStep  # It draws a chain whole, whatever links the neighbours.
    # Sites that the data show only together stand in for each other, and must change together.
    observed = sites.graph.model.observed_RVs
    interact = any(
        x.dependence.widest > 2
        or (x.origin in observed and (sites.facts.size(x.tensor) or 0) < sites.count)
        for x in coupled
    )
    return HammingBallStep if interact and sites.label_count <= _MAX_BALL_LABELS else GibbsStep
