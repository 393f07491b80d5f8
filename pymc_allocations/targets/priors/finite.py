"""Symmetric Dirichlet weights: `DirichletCategorical`, and a Dirichlet variable of the model."""

import contextlib
import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.random.basic import CategoricalRV, DirichletRV
from scipy import special

from pymc_allocations.distributions.partitions import DirichletCategoricalRV
from pymc_allocations.families.family import InvalidPrior, positive
from pymc_allocations.families.reading import Reading, require
from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.targets.count import draw_count, sum_count_out, take_count
from pymc_allocations.targets.interface import Target
from pymc_allocations.targets.partition import COMPONENTS, OCCUPIED, OFFSET, use_first
from pymc_allocations.targets.priors.prior import (
    LabelPrior,
    finite_positive,
    log_gammas,
    simplex_value,
)
from pymc_allocations.targets.priors.reading import affine_count, common_value, own_weights


class _Finite(LabelPrior):
    """Its parameters are the number of components and their concentration."""

    def _prepare(self, *parameters: np.ndarray) -> None:
        count, concentration = self._checked(*parameters)
        self.state.tally[COMPONENTS], self.state.numbers[OFFSET] = count, concentration
        self.state.opening[:] = (count - np.arange(self._slots + 1)).clip(0) * concentration

    def _checked(self, count: np.ndarray, concentration: np.ndarray) -> tuple[int, float]:
        finite_positive(count.item(), self._slots + 1 - count.item(), concentration.item())
        if count.item() % 1:
            raise InvalidPrior
        return int(count.item()), concentration.item()

    def _log_marginal(self, *parameters: np.ndarray) -> float:
        count, c = self._checked(*parameters)
        if self.state.sizes[count:].any():
            return -math.inf
        result = special.gammaln(self._sizes + c).sum() - len(self._sizes) * math.lgamma(c)
        return result + math.lgamma(count * c) - math.lgamma(count * c + self.sites.count)

    def open_all(self) -> None:
        super().open_all()
        if not (self.takes_count and self.relabels):
            use_first(self.state, self.capacity)

    @property
    def capacity(self) -> int:
        return int(self.state.tally[COMPONENTS])

    def cap_pressure(self) -> float:
        return 0.0


class SymmetricDirichlet(_Finite):
    name = "symmetric Dirichlet weights"

    def _read(self, reading: Reading, rv: Variable, may_write: bool) -> None:
        reading.parameters(rv, CategoricalRV)
        weights = own_weights(reading, rv, DirichletRV)
        [alpha] = reading.parameters(weights, DirichletRV)
        self.parameters = [pt.constant(self._slots), common_value(reading, alpha)]
        self.written, self.absorbed = [weights], [rv, weights]

    def is_sparse(self, point: Point) -> bool:
        """Whether the prior expects most slots to be empty."""
        sites = self.sites
        concentration = sites.facts.evaluate(
            self.parameters[1], sites.graph.interpreter_inputs(point)
        )
        return self._is_sparse(concentration)

    def _is_sparse(self, concentration: float) -> bool:
        return bool(concentration < (0.5 if self._slots >= 8 else 0.05))

    def finish(self, target: Target, point: dict[str, np.ndarray]) -> None:
        logs = log_gammas(target.rng, self.state.sizes + self.state.numbers[OFFSET])
        weights = self.sites.graph.inputs[self.written[0]]
        point[weights.name] = simplex_value(logs).astype(weights.dtype)

    def cap_pressure(self) -> float:
        return self._is_sparse(self.state.numbers[OFFSET]) * LabelPrior.cap_pressure(self)

    def cap_advice(self) -> str:
        return f"Give '{self.written[0].name}' more than {self._slots} entries."


