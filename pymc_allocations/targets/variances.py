"""Normal clusters whose means and precisions are each conjugate given the other.

The means are integrated out. The precisions, and a Gamma rate that their priors share, are drawn
inside the sweeps. This is the model of Richardson and Green (1997).
"""

import contextlib
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import ExponentialRV, GammaRV, InvGammaRV, NormalRV

from pymc_allocations.families import normal
from pymc_allocations.families.conjugacy import used_elsewhere
from pymc_allocations.families.family import Block
from pymc_allocations.families.reading import GAMMA_PRIORS, Reading, require
from pymc_allocations.kernels.compile import helper, kernel
from pymc_allocations.kernels.numerics import clamp_log, draw_log_gamma
from pymc_allocations.kernels.state import Floats, Floats2, Generator, Ints, State
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.targets.collapsed import CollapsedTerm
from pymc_allocations.targets.interface import DRAW, Target, each
from pymc_allocations.targets.partition import OCCUPIED, USABLE, Partition, occupied
from pymc_allocations.targets.slots import Slots

_SHAPE, _RATE, _LOG_VALUE = range(3)


class _State(State):
    block: Block
    prior: Partition
    group: Ints  # by column: which of a slot's precisions it has
    mean_variance: Floats  # by column: the prior variance of the mean
    gamma: Floats2  # the shapes and the rates, by group; `shared` multiplies the rates
    shared: Floats  # that factor's shape, rate and logarithm; a shape of 0 if it is constant
    log_precision: Floats2  # slot, group
    posterior: Floats2  # like `gamma`


@helper
def _draw_precisions(state: _State, rng: Generator, slot: int) -> None:
    block, posterior, logs = state.block, state.posterior, state.log_precision[slot]
    for g in range(len(logs)):
        posterior[_SHAPE, g] = state.gamma[_SHAPE, g]
        posterior[_RATE, g] = state.gamma[_RATE, g] * math.exp(state.shared[_LOG_VALUE])
    for c, g in enumerate(state.group):
        cell = block.stats[slot, c]
        gap = cell[normal.MEAN] - block.drawn[slot, c, normal.DRAWN_MEAN]
        if cell[normal.COUNT]:
            posterior[_SHAPE, g] += 0.5 * cell[normal.COUNT]
            posterior[_RATE, g] += 0.5 * (cell[normal.SQUARES] + cell[normal.WEIGHT] * gap * gap)
    for g in range(len(logs)):
        logs[g] = clamp_log(
            draw_log_gamma(rng, posterior[_SHAPE, g]) - math.log(posterior[_RATE, g])
        )
    for c, g in enumerate(state.group):
        prior, precision = block.prior[slot, c], math.exp(logs[g])
        prior[normal.SPREAD], prior[normal.RATE] = state.mean_variance[c] * precision, precision
        prior[normal.KNOWN_LOG_VARIANCE] = -logs[g]


@helper
def _update(state: _State, target: Target, slots: int) -> None:
    """Draw the occupied slots, the shared rate, and the rest of the first `slots` in order."""
    prior, rng, shared = state.prior, target.rng, state.shared
    each(target, DRAW, (rng, 0, occupied(prior)))
    shape, rate = shared[_SHAPE], shared[_RATE]
    for slot in occupied(prior):
        _draw_precisions(state, rng, slot)
        for g, log_precision in enumerate(state.log_precision[slot]):
            shape += state.gamma[_SHAPE, g]
            rate += state.gamma[_RATE, g] * math.exp(log_precision)
    if shared[_SHAPE]:
        shared[_LOG_VALUE] = clamp_log(draw_log_gamma(rng, shape) - math.log(rate))
    for slot in prior.order[prior.tally[OCCUPIED] : slots]:
        _draw_precisions(state, rng, slot)


@kernel
def update(state: _State, target: Target, phase: int) -> float:
    _update(state, target, state.prior.tally[USABLE])
    return 1.0


@kernel
def update_all(state: _State, target: Target) -> None:
    _update(state, target, target.label_count)


