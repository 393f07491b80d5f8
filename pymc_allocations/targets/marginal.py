"""The density of a model's continuous variables, with labels summed out."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse
from scipy.sparse import csgraph

from pymc_allocations.circuits.assembly import assemble
from pymc_allocations.circuits.circuit import ZERO, Circuit, Nodes, check_size, distinct
from pymc_allocations.circuits.tracing import Tracer
from pymc_allocations.kernels.state import aligned_zeros
from pymc_allocations.kernels.tape import COUNT, backward, forward
from pymc_allocations.structure.dependence import Dependences
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.terms import Summand, split_densities
from pymc_allocations.targets.factors import scopes_by_element
from pymc_allocations.targets.summed import (
    Linked,
    Lone,
    Randomness,
    Summed,
    draw_labels,
    log_density,
)


def find_forest(sites: Sites, summands: Sequence[Summand]) -> tuple[np.ndarray, np.ndarray] | None:
    """The linked sites with parents before children, and each site's parent or -1.

    None if a summand joins three sites, or if the links form a cycle.
    """
    if any(x.dependence.widest > 2 for x in summands):
        return None
    scopes = [_scopes(sites, x) for x in summands if x.dependence.widest == 2]
    pairs = np.concatenate([np.zeros((0, 2), np.int64), *scopes])
    pairs, count = np.unique(pairs[pairs[:, 1] >= 0], axis=0), sites.count

    def graph(links: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(links)), links.T), shape=(count + 1, count + 1))

    trees, tree = csgraph.connected_components(graph(pairs), directed=False)
    if len(pairs) != count + 1 - trees:
        return None
    # One search from an extra node, which is joined to the first site of every tree.
    roots = pairs[np.unique(tree[pairs[:, 0]], return_index=True)[1], 0]
    joined = graph(np.vstack([pairs, np.column_stack([roots, np.full(len(roots), count)])]))
    order, parents = csgraph.breadth_first_order(joined, count, directed=False)
    parents = np.where((parents < 0) | (parents == count), -1, parents)[:count]
    return order[1:].astype(np.int64), parents.astype(np.int64)


def _scopes(sites: Sites, summand: Summand) -> np.ndarray:
    """By element, its two sites in order, with -1 for those that it lacks."""
    scopes = scopes_by_element(sites, summand.dependence, summand.tensor)
    scopes = scopes.reshape(sites.facts.size(summand.tensor) or 1, -1)
    return np.pad(scopes, [(0, 0), (0, 2 - scopes.shape[1])], constant_values=-1)


class Marginal:
    """Raises `Unreadable`, with the reason, if the labels cannot be summed out.

    Attributes
    ----------
    parameters
        The continuous variables. A position holds their transformed values, flattened and joined.
    read_by_labels
        The inputs on which the law of the labels depends.
    """

    def __init__(self, sites: Sites, parameters: Sequence[Variable]) -> None:
        self.sites, self.parameters = sites, parameters
        inputs = [sites.graph.inputs[rv] for rv in parameters]
        shapes = [sites.facts.dimensions(x) for x in inputs]
        ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
        spans = itertools.starmap(slice, itertools.pairwise(ends))
        self.parts, self.size = list(zip(inputs, spans, shapes, strict=True)), ends[-1]
        own = {sites.labels, *inputs}
        self._densities = {
            rv: x for rv, x in sites.densities.items() if own & sites.facts.inputs(x)
        }

        untouched: list[Variable] = []
        densities = [*self._densities.items(), *sites.limits.items()]
        summands = split_densities(sites, Dependences(sites), densities, untouched)
        if (forest := find_forest(sites, summands)) is None:
            raise Unreadable("the labels are neither independent nor in chains")
        circuit = Circuit(self.size)
        nodes = {x: circuit.inputs[span].reshape(shape) for x, span, shape in self.parts}
        tracer = Tracer(sites, circuit, nodes)
        tables = _tabulate(tracer, circuit, sites, summands, untouched, *forest)
        self.state = _lay_out(sites, circuit, *tables, *forest)
        self.read_by_labels = frozenset().union(*(sites.facts.inputs(x.tensor) for x in summands))

    @property
    def cost(self) -> float:
        """Rough nanoseconds for a gradient. Schedules use it, never a clock."""
        counts = self.state.tape.instructions[:, COUNT]
        return 0.6 * counts.sum() + 30 * len(counts) + 10 * self.state.linked.table.size

    def by_coordinate(self, by_parameter: Sequence[bool]) -> np.ndarray:
        return np.repeat(by_parameter, [math.prod(shape) for _, _, shape in self.parts])

    def position(self, point: Point) -> np.ndarray:
        return np.concatenate([point[x.name] for x, _, _ in self.parts], axis=None, dtype=float)

    def write(self, position: np.ndarray, point: dict[str, np.ndarray]) -> None:
        for x, span, shape in self.parts:
            point[x.name] = position[span].reshape(shape).astype(x.dtype)

    def log_density(self, position: np.ndarray, with_gradient: bool = False) -> float:
        """The gradient is left in the tape."""
        self.state.tape.inputs[:] = position
        return log_density(self.state, with_gradient)

    def agrees_with_model(self, position: np.ndarray) -> bool:
        """Whether the tables give the model's own density, where that is finite."""
        if self.log_density(position) > -math.inf:
            draw_labels(self.state, Randomness(np.random.default_rng(0)))
        lone, linked, labels = self.state.lone, self.state.linked, self.state.labels
        own = labels[linked.sites]
        found = self.state.tape.outputs[-1] + lone.table[labels[lone.sites], lone.classes].sum()
        found += linked.table[np.arange(len(own)), own[linked.parents], own].sum()
        values = {x: position[span].reshape(shape).astype(x.dtype) for x, span, shape in self.parts}
        values[self.sites.labels] = labels
        terms = [self.sites.facts.evaluate(x, values) for x in self._densities.values()]
        expected = np.concatenate(terms, axis=None, dtype=float)
        tolerance = 1e-4 if any(x.dtype == "float32" for x in values) else 1e-6
        scale = 1 + np.abs(expected).sum()
        return not np.isfinite(scale) or abs(found - expected.sum()) <= tolerance * scale


