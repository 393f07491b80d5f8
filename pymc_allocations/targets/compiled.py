"""Turn graphs into arrays that kernels read, and functions that they call by address."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import types
from numba.np.unsafe.ndarray import to_fixed_tuple
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.scalar import basic as scalar

from pymc_allocations.kernels.numerics import IMPOSSIBLE, as_log_weight
from pymc_allocations.structure.graph import Point
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.ops import is_macro, op_of, scalar_op
from pymc_allocations.structure.sites import Sites
from pymc_allocations.structure.traversal import fold, substitute


class ByLabel:
    """A vector whose elements have one site each, evaluated with all sites at each label."""

    def __init__(self, sites: Sites, vector: Variable, compile_kwargs: Mapping[str, Any]) -> None:
        self._evaluate = sites.graph.function([vector], compile_kwargs, [sites.labels])
        self._labels, self._count = np.zeros(sites.count, np.int64), sites.label_count
        self.is_fixed, self._is_known = sites.facts.inputs(vector) <= {sites.labels}, False

    def changed(
        self, point: Point, among: Iterable[int] | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each label, or each one `among` some, with its values, unless they are as last time."""
        if among is None or self.is_fixed:
            among = range(0 if self._is_known else self._count)
        for label in among:
            self._labels.fill(label)
            yield label, self._evaluate(point, self._labels)[0]
        self._is_known = self.is_fixed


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
    sites: Sites,
    output: Variable,
    first: Variable,
    floats: Variable,
    compile_kwargs: Mapping[str, Any],
) -> tuple[Variable, Hoisted]:
    """Rewrite `output` to read all that does not vary with `first` from the vector `floats`."""
    facts, free, replacements = sites.facts, [], {}

    def is_leaf(variable: Variable) -> bool:
        is_tensor = isinstance(variable.type, pt.TensorType) and facts.shape(variable) is not None
        return is_tensor and first not in facts.inputs(variable)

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


def _jitted(inputs: Sequence[Variable], output: Variable) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        return pytensor.function(inputs, output, mode="NUMBA", on_unused_input="ignore").vm.jit_fn


def compile_callable(first: Variable, floats: Variable, output: Variable) -> Any:
    """Compile a scalar as a function of two vectors; its `address` is for `call`."""
    graph = _jitted([first, floats], output)

    def entry(first: np.ndarray, floats: np.ndarray) -> float:
        try:
            return graph(first, floats)[0].item()
        except Exception:  # Nothing can be raised through a kernel. The model has no density here.
            return IMPOSSIBLE

    vector = numba.from_dtype(np.dtype(first.dtype))[::1]
    return numba.cfunc(types.float64(vector, types.float64[::1]))(entry)


def compile_by_element(inputs: Sequence[Variable], output: Variable) -> Any:
    """Compile a function of scalars as its sum over chosen rows of a flat array of arguments."""
    output = rewrite_graph(output, include=("canonicalize", "stabilize", "specialize"))
    scalars = {variable: scalar.float64() for variable in inputs}

    def as_scalar(variable: Variable) -> Variable:
        if isinstance(variable, Constant):
            return scalar.constant(variable.data[()], dtype=variable.dtype)
        if is_macro(op_of(variable)) or scalar_op(variable) is None:
            raise Unreadable
        operands = [scalars[x] for x in variable.owner.inputs]
        result = scalar_op(variable).make_node(*operands).outputs[variable.index]
        # numba widens what it computes, where short integers should wrap.
        return result if result.dtype.endswith("64") else scalar.Cast(result.type)(result)

    arguments, width = list(scalars.values()), len(inputs)
    graph = _jitted(arguments, scalar.cast(fold(output, scalars, as_scalar), "float64"))

    def entry(rows: np.ndarray, chosen: np.ndarray) -> float:
        total = 0.0
        try:
            for row in chosen:
                total += as_log_weight(graph(*to_fixed_tuple(rows[row * width :], width))[0])
        except Exception:
            return IMPOSSIBLE
        return total

    return numba.cfunc(types.float64(types.float64[::1], types.int64[::1]))(entry)
