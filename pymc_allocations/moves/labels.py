"""Exchange two labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.moves.move import Point, Runner, Stateless
from pymc_allocations.moves.pairs import BetweenComponents, pick_pair
from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.targets.changes import gather, propose, settle
from pymc_allocations.targets.clusters import Clusters
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import Partition
from pymc_allocations.targets.positions import trade_neighbours


@kernel
def _attempt(_: Stateless, target: Target, phase: int) -> float:
    first, second = pick_pair(target)
    count = gather(target, gather(target, 0, first), second)
    for j in range(count):
        target.proposed[j] = first + second - target.z[target.sites[j]]
    return settle(target, count, propose(target, count))


@kernel
def _trade_sticks(prior: Partition, target: Target, phase: int) -> float:
    return trade_neighbours(prior, target.rng)


def is_simplex(graph: ModelGraph, rv: Variable, axis: int) -> bool:
    """Whether the transform has dropped the last of the labels' entries."""
    transform = type(graph.model.rvs_to_transforms[rv])
    return transform.__name__ == "SimplexTransform" and axis == graph.inputs[rv].ndim - 1


def carried(conditional: Conditional) -> dict[Variable, int]:
    """The variables to exchange along with the labels, by axis; none if the target suffices."""
    axes = conditional.components.axes
    return axes if conditional.may_write and set(axes) - set(conditional.collapsed) else {}


def _with_parameters(
    conditional: Conditional,
) -> Callable[[Point, Target, int], float]:
    """Permuting transformed values has a unit Jacobian, so the model's own density decides."""
    sites, graph = conditional.sites, conditional.sites.graph
    slices = [
        (graph.inputs[rv].name, axis, is_simplex(graph, rv, axis))
        for rv, axis in carried(conditional).items()
    ]
    density = conditional.joint_density

    def exchange(point: Point, target: Target, phase: int) -> float:
        rng = target.rng
        order, pair = np.arange(sites.label_count), rng.choice(sites.label_count, 2, replace=False)
        order[pair] = pair[::-1]
        labels, proposal = np.empty(sites.count, np.int64), dict(point)
        sites.encode(point, labels)
        sites.decode(order[labels], proposal)
        for name, axis, drops_last in slices:
            value = point[name]
            if drops_last:
                value = np.concatenate([value, -value.sum(-1, keepdims=True)], axis=-1)
            proposal[name] = value.take(order[: point[name].shape[axis]], axis)
        accepted = -rng.exponential() < density(proposal) - density(point)
        if accepted:
            point.update(proposal)
        return float(accepted)

    return exchange


@dataclass
class Labels(BetweenComponents):
    """Exchange two labels, which matters where priors or constants differ by label.

    Per-component parameters that NUTS samples change places too, in one attempt a draw, unless
    the step has ``collapse=False``.

    Parameters
    ----------
    weight : float, default 1
        Attempts per sweep.

    Examples
    --------
    >>> step = pa.AllocationSamplerStep(z, moves=["gibbs", pa.moves.Labels(weight=0.5)])
    """

    name = "labels"

    def start(self, conditional: Conditional) -> Runner:
        if isinstance(conditional, Clusters):
            prior = conditional.prior
            return Runner(_trade_sticks, prior.state) if prior.has_sticks else Runner(_attempt)
        return (
            Runner(on_point=_with_parameters(conditional))
            if carried(conditional)
            else Runner(_attempt)
        )
