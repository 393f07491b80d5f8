"""The density of labels whose number of clusters is open."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_allocations.families.reading import Reading
from pymc_allocations.structure.components import Components, find_components
from pymc_allocations.structure.features import site_features
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.support import is_partition
from pymc_allocations.targets.changes import load
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import MAX_TILED_LABELS, Target, Term
from pymc_allocations.targets.partition import USABLE, choose_window
from pymc_allocations.targets.priors import PRIORS, LabelPrior, SymmetricDirichlet
from pymc_allocations.targets.priors.prior import first_readable
from pymc_allocations.targets.rows import RowsTerm
from pymc_allocations.targets.slots import Slots, find_slots
from pymc_allocations.targets.variances import Variances

# The chance that a window gains one more empty slot.
_WINDOW_GROWTH = 0.8
TYPICAL_CLUSTERS = 8  # For costs, and for starts.


def read_label_prior(
    sites: Sites, available: Collection[Variable], may_write: bool
) -> LabelPrior | None:
    """The labels' prior, if it is one on partitions."""
    return first_readable(PRIORS, Reading(sites, available), may_write)


def is_open(prior: LabelPrior, point: Point) -> bool:
    """Whether the prior leaves the number of clusters to the data."""
    return not isinstance(prior, SymmetricDirichlet) or prior.is_sparse(point)


class Clusters(Conditional):
    """A `Conditional` whose first term is a prior on partitions.

    Within a draw, labels are slots. `finish` turns them into the model's own labels.

    Attributes
    ----------
    slots
        The components' parameters, if the model treats all slots alike and they are all ours.
    held
        Those of them that are not integrated out.
    variances, fitted
        What draws the held precisions that are conjugate given the means, and the other held ones.
    hyperparameters
        The variables in their priors that are sampled given the occupied slots alone.
    has_window
        Whether a draw keeps to the occupied slots and a few others, so that the rest cost nothing.
    """

    def __init__(
        self,
        prior: LabelPrior,
        slots: Slots | None,
        point: Point,
        available: Collection[Variable],
        compile_kwargs: Mapping[str, Any],
        may_write: bool,
    ) -> None:
        self.prior, self.slots = prior, slots
        prior.build(slots is not None, compile_kwargs)
        available = [rv for rv in available if rv not in prior.written]
        super().__init__(prior.sites, point, available, compile_kwargs, may_write, first=[prior])
        self.concentrations = [rv for rv in self.concentrations if not (slots and rv in slots.axes)]
        self.taken_over = [*prior.written, *self.collapsed, *self.concentrations]
        self.held: list[Variable] = []
        self.fitted: list[Variable] = []
        self.hyperparameters: list[Variable] = []
        self.variances: list[Variances] = []
        if slots:
            self._take_over(slots, available)
        self._tables = [x for x in self.terms if isinstance(x, RowsTerm) and not x.is_fixed]
        self._untabled: list[Term] = [x for x in self.terms if x not in self._tables]
        self.has_window = bool(self._tables or self.variances)
        self.cap_pressure = 0.0

    def _take_over(self, slots: Slots, available: Collection[Variable]) -> None:
        def free() -> list[Variable]:
            return [rv for rv in available if rv not in self.taken_over]

        self.held = [rv for rv in slots.axes if rv not in self.collapsed]
        for term in self.families:
            with contextlib.suppress(Unreadable):
                found = Variances(term, self.prior.state, slots, free(), self.compile_kwargs)
                self.variances.append(found)
                self.taken_over += found.written
        self.fitted = [rv for rv in self.held if rv not in self.taken_over]
        self.hyperparameters = slots.hyperparameters(free())
        self.taken_over += self.fitted + self.hyperparameters

    @cached_property
    def components(self) -> Components:
        return find_components(self.sites, without=self.prior.absorbed)

    @cached_property
    def features(self) -> np.ndarray:
        return site_features(self.sites)

    @cached_property
    def density_of_hyperparameters(self) -> Callable[[Point, np.ndarray], float]:
        """Given the slots that a mask marks."""
        if self.slots and self.hyperparameters:
            return self.slots.density_of(self.hyperparameters)
        return lambda point, mask: 0.0

    def reset(self) -> None:
        """Begin a chain."""
        self.cap_pressure = 0.0
        self.prior.reset()
        if self.slots:
            self.slots.is_seeded = False

    def recall(self, point: Point, target: Target) -> None:
        for term in self._untabled:
            term.refresh(point)
        for variances in self.variances:
            variances.refresh(point)
        self.sites.encode(point, target.z)
        if not load(target):
            self.sites.check_range(point, target.z)

    def enter(self, point: Point, target: Target, windowed: bool = False) -> None:
        state = self.prior.state
        state.tally[USABLE] = self.sites.label_count
        self.recall(point, target)
        self.prior.begin(point, target.rng)
        if windowed:
            choose_window(state, target, _WINDOW_GROWTH)
        for term in self._tables:
            term.refresh(point, state.order[: state.tally[USABLE]] if windowed else None)

    def begin(self, point: Point, target: Target) -> None:
        self.enter(point, target, self.has_window)

    def record(self, target: Target, point: dict[str, np.ndarray]) -> None:
        self.prior.open_all()
        for variances in self.variances:
            variances.record(target, point)
        super().record(target, point)

    def finish(self, target: Target, point: dict[str, np.ndarray], tuning: bool) -> bool:
        self.prior.refresh(point)
        slot_of = self.prior.finish(target, point)
        self.cap_pressure += 0.0 if tuning else self.prior.cap_pressure()
        if slot_of is not None and self.slots:
            self.sites.decode(slot_of.argsort()[target.z], point)
            self.slots.permute(point, slot_of)
        return self.prior.allows(point)


def read_clusters(
    prior: LabelPrior,
    point: Point,
    available: Collection[Variable],
    compile_kwargs: Mapping[str, Any],
    may_write: bool,
) -> Clusters | None:
    """None if the prior is better served as ordinary terms."""
    sites = prior.sites
    if sites.label_count > MAX_TILED_LABELS:
        if not is_partition(prior.origins[0]):
            return None
        raise ValueError(
            f"{sites.names} has max_components={sites.label_count:,}, and the limit is "
            f"{MAX_TILED_LABELS:,}. Lower it; the step reports a cap that binds."
        )
    slots = find_slots(sites, prior.absorbed, available, point, compile_kwargs)
    if slots is None and prior.needs_relabelling:
        return None
    return Clusters(prior, slots, point, available, compile_kwargs, may_write)
