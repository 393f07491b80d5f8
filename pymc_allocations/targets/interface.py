"""What a move sees of a model, and what a term must supply.

*Separable* terms (rows, collapsed) score a site given the sites that have joined so far, so any
number of sites may be out at once. *Coupled* terms need every site to have a label.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_allocations.kernels.compile import call, inlined, kernel, run
from pymc_allocations.kernels.state import (
    Floats,
    Floats2,
    Generator,
    Ints,
    Ints2,
    State,
    aligned_zeros,
)
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import quoted
from pymc_allocations.structure.terms import Summand

# The operations. A term implements those that concern it, as kernels that take its state first.
(
    SCORE,  # (site, label) -> log weight of an absent site joining a label
    JOIN,  # (site, label)
    LEAVE,  # (site, label)
    CLEAR,  # (label): all its sites leave
    SAVE,  # (label)
    RESTORE,  # (label): back to what was saved
    # The next three need serve only the labels that are listed in `among`.
    TALLY,  # (start, labels, among): a run of sites joins
    DRAW,  # (rng, reflect, among): draw what was integrated out
    ADD_SCORES,  # (start, count, tile, among): log weights of a run of sites, given what was drawn
    COUPLING,  # (z, sites) -> log density of at least everything that touches those sites
    ALTERNATIVES,  # (z, site, weights): add the coupling under each label of one site
    RELABEL,  # (z, site, label): the site is about to get that label
    RESET,  # (z): forget running sums
    DRAW_COUPLED,  # (rng): draw what a coupled term integrated out, for the trace alone
    # Optional, and quicker than RELABEL and COUPLING for each candidate:
    CANDIDATES,  # (z, sites, labels, weights): add the coupling under each column of `labels`
) = OPERATIONS = range(15)

TILE = 256  # Sites in a run: their scores stay in the first-level cache.
SPARE_ROWS = 4
MAX_TILED_LABELS = 4096


class Term(ABC):
    """Part of the log density.

    Attributes
    ----------
    state, kernels
        What the compiled operations take first, and those operations.
    origins
        The model's variables and Potentials that the term stands for.
    cost
        Rough nanoseconds to score one site under one label. Schedules use it, never a clock.
    """

    kind: ClassVar[str]
    state: State
    kernels: Mapping[int, kernel]
    origins: Sequence[Variable]
    cost: float
    # The variables that it integrates out.
    collapsed: Sequence[Variable] = ()
    # What a coupled term evaluates; none if it couples all its sites.
    summands: Sequence[Summand] = ()
    # Inputs that can be sampled against `log_marginal`, and the densities that it stands for.
    random_shapes: frozenset[Variable] = frozenset()
    absorbed: Sequence[Variable] = ()

    @abstractmethod
    def refresh(self, point: Point) -> None:
        """Condition on the other variables."""

    def warm_up(self, point: Point) -> None:
        """Compile what `refresh` needs, at a point where the model may have no density."""
        with contextlib.suppress(ValueError):
            self.refresh(point)

    def record(self, point: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Write the latest draw of the `collapsed` variables."""

    def log_marginal(self, point: Point) -> float:
        """Of the current labels under the hyperparameters at `point`, less a constant."""
        raise NotImplementedError

    def design(self) -> sparse.csr_array | None:
        """A row of data for each site, if sites with similar rows can stand in for each other."""
        return None

    def describe(self) -> str:
        return f"{quoted(self.origins)}: {self.kind}"


class Target(State):
    """The terms, the current labels `z`, and room to work in."""

    z: Ints
    label_count: int
    labels: Ints  # 0, 1, 2, ...
    rng: Generator
    repeats: int  # 1 if the last attempt in this draw was of the same move as this one
    calls: Ints2  # kernel and state addresses, by operation
    first_call: Ints  # where each operation's calls begin
    concentration: Floats  # of the weights if they are integrated out, else ones
    weights: Floats  # by label
    touched: Ints  # by label
    tile: Floats2  # label and then spare rows, site of a run
    # A change in progress: these sites go from their previous to their proposed labels.
    sites: Ints
    previous: Ints
    proposed: Ints

    @classmethod
    def of(
        cls, terms: Sequence[Term], site_count: int, label_count: int, rng: np.random.Generator
    ) -> "Target":
        """The terms must outlive the target."""
        calls = [
            [(term.kernels[op].address, int(term.state)) for term in terms if op in term.kernels]
            for op in OPERATIONS
        ]
        tiled = label_count <= MAX_TILED_LABELS
        return cls(
            z=aligned_zeros(site_count).view(np.int64),
            label_count=label_count,
            labels=np.arange(label_count),
            rng=rng,
            repeats=0,
            calls=np.array([entry for op in calls for entry in op], np.int64).reshape(-1, 2),
            first_call=np.cumsum([0, *map(len, calls)]),
            concentration=np.ones(label_count),
            weights=np.zeros(label_count),
            touched=np.zeros(label_count, np.int64),
            # Rows that lie a power of two apart would compete for the same cache sets.
            tile=aligned_zeros(label_count + SPARE_ROWS if tiled else 0, TILE + 8),
            sites=np.zeros(site_count, np.int64),
            previous=np.zeros(site_count, np.int64),
            proposed=np.zeros(site_count, np.int64),
        )


@inlined
def total(target: Target, operation: int, arguments: tuple[Any, ...]) -> float:
    """The sum of an operation over the terms."""
    calls, result = target.calls, 0.0
    for j in range(target.first_call[operation], target.first_call[operation + 1]):
        result += call(calls[j, 0], (calls[j, 1],) + arguments)  # noqa: RUF005
    return result


@inlined
def each(target: Target, operation: int, arguments: tuple[Any, ...]) -> None:
    """Apply an operation to every term."""
    calls = target.calls
    for j in range(target.first_call[operation], target.first_call[operation + 1]):
        run(calls[j, 0], (calls[j, 1],) + arguments)  # noqa: RUF005


@inlined
def is_coupled(target: Target) -> bool:
    return target.first_call[COUPLING + 1] > target.first_call[COUPLING]
