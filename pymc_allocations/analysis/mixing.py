"""Quantities that do not depend on labels, and what they say about the chains."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csgraph

from pymc_allocations.analysis.labels import Labels
from pymc_allocations.analysis.probabilities import together

_ROWS = 200
# Two chains are apart if they differ by this much on the chance that some two rows share a label.
_APART, _FEWEST_DRAWS = 0.6, 50


@dataclass
class Mixing:
    """By kept draw: the log density of data and labels, the sizes, and some rows' labels."""

    labels: Labels
    log_density: np.ndarray
    sizes: np.ndarray
    sample: np.ndarray
    moved: np.ndarray  # Whether any label differs from the draw before.

    @classmethod
    def read(cls, labels: Labels) -> "Mixing":
        fit, graph = labels.fit, labels.fit.graph
        scored = dict.fromkeys([fit.coding.rv, *fit.model.observed_RVs, *fit.model.potentials])
        total = sum(graph.densities[x].sum() for x in scored)
        evaluate = graph.evaluator([total], len(fit.kept))
        needs = [name for name in graph.needs([total]) if name != fit.name]
        rows = fit.some_rows(_ROWS)
        fit.check_draws_fit(8 * fit.label_count, f"The sizes of {fit.label_count:,} components")
        records, previous = [], None
        for draw, current in zip(fit.kept, labels.each(fit.kept, "Summarising"), strict=True):
            point = fit.point(draw, needs) | {fit.name: fit.coding.decode(current)}
            sizes = np.bincount(current, minlength=fit.label_count)
            moved = previous is None or not np.array_equal(previous, current)
            records.append((float(evaluate(point)[0]), sizes, current[rows], moved))
            previous = current
        return cls(labels, *map(np.array, zip(*records, strict=True)))

    def co_clustering(self) -> np.ndarray:
        """The share of pairs of rows on which each draw agrees with the majority of all draws."""
        majority = together(self.sample, self.sample.shape[1]) > 0.5
        return np.array([((x[:, None] == x) == majority).mean() for x in self.sample])

    def notes(self) -> list[str]:
        """What is wrong with the chains, in words."""
        fit, notes = self.labels.fit, []
        chains = fit.posterior["chain"].values
        by_chain = self.sample.reshape(len(chains), -1, self.sample.shape[1])
        if by_chain.shape[1] < _FEWEST_DRAWS:
            return []
        shares = [together(x, x.shape[1]) for x in by_chain]
        gaps = np.array([[np.abs(x - y).max() for x in shares] for y in shares])
        count, group = csgraph.connected_components(gaps <= _APART, directed=False)
        if count > 1:
            densities = self.log_density.reshape(len(chains), -1)
            parts = [
                f"{_named(chains[x])} (mean log density {densities[x].mean():,.1f})"
                for x in np.arange(count)[:, None] == group
            ]
            notes.append(
                f"The chains sit in different partitions of '{fit.name}': {'; '.join(parts)}. "
                "They disagree on which rows belong together, so their average is not the "
                "posterior. Sample for longer, or with moves that change many labels at once."
            )
        frozen = ~self.moved.reshape(len(chains), -1)[:, 1:].any(1)
        if frozen.any():
            notes.append(
                f"'{fit.name}' never changes in {_named(chains[frozen])}. Either the labels are "
                "certain or the sampler is stuck, and no ESS can tell which."
            )
        return notes


def _named(chains: np.ndarray) -> str:
    return f"chain{'s' * (len(chains) > 1)} {', '.join(map(str, chains))}"
