"""Terms whose parameters are integrated out, and redrawn for the trace."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_allocations.families.family import Block, Family, InvalidPrior
from pymc_allocations.families.reading import require
from pymc_allocations.kernels.compile import kernel
from pymc_allocations.kernels.numerics import copy_into, fill
from pymc_allocations.kernels.state import aligned_zeros
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import quoted
from pymc_allocations.targets import interface
from pymc_allocations.targets.changes import draw_collapsed, load
from pymc_allocations.targets.interface import TILE, Target, Term
from pymc_allocations.targets.tiles import score_run

# Comparing with the model's own density is a safeguard, and only worth a moment.
_MAX_CHECKED_ELEMENTS, _MAX_CHECKED_SITES = 2 * 10**6, 20_000


@kernel
def _clear(block: Block, label: int) -> None:
    for cell in block.stats[label]:
        fill(cell, 0.0)


@kernel
def _save(block: Block, label: int) -> None:
    for column in range(len(block.data)):
        copy_into(block.saved[label, column], block.stats[label, column])


@kernel
def _restore(block: Block, label: int) -> None:
    for column in range(len(block.data)):
        copy_into(block.stats[label, column], block.saved[label, column])


@kernel
def _log_likelihood(target: Target) -> float:
    """Of the current labels under what was drawn, less a constant."""
    z, tile, result = target.z, target.tile, 0.0
    for start in range(0, len(z), TILE):
        count = min(TILE, len(z) - start)
        score_run(target, start, count)
        for i in range(count):
            result += tile[z[start + i], i]
    return result


def kernels_of(family: Family) -> dict[int, kernel]:
    own = family.kernels
    return {
        interface.SCORE: own.predictive,
        interface.JOIN: own.add,
        interface.LEAVE: own.remove,
        interface.TALLY: own.tally,
        interface.DRAW: own.draw,
        interface.ADD_SCORES: own.add_scores,
        interface.CLEAR: _clear,
        interface.SAVE: _save,
        interface.RESTORE: _restore,
    }


class CollapsedTerm(Term):
    """One conjugate family, with the `users` whose densities it replaces."""

    kind = "collapsed"
    state: Block

    def __init__(
        self, family: Family, users: Sequence[Variable], compile_kwargs: Mapping[str, Any]
    ) -> None:
        self.family, self.origins, self.collapsed = family, users, family.use.parameters
        self.absorbed = self.collapsed
        self._sites = sites = family.reading.sites
        require(sites.label_count <= interface.MAX_TILED_LABELS)
        self.kernels = kernels_of(family)
        self.cost = 15.0 + 8.0 * family.work

        cells = family.use.cells
        features = family.features()
        data = np.stack(
            features, axis=1, out=aligned_zeros(len(features[0]), len(features), sites.count)
        )
        prior, stats, drawn = (np.zeros((*cells.T.shape, width)) for width in family.widths)
        varies = (data != data[..., :1]).any(-1).astype(np.int64)
        varying, constant = (np.argwhere(varies == flag).copy() for flag in (1, 0))
        scratch = aligned_zeros(max(TILE, 2 * varies.size))
        self.state = Block(
            data, varies, varying, constant, prior, stats, stats.copy(), drawn, scratch
        )

        # Columns without data may repeat a cell; one of its draws is the variable's.
        self._chosen = np.unique(cells.T, return_index=True)[1]
        position = np.arange(drawn.size).reshape(cells.size, -1)[self._chosen]
        inputs = sites.graph.inputs
        self._outputs = [
            (x.name, x.dtype, index.reshape(sites.facts.dimensions(x)).copy(), finish)
            for rv, index, finish in family.outputs(position)
            for x in [inputs[rv]]
        ]
        self._hyperparameters = family.hyperparameters()
        self._is_fixed = all(map(sites.facts.fixed, self._hyperparameters))
        if self._is_fixed:
            self._set_prior(list(map(sites.facts.value, self._hyperparameters)))
        self._compile_kwargs = compile_kwargs
        shapes = map(sites.facts.inputs, self._hyperparameters[: family.shape_count])
        self.random_shapes = frozenset().union(*shapes)

    @cached_property
    def _evaluate(self) -> Callable[[Point], list[np.ndarray]]:
        return self._sites.graph.function(self._hyperparameters, self._compile_kwargs)

    def refresh(self, point: Point) -> None:
        if not self._is_fixed:
            self._set_prior(self._evaluate(point))

    def log_marginal(self, point: Point) -> float:
        prior = self.family.prepare(*(np.asarray(x, float) for x in self._evaluate(point)))
        return self.family.log_marginal(prior.transpose(1, 0, 2), self.state.stats)

    def record(self, point: dict[str, np.ndarray]) -> None:
        for name, dtype, index, finish in self._outputs:
            point[name] = np.asarray(finish(self.state.drawn.take(index)), dtype)

    def describe(self) -> str:
        names = quoted(self.collapsed)
        return f"{super().describe()}, with {names} integrated out ({self.family.name})"

    def omitted(self, point: Point) -> float:
        """What the scores of all sites leave out of the log density of the observed `origins`."""
        sites = self._sites
        target = Target.of([self], sites.count, sites.label_count, np.random.default_rng(0))
        self.refresh(point)
        return self._at_random_state(point, target, self.origins) - _log_likelihood(target)

    def _at_random_state(self, point: Point, target: Target, rvs: Sequence[Variable]) -> float:
        """Draw labels and parameters, and return the model's own log density of `rvs` there."""
        sites = self._sites
        target.z[:] = target.rng.integers(sites.label_count, size=sites.count)
        load(target)
        draw_collapsed(target)
        self.record(drawn := dict(point))
        values = sites.graph.interpreter_inputs(drawn) | {sites.labels: target.z}
        with np.errstate(all="ignore"):
            densities = [sites.facts.evaluate(sites.densities[rv], values) for rv in rvs]
            return sum(np.sum(x, dtype=float) for x in densities)

    def agrees_with_model(self, point: Point) -> bool:
        """Compare the differences in log density between random states with the model's own."""
        sites, facts = self._sites, self._sites.facts
        rvs = [*self.origins, *self.collapsed]
        largest = max(facts.size(x) or 0 for x in ancestors([sites.densities[rv] for rv in rvs]))
        if largest > _MAX_CHECKED_ELEMENTS or sites.count > _MAX_CHECKED_SITES:
            return True
        try:
            given = sites.graph.interpreter_inputs(point)
            self._set_prior([facts.evaluate(x, given) for x in self._hyperparameters])
        except ValueError:
            return True  # Nothing can be compared here, and chains may start elsewhere.
        target = Target.of([self], sites.count, sites.label_count, np.random.default_rng(0))
        ours, models = [], []
        for _ in range(2):
            models.append(self._at_random_state(point, target, rvs))
            with np.errstate(all="ignore"):
                log_prior = self.family.log_prior(self.state.prior, self.state.drawn)
                ours.append(log_prior.flat[self._chosen].sum() + _log_likelihood(target))
        if not math.isfinite(sum(models)):
            return True  # The model's own density has run out of range.
        # Constants in a model can be float32, and tiny probabilities round.
        return abs(np.diff(ours) - np.diff(models)).item() <= 0.01 + 1e-5 * np.abs(models).sum()

    def _set_prior(self, hyperparameters: Sequence[np.ndarray]) -> None:
        try:
            prior = self.family.prepare(*(np.asarray(x, float) for x in hyperparameters))
        except InvalidPrior:
            names = " or ".join(f"'{rv.name}'" for rv in self.collapsed)
            raise ValueError(
                f"The prior of {names} has a parameter that is out of range."
            ) from None
        self.state.prior.transpose(1, 0, 2)[:] = prior
