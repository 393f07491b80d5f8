"""Interval arithmetic on graphs: for supports, signs, and conditions that always hold."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.scalar import math as scalar_math
from pytensor.tensor.math import Max, Min, Sum
from scipy import special

from pymc_allocations.structure.facts import Facts
from pymc_allocations.structure.ops import moved_inputs, op_of, scalar_op, unchanged_input
from pymc_allocations.structure.traversal import fold

Interval = tuple[Any, Any]
ANYTHING: Interval = (-np.inf, np.inf)
_TINY = np.finfo(float).tiny  # keeps "positive" apart from "not negative"


def hull(*intervals: Interval) -> Interval:
    """The smallest scalar interval that holds all elements of all `intervals`."""
    lows, highs = (
        np.concatenate(ends, axis=None, dtype=float) for ends in zip(*intervals, strict=True)
    )
    return lows.min(initial=np.inf), highs.max(initial=-np.inf)


def _increasing(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *xs: (function(*(x[0] for x in xs)), function(*(x[1] for x in xs)))


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    # NaN arises from 0 * inf and the like, where the other corners give the limit.
    corners = np.broadcast_arrays(*itertools.starmap(function, itertools.product(a, b)))
    low, high = np.fmin.reduce(corners), np.fmax.reduce(corners)
    return np.where((a[0] > 0) & (b[0] > 0), np.maximum(low, _TINY), low), high


def _product(*factors: Interval) -> Interval:
    return functools.reduce(functools.partial(_corners, np.multiply), factors)


def _power(base: Interval, exponent: Interval) -> Interval:
    if np.any(base[0] <= 0):
        return ANYTHING
    low, high = _corners(np.power, base, exponent)
    return np.maximum(low, _TINY), high


def _greater(test: Callable[[Any, Any], Any]) -> Callable[[Interval, Interval], Interval]:
    return lambda a, b: (1.0 * test(a[0], b[1]), 1.0 * test(a[1], b[0]))


_RULES: dict[type, Callable[..., Interval]] = {
    scalar.Add: _increasing(lambda *terms: sum(terms)),
    scalar.Floor: _increasing(np.floor),
    scalar.Ceil: _increasing(np.ceil),
    scalar.Sign: _increasing(np.sign),
    scalar.Sqrt: _increasing(np.sqrt),
    scalar.Exp: _increasing(lambda x: np.maximum(np.exp(x), _TINY)),
    scalar_math.Softplus: _increasing(lambda x: np.maximum(np.logaddexp(0, x), _TINY)),
    scalar_math.Sigmoid: _increasing(lambda x: np.maximum(special.expit(x), _TINY)),
    type(scalar.maximum): _increasing(np.maximum),
    type(scalar.minimum): _increasing(np.minimum),
    scalar.Clip: _increasing(np.clip),
    scalar.Neg: lambda x: (-x[1], -x[0]),
    scalar.Sub: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    scalar.Abs: lambda x: (np.maximum(0, np.maximum(x[0], -x[1])), np.maximum(-x[0], x[1])),
    scalar.Mul: _product,
    scalar.Sqr: lambda x: _product(x, x),
    scalar.Pow: _power,
    scalar.Reciprocal: lambda x: _power(x, (-1.0, -1.0)),
    scalar.TrueDiv: lambda a, b: _product(a, _power(b, (-1.0, -1.0))),
    scalar.Switch: lambda _, a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1])),
    scalar.GT: _greater(np.greater),
    scalar.GE: _greater(np.greater_equal),
    scalar.LT: lambda a, b: _greater(np.greater)(b, a),
    scalar.LE: lambda a, b: _greater(np.greater_equal)(b, a),
}


class Bounds:
    """Lower and upper limits that broadcast against a variable.

    `of_input` gives those of the graph's inputs.
    """

    def __init__(self, facts: Facts, of_input: Callable[[Variable], Interval]) -> None:
        self._facts, self._of_input = facts, of_input
        self._known: dict[Variable, Interval] = {}

    def __call__(self, variable: Variable) -> Interval:
        with np.errstate(all="ignore"):
            return fold(variable, self._known, self._limits, self._needs)

    def positive(self, variable: Variable) -> bool:
        return bool(np.all(self(variable)[0] > 0))

    def _needs(self, variable: Variable) -> list[Variable]:
        if variable.owner is None or self._facts.fixed(variable):
            return []
        return list(moved_inputs(variable.owner) or self._facts.operands(variable))

    def _limits(self, variable: Variable) -> Interval:
        if not hasattr(variable.type, "dtype"):
            return ANYTHING
        if self._facts.fixed(variable):
            value = np.asarray(self._facts.value(variable), float)
            low, high = value, value
        else:
            low, high = self._derive(variable) if variable.owner else self._of_input(variable)
        floor, ceiling = (0.0, 1.0) if variable.dtype == "bool" else ANYTHING
        return np.fmin(np.fmax(low, floor), ceiling), np.fmin(high, ceiling)

    def _derive(self, variable: Variable) -> Interval:
        operands = [self._known[need] for need in self._needs(variable)]
        op, elementwise = op_of(variable), scalar_op(variable)
        if unchanged_input(variable) is not None:
            return operands[0]
        if moved_inputs(variable.owner) or isinstance(op, Max | Min):
            return hull(*operands)
        if elementwise == scalar.second:
            return operands[-1]
        if isinstance(elementwise, scalar.Cast) and variable.dtype != "bool":
            to_float = variable.dtype.startswith("float")
            return operands[0] if to_float else _increasing(np.trunc)(operands[0])
        if isinstance(op, Sum) and (summed := self._facts.size(variable.owner.inputs[0])):
            count = summed / (self._facts.size(variable) or 1)
            return _product(hull(*operands), (count, count))
        rule = _RULES.get(type(elementwise))
        return rule(*operands) if rule else ANYTHING
