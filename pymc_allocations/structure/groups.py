"""Divide a step's variables into groups that share one vector of labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Variable
from scipy.sparse import csgraph

from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.structure.sites import Coding
from pymc_allocations.structure.support import is_pairing, is_partition


def grouped(graph: ModelGraph, codings: Sequence[Coding]) -> list[list[Coding]]:
    """Variables with equally many labels go together, and so do those that share a Potential.

    A Potential may be a constraint, which only a joint target can satisfy, cross or report.
    A permutation, a matching or a partition has moves of its own, and so is a group of its own.
    """
    counts = {coding: len(coding.values) for coding in codings if coding.size}
    alone = [[x] for x in counts if is_pairing(x.rv) or is_partition(x.rv)]
    counts = {coding: count for coding, count in counts.items() if [coding] not in alone}
    for potential in graph.model.potentials:
        inputs = graph.facts.inputs(graph.densities[potential])
        linked = {count for x, count in counts.items() if x.input in inputs and not x.one_hot}
        counts = {x: max(linked) if n in linked and not x.one_hot else n for x, n in counts.items()}
    groups = defaultdict(list)
    for coding, count in counts.items():
        groups[count].append(_padded(coding, count))
    return [*groups.values(), *alone]


def as_one_group(codings: Sequence[Coding]) -> list[Coding]:
    """All variables with as many labels as the one that has most."""
    widest = max(codings, key=lambda x: len(x.values))
    for coding in codings:
        if coding.one_hot and len(coding.values) < len(widest.values):
            raise ValueError(
                f"'{coding.rv.name}' is one-hot, and cannot share its labels with "
                f"'{widest.rv.name}', which has more. Write it as a Categorical."
            )
    return [_padded(coding, len(widest.values)) for coding in codings]


def _padded(coding: Coding, count: int) -> Coding:
    """The same coding among `count` labels, of which the extra ones are out of bounds."""
    if count == len(coding.values):
        return coding
    extra = coding.values[-1] + 1 + np.arange(count - len(coding.values))
    own = np.broadcast_to(coding.count, coding.size).copy()
    return replace(coding, values=np.append(coding.values, extra), count=own)


def parts_of(graph: ModelGraph) -> dict[Variable, int]:
    """Number the free variables so that no density links two parts, even indirectly."""
    position = {x: i for i, x in enumerate(graph.inputs.values())}
    links = np.zeros((len(position), len(position)), bool)
    for density in graph.densities.values():
        inputs = [position[x] for x in graph.facts.inputs(density) if x in position]
        links[inputs[:1], inputs] = True
    return dict(
        zip(graph.inputs, csgraph.connected_components(links, directed=False)[1], strict=True)
    )
