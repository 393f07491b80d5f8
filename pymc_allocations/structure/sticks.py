"""Recognise weights that a model builds from Beta sticks by hand."""

from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.scalar import basic as scalar
from pytensor.scalar import math as scalar_math
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Prod, Sum

from pymc_allocations.structure import ops
from pymc_allocations.structure.graph import ModelGraph
from pymc_allocations.structure.traversal import fold

_ANALYTIC = (
    *(scalar.Add, scalar.Sub, scalar.Neg, scalar.Mul, scalar.TrueDiv, scalar.Reciprocal),
    *(scalar.Exp, scalar.Expm1, scalar.Log, scalar.Log1p, scalar.Second, scalar_math.Sigmoid),
)


@dataclass(frozen=True)
class Ending:
    """What becomes of the length that is left after the last stick."""

    is_closed: bool  # it is the last weight
    is_normalised: bool  # the weights are divided by their sum

    def weights(self, sticks: np.ndarray, count: int) -> np.ndarray:
        sticks = np.append(sticks[: count - 1], 1.0) if self.is_closed else sticks[:count]
        weights = sticks * np.append(1.0, np.cumprod(1 - sticks[:-1]))
        return weights / weights.sum() if self.is_normalised else weights


def read_sticks(graph: ModelGraph, weights: Variable, sticks: Variable) -> Ending | None:
    """How `weights`, which vary with the log-odds `sticks` alone, break them; None if they don't.

    Analytic functions that agree at random points are the same function, with probability one.
    """
    facts, (count,), (length,) = graph.facts, *map(graph.facts.dimensions, (weights, sticks))

    def is_analytic(variable: Variable) -> bool:
        op, elementwise = ops.op_of(variable), ops.scalar_op(variable)
        widens = isinstance(elementwise, scalar.Cast) and variable.dtype == "float64"
        return not varying(variable) or (
            all(known[x] for x in varying(variable))
            and (
                widens
                or isinstance(elementwise, _ANALYTIC)
                or isinstance(op, (CumOp, Prod, Sum, *ops.SCATTERING))
                or ops.is_macro(op)
                or ops.unchanged_input(variable) is not None
                or bool(ops.moved_inputs(variable.owner))
            )
        )

    def varying(variable: Variable) -> list[Variable]:
        return [x for x in facts.operands(variable) if not facts.fixed(x)]

    known: dict[Variable, bool] = {}
    if not fold(weights, known, is_analytic, varying):
        return None
    # Short sticks leave enough over to tell the endings apart.
    log_odds = np.random.default_rng(0).normal(-np.log(count), 1, (3, length)).astype(sticks.dtype)
    found = [facts.evaluate(weights, {sticks: x}) for x in log_odds]
    precision = np.finfo(sticks.dtype).eps ** 0.6
    for ending in (Ending(True, False), Ending(False, True), Ending(False, False)):
        if length >= count - ending.is_closed:
            expected = [ending.weights(1 / (1 + np.exp(-x)), count) for x in log_odds]
            if np.allclose(found, expected, rtol=precision, atol=0):
                return ending
    return None
