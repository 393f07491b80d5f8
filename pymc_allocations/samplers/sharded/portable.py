"""Terms and compiled functions that can be pickled, and that hold none of the rows."""

import copy
import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from pymc_allocations.families.family import Block
from pymc_allocations.kernels.state import aligned_zeros
from pymc_allocations.targets.collapsed import CollapsedTerm, kernels_of


class Portable:
    """A compiled function, which one thread calls at a time, and each process links only once."""

    def __init__(self, function: Callable[..., Any] | None, token: str, pickled: bytes) -> None:
        self._function, self._token, self._pickled = function, token, pickled
        self._lock = threading.Lock()

    @staticmethod
    def of(function: Callable[..., Any]) -> "Portable":
        token = uuid.uuid4().hex
        return _ALIVE.setdefault(token, Portable(function, token, cloudpickle.dumps(function)))

    def __call__(self, *arguments: Any) -> Any:
        with self._lock, np.errstate(all="ignore"):
            if self._function is None:
                self._function = cloudpickle.loads(self._pickled)
            return self._function(*arguments)

    def __reduce__(self) -> Any:
        return _revive, (self._token, self._pickled)


_ALIVE: weakref.WeakValueDictionary[str, Portable] = weakref.WeakValueDictionary()


def _revive(token: str, pickled: bytes) -> Portable:
    return _ALIVE.setdefault(token, Portable(None, token, pickled))


class PortableTerm(CollapsedTerm):
    """A conjugate family without rows. `on` gives it some."""

    def __init__(self, term: CollapsedTerm) -> None:
        block, use = term.state, term.family.use
        self.family = copy.copy(term.family)
        del self.family.reading
        self.family.use = replace(
            use,
            parameters=(),
            site=np.zeros(0),
            column=np.zeros(0),
            data=[x[:0].copy() for x in use.data],
            given=(),
            keys=(),
        )
        self.collapsed = [rv.type(rv.name) for rv in term.collapsed]
        self.cost, self.random_shapes = term.cost, term.random_shapes
        self._outputs, self._is_fixed = term._outputs, term._is_fixed
        if not self._is_fixed:
            self._evaluate = Portable.of(term._evaluate)
        self._first_row, self._prior = block.data[..., :1].copy(), block.prior.copy()
        self._layout = block.varies, block.varying, block.constant
        self._widths, self._scratch = self.family.widths[1:], len(block.scratch)

    def expand(self, features: np.ndarray) -> np.ndarray:
        """`Block.data`, from only the features that vary."""
        data = aligned_zeros(*self._first_row.shape[:2], features.shape[1])
        _, varying, constant = self._layout
        data[*varying.T] = features
        for cell in map(tuple, constant):
            if self._first_row[cell].any():  # Zeros that are never written take no memory.
                data[cell] = self._first_row[cell]
        return data

    def on(self, data: np.ndarray) -> "PortableTerm":
        """A copy with a state of its own."""
        term, cells = copy.copy(self), self._prior.shape[:2]
        stats, drawn = (np.zeros((*cells, width)) for width in self._widths)
        arrays = self._prior.copy(), stats, stats.copy(), drawn, aligned_zeros(self._scratch)
        term.state, term.kernels = Block(data, *self._layout, *arrays), kernels_of(self.family)
        return term
