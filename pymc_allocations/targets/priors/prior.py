"""What a prior on partitions supplies, as a term."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.families.family import InvalidPrior
from pymc_allocations.families.reading import Reading
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites, quoted
from pymc_allocations.targets.interface import Target, Term
from pymc_allocations.targets.partition import BONUS, KERNELS, OCCUPIED, ROWS, USABLE, Partition


class LabelPrior(Term):
    """The density of one label variable, with its weights integrated out.

    Attributes
    ----------
    parameters
        The tensors that `prepare` takes.
    written
        The variables that `finish` draws.
    needs_relabelling
        Whether the term is of use only if the rest of the model treats all slots alike.
    """

    kind = "partition"
    cost = 10.0
    kernels = KERNELS
    name: str
    state: Partition
    parameters: Sequence[Variable]
    written: Sequence[Variable] = ()
    needs_relabelling: ClassVar[bool] = False
    has_sticks: ClassVar[bool] = False
    takes_count = False

    def __init__(self, reading: Reading, may_write: bool) -> None:
        """Read the prior; raises `Unreadable` if the labels have another."""
        self.sites: Sites = reading.sites
        [coding] = self.sites.codings
        self.origins, self._slots = [coding.rv], self.sites.label_count
        self.absorbed = [coding.rv]
        self._read(reading, coding.rv, may_write)

    @abstractmethod
    def _read(self, reading: Reading, rv: Variable, may_write: bool) -> None: ...

    @abstractmethod
    def _prepare(self, *parameters: np.ndarray) -> None:
        """Enter the `parameters` in the state; raises `InvalidPrior`."""

    @abstractmethod
    def _log_marginal(self, *parameters: np.ndarray) -> float: ...

    def build(self, relabels: bool, compile_kwargs: Mapping[str, Any]) -> None:
        """Make the state, once it is known whether slots may trade places."""
        slots, facts = self._slots, self.sites.facts
        self.relabels = relabels
        self.state = Partition(
            sizes=np.zeros(slots, np.int64),
            saved=np.zeros(slots, np.int64),
            order=np.arange(slots),
            rank=np.arange(slots),
            tally=np.array([0, slots, 0, slots]),
            numbers=np.array([0.0, 1.0, 0.0]),
            opening=np.zeros(slots + 1),
            muted=0,
            sticks=np.zeros((slots * self.has_sticks, 3)),
            slot_at=np.arange(slots),
            position=np.arange(slots),
            by_count=np.zeros((slots * self.takes_count, 2)),
            relabels=relabels,
            count_is_summed=self._sums_count(),
            log_weights=np.zeros((slots, 3)),
            anchors=np.zeros((slots, 2), np.int64),
        )
        self.random_shapes = frozenset().union(*map(facts.inputs, self.parameters))
        self._is_known = False
        self._evaluate: Callable[[Point], Sequence[np.ndarray]]
        if self.random_shapes:
            self._evaluate = self.sites.graph.function(self.parameters, compile_kwargs)
        else:
            values = [np.asarray(facts.value(x)) for x in self.parameters]
            self._evaluate = lambda _: values

    def _sums_count(self) -> bool:
        return False

    def refresh(self, point: Point) -> None:
        if not self._is_known:
            try:
                self._prepare(*self._evaluate(point))
            except InvalidPrior:
                message = f"The prior of {self.sites.names} has a parameter that is out of range."
                raise ValueError(message) from None
            self._is_known = not self.random_shapes

    def log_marginal(self, point: Point) -> float:
        return self._log_marginal(*self._evaluate(point))

    def reset(self) -> None:
        """Forget the last chain, whose order of slots would steer the next one's choices."""
        state = self.state
        state.order[:] = state.rank[:] = np.arange(self._slots)
        state.sizes[:] = state.tally[[OCCUPIED, ROWS]] = 0

    def begin(self, point: Point, rng: np.random.Generator) -> None:
        """Take up what the point says besides the labels, which are loaded."""
        self.open_all()

    def open_all(self) -> None:
        """Drop the window of usable slots."""
        self.state.tally[USABLE], self.state.numbers[BONUS] = self._slots, 1.0

    @property
    def capacity(self) -> int:
        """How many clusters the current state has room for."""
        return self._slots

    def finish(self, target: Target, point: dict[str, np.ndarray]) -> np.ndarray | None:
        """Draw the `written` variables. Returns the slot of each label, if they differ."""
        return None

    def allows(self, point: Point) -> bool:
        """Whether the model accepts what `finish` drew."""
        return True

    def cap_pressure(self) -> float:
        """Roughly the chance that the current state would use more slots if it had them."""
        return float(self.state.tally[OCCUPIED] == self._slots < self.sites.count)

    def cap_advice(self) -> str:
        return f"Raise max_components, which is {self._slots}."

    @property
    def _sizes(self) -> np.ndarray:
        return self.state.sizes[self.state.order[: self.state.tally[OCCUPIED]]]

    def describe(self) -> str:
        names = quoted(self.written)
        return f"{self.sites.names}: {self.name}" + (f", with {names} taken over" if names else "")


def log_gammas(rng: np.random.Generator, shape: np.ndarray) -> np.ndarray:
    """The logarithms of Gamma draws; tiny shapes do not underflow."""
    return np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential(shape.shape) / shape


def simplex_value(log_weights: np.ndarray) -> np.ndarray:
    """Weights as PyMC's transform holds them, kept where its density of them is finite."""
    logs = np.maximum(log_weights - log_weights.max(), -600.0)
    return (logs - logs.sum() / len(logs))[:-1]


def finite_positive(*values: float) -> None:
    if not all(0 < value < math.inf for value in values):
        raise InvalidPrior


def first_readable(
    kinds: Collection[type[LabelPrior]], reading: Reading, may_write: bool
) -> LabelPrior | None:
    coding, *others = reading.sites.codings
    for kind in kinds if coding.is_label and not (others or coding.count.ndim) else ():
        with contextlib.suppress(Unreadable):
            return kind(reading, may_write)
    return None
