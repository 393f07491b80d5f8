"""A worker's part of a sweep: draw the labels of a shard, and report only their statistics.

Labels are a pure function of the orders, so a worker has no state that it could lose.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.moves.across_shards import Indices, find_members
from pymc_allocations.moves.move import Point
from pymc_allocations.samplers.sharded.densities import Likelihood
from pymc_allocations.samplers.sharded.local import Components, Local
from pymc_allocations.samplers.sharded.program import Program, Rows
from pymc_allocations.targets.changes import load
from pymc_allocations.targets.interface import CLEAR
from pymc_allocations.targets.partition import KERNELS


@dataclass
class Shard:
    """Expanded rows on a worker.

    After a worker's death, Dask may repeat a sweep while the next one runs. They take turns.
    """

    program: Program
    rows: Rows
    turn: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def _local(self) -> Local:
        return Local(self.program, self.rows, np.random.default_rng(0))

    def emptied(self, seed: int) -> Local:
        """Its target as if new, which would take longer to build than a small shard to sweep."""
        local = self._local
        local.target.rng.bit_generator.state = np.random.PCG64(seed).state
        for slot in np.flatnonzero(local.sizes).tolist():
            KERNELS[CLEAR](local.partition, slot)
        return local

    def __reduce__(self) -> Any:
        return Shard, (self.program, self.rows)


@dataclass
class Orders:
    """Rows are counted from the start of the shard.

    Attributes
    ----------
    source
        The components to draw labels from, or else the labels.
    anchors
        By slot, the row that must stay in it; one that is not on this shard if there is none.
    asked
        Distinct rows whose labels to report.
    """

    source: Components | np.ndarray
    anchors: np.ndarray
    asked: np.ndarray
    seed: int


@dataclass
class Report:
    """`stats` are by family, for the slots that have rows here.

    Attributes
    ----------
    answers
        The labels that were asked for.
    members
        By slot, a uniform choice among its other rows, or -1.
    is_possible
        Whether every row has a density under its label.
    """

    sizes: np.ndarray
    stats: Sequence[np.ndarray]
    answers: np.ndarray
    members: np.ndarray
    is_possible: bool


def visit(shard: Shard, orders: Orders) -> tuple[Report, np.ndarray]:
    """The report, and the labels."""
    with shard.turn:
        return _visit(shard, orders)


def _visit(shard: Shard, orders: Orders) -> tuple[Report, np.ndarray]:
    program, local, is_possible = shard.program, shard.emptied(orders.seed), True
    if isinstance(orders.source, Components):
        local.partition.anchors[:, 0] = orders.anchors
        local.sweep(orders.source)
        if program.table:
            is_possible = local.table[local.z, np.arange(len(local.z))].min() > IMPOSSIBLE
    else:
        local.z[:] = orders.source
        load(local.target)
    labels, answers = local.z.astype(program.label_type), local.z[orders.asked]
    local.z[orders.asked] = -1
    others = local.sizes - np.bincount(answers, minlength=program.slot_count)
    ranks = Indices.of(local.target.rng.random(len(others)) * others)
    members = Indices.of(np.full(len(others), -1))
    find_members(local.target, ranks, members)
    stats = [x.state.stats[local.sizes > 0] for x in local.families]
    return Report(local.sizes.copy(), stats, answers, members.values, is_possible), labels


def likelihood(shard: Shard, labels: np.ndarray, point: Point) -> Likelihood:
    assert shard.program.densities
    return shard.program.densities.likelihood(point, labels.astype(np.int64), shard.rows.inputs)
