"""Turn graphs into functions that kernels call by address."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import types
from pytensor.graph.basic import Variable

from pymc_allocations.kernels.numerics import IMPOSSIBLE
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold, substitute


class Hoisted:
    """Tensors that are free of labels, computed once a draw into one array of floats."""

    def __init__(
        self, sites: Sites, tensors: Sequence[Variable], compile_kwargs: Mapping[str, Any]
    ) -> None:
        self.ends = np.cumsum(
            [0, *(np.prod(sites.facts.dimensions(x), dtype=int) for x in tensors)]
        )
        self.values = np.zeros(self.ends[-1])
        self._evaluate, varying = None, []
        for tensor, start, end in zip(tensors, self.ends, self.ends[1:], strict=False):
            if sites.facts.fixed(tensor):
                self.values[start:end] = np.ravel(sites.facts.value(tensor))
            else:
                varying.append((tensor, self.values[start:end]))
        self._destinations = [destination for _, destination in varying]
        if varying:
            self._evaluate = sites.graph.function([x for x, _ in varying], compile_kwargs)

    def refresh(self, point: Point) -> None:
        if self._evaluate:
            for destination, value in zip(self._destinations, self._evaluate(point), strict=True):
                destination[:] = value.ravel()


def hoist(
    sites: Sites, output: Variable, floats: Variable, compile_kwargs: Mapping[str, Any]
) -> tuple[Variable, Hoisted]:
    """Rewrite `output` to read all that the labels do not touch from the vector `floats`."""
    facts, free, replacements = sites.facts, [], {}

    def is_leaf(variable: Variable) -> bool:
        is_tensor = isinstance(variable.type, pt.TensorType) and facts.shape(variable) is not None
        return is_tensor and not sites.touches(variable)

    def visit(variable: Variable) -> None:
        if is_leaf(variable) and facts.fixed(variable):
            replacements[variable] = pt.constant(facts.value(variable), dtype=variable.dtype)
        elif is_leaf(variable):
            free.append(variable)

    fold(output, {}, visit, lambda x: () if is_leaf(x) or not x.owner else x.owner.inputs)
    hoisted = Hoisted(sites, free, compile_kwargs)
    for variable, start, end in zip(free, hoisted.ends, hoisted.ends[1:], strict=False):
        part = floats[start:end].reshape(facts.dimensions(variable))
        replacements[variable] = part.astype(variable.dtype)
    return substitute([output], replacements)[0], hoisted


def log_weight_sum(tensors: Sequence[Variable]) -> Variable:
    """The sum of all elements, each -inf or NaN counting as `IMPOSSIBLE`."""
    floor = pt.constant(IMPOSSIBLE, dtype="float64")
    return pt.add(0.0, *(pt.switch(x > floor, x, floor).sum() for x in tensors))


def compile_callable(first: Variable, floats: Variable, output: Variable) -> Any:
    """Compile a scalar as a function of two vectors; its `address` is for `call`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        function = pytensor.function(
            [first, floats], output, mode="NUMBA", on_unused_input="ignore"
        )
    graph = function.vm.jit_fn

    def entry(first: np.ndarray, floats: np.ndarray) -> float:
        try:
            return graph(first, floats)[0].item()
        except Exception:  # Nothing can be raised through a kernel. The model has no density here.
            return IMPOSSIBLE

    vector = numba.from_dtype(np.dtype(first.dtype))[::1]
    return numba.cfunc(types.float64(vector, types.float64[::1]))(entry)
