"""The ways in which variables carry components, and so must follow a permutation of the labels.

Arrays have the draws on their first axis. `order[s, j]` is the label of draw `s` that becomes `j`.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pymc_allocations.structure.sites import Coding

Arrays = dict[str, np.ndarray]


class Carrier(Protocol):
    @property
    def names(self) -> tuple[str, ...]: ...

    def moved(self, arrays: Arrays, order: np.ndarray) -> Arrays:
        """New arrays for `names`."""


def _along(order: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return np.expand_dims(order, tuple(i for i in range(1, ndim) if i != axis))


@dataclass(frozen=True)
class Axis:
    """An axis with one slice for each label, as in `mu[z]`."""

    name: str
    axis: int

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def moved(self, arrays: Arrays, order: np.ndarray) -> Arrays:
        array, axis = arrays[self.name], self.axis + 1
        return {self.name: np.take_along_axis(array, _along(order, axis, array.ndim), axis)}


@dataclass(frozen=True)
class Separate:
    """One variable for each label, as in `stack([mu_0, mu_1])[z]`."""

    names: tuple[str, ...]

    def moved(self, arrays: Arrays, order: np.ndarray) -> Arrays:
        stack, draws = np.stack([arrays[name] for name in self.names]), np.arange(len(order))
        return {name: stack[old, draws] for name, old in zip(self.names, order.T, strict=True)}


@dataclass(frozen=True)
class Share:
    """The weight of one of two labels, as in `Bernoulli(p)`."""

    names: tuple[str]

    def moved(self, arrays: Arrays, order: np.ndarray) -> Arrays:
        share = arrays[self.names[0]]
        return {self.names[0]: np.where(order[:, 0] == 0, share.T, 1 - share.T).T}


@dataclass(frozen=True)
class Values:
    """A variable whose values are labels."""

    coding: Coding

    @property
    def names(self) -> tuple[str, ...]:
        return (self.coding.rv.name,)

    def moved(self, arrays: Arrays, order: np.ndarray) -> Arrays:
        [name], coding = self.names, self.coding
        old = arrays[name]
        new = np.empty(old.shape, old.dtype)
        for draw, inverse in enumerate(order.argsort(1)):
            labels = inverse.take(coding.encode(old[draw]).astype(np.int64, copy=False))
            new[draw] = labels.reshape(coding.shape) if coding.is_label else coding.decode(labels)
        return {name: new}


def moved(carriers: list[Carrier], arrays: Arrays, order: np.ndarray) -> Arrays:
    """`arrays`, with those that carry components permuted."""
    arrays = dict(arrays)
    for carrier in carriers:
        if all(name in arrays for name in carrier.names):
            arrays |= carrier.moved(arrays, order)
    return arrays


def moved_point(carriers: list[Carrier], point: Arrays, order: np.ndarray) -> Arrays:
    """The same for a single draw."""
    arrays = moved(carriers, {name: x[None] for name, x in point.items()}, order[None])
    return {name: np.array(x[0], point[name].dtype, order="C") for name, x in arrays.items()}
