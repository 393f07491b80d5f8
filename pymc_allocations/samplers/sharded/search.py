"""The first round of SIGN: cluster one shard by MCMC, and freeze its clusters into items.

The chain finds its clusters among the first rows, which are a random sample, and then takes in
more. The costly moves thus take a time that does not grow with the shard.
"""

import copy
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np

from pymc_allocations.moves.cluster_gibbs import cluster_runner
from pymc_allocations.moves.fitted_split_merge import fitted_runner
from pymc_allocations.moves.move import SEARCHING, Point, Runner, Schedule, run_schedule
from pymc_allocations.moves.split_merge import SequentialSplitMerge
from pymc_allocations.samplers.sharded.items import Items, freeze
from pymc_allocations.samplers.sharded.local import Local
from pymc_allocations.samplers.sharded.parameters import Parameters
from pymc_allocations.samplers.sharded.visit import Shard
from pymc_allocations.structure.features import standardised
from pymc_allocations.targets.changes import load
from pymc_allocations.targets.interface import Target

# The rows of each stage, and its most draws. Held parameters make a draw far dearer.
_STAGES = {False: ((2000, 24), (16_000, 3)), True: ((1000, 16), (8000, 3))}
_SPLITS, _FITTED_SPLITS = 16, 3  # Attempts in a draw.
_SEEDS = 12
_KEPT = 4  # Draws on the whole shard, of which the most central is frozen.


class _Stage:
    """The moves of `AllocationSamplerStep` on a `Local`, which here stands in for `Clusters`."""

    def __init__(self, local: Local, parameters: Parameters | None) -> None:
        self._local, self._parameters = local, parameters
        rows, densities = local.rows, copy.copy(local.program.densities)
        self.features = _features(local)
        clusters: Any = SimpleNamespace(
            sites=SimpleNamespace(
                count=rows.count, label_count=len(local.sizes), decode=lambda *_: None
            ),
            prior=SimpleNamespace(state=local.partition),
            cost=1.0,
            features=self.features,
            families=local.families,
            terms=local.terms,
            slots=densities,
            target=lambda rng, without: Target.of(
                local.terms[:1], rows.count, len(local.sizes), rng
            ),
        )
        self._runners = [
            SequentialSplitMerge().start_on(clusters),
            cluster_runner(clusters, False, 1.0),
        ]
        rates = np.tile([_SPLITS / 2 * (rows.count > 1), 1.0], (SEARCHING + 1, 1))
        self._schedule = Schedule.of(self._runners, rates, rows.count)
        self._fitted = Runner()
        if densities and densities.are_held and rows.count > 1:
            densities.rows = rows.inputs
            self._fitted = fitted_runner(clusters, 2)

    def draw(self, point: Point) -> None:
        local, densities = self._local, self._local.program.densities
        load(local.target)
        if self._parameters and densities:
            local.record(point)
            self._parameters.update(point, local.sizes, local.likelihood, local.target.rng, True)
            if densities.are_held:
                densities.redraw(point, local.sizes > 0, local.target.rng)
            for _ in range(_FITTED_SPLITS):
                if self._fitted.on_point:
                    self._fitted.on_point(point, local.target, SEARCHING)
            local.refresh(point)
            load(local.target)
        local.tabulate(point, local.target.labels)
        run_schedule(self._schedule, local.target, 2, SEARCHING)
        local.partition.anchors.fill(-1)


def _features(local: Local) -> np.ndarray:
    """Numbers by which similar rows can be told: their outcomes, or else all their data."""
    rows, are_outcomes = local.rows, local.program.are_outcomes
    inputs = compress(rows.inputs, are_outcomes) if any(are_outcomes) else rows.inputs
    columns = [x.reshape(-1, rows.count).T for x in rows.features]
    columns += [x.reshape(rows.count, -1) for x in inputs]
    features = np.hstack([np.zeros((rows.count, 1)), *columns])
    return standardised(np.nan_to_num(features, posinf=0, neginf=0))


def _seeded_labels(features: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """The nearest of some rows, each chosen far from those before it, as in k-means++."""
    labels, distance = np.zeros(len(features), np.int64), np.full(len(features), np.inf)
    seed = int(rng.integers(len(features)))
    for label in range(most):
        to_seed = ((features - features[seed]) ** 2).sum(1)
        labels[to_seed < distance] = label
        distance = np.minimum(distance, to_seed)
        if not distance.any():
            break
        seed = rng.choice(len(features), p=distance / distance.sum())
    return labels


def _most_central(draws: list[np.ndarray], slots: int) -> np.ndarray:
    """The draw closest in squared error to the mean co-clustering matrix, which is never built."""
    shared = np.zeros((len(draws), len(draws)))
    for i, j in zip(*np.tril_indices(len(draws)), strict=True):
        counts = np.bincount(draws[i].astype(np.int64) * slots + draws[j]).astype(float)
        shared[i, j] = shared[j, i] = (counts**2).sum()
    return draws[np.argmin(shared.diagonal() - 2 * shared.mean(1))]


def search(shard: Shard, point: Point, seed: int) -> tuple[Items, np.ndarray]:
    """The items, and that of each row."""
    program, rows = shard.program, shard.rows
    rng, point, densities = np.random.default_rng(seed), dict(point), program.densities
    parameters = Parameters(densities) if densities else None

    def grown(smaller: Local | None, count: int) -> Local:
        local = Local(program, rows.take(np.arange(count)) if count < rows.count else rows, rng)
        local.refresh(point)
        if smaller:
            local.sweep(smaller.components(point))
        return local

    local = None
    for count, draws in _STAGES[bool(densities and densities.are_held)]:
        smaller, local = local, grown(local, min(count, rows.count))
        stage = _Stage(local, parameters)
        if smaller is None:
            most = min(program.capacity, _SEEDS, 1 + rows.count // 10)
            local.z[:] = _seeded_labels(stage.features, most, rng)
        for _ in range(min(draws, rows.count)):
            stage.draw(point)
        if count >= rows.count:
            break
    local, kept = grown(local, rows.count), []
    for _ in range(_KEPT):
        local.sweep(local.components(point))
        kept.append(local.z.astype(program.label_type))
    local.z[:] = _most_central(kept, program.slot_count)
    load(local.target)
    local.record(point)
    item_of = (np.cumsum(local.sizes > 0) - 1).astype(program.label_type)
    return freeze(local, point), item_of[local.z]
