"""PyTensor's elementwise functions in the few operations of the tape."""

import functools
import math
from collections.abc import Callable

import numpy as np
from pytensor.scalar import basic as scalar
from pytensor.scalar import math as special

from pymc_allocations.circuits.circuit import ONE, ZERO, Circuit, Nodes
from pymc_allocations.kernels import tape


def _negative(c: Circuit, x: Nodes) -> Nodes:
    return c.subtract(ZERO, x)


def _not(c: Circuit, x: Nodes) -> Nodes:
    return c.apply(tape.EQUAL, x, ZERO)


def _at_most(c: Circuit, a: Nodes, b: Nodes) -> Nodes:
    return c.add(c.apply(tape.LESS, a, b), c.apply(tape.EQUAL, a, b))


def maximum(c: Circuit, a: Nodes, b: Nodes) -> Nodes:
    return c.select(c.apply(tape.LESS, a, b), b, a)


def _minimum(c: Circuit, a: Nodes, b: Nodes) -> Nodes:
    return c.select(c.apply(tape.LESS, b, a), b, a)


def _absolute(c: Circuit, x: Nodes) -> Nodes:
    return maximum(c, x, _negative(c, x))


def _is_infinite(c: Circuit, x: Nodes) -> Nodes:
    return c.apply(tape.EQUAL, _absolute(c, x), c.constant(math.inf))


def _sigmoid(c: Circuit, x: Nodes) -> Nodes:
    return c.apply(tape.DIVIDE, ONE, c.add(ONE, c.apply(tape.EXP, _negative(c, x))))


def _softplus(c: Circuit, x: Nodes) -> Nodes:
    return c.select(c.apply(tape.LESS, c.constant(40), x), x, _log1p(c, c.apply(tape.EXP, x)))


def _odds_against(c: Circuit, x: Nodes) -> Nodes:
    """For each `_sigmoid(y)` the node of `exp(-y)`, and `ZERO` for anything else."""
    total = c.operands[x, 1]
    odds = c.operands[total, 1]
    is_inverse = (c.operations[x] == tape.DIVIDE) & (c.operands[x, 0] == ONE)
    is_total = (c.operations[total] == tape.ADD) & (c.operands[total, 0] == ONE)
    return np.where(is_inverse & is_total & (c.operations[odds] == tape.EXP), odds, ZERO)


def _subtract(c: Circuit, a: Nodes, b: Nodes) -> Nodes:
    """One minus a sigmoid keeps its digits, as it does after PyTensor's rewrites."""
    odds = np.where(a == ONE, _odds_against(c, b), ZERO)
    if not odds.any():
        return c.subtract(a, b)
    return np.where(odds != ZERO, _sigmoid(c, c.operands[odds, 0]), c.subtract(a, b))


def _log(c: Circuit, x: Nodes) -> Nodes:
    if not (odds := _odds_against(c, x)).any():
        return c.apply(tape.LOG, x)
    stable = _negative(c, _softplus(c, c.operands[odds, 0]))
    return np.where(odds != ZERO, stable, c.apply(tape.LOG, x))


def _log1p(c: Circuit, x: Nodes) -> Nodes:
    is_negated = (c.operations[x] == tape.SUBTRACT) & (c.operands[x, 0] == ZERO)
    odds = np.where(is_negated, _odds_against(c, c.operands[x, 1]), ZERO)
    if not odds.any():
        return c.apply(tape.LOG1P, x)
    stable = _negative(c, _softplus(c, _negative(c, c.operands[odds, 0])))
    return np.where(odds != ZERO, stable, c.apply(tape.LOG1P, x))


def _log1mexp(c: Circuit, x: Nodes) -> Nodes:
    near = c.apply(tape.LOG, _negative(c, c.apply(tape.EXPM1, x)))
    far = c.apply(tape.LOG1P, _negative(c, c.apply(tape.EXP, x)))
    return c.select(c.apply(tape.LESS, x, c.constant(-math.log(2))), far, near)


def _power(c: Circuit, x: Nodes, exponent: Nodes) -> Nodes:
    for number in (2, -2):
        if np.all(c.numbers[exponent] == number):
            square = np.broadcast_arrays(c.multiply(x, x), exponent)[0]
            return square if number > 0 else c.divide(ONE, square)
    return c.apply(tape.POWER, x, exponent)


def _tanh(c: Circuit, x: Nodes) -> Nodes:
    grown = c.apply(tape.EXPM1, _minimum(c, c.add(x, x), c.constant(80)))
    return c.divide(grown, c.add(grown, c.constant(2)))


