"""The text of `step.explain()`."""

from collections.abc import Iterator, Sequence

from pytensor.graph.basic import Variable

from pymc_allocations.steps.chain import Plan
from pymc_allocations.structure.sites import quoted
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.general import GeneralTerm
from pymc_allocations.targets.rows import RowsTerm


def explain(step: str, plans: Sequence[Plan], others: Sequence[Variable]) -> str:
    lines = []
    for plan in plans:
        sites = plan.conditional.sites
        lines.append(
            f"{step} on {sites.names}: {sites.count:,} sites, {sites.label_count:,} labels"
        )
        lines += dict.fromkeys(f"  {term.describe()}" for term in plan.conditional.terms)
        lines += [f"  {line}" for line in _slots(plan.conditional)]
        moves = ", ".join(
            f"{move.describe(plan.conditional)} x {move.weight:.2g}" for move in plan.moves
        )
        lines.append(f"  {plan.sweeps} sweep{'s' * (plan.sweeps > 1)} a draw, each of: {moves}")
        lines += [f"  Faster: {hint}" for hint in _hints(plan, others)]
    if others:
        lines.append(f"Left to other steps: {quoted(others)}")
    return "\n".join(lines)


def _slots(conditional: Conditional) -> Iterator[str]:
    if not isinstance(conditional, Clusters):
        return
    if conditional.slots is None and conditional.may_write:
        yield (
            "Faster: give all slots one prior with its default transform, in arrays of "
            f"{conditional.sites.label_count} that only the labels index, and couple no rows."
        )
    for variances in conditional.variances:
        yield f"{quoted(variances.written)}: drawn from conjugate conditionals in every sweep"
    if moved := conditional.fitted + conditional.hyperparameters:
        yield f"{quoted(moved)}: moved given the occupied clusters alone"


def _hints(plan: Plan, others: Sequence[Variable]) -> Iterator[str]:
    conditional = plan.conditional
    sites = conditional.sites
    for term in conditional.terms:
        if isinstance(term, GeneralTerm):
            yield (
                f"{quoted(term.origins)} is evaluated whole for every change. Written as a sum "
                "of terms that each index a few labels, it would be updated locally."
            )
    for rv in others:
        if rv.name.endswith("_unobserved") and sites.touches(sites.densities[rv]):
            yield f"'{rv.name}' imputes gaps. Pass only the entries that exist, as a long table."
    local = [x for x in conditional.terms if isinstance(x, RowsTerm) or x.collapsed]
    read = frozenset().union(
        *(sites.facts.inputs(sites.densities[x]) for t in local for x in t.origins)
    )
    parameters = [rv for rv in others if sites.graph.inputs[rv] in read and "float" in rv.dtype]
    if parameters and not conditional.may_write:
        names = quoted(parameters)
        yield f"collapse=True would integrate out those of {names} that are conjugate."
    elif parameters:
        yield (
            f"{quoted(parameters)} could not be integrated out. That takes a conjugate prior "
            "with its default transform, on a variable that nothing else uses."
        )
