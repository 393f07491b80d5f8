"""Where the elements of `x[indices]` come from, when some indices vary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable

from pymc_allocations import compat
from pymc_allocations.structure.facts import Facts


def compact(array: np.ndarray) -> np.ndarray:
    """Shorten to length 1 every axis along which an array does not change."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.shape[axis] > 1 and (array.strides[axis] == 0 or (array == first).all()):
            array = first
    return array


def classify(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Number the distinct combinations of non-negative integers in arrays that broadcast.

    Returns each element's class, and each array's entry for every class.
    """
    classes = np.zeros((), np.int64)
    for array in arrays:
        keys = classes * (int(array.max(initial=0)) + 1) + array
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        classes = inverse.reshape(keys.shape)
    return classes, [np.broadcast_to(array, classes.shape).flat[first] for array in arrays]


@dataclass(frozen=True)
class Indexing:
    """An indexing node as NumPy entries, among which varying integer indices stay symbolic."""

    entries: tuple[Any, ...]
    axes: Mapping[int, int]  # The axis that each varying entry indexes.
    shape: tuple[int, ...]

    def place(self, position: int, per_element: np.ndarray) -> np.ndarray:
        """Arrange an array shaped like one varying index as the result is, compactly."""
        entries = [_first(entry) for entry in self.entries]
        entries[position] = np.arange(per_element.size).reshape(per_element.shape)
        # Boolean masks became integer arrays, so every other axis can have length 1.
        lengths = [1] * len(self.shape)
        lengths[self.axes[position]] = per_element.size
        return np.asarray(per_element.reshape(lengths)[tuple(entries)])

    def without_trailing(self, count: int) -> "Indexing | None":
        """The same indexing of all but the last axes; None if it touches those."""
        entries, kept = list(self.entries), len(self.shape) - count
        while entries and isinstance(entries[-1], slice) and entries[-1] == slice(None):
            entries.pop()
        if sum(entry is not None for entry in entries) > kept:
            return None
        return Indexing(tuple(entries), self.axes, self.shape[:kept])

    def origin(self) -> np.ndarray:
        """The flat position of each result element in `x`, with the varying indices at 0."""
        entries = [_first(x) if i in self.axes else x for i, x in enumerate(self.entries)]
        return np.asarray(np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape)[*entries])


def _first(entry: Any) -> Any:
    if entry is None:
        return None
    return slice(None) if isinstance(entry, slice) else np.zeros((1,) * entry.ndim, int)


def read_indexing(node: Apply, facts: Facts) -> Indexing | None:
    """Read an indexing node; None if a slice or a mask varies."""
    indexed, *operands = node.inputs
    known = [facts.value(x) if facts.fixed(x) else x for x in operands]
    entries: list[Any] = []
    shape, axes = facts.shape(indexed), {}
    for entry in compat.numpy_index(node.op, known):
        if isinstance(entry, Variable):
            if "int" not in getattr(entry.type, "dtype", ""):
                return None
            axes[len(entries)] = sum(earlier is not None for earlier in entries)
            entries.append(entry)
        elif isinstance(entry, slice):
            if any(isinstance(x, Variable) for x in (entry.start, entry.stop, entry.step)):
                return None
            entries.append(entry)
        elif entry is None:
            entries.append(None)
        else:
            array = np.asarray(entry)
            entries.extend(array.nonzero() if array.dtype == bool else [array])
    return None if shape is None else Indexing(tuple(entries), axes, shape)