class Variances:
    """The precisions beside a `term` of Normal means; raises `Unreadable` if it has none such.

    Attributes
    ----------
    written
        Their variable, and that of the shared rate if it is conjugate too.
    """

    def __init__(
        self,
        term: CollapsedTerm,
        prior: Partition,
        slots: Slots,
        free: Collection[Variable],
        compile_kwargs: Mapping[str, Any],
    ) -> None:
        require(isinstance(term.family, normal.NormalMean) and len(term.origins) == 1)
        sites, [user] = term.family.reading.sites, term.origins
        reading, facts = Reading(sites, free), sites.facts
        _, scale = normal.weights_of(reading, reading.read(reading.parameters(user, NormalRV)[1]))
        rv, _, others = normal.pick_variance(reading, scale)
        require(rv in slots.axes and not others.factors and not used_elsewhere(sites, [rv], [user]))
        self.written, self._tensor = [rv], sites.graph.inputs[rv]
        self._sign = -1 if isinstance(reading.op(rv), InvGammaRV) else 1

        # Each scale is a power of one entry, so numbering the entries shows which.
        numbers = np.arange(math.prod(reading.shape(rv))).reshape(reading.shape(rv))
        self._entries = np.moveaxis(numbers, slots.axes[rv], 0).reshape(sites.label_count, -1)
        require(self._tensor.dtype == "float64")
        sigma = facts.evaluate(term.family.use.given[0], {self._tensor: numbers / numbers.size})
        used = np.rint(-2 * self._sign * np.log(sigma) * numbers.size).astype(int)
        group = np.searchsorted(self._entries[0], used[:, 0]).clip(max=self._entries.shape[1] - 1)
        require(np.array_equal(self._entries[:, group], used.T))

        gamma, shared = reading.gamma_prior(rv, self._entries[0]), [pt.zeros(()), pt.zeros(())]
        require(
            not any(sites.graph.inputs[x] in facts.inputs(y) for x in slots.axes for y in gamma)
        )
        with contextlib.suppress(Unreadable):
            shared = self._read_shared_rate(reading, rv, gamma[_SHAPE])
        mean_sigma = term.family.hyperparameters()[1][:, 0]
        require(not any(sites.graph.inputs[x] in facts.inputs(mean_sigma) for x in slots.axes))
        outputs = [pt.stack(gamma), pt.stack(shared), mean_sigma**2]
        self._evaluate = sites.graph.function(outputs, compile_kwargs)
        self._names = [sites.graph.inputs[x].name for x in self.written]
        width = self._entries.shape[1]
        self.state = _State(
            block=term.state,
            prior=prior,
            group=group,
            mean_variance=np.zeros(len(group)),
            gamma=np.zeros((2, width)),
            shared=np.zeros(3),
            log_precision=np.zeros(self._entries.shape),
            posterior=np.zeros((2, width)),
        )

    def _read_shared_rate(self, reading: Reading, rv: Variable, shapes: Variable) -> list[Variable]:
        sites, scale = reading.sites, reading.parameters(rv, GAMMA_PRIORS)[-1]
        rate = reading.read(scale) ** -self._sign
        source, factor, others = reading.pick(rate, (GammaRV, ExponentialRV))
        tensor, rest = sites.graph.inputs[source], [shapes, *(x.source for x in others.factors)]
        require(factor.power == 1 and tensor.ndim == 0 and tensor.dtype == "float64")
        require(not any(tensor in sites.facts.inputs(x) for x in rest))
        require(not used_elsewhere(sites, [source], [rv]))
        self.written.append(source)
        return [x[0] for x in reading.gamma_prior(source, np.array([0]))]

    def refresh(self, point: Point) -> None:
        state = self.state
        state.gamma[:], state.shared[:_LOG_VALUE], state.mean_variance[:] = self._evaluate(point)
        for name in self._names[1:]:
            state.shared[_LOG_VALUE] = point[name]
            state.gamma[_RATE] /= math.exp(point[name])

    def record(self, target: Target, point: dict[str, np.ndarray]) -> None:
        """Draw all slots, and write them."""
        update_all(self.state, target)
        value = np.empty(point[self._tensor.name].shape)
        value.flat[self._entries] = self._sign * self.state.log_precision
        point[self._tensor.name] = value
        for name in self._names[1:]:
            point[name] = np.array(self.state.shared[_LOG_VALUE])
