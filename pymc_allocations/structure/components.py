"""Which variables hold one slice for each label, and whether the model tells the labels apart."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.scalar import basic as scalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.basic import BernoulliRV, BetaRV, DirichletRV
from pytensor.tensor.type import TensorType

from pymc_allocations.structure import ops
from pymc_allocations.structure.indexing import Indexing, compact, read_indexing
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold

_UNKNOWN = -1


@dataclass
class Components:
    """What the labels index.

    Attributes
    ----------
    axes
        The axis of each free variable that runs over the labels.
    all_axes
        The same as pairs, with both axes of a variable such as a transition matrix.
    differ
        Whether a prior or a constant differs by label, so that swapping labels leads somewhere new.
    complete
        Whether everything that the labels index was traced to such axes and constants.
    lookups
        The tensors that pick entries by label.
    shared
        What the lookups and the variables' priors read besides, for all labels alike.
    """

    axes: dict[Variable, int] = field(default_factory=dict)
    all_axes: set[tuple[Variable, int]] = field(default_factory=set)
    differ: bool = False
    complete: bool = True
    lookups: dict[Variable, Indexing] = field(default_factory=dict)
    shared: list[Variable] = field(default_factory=list)


def find_components(sites: Sites, without: Collection[Variable] = ()) -> Components:
    """Trace every axis that a label indexes back to the model's variables.

    The densities of the variables in `without` are ignored.
    """
    facts, found = sites.facts, Components()
    by_input = {frozenset([tensor]): rv for rv, tensor in sites.graph.inputs.items()}

    def free_variable(tensor: Variable) -> Variable | None:
        """Each density undoes the transforms for itself, so compare the computations."""
        rv = by_input.get(facts.inputs(tensor))
        same = rv is not None and equal_computations([tensor], [ops.bare(sites.values[rv])])
        return rv if same else None

    pending: list[tuple[Variable, int]] = []
    own = {sites.values[coding.rv] for coding in sites.codings}
    densities = [density for rv, density in sites.densities.items() if rv not in without]
    for variable in ancestors(densities, blockers=own):
        is_lookup = isinstance(ops.op_of(variable), ops.INDEXING) and variable not in own
        if is_lookup and sites.touches(variable):
            indexed = variable.owner.inputs[0]
            indexing = None if sites.touches(indexed) else read_indexing(variable.owner, facts)
            if indexing:
                found.lookups[variable] = indexing
                pending.extend((indexed, axis) for axis in indexing.axes.values())

    seen = set()
    while pending:
        variable, axis = pending.pop()
        variable, shape = ops.bare(variable), facts.shape(variable)
        if shape is None or shape[axis] != sites.label_count:
            found.shared.append(variable)
            continue
        if (variable, axis) in seen:
            continue
        seen.add((variable, axis))
        op, operands = ops.op_of(variable), facts.operands(variable)
        if facts.fixed(variable):
            found.differ |= compact(facts.value(variable)).shape[axis] > 1
        elif (rv := free_variable(variable)) is not None:
            found.complete &= found.axes.setdefault(rv, axis) == axis
            found.all_axes.add((rv, axis))
            draw = ops.bare(sites.draws[rv])
            op = ops.op_of(draw)
            batch = len(shape) - (getattr(op, "ndim_supp", 0) or 0)
            if isinstance(op, DirichletRV) and axis == batch:
                pending.append((draw.owner.inputs[-1], axis))
            elif axis < batch:
                for parameter, along in _parameters(sites, draw, axis - batch):
                    found.complete &= along != _UNKNOWN
                    if along is None or along == _UNKNOWN:
                        found.shared.append(parameter)
                    else:
                        pending.append((parameter, along))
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


def _parameters(sites: Sites, draw: Variable, axis: int) -> Iterator[tuple[Variable, int | None]]:
    """A draw's parameters, each with its axis that meets the (negative) batch `axis`, if any."""
    op = draw.owner.op
    if getattr(op, "ndims_params", None) is not None:
        for parameter, core in zip(op.dist_params(draw.owner), op.ndims_params, strict=True):
            along = parameter.ndim - core + axis
            yield parameter, along if along >= 0 else None
        return
    # Without a signature, any axis of the right length may be the one.
    for operand in draw.owner.inputs:
        if isinstance(operand.type, TensorType):
            shape = sites.facts.shape(operand) or ()
            axes = [i for i, length in enumerate(shape) if length == sites.label_count]
            axes = axes if sites.facts.fixed(operand) else [_UNKNOWN] * len(axes)
            yield from [(operand, along) for along in axes] if axes else [(operand, None)]


def _shows_parameters(op: Any) -> bool:
    """A distribution of the user's own may hold constants, or tie entries, out of sight."""
    op = getattr(op, "base_rv_op", op)
    is_custom = isinstance(op, CustomDistRV | CustomSymbolicDistRV)
    return not is_custom and type(op).__module__.startswith(("pymc", "pytensor"))


def are_interchangeable(
    sites: Sites, components: Components, without: Collection[Variable]
) -> bool:
    """Whether, but for the densities of `without`, labels only pick independent, equal slots.

    Permuting the labels and all slices alike then changes nothing, and a slice that no label
    picks follows its prior.
    """
    facts, axes, lookups = sites.facts, components.axes, components.lookups
    own = {sites.labels, *(sites.graph.inputs[rv] for rv in axes)}

    def is_label(index: Variable) -> bool:
        while (index := ops.bare(index)) is not sites.labels:
            node, widens = index.owner, isinstance(ops.scalar_op(index), scalar.Cast)
            if node is None or not (widens or len(ops.moved_inputs(node)) == 1):
                return False
            if not all(map(facts.fixed, node.inputs[1:])):
                return False
            index = node.inputs[0]
        return True

    def picks_one_slot(indexing: Indexing) -> bool:
        return len(indexing.axes) == 1 and all(
            indexing.shape[axis] == sites.label_count and is_label(indexing.entries[position])
            for position, axis in indexing.axes.items()
        )

    def has_slot_axis(rv: Variable) -> bool:
        shape = facts.shape(sites.densities[rv]) or ()
        return (
            _shows_parameters(ops.op_of(ops.bare(sites.draws[rv])))
            and axes[rv] < len(shape)
            and shape[axes[rv]] == sites.label_count
        )

    def beyond(variable: Variable) -> Sequence[Variable]:
        return () if variable in lookups else facts.operands(variable)

    if components.differ or not components.complete:
        return False
    if not (all(map(picks_one_slot, lookups.values())) and all(map(has_slot_axis, axes))):
        return False
    reached: dict[Variable, None] = {}
    for rv, density in sites.densities.items():
        if rv not in axes and rv not in without:
            fold(density, reached, lambda _: None, beyond)
    others = [*components.shared, *(sites.densities[rv] for rv in without)]
    slices = own - {sites.labels}
    return not (
        own & reached.keys()
        or any(slices & facts.inputs(x) for x in others)
        or any(sites.touches(sites.densities[rv]) for rv in axes)
    )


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
