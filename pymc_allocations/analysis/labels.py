"""The labels of each draw, whether or not the trace holds them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from pymc_allocations.analysis.fit import Fit
from pymc_allocations.analysis.rows import Conditionals, RowTerms, pick

ALL_ROWS = slice(None)


class Labels:
    """Labels that were left out are drawn from their conditional, which makes them exact draws.

    Each draw has its own seed, so every function sees the same labels.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    @cached_property
    def terms(self) -> RowTerms:
        return RowTerms(self.fit.graph, self.fit.sites)

    @cached_property
    def conditionals(self) -> Conditionals:
        name = self.fit.name
        self.terms.check_independent(
            f"So this needs the draws of '{name}': include it in var_names when sampling."
        )
        return Conditionals(self.fit, self.terms, self.fit.total)

    def __getitem__(self, draw: int) -> np.ndarray:
        if self.fit.has_labels:
            return self.fit.stored_labels(draw)
        return pick(self.conditionals.probabilities(draw), np.random.default_rng(draw))

    def each(self, draws: Sequence[int], description: str) -> Iterator[np.ndarray]:
        return (self[draw] for draw in self.fit.track(draws, len(draws), description))

    def stacked(self, draws: Sequence[int], rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """By draw and row, in as few bytes as will do."""
        dtype = np.min_scalar_type(self.fit.label_count)
        return np.array([x[rows].astype(dtype) for x in self.each(draws, "Reading labels")])

    def probabilities(self, draw: int, rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """By label and row: conditional probabilities, or indicators where rows are coupled."""
        if self.terms.coupling and self.fit.has_labels:
            return (np.arange(self.fit.label_count)[:, None] == self[draw][rows]).astype(float)
        return self.conditionals.probabilities(draw, rows)

    def point(self, draw: int, names: list[str]) -> dict[str, np.ndarray]:
        """Some free variables in one draw, the labels among them."""
        fit = self.fit
        if fit.has_labels or fit.name not in names:
            return fit.point(draw, names)
        others = fit.point(draw, [name for name in names if name != fit.name])
        return others | {fit.name: fit.coding.decode(self[draw])}
