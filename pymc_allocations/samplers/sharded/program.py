"""What a worker is given: rows as plain arrays, and the model without them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_allocations.samplers.sharded.densities import Densities
from pymc_allocations.samplers.sharded.portable import Portable, PortableTerm


@dataclass
class Rows:
    """The `features` of each conjugate family, with the rows last, and the `inputs` of graphs."""

    count: int
    features: Sequence[np.ndarray]
    inputs: Sequence[np.ndarray]

    def take(self, rows: np.ndarray) -> "Rows":
        features = [x.take(rows, -1) for x in self.features]
        return Rows(len(rows), features, [x.take(rows, 0) for x in self.inputs])

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.features, *self.inputs))


@dataclass
class Program:
    """A mixture's terms, for any rows.

    Attributes
    ----------
    partition
        The fields of an empty `Partition` with room for the most clusters that the prior allows.
    table
        Of a point, labels and inputs: the log likelihood by row that no family covers.
    are_outcomes
        See `RowGraph`.
    """

    slot_count: int
    partition: dict[str, np.ndarray | int]
    families: Sequence[PortableTerm]
    table: Portable | None
    densities: Densities | None
    are_outcomes: Sequence[bool]

    def expand(self, rows: Rows) -> Rows:
        """Add the features that are the same in all rows, and so do not travel."""
        pairs = zip(self.families, rows.features, strict=True)
        return Rows(rows.count, [term.expand(x) for term, x in pairs], rows.inputs)

    @property
    def capacity(self) -> int:
        """The most clusters that the prior allows."""
        return 1 + int(np.argmin(np.asarray(self.partition["opening"])[1:] > 0))

    @property
    def label_type(self) -> np.dtype:
        """Labels travel in as few bytes as will do."""
        return np.min_scalar_type(self.slot_count)
