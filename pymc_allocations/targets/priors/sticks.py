"""Stick-breaking: `pm.StickBreakingWeights`, and weights built by hand from Beta variables."""

from abc import abstractmethod

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import StickBreakingWeightsRV
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import BetaRV, CategoricalRV
from scipy import special

from pymc_allocations.families.conjugacy import used_elsewhere
from pymc_allocations.families.family import positive
from pymc_allocations.families.reading import Reading, require
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sticks import Ending, read_sticks
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import LEFTOVER
from pymc_allocations.targets.priors.prior import LabelPrior, log_gammas, simplex_value
from pymc_allocations.targets.priors.reading import own_weights, probabilities

# Past this, a stick rounds to 1 and its density to zero.
_MAX_LOG_ODDS = {"float64": 33.0, "float32": 15.0}
# How far from 1 the weights of `pm.Categorical` may sum: the default of `isclose`.
_SUM_TOLERANCE = 1e-5 + 1e-8


class _Sticks(LabelPrior):
    """Its parameters are those of each Beta stick."""

    needs_relabelling = has_sticks = True
    cost = 25.0
    ending = Ending(is_closed=True, is_normalised=False)

    @abstractmethod
    def _value(self, log_stop: np.ndarray, log_go: np.ndarray) -> np.ndarray:
        """The variable's entry in a point, from a pair of Gamma draws for each stick."""

    @property
    def _used(self) -> int:
        return self._slots - self.ending.is_closed

    def _prepare(self, *parameters: np.ndarray) -> None:
        positive(*parameters)
        self._stop, self._go = parameters
        sticks, used = self.state.sticks, self._used
        sticks[-1] = 1.0, 0.0, 1.0
        sticks[:used, 0], sticks[:used, 1] = self._stop[:used], self._go[:used]
        passing = sticks[:, 1] / (sticks[:, 0] + sticks[:, 1])
        sticks[:, 2] = 1 - passing[::-1].cumprod()[::-1]

    def _posterior(self, stop: np.ndarray, go: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes, used = self.state.sizes[self.state.slot_at], self._used
        stop, go = stop.astype(float), go.astype(float)
        stop[:used] += sizes[:used]
        go[:used] += (self.sites.count - sizes.cumsum()[:used]) + self.state.numbers[LEFTOVER]
        return stop, go

    def _log_marginal(self, *parameters: np.ndarray) -> float:
        positive(*parameters)
        return (special.betaln(*self._posterior(*parameters)) - special.betaln(*parameters)).sum()

    def begin(self, point: Point, rng: np.random.Generator) -> None:
        self.state.slot_at[:] = self.state.position[:] = np.arange(self._slots)
        self.open_all()

    def finish(self, target: Target, point: dict[str, np.ndarray]) -> np.ndarray:
        tensor = self.sites.graph.inputs[self.written[0]]
        logs = log_gammas(target.rng, np.array(self._posterior(self._stop, self._go)))
        point[tensor.name] = self._value(*logs).astype(tensor.dtype)
        return self.state.slot_at

    def cap_pressure(self) -> float:
        return float(self.state.sizes[self.state.slot_at[-1]] > 0)

    def cap_advice(self) -> str:
        return f"Give '{self.written[0].name}' more sticks."


class StickBreaking(_Sticks):
    name = "stick-breaking weights"

    def _read(self, reading: Reading, rv: Variable, may_write: bool) -> None:
        reading.parameters(rv, CategoricalRV)
        weights = own_weights(reading, rv, StickBreakingWeightsRV)
        alpha, _ = reading.parameters(weights, StickBreakingWeightsRV)
        ones = np.ones(self._slots - 1)
        self.parameters = [pt.constant(ones), alpha.reshape(()) * ones]
        self.written, self.absorbed = [weights], [rv, weights]

    def _value(self, log_stop: np.ndarray, log_go: np.ndarray) -> np.ndarray:
        log_total, logs = np.logaddexp(log_stop, log_go), np.zeros(self._slots)
        logs[1:] = (log_go - log_total).cumsum()
        logs[:-1] += log_stop - log_total
        return simplex_value(logs)


class BetaSticks(_Sticks):
    name = "stick-breaking weights from Beta sticks"

    def _read(self, reading: Reading, rv: Variable, may_write: bool) -> None:
        reading.parameters(rv, CategoricalRV)
        sites, weights = self.sites, probabilities(reading, rv)
        found = [x for x, y in sites.graph.inputs.items() if {y} == sites.facts.inputs(weights)]
        require(found and found[0].ndim == 1 and not used_elsewhere(sites, found, [rv]))
        [source], self._tensor = found, sites.graph.inputs[found[0]]
        reading.only(sites.graph.values[source], BetaRV)  # It is ours, with its usual transform.
        if (ending := read_sticks(sites.graph, weights, self._tensor)) is None:
            raise Unreadable
        self.ending, self.written, self.absorbed = ending, [source], [rv, source]
        self.parameters = [
            pt.broadcast_to(x.astype("float64"), reading.shape(source))
            for x in reading.parameters(source, BetaRV)
        ]

    def _value(self, log_stop: np.ndarray, log_go: np.ndarray) -> np.ndarray:
        return np.clip(log_stop - log_go, -600.0, _MAX_LOG_ODDS[self._tensor.dtype])

    def _log_leftover(self, point: Point) -> float:
        return -np.logaddexp(0, point[self._tensor.name][: self._slots].astype(float)).sum()

    def begin(self, point: Point, rng: np.random.Generator) -> None:
        super().begin(point, rng)
        if self.ending.is_normalised:
            # Dividing by the sum is the same as not seeing the rows that passed every stick.
            taken = -np.expm1(self._log_leftover(point))
            self.state.numbers[LEFTOVER] = rng.negative_binomial(self.sites.count, taken)

    def allows(self, point: Point) -> bool:
        if self.ending.is_closed or self.ending.is_normalised:
            return True
        is_checked = self.sites.graph.model.check_bounds
        return not is_checked or self._log_leftover(point) <= np.log(_SUM_TOLERANCE)
