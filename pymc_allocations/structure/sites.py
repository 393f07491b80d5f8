"""Discrete variables as one vector of labels 0..K-1, an entry for each site."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import MakeVector

from pymc_allocations.structure.bounds import hull
from pymc_allocations.structure.graph import ModelGraph, Point
from pymc_allocations.structure.one_hot import as_indexing
from pymc_allocations.structure.ops import op_of
from pymc_allocations.structure.support import is_selection_matrix, support_bounds
from pymc_allocations.structure.traversal import substitute

MAX_LABELS = 10**7

Support = Sequence[int] | Mapping[Variable | str, Sequence[int]]


@dataclass(frozen=True, eq=False)
class Coding:
    """How one variable's values map to labels: `value = low + values[label]`, or one-hot rows.

    `low` and `count` are scalars, or hold one entry per site where the bounds differ.
    """

    rv: Variable
    input: Variable
    shape: tuple[int, ...]
    values: np.ndarray
    low: np.ndarray
    count: np.ndarray
    one_hot: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_label(self) -> bool:
        """Whether the values are the labels themselves."""
        is_range = np.array_equal(self.values, np.arange(len(self.values)))
        return is_range and not (self.one_hot or self.low.any())

    def encode(self, value: np.ndarray) -> np.ndarray:
        """Flat labels. A value outside the support gets a label outside 0..K-1."""
        if self.is_label:
            return value.ravel()
        if self.one_hot:
            valid = (value.sum(-1) == 1) & (value.min(-1) >= 0)
            return np.where(valid, value.argmax(-1), -1).ravel()
        offsets = value.ravel() - self.low
        labels = np.searchsorted(self.values, offsets)
        return np.where(self.values.take(labels, mode="clip") == offsets, labels, -1)

    def decode(self, labels: np.ndarray) -> np.ndarray:
        """A new array for a point."""
        if self.one_hot:
            return (labels.reshape(*self.shape, 1) == self.values).astype(self.input.dtype)
        values = labels if self.is_label else self.low + self.values[labels]
        return values.reshape(self.shape).astype(self.input.dtype)

    def expression(self, labels: Variable) -> Variable:
        """`decode`, as a graph."""
        if self.one_hot:
            return pt.as_tensor(np.eye(len(self.values), dtype=self.input.dtype))[
                labels.reshape(self.shape)
            ]
        if self.count.ndim:  # Beyond its own bounds, a site's value might index out of range.
            labels = pt.minimum(labels, self.count - 1)
        values = labels if self.is_label else self.low + pt.as_tensor(self.values)[labels]
        return values.reshape(self.shape).astype(self.input.dtype)


def check_support(support: Support | None, rvs: Sequence[Variable]) -> None:
    listed = (
        {getattr(key, "name", key) for key in support} if isinstance(support, Mapping) else set()
    )
    if unknown := listed - {rv.name for rv in rvs}:
        raise ValueError(f"support names '{unknown.pop()}', which this step does not sample.")


def read_codings(
    graph: ModelGraph, rvs: Sequence[Variable], support: Support | None
) -> list[Coding]:
    """Find the values of each variable, unless the user lists them in `support`.

    A plain list is for the variables whose values are unknown or unbounded, or else for all.
    """
    listed: dict[Any, Sequence[int] | None]
    if isinstance(support, Mapping):
        listed = {getattr(key, "name", key): values for key, values in support.items()}
    else:
        limits = {rv: support_bounds(graph.draws[rv], graph.facts, graph.bounds) for rv in rvs}
        unread = [rv for rv, x in limits.items() if x is None or not np.isfinite(hull(x)).all()]
        listed = {rv.name: support for rv in unread or rvs}
    return [_read_coding(graph, rv, listed.get(rv.name)) for rv in rvs]


def _read_coding(graph: ModelGraph, rv: Variable, support: Sequence[int] | None) -> Coding:
    tensor = graph.inputs[rv]
    shape, zero = graph.facts.dimensions(tensor), np.array(0)
    if support is not None:
        listed = np.unique(list(support))
        if not (listed.size and listed.dtype.kind in "biuf" and np.all(listed % 1 == 0)):
            raise ValueError(f"The support of '{rv.name}' must list integers, not {support!r}.")
        return Coding(rv, tensor, shape, listed.astype(np.int64), zero, np.array(len(listed)))
    if is_selection_matrix(graph.draws[rv], graph.bounds):
        return Coding(rv, tensor, shape[:-1], np.arange(shape[-1]), zero, np.array(shape[-1]), True)

    limits = support_bounds(graph.draws[rv], graph.facts, graph.bounds)
    if limits is None:
        raise ValueError(
            f"The distribution of '{rv.name}' does not show which values it takes. "
            f"List them, as in support={{'{rv.name}': [0, 1, 2]}}."
        )
    low, high = (np.broadcast_to(limit, shape).ravel() for limit in limits)
    if not np.isfinite([low, high]).all():
        raise ValueError(
            f"'{rv.name}' has unbounded support, so its values cannot be enumerated. "
            "Bound it with pm.Truncated, or leave it to one of PyMC's own steps."
        )
    low, count = np.ceil(low), np.floor(high) - np.ceil(low) + 1
    if np.any(count < 1):
        raise ValueError(
            f"'{rv.name}' has no feasible state: a lower bound exceeds its upper bound."
        )
    if (most := int(count.max(initial=1))) > MAX_LABELS:
        raise ValueError(
            f"'{rv.name}' takes {most:,} values, and a table of them would be too large for "
            f"memory (the limit is {MAX_LABELS:,}). Narrow its bounds."
        )
    low, count = (x[0] if x.size and np.ptp(x) == 0 else x for x in (low, count))
    return Coding(rv, tensor, shape, np.arange(most), np.array(low, int), np.array(count, int))


def quoted(variables: Iterable[Variable]) -> str:
    """Names for a message; of many, only the first and the last."""
    names = list(dict.fromkeys(f"'{variable.name}'" for variable in variables))
    return ", ".join(names if len(names) <= 8 else [*names[:3], "...", names[-1]])


class Sites:
    """Variables with equally many labels, and the model's graphs in terms of their labels.

    Attributes
    ----------
    labels
        The symbolic vector of all labels.
    densities, draws, values
        Those of `ModelGraph`, with `labels` in place of the variables.
    """

    def __init__(self, graph: ModelGraph, codings: Sequence[Coding]) -> None:
        self.graph, self.facts, self.codings = graph, graph.facts, codings
        self.names = quoted(coding.rv for coding in codings)
        self.label_count = len(codings[0].values)
        ends = np.cumsum([coding.size for coding in codings]).tolist()
        spans = [slice(end - x.size, end) for x, end in zip(codings, ends, strict=True)]
        self.parts = list(zip(codings, spans, strict=True))
        self.count: int = ends[-1]
        self.labels = pt.tensor("labels", dtype="int64", shape=(self.count,))
        self.facts.declare(self.labels, (self.count,))

        parts = [self.labels[span] for span in spans] if len(ends) > 1 else [self.labels]
        pairs = list(zip(codings, parts, strict=True))
        replacements = {coding.input: coding.expression(part) for coding, part in pairs}
        tables = (graph.densities, graph.draws, graph.values)
        graphs = [x for table in tables for x in table.values()]
        scalars = {
            replacements[x.input]: span.start
            for x, span in self.parts
            if x.is_label and not x.shape
        }

        def simplified(variable: Variable) -> Variable | None:
            """A stack of scalar labels, as a Python loop makes, is part of the vector of labels."""
            stacked = variable.owner.inputs if isinstance(op_of(variable), MakeVector) else []
            if stacked and all(x in scalars for x in stacked):
                return self.labels[np.array([scalars[x] for x in stacked])].astype(variable.dtype)
            return as_indexing(variable, self.facts)

        rebuilt = iter(substitute(graphs, replacements, simplified))
        self.densities, self.draws, self.values = (
            {variable: next(rebuilt) for variable in table} for table in tables
        )
        # Log weights that keep each site within its own bounds.
        self.limits: Mapping[Variable, Variable] = {
            coding.rv: pt.switch(part < coding.count, 0.0, -np.inf)
            for coding, part in pairs
            if coding.count.ndim
        }

    def touches(self, variable: Variable) -> bool:
        return self.labels in self.facts.inputs(variable)

    def encode(self, point: Point, labels: np.ndarray) -> None:
        for coding, span in self.parts:
            labels[span] = coding.encode(point[coding.input.name])

    def decode(self, labels: np.ndarray, point: dict[str, np.ndarray]) -> None:
        for coding, span in self.parts:
            point[coding.input.name] = coding.decode(labels[span])

    def check_range(self, point: Point, labels: np.ndarray) -> None:
        """Raise if the `labels` encoded from a point show a value outside the support."""
        for coding, span in self.parts:
            outside = np.flatnonzero((labels[span] < 0) | (labels[span] >= coding.count))
            if outside.size:
                value = point[coding.input.name][np.unravel_index(outside[0], coding.shape)]
                raise ValueError(
                    f"The start of '{coding.rv.name}' is out of range: "
                    f"{self.describe(span.start + outside[0])} is {value}, which is not "
                    f"{'one-hot' if coding.one_hot else 'in its support'}. Check its initval."
                )

    def describe(self, site: int) -> str:
        """A site as the user would index it."""
        coding, span = next(pair for pair in self.parts if site < pair[1].stop)
        index = ", ".join(map(str, np.unravel_index(site - span.start, coding.shape)))
        return f"{coding.rv.name}[{index}]" if index else coding.rv.name
