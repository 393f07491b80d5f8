"""What a conjugate family supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy import special

from pymc_allocations.families.reading import Reading, Use
from pymc_allocations.kernels.compile import inlined, kernel
from pymc_allocations.kernels.state import Floats, Floats3, Ints2, State


class Block(State):
    """The state of one family's parameters. A cell is one label in one column."""

    data: Floats3  # column, feature, site
    varies: Ints2  # column, feature: 0 where all sites have the same value, else 1
    varying: Ints2  # the column and feature of each 1 in `varies`
    constant: Ints2  # and of each 0
    prior: Floats3  # label, column, hyperparameter
    stats: Floats3  # label, column, statistic; all zero in an empty cell
    saved: Floats3  # a copy of `stats` to go back to
    drawn: Floats3  # label, column, the parameters and whatever `add_scores` needs of them
    scratch: Floats


@inlined
def feature(block: Block, column: int, index: int, site: int) -> float:
    return block.data[column, index, site * block.varies[column, index]]


class Kernels(NamedTuple):
    """Scores may leave out a function of the data alone, the same in both kernels that score.

    The evidence relies on that. Only the weights also leave out their normalisation.
    """

    predictive: kernel  # (block, site, label): the log density of an absent site in a component
    add: kernel  # (block, site, label)
    remove: kernel  # (block, site, label)
    tally: kernel  # (block, start, labels, among): `add` a run of sites
    # (block, rng, reflect, among): the parameters, given the statistics. With `reflect` it may
    # instead move the last draw to the other side of that distribution, leaving it invariant.
    draw: kernel
    add_scores: kernel  # (block, start, count, tile, among): log likelihoods under what was drawn


class Output(NamedTuple):
    """A variable's transformed value is `finish(drawn.flat[positions])`."""

    rv: Variable
    positions: np.ndarray
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray


class Family(ABC):
    """A prior and a likelihood whose parameters can be integrated out.

    The instance describes all of a model's `use` of those parameters.
    """

    name: ClassVar[str]
    kernels: ClassVar[Kernels]
    # How many of the first hyperparameters are shapes, under which draws can underflow.
    shape_count: ClassVar[int] = 0

    def __init__(self, reading: Reading, use: Use) -> None:
        self.reading, self.use = reading, use
        self.site_count = reading.sites.count

    @classmethod
    @abstractmethod
    def read(cls, reading: Reading, rv: Variable) -> Use:
        """How `rv` uses this family; raises `Unreadable` if it does not."""

    @classmethod
    def cell_count(cls, reading: Reading, rv: Variable) -> int:
        """How many cells the first parameter has."""
        return int(np.prod(reading.shape(rv)))

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int, int]:
        """The numbers of hyperparameters, statistics and drawn values in a cell."""

    @property
    def work(self) -> int:
        """Multiplications for one site under one label."""
        return len(self.use.cells)

    @abstractmethod
    def features(self) -> Sequence[np.ndarray]:
        """Each feature by column and site."""

    @abstractmethod
    def hyperparameters(self) -> list[Variable]:
        """Tensors by column and label, for `prepare`."""

    @abstractmethod
    def prepare(self, *hyperparameters: np.ndarray) -> np.ndarray:
        """The prior by column, label and hyperparameter; raises `InvalidPrior`."""

    @abstractmethod
    def outputs(self, position: np.ndarray) -> list[Output]:
        """Where the variables are, given the position in `drawn` of each cell's values."""

    def log_marginal(self, prior: np.ndarray, stats: np.ndarray) -> float:
        """The log marginal likelihood, less what does not depend on `prior`; see `shape_count`."""
        raise NotImplementedError

    @abstractmethod
    def log_prior(self, prior: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The log density of each cell's transformed values, up to a constant."""


class InvalidPrior(ValueError):
    """A hyperparameter is out of range."""


def positive(*arrays: np.ndarray) -> None:
    if not all(((array > 0) & (array < np.inf)).all() for array in arrays):
        raise InvalidPrior


def log_beta(alpha: np.ndarray, axis: int) -> float:
    """The log of the multivariate beta function along an axis, summed over the others."""
    return special.gammaln(alpha).sum() - special.gammaln(alpha.sum(axis)).sum()


def stack(*arrays: np.ndarray | float) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*arrays), axis=-1)