class FiniteMixture(_Finite):
    """If it takes K over, its parameters are instead K's log prior and the concentration, by K."""

    name = "mixture with Dirichlet weights"

    def _read(self, reading: Reading, rv: Variable, may_write: bool) -> None:
        self.parameters = reading.parameters(rv, DirichletCategoricalRV)[:2]
        with contextlib.suppress(Unreadable):
            require(may_write)
            self._take_count(reading, rv)

    def _take_count(self, reading: Reading, rv: Variable) -> None:
        sites, facts, (count, concentration) = self.sites, self.sites.facts, self.parameters
        source, offset, slope = affine_count(reading, count)
        tensor = sites.graph.inputs[source]
        users = [x for x, y in sites.densities.items() if tensor in facts.inputs(y) and x is not rv]
        # A parameter whose prior depends on K may have to be integrated out, so K stays put.
        require(not any(sites.touches(sites.densities[x]) for x in users))
        require(all(x is source or x not in sites.graph.inputs for x in users))
        # One value past the cap shows whether the cap cuts anything off.
        self._values, rest = np.divmod(np.arange(1, self._slots + 2) - offset, slope)
        log_prior = pt.add(0.0, *(sites.densities[x].sum() for x in users))
        self._is_static = tensor not in facts.inputs(concentration)
        values = pt.constant(self._values.astype(tensor.dtype))
        tables = vectorize_graph([log_prior, concentration.reshape(())], {tensor: values})
        log_prior, concentration = (pt.broadcast_to(x, rest.shape) for x in tables)
        self.parameters = [pt.switch(rest == 0, log_prior, -np.inf), concentration]
        self.written, self.absorbed, self.takes_count = [source], [rv, *users], True
        self._count = tensor

    def _sums_count(self) -> bool:
        return self.takes_count and self.relabels and self._is_static

    def _by_count(self, log_prior: np.ndarray, concentration: np.ndarray) -> np.ndarray:
        """The log of p(K) Gamma(K c) / Gamma(K c + n)."""
        allowed = log_prior > -np.inf
        positive(concentration[allowed])
        if not allowed[:-1].any():
            raise InvalidPrior
        total = np.arange(1, self._slots + 2) * np.where(allowed, concentration, 1)
        spread = special.gammaln(total) - special.gammaln(total + self.sites.count)
        return np.where(allowed, log_prior + spread, IMPOSSIBLE)

    def _prepare(self, *parameters: np.ndarray) -> None:
        if not self.takes_count:
            return super()._prepare(*parameters)
        state, table = self.state, self._by_count(*parameters)
        state.by_count[:, 0], state.by_count[:, 1] = parameters[1][:-1], table[:-1]
        self._past_cap = table[-1] - table[-2] if table[-1] > IMPOSSIBLE else -math.inf
        if state.count_is_summed:
            sum_count_out(state)

    def _log_marginal(self, *parameters: np.ndarray) -> float:
        if not self.takes_count:
            return super()._log_marginal(*parameters)
        sizes, count = self._sizes, np.arange(1, self._slots + 1)
        least = self._fewest
        table, c = self._by_count(*parameters)[least - 1 : -1], parameters[1][least - 1 : -1, None]
        count, c = count[least - 1 :], np.where(table[:, None] > IMPOSSIBLE, c, 1)
        table = table + (special.gammaln(sizes + c) - special.gammaln(c)).sum(1)
        if self.relabels:
            table += special.gammaln(count + 1) - special.gammaln(count + 1 - len(sizes))
        return np.logaddexp.reduce(table)

    @property
    def _fewest(self) -> int:
        """The least number of components that can hold the current labels."""
        state = self.state
        return int(state.tally[OCCUPIED] if self.relabels else np.flatnonzero(state.sizes)[-1] + 1)

    def begin(self, point: Point, rng: np.random.Generator) -> None:
        if self.takes_count:
            # The nearest feasible value, which is the value itself except at a bad start.
            gaps = np.abs(self._values[:-1] - point[self._count.name].astype(float))
            gaps[self.state.by_count[:, 1] <= IMPOSSIBLE] = gaps[: self._fewest - 1] = np.inf
            if gaps[nearest := int(gaps.argmin())] == np.inf:
                raise ValueError(
                    f"The start of {self.sites.names} needs {self._fewest} components, and the "
                    f"prior of '{self._count.name}' allows no such number within max_components."
                )
            take_count(self.state, nearest + 1)
        self.open_all()

    def finish(self, target: Target, point: dict[str, np.ndarray]) -> np.ndarray | None:
        if not self.takes_count:
            return None
        count = draw_count(self.state, target)
        point[self._count.name] = np.asarray(self._values[count - 1], self._count.dtype)
        if not self.relabels:
            return None
        slots = self.state.order.copy()
        target.rng.shuffle(slots[:count])
        return slots

    def cap_pressure(self) -> float:
        if not self.takes_count or self.capacity < self._slots:
            return 0.0
        labellings = (self._slots + 1) / (self._slots + 1 - self.state.tally[OCCUPIED])
        return min(math.exp(min(self._past_cap, 0)) * labellings, 1.0)