def _tabulate(
    tracer: Tracer,
    circuit: Circuit,
    sites: Sites,
    summands: Sequence[Summand],
    untouched: Sequence[Variable],
    order: np.ndarray,
    parents: np.ndarray,
) -> tuple[Nodes, Nodes, Nodes]:
    """The label-free sum, a table by label and site, and one by linked site and pair of labels.

    With the sites coloured by the parity of their depth, giving each colour each label visits
    every state of every link.
    """
    labels, count = sites.label_count, sites.count
    check_size(labels * count + labels**2 * len(order))
    colours = np.zeros(count, np.int64)
    for site in order.tolist():
        colours[site] = parents[site] >= 0 and not colours[parents[site]]
    scopes = [_scopes(sites, x).T for x in summands]

    def summed(parts: list[tuple[Nodes, np.ndarray]], count: int) -> Nodes:
        sums = [circuit.sum_by(nodes, bins, count) for nodes, bins in parts]
        # Those that are alike for most sites first, so that their sum is too.
        sums.sort(key=lambda x: len(np.unique(x)))
        return functools.reduce(circuit.add, sums, np.full(count, ZERO))

    free = [tracer(x).ravel() for x in untouched]
    singles = np.full((labels, count), ZERO)
    links = np.full((len(order), labels, labels), ZERO)
    for pair in itertools.product(range(labels), repeat=2):
        if pair[0] != pair[1] and not len(order):
            continue
        tracer.label(labelling := np.array(pair)[colours])
        alone, joined = [], []
        for summand, (first, second) in zip(summands, scopes, strict=True):
            is_link = second >= 0
            if pair[0] != pair[1] and not is_link.any():
                continue
            nodes, is_single = tracer(summand.tensor).ravel(), (first >= 0) & ~is_link
            children = np.where(parents[first] == second, first, second)
            alone.append((nodes[is_single], first[is_single]))
            joined.append((nodes[is_link], children[is_link]))
            if pair == (0, 0):
                free.append(nodes[first < 0])
        if pair[0] == pair[1]:
            singles[pair[0]] = summed(alone, count)
        own = labelling[order]
        links[np.arange(len(order)), sum(pair) - own, own] = summed(joined, count)[order]
    nodes = np.concatenate([[ZERO], *free])
    total = circuit.sum_by(nodes, np.zeros_like(nodes), 1)
    return total, singles, circuit.add(links, singles.T[order, None, :])


def _lay_out(
    sites: Sites,
    circuit: Circuit,
    total: Nodes,
    singles: Nodes,
    links: Nodes,
    order: np.ndarray,
    parents: np.ndarray,
) -> Summed:
    alone = np.setdiff1d(np.arange(sites.count), order)
    first, classes = distinct(list(singles[:, alone]))
    table = singles[:, alone[first]]
    tape = assemble(circuit, np.concatenate([table, links, total], axis=None))
    positions = np.full(sites.count + 1, -1)
    positions[order] = np.arange(len(order))
    lone = Lone(
        sites=alone,
        classes=classes,
        sizes=np.bincount(classes).astype(float),
        table=tape.outputs[: table.size].reshape(table.shape),
        seeds=tape.seeds[: table.size].reshape(table.shape),
        weights=aligned_zeros(*table.shape),
        top=aligned_zeros(len(first)),
        total=aligned_zeros(len(first)),
    )
    linked = Linked(
        sites=order,
        parents=positions[parents[order]],
        table=tape.outputs[table.size : -1].reshape(links.shape),
        seeds=tape.seeds[table.size : -1].reshape(links.shape),
        given_parent=np.zeros(links.shape),
        beliefs=np.zeros((len(order) + 1, sites.label_count)),
    )
    labels = np.zeros(sites.count, np.int64)
    return Summed(tape, forward.address, backward.address, lone, linked, labels)