def _erfcx(c: Circuit, x: Nodes) -> Nodes:
    square = c.multiply(x, x)
    direct = c.multiply(c.apply(tape.EXP, square), c.apply(tape.ERFC, x))
    series = ONE  # The asymptotic one, from where erfc nears underflow.
    for odd in (11, 9, 7, 5, 3, 1):
        series = c.subtract(ONE, c.multiply(c.divide(c.constant(odd / 2), square), series))
    far = c.divide(series, c.multiply(x, c.constant(math.sqrt(math.pi))))
    return c.select(c.apply(tape.LESS, x, c.constant(25)), direct, far)


def _plain(operation: int) -> Callable[..., Nodes]:
    return lambda c, *operands: c.apply(operation, *operands)


def _log_in_base(base: float) -> Callable[..., Nodes]:
    return lambda c, x: c.multiply(_log(c, x), c.constant(1 / math.log(base)))


def _either(c: Circuit, a: Nodes, b: Nodes) -> Nodes:
    return c.select(a, ONE, b)


# By the class of the scalar Op. Each takes the circuit and the operands.
FUNCTIONS: dict[type, Callable[..., Nodes]] = {
    scalar.Add: lambda c, *terms: functools.reduce(c.add, terms),
    scalar.Mul: lambda c, *factors: functools.reduce(c.multiply, factors),
    scalar.Sub: _subtract,
    scalar.Neg: _negative,
    scalar.TrueDiv: Circuit.divide,
    scalar.Reciprocal: lambda c, x: c.divide(ONE, x),
    scalar.Sqr: lambda c, x: c.multiply(x, x),
    scalar.Sqrt: lambda c, x: c.apply(tape.POWER, x, c.constant(0.5)),
    scalar.Pow: _power,
    scalar.Abs: _absolute,
    scalar.Sign: lambda c, x: c.subtract(c.apply(tape.LESS, ZERO, x), c.apply(tape.LESS, x, ZERO)),
    type(scalar.maximum): maximum,
    type(scalar.minimum): _minimum,
    scalar.Clip: lambda c, x, low, high: _minimum(c, maximum(c, x, low), high),
    scalar.Switch: Circuit.select,
    scalar.Second: lambda _, a, b: np.broadcast_arrays(a, b)[1],
    scalar.LT: _plain(tape.LESS),
    scalar.GT: lambda c, a, b: c.apply(tape.LESS, b, a),
    scalar.LE: _at_most,
    scalar.GE: lambda c, a, b: _at_most(c, b, a),
    scalar.EQ: _plain(tape.EQUAL),
    scalar.NEQ: lambda c, a, b: _not(c, c.apply(tape.EQUAL, a, b)),
    scalar.IsNan: lambda c, x: _not(c, c.apply(tape.EQUAL, x, x)),
    scalar.IsInf: _is_infinite,
    scalar.Exp: _plain(tape.EXP),
    scalar.Expm1: _plain(tape.EXPM1),
    scalar.Log: _log,
    scalar.Log2: _log_in_base(2),
    scalar.Log10: _log_in_base(10),
    scalar.Log1p: _log1p,
    scalar.Sin: _plain(tape.SIN),
    scalar.Cos: _plain(tape.COS),
    scalar.ArcTan: _plain(tape.ARCTAN),
    scalar.Tanh: _tanh,
    special.Sigmoid: _sigmoid,
    special.Softplus: _softplus,
    special.Log1mexp: _log1mexp,
    special.GammaLn: _plain(tape.LOG_GAMMA),
    special.Erf: _plain(tape.ERF),
    special.Erfc: _plain(tape.ERFC),
    special.Erfcx: _erfcx,
}

# Where the result is boolean.
LOGICAL: dict[type, Callable[..., Nodes]] = {
    scalar.AND: Circuit.multiply,
    scalar.OR: _either,
    scalar.Add: lambda c, *terms: functools.reduce(functools.partial(_either, c), terms),
    scalar.Invert: _not,
    scalar.Cast: lambda c, x: _not(c, _not(c, x)),
}


def log_sum_exp(c: Circuit, x: Nodes) -> Nodes:
    """Along the first axis."""
    top = c.reduce(functools.partial(maximum, c), x, ZERO)
    top = c.select(_is_infinite(c, top), ZERO, top)
    return c.add(top, c.apply(tape.LOG, c.sum(c.apply(tape.EXP, c.subtract(x, top)))))
