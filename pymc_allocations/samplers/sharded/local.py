"""A program's target on some rows, in one thread."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.kernels.state import State
from pymc_allocations.moves.across_shards import Indices, draw_given_labels, draw_labels
from pymc_allocations.moves.move import Point
from pymc_allocations.samplers.sharded.densities import Likelihood
from pymc_allocations.samplers.sharded.program import Program, Rows
from pymc_allocations.targets.changes import draw_collapsed
from pymc_allocations.targets.interface import Target, Term
from pymc_allocations.targets.partition import KERNELS, Partition
from pymc_allocations.targets.rows import TABLE_KERNELS, Table

_CHUNK = 8192  # Rows in one evaluation of a graph: its temporaries then stay in cache.


class _Part(Term):
    def __init__(self, state: State, kernels: Mapping[int, kernel]) -> None:
        self.state, self.kernels = state, kernels

    def refresh(self, point: Any) -> None:
        """`Local` fills its state."""


@dataclass
class Components:
    """The occupied slots as drawn: all that rows need to choose their labels independently."""

    among: np.ndarray
    log_weights: np.ndarray
    drawn: Sequence[np.ndarray]
    point: Point


class Local:
    """It has a partition of its own, unless it is given one. The `rows` must be expanded."""

    def __init__(
        self,
        program: Program,
        rows: Rows,
        rng: np.random.Generator,
        partition: Partition | None = None,
    ) -> None:
        self.program, self.rows = program, rows
        fields: dict[str, Any] = {x: copy.copy(y) for x, y in program.partition.items()}
        self.partition = partition or Partition(**fields)
        self.partition.anchors.fill(-1)
        self.families = [x.on(y) for x, y in zip(program.families, rows.features, strict=True)]
        self.terms: list[Term] = [_Part(self.partition, KERNELS), *self.families]
        if program.table:
            self.table = np.zeros((program.slot_count, rows.count))
            state = Table(self.table, np.zeros(0, np.int64), np.zeros(0))
            self.terms.append(_Part(state, TABLE_KERNELS))
        self.target = Target.of(self.terms, rows.count, program.slot_count, rng)
        self.z, self.sizes = self.target.z, self.partition.sizes

    def refresh(self, point: Point) -> None:
        """Condition the families' priors on a point."""
        for term in self.families:
            term.refresh(point)

    def tabulate(self, point: Point, among: np.ndarray) -> None:
        """Score all rows under some slots, for the terms that no family covers."""
        if self.program.table is None:
            return
        step = max(_CHUNK // len(among), 1)
        for start in range(0, self.rows.count, step):
            rows = np.arange(start, min(start + step, self.rows.count))
            inputs = [
                np.concatenate([x[start : start + step]] * len(among)) for x in self.rows.inputs
            ]
            [values] = self.program.table(point, among.repeat(len(rows)), *inputs)
            values = np.fmax(values, IMPOSSIBLE).reshape(len(among), -1)
            self.table[among, start : start + step] = values

    def likelihood(self, point: Point) -> Likelihood:
        """Of these rows under their labels."""
        densities = self.program.densities
        assert densities
        if densities.needs_rows:
            return densities.likelihood(point, self.z, self.rows.inputs)
        return densities.from_statistics(point, [x.state.stats for x in self.families])

    def record(self, point: Point) -> None:
        """Draw what is integrated out, into a point."""
        draw_collapsed(self.target)
        for term in self.families:
            term.record(point)

    def components(self, point: Point) -> Components:
        """Draw the weights and what is integrated out, given the statistics."""
        among = np.flatnonzero(self.sizes)
        draw_given_labels(self.partition, self.target, Indices.of(among))
        drawn = [x.state.drawn[among] for x in self.families]
        needed = point if self.program.table else {}
        return Components(among, self.partition.log_weights[among, 0], drawn, needed)

    def sweep(self, components: Components) -> None:
        """Draw all labels, and count the statistics anew."""
        among = components.among
        self.partition.log_weights[among, 0] = components.log_weights
        for term, drawn in zip(self.families, components.drawn, strict=True):
            term.state.drawn[among] = drawn
        self.tabulate(components.point, among)
        draw_labels(self.target, Indices.of(among))
