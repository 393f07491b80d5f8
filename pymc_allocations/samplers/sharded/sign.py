"""SIGN (Ni et al. 2020): cluster the shards, then their clusters, until one chain holds all."""

import math

import numpy as np

from pymc_allocations.moves.move import Point
from pymc_allocations.samplers.sharded.cluster import Shards
from pymc_allocations.samplers.sharded.items import ItemChain, regroup
from pymc_allocations.samplers.sharded.program import Program
from pymc_allocations.samplers.sharded.search import search

MOST_ITEMS = 250  # In one chain.


class Sign:
    """Runs all rounds but the last.

    Attributes
    ----------
    chain
        That of the last round, settled.
    """

    def __init__(
        self, program: Program, shards: Shards, start: Point, rng: np.random.Generator
    ) -> None:
        seeds = rng.integers(2**62, size=shards.count).tolist()
        found, self._first_items = shards.label(search, [(start, x) for x in seeds], fetch=True)
        self._ends = np.cumsum([len(x) for x in found])[:-1]
        items = [item for own in found for item in own]
        self._item_of, self._type, self.rounds = np.arange(len(items)), program.label_type, 2
        while len(items) > MOST_ITEMS:
            groups = np.array_split(rng.permutation(len(items)), math.ceil(len(items) / MOST_ITEMS))
            jobs = [(program, [items[x] for x in y], start, rng.integers(2**62)) for y in groups]
            merged_into, items = np.empty(len(items), int), []
            for group, (labels, merged) in zip(
                groups, shards.elsewhere(regroup, jobs), strict=True
            ):
                merged_into[group] = len(items) + labels
                items += merged
            self._item_of, self.rounds = merged_into[self._item_of], self.rounds + 1
            if len(items) == len(merged_into):
                break
        self.chain = ItemChain(program, items, start, rng)
        self.chain.settle()

    def labels(self) -> list[np.ndarray]:
        """The slot of each row, by shard."""
        slots = np.split(self.chain.labels[self._item_of].astype(self._type), self._ends)
        return [x[items] for x, items in zip(slots, self._first_items, strict=True)]
