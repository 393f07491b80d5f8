"""Which variables hold one slice for each label, and whether the model tells the labels apart."""

from dataclasses import dataclass, field

from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.basic import BernoulliRV, BetaRV, DirichletRV
from pytensor.tensor.random.op import RandomVariable

from pymc_allocations.structure import ops
from pymc_allocations.structure.indexing import compact, read_indexing
from pymc_allocations.structure.sites import Sites


@dataclass
class Components:
    """What the labels index.

    Attributes
    ----------
    axes
        The axis of each free variable that runs over the labels.
    differ
        Whether a prior or a constant differs by label, so that swapping labels leads somewhere new.
    complete
        Whether everything that the labels index was traced to such axes and constants.
    """

    axes: dict[Variable, int] = field(default_factory=dict)
    differ: bool = False
    complete: bool = True


def find_components(sites: Sites) -> Components:
    """Trace every axis that a label indexes back to the model's variables."""
    facts, found = sites.facts, Components()
    by_input = {frozenset([tensor]): rv for rv, tensor in sites.graph.inputs.items()}

    def free_variable(tensor: Variable) -> Variable | None:
        """Each density undoes the transforms for itself, so compare the computations."""
        rv = by_input.get(facts.inputs(tensor))
        same = rv is not None and equal_computations([tensor], [ops.bare(sites.values[rv])])
        return rv if same else None

    pending: list[tuple[Variable, int]] = []
    own = {sites.values[coding.rv] for coding in sites.codings}
    for variable in ancestors(sites.densities.values(), blockers=own):
        is_lookup = isinstance(ops.op_of(variable), ops.INDEXING) and variable not in own
        if is_lookup and sites.touches(variable):
            indexed = variable.owner.inputs[0]
            indexing = None if sites.touches(indexed) else read_indexing(variable.owner, facts)
            if indexing:
                pending.extend((indexed, axis) for axis in indexing.axes.values())

    seen = set()
    while pending:
        variable, axis = pending.pop()
        variable, shape = ops.bare(variable), facts.shape(variable)
        if (variable, axis) in seen or shape is None or shape[axis] != sites.label_count:
            continue
        seen.add((variable, axis))
        op, operands = ops.op_of(variable), facts.operands(variable)
        if facts.fixed(variable):
            found.differ |= compact(facts.value(variable)).shape[axis] > 1
        elif (rv := free_variable(variable)) is not None:
            found.complete &= found.axes.setdefault(rv, axis) == axis
            draw = ops.bare(sites.draws[rv])
            op = ops.op_of(draw)
            if isinstance(op, DirichletRV) or axis < len(shape) - getattr(op, "ndim_supp", 0):
                if isinstance(op, RandomVariable):
                    pending.extend((x, axis) for x in op.dist_params(draw.owner) if x.ndim > axis)
            else:
                found.differ = True  # Such as stick-breaking weights.
        elif (
            ops.is_macro(op)
            or isinstance(op, Elemwise)
            or (isinstance(op, Blockwise) and axis < op.batch_ndim(variable.owner))
        ):
            pending.extend((operand, axis) for operand in operands)
        elif isinstance(op, DimShuffle) and op.new_order[axis] != "x":
            pending.append((operands[0], op.new_order[axis]))
        else:
            found.complete = False
    found.differ |= bool(found.axes) and any(_is_biased_coin(sites, x.rv) for x in sites.codings)
    return found


def _is_biased_coin(sites: Sites, rv: Variable) -> bool:
    """Whether `rv` is Bernoulli and favours a label, which it does without indexing anything."""
    draw, facts = ops.bare(sites.draws[rv]), sites.facts
    if not isinstance(ops.op_of(draw), BernoulliRV):
        return False
    if facts.fixed(rate := draw.owner.inputs[-1]):
        return bool((facts.value(rate) != 0.5).any())
    for parent, tensor in sites.graph.inputs.items():
        prior = ops.bare(sites.draws[parent])
        if facts.inputs(rate) == {tensor} and isinstance(ops.op_of(prior), BetaRV):
            a, b = prior.owner.inputs[-2:]
            return (
                facts.fixed(a) and facts.fixed(b) and bool((facts.value(a) != facts.value(b)).any())
            )
    return False
