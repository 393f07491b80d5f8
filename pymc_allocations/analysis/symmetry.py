"""Find what must move with the labels for the model's density to stay the same."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.vartypes import discrete_types
from pytensor.graph.traversal import ancestors

from pymc_allocations.analysis.carriers import Axis, Carrier, Separate, Share, Values, moved_point
from pymc_allocations.analysis.fit import Fit, quoted
from pymc_allocations.analysis.labels import Labels
from pymc_allocations.structure import ops
from pymc_allocations.structure.components import find_components
from pymc_allocations.structure.sites import read_codings

_PROBES, _MAX_TRIES = 8, 256


class NotExchangeable(ValueError):
    """Permuting the labels changes the model's density."""


class _Probes:
    """A few draws, at which each density must be the same after a permutation."""

    def __init__(self, labels: Labels, available: Callable[[int], int]) -> None:
        fit, graph = labels.fit, labels.fit.graph
        totals = {x.name: density.sum() for x, density in graph.densities.items()}
        # A transform such as `ordered` is a constraint that no density shows.
        transforms = {x: fit.model.rvs_to_transforms[x] for x in fit.model.free_RVs}
        images = {x.name: t.forward(x, *x.owner.inputs) for x, t in transforms.items() if t}
        for name, image in zip(images, graph.expressions([*images.values()]), strict=True):
            totals[name] += pt.switch(pt.isnan(image).any(), -np.inf, 0.0)
        self._names = np.array(list(totals))
        self._evaluate = graph.evaluator([*totals.values()], 2 * _PROBES)
        self._tolerance = 1e-9 if pytensor.config.floatX == "float64" else 1e-4
        self._cases = []
        for turn, draw in enumerate(fit.spread(_PROBES)):
            point = labels.point(draw, graph.needs([*totals.values()]))
            # A full cycle and a swap generate every permutation.
            length, order = available(draw), np.arange(fit.label_count)
            cycles = [length, min(length, 2)]
            for cycle in cycles if fit.total < _PROBES else [cycles[turn % 2]]:
                cycled = np.concatenate([np.roll(order[:cycle], 1), order[cycle:]])
                self._cases.append((point, cycled, np.array(self._evaluate(point))))

    def changed(self, carriers: list[Carrier]) -> list[str]:
        """The variables whose density changes, at the first draw where any does."""
        for point, order, before in self._cases:
            after = np.array(self._evaluate(moved_point(carriers, point, order)))
            same = np.isclose(after, before, self._tolerance, self._tolerance, equal_nan=True)
            # Separate variables trade densities, and keep only their sum.
            totals = after[~same].sum(), before[~same].sum()
            if not np.isclose(*totals, self._tolerance, self._tolerance):
                return self._names[~same].tolist()
        return []


def find_symmetry(labels: Labels, available: Callable[[int], int]) -> list[Carrier]:
    """The carriers under which the first `available(draw)` labels are exchangeable.

    Those that the labels index are read from the graph. If moving them is not enough, the fewest
    further ones are added that leave every density the same.
    """
    fit = labels.fit
    components = find_components(fit.sites)
    indexed: list[Carrier] = [Values(fit.coding)]
    indexed += [Axis(rv.name, axis) for rv, axis in components.axes.items()]
    if fit.coding.count.ndim:
        raise _refusal(fit, "its rows have different ranges")
    probes = _Probes(labels, available)
    changed = probes.changed(indexed)
    # Priors can differ by label and yet agree at the probes, as uniform ones do.
    if components.complete and components.differ:
        culprits = changed or [rv.name for rv in components.axes]
        raise _refusal(fit, f"the model treats them differently in {quoted(culprits)}")
    if not changed:
        return indexed
    others = [x for x in _candidates(fit) if x not in indexed]
    subsets = (x for n in range(len(others)) for x in itertools.combinations(others, n + 1))
    for subset in itertools.islice(subsets, _MAX_TRIES):
        if not probes.changed([*indexed, *subset]):
            return [*indexed, *subset]
    raise _refusal(fit, f"permuting them changes the density of {quoted(changed)}")


def _refusal(fit: Fit, reason: str) -> NotExchangeable:
    return NotExchangeable(f"The labels of '{fit.name}' are not exchangeable: {reason}.")


def _candidates(fit: Fit) -> Iterator[Carrier]:
    graph, count = fit.graph, fit.label_count
    stacks = (x for x in ancestors(graph.densities.values()) if ops.op_of(x))
    groups: list[tuple[str, ...]] = []
    for stack in (x for x in stacks if isinstance(x.owner.op, ops.JOINING)):
        parts = [graph.needs([part]) for part in ops.moved_inputs(stack.owner)]
        if len(parts) == count:
            groups += zip(*parts, strict=False)
    shapes = {x.name: graph.facts.dimensions(x) for x in graph.inputs.values()}
    for names in dict.fromkeys(groups):
        if len(set(names)) == count and len({shapes[name] for name in names}) == 1:
            yield Separate(names)

    for rv in graph.inputs:
        if rv is fit.coding.rv:
            continue
        yield from (Axis(rv.name, i) for i, length in enumerate(shapes[rv.name]) if length == count)
        if rv.dtype in discrete_types:
            with contextlib.suppress(ValueError):  # Its values cannot be listed.
                [coding] = read_codings(graph, [rv], None)
                if len(coding.values) == count and not coding.count.ndim:
                    yield Values(coding)
        elif count == 2 and rv.name in fit.posterior:
            values = fit.values(rv.name)
            if values.min() >= 0 and values.max() <= 1:
                yield Share((rv.name,))
