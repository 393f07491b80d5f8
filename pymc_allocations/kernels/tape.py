"""Run a list of vector instructions forwards for its outputs, and backwards for a gradient.

The kernels are the same for every model, so a model costs no compilation. An instruction applies
one operation to at most `CHUNK` elements, and writes them side by side in `values`.
"""

import math

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined, kernel, summing
from pymc_allocations.kernels.elementary import digamma, exp, log, log1p
from pymc_allocations.kernels.numerics import fill
from pymc_allocations.kernels.state import Floats, Ints, Ints2, State

(
    COPY,
    ADD,
    SUBTRACT,
    MULTIPLY,
    MULTIPLY_ADD,  # a * b + c
    DIVIDE,
    SELECT,  # b if a else c
    LESS,
    EQUAL,
    EXP,
    LOG,
    LOG1P,
    # These call the C library, an element at a time:
    POWER,
    EXPM1,
    LOG_GAMMA,
    ERF,
    ERFC,
    SIN,
    COS,
    ARCTAN,
) = range(20)

# How an operand is read: side by side from its start, as one value, or through `indices`.
RUN, SINGLE, SCATTERED = range(3)
# An instruction is these three numbers, and then `FIELDS` for each operand.
OPERATION, COUNT, RESULT, OPERANDS = range(4)
MODE, START, VARIES, FIELDS = range(4)

CHUNK = 512
# `values` begins with room to spread out three operands, and goes on with the inputs.
FIRST_INPUT = 3 * CHUNK


class Tape(State):
    instructions: Ints2
    indices: Ints
    values: Floats
    adjoints: Floats  # zero between passes
    slopes: Floats  # of one instruction by one operand
    inputs: Floats  # this and the next three are parts of `values` and `adjoints`
    outputs: Floats
    gradient: Floats
    seeds: Floats


@helper
def _fetch(tape: Tape, instruction: Ints, operand: int) -> int:
    """Where an operand lies side by side."""
    fields = instruction[OPERANDS + FIELDS * operand :]
    if fields[MODE] == RUN:
        return fields[START]
    values = tape.values
    spread = values[operand * CHUNK : operand * CHUNK + instruction[COUNT]]
    if fields[MODE] == SINGLE:
        fill(spread, values[fields[START]])
    else:
        indices = tape.indices[fields[START] :]
        for i in range(len(spread)):
            spread[i] = values[np.uint64(indices[i])]
    return operand * CHUNK


@helper
def _library_value(operation: int, a: float, b: float) -> float:
    if operation == POWER:
        return math.sqrt(a) if b == 0.5 else a**b
    if operation == EXPM1:
        return math.expm1(a)
    if operation == LOG_GAMMA:
        return math.lgamma(a)
    if operation == ERF:
        return math.erf(a)
    if operation == ERFC:
        return math.erfc(a)
    if operation == SIN:
        return math.sin(a)
    return math.cos(a) if operation == COS else math.atan(a)


@helper
def _library_slope(operation: int, operand: int, a: float, b: float, result: float) -> float:
    if operation == POWER:
        if operand:
            return result * math.log(a) if result else 0.0
        return b * (result / a if a else a ** (b - 1.0))
    if operation == EXPM1:
        return result + 1.0
    if operation == LOG_GAMMA:
        return digamma(a)
    if operation in (ERF, ERFC):
        return (2.0 if operation == ERF else -2.0) / math.sqrt(math.pi) * math.exp(-a * a)
    if operation == SIN:
        return math.cos(a)
    return -math.sin(a) if operation == COS else 1.0 / (1.0 + a * a)


@kernel
def forward(tape: Tape) -> None:
    """Compute `outputs` from `inputs`."""
    values = tape.values
    for position in range(len(tape.instructions)):
        instruction = tape.instructions[position]
        operation, count = instruction[OPERATION], instruction[COUNT]
        out = values[instruction[RESULT] :]
        a = values[_fetch(tape, instruction, 0) :]
        b = values[_fetch(tape, instruction, 1) :]
        c = values[_fetch(tape, instruction, 2) :]
        if operation == COPY:
            for i in range(count):
                out[i] = a[i]
        elif operation == ADD:
            for i in range(count):
                out[i] = a[i] + b[i]
        elif operation == SUBTRACT:
            for i in range(count):
                out[i] = a[i] - b[i]
        elif operation == MULTIPLY:
            for i in range(count):
                out[i] = a[i] * b[i]
        elif operation == MULTIPLY_ADD:
            for i in range(count):
                out[i] = a[i] * b[i] + c[i]
        elif operation == DIVIDE:
            for i in range(count):
                out[i] = a[i] / b[i]
        elif operation == SELECT:
            for i in range(count):
                chosen, other = b[i], c[i]
                out[i] = chosen if a[i] != 0.0 else other
        elif operation == LESS:
            for i in range(count):
                out[i] = a[i] < b[i]
        elif operation == EQUAL:
            for i in range(count):
                out[i] = a[i] == b[i]
        elif operation == EXP:
            for i in range(count):
                out[i] = exp(a[i])
        elif operation == LOG:
            for i in range(count):
                out[i] = log(a[i])
        elif operation == LOG1P:
            for i in range(count):
                out[i] = log1p(a[i])
        else:
            for i in range(count):
                out[i] = _library_value(operation, a[i], b[i])


@inlined
def _chained(adjoint: float, slope: float) -> float:
    """What does not count, such as a branch not taken, may meet an infinite factor."""
    return adjoint * slope if (adjoint != 0.0) & (slope != 0.0) else 0.0


@summing
def _total(adjoints: Floats, slopes: Floats) -> float:
    total = 0.0
    for i in range(len(adjoints)):
        total += _chained(adjoints[i], slopes[i])
    return total


@helper
def _pass_back(tape: Tape, fields: Ints, adjoints: Floats, slopes: Floats) -> None:
    if fields[MODE] == RUN:
        destination = tape.adjoints[fields[START] :]
        for i in range(len(adjoints)):
            destination[i] += _chained(adjoints[i], slopes[i])
    elif fields[MODE] == SINGLE:
        tape.adjoints[fields[START]] += _total(adjoints, slopes)
    else:
        destination, indices = tape.adjoints, tape.indices[fields[START] :]
        for i in range(len(adjoints)):
            destination[np.uint64(indices[i])] += _chained(adjoints[i], slopes[i])


@kernel
def backward(tape: Tape) -> None:
    """After `forward`, compute the `gradient` of `seeds @ outputs`. It uses up the seeds."""
    values = tape.values
    fill(tape.gradient, 0.0)
    for position in range(len(tape.instructions) - 1, -1, -1):
        instruction = tape.instructions[position]
        operation, count, result = instruction[OPERATION], instruction[COUNT], instruction[RESULT]
        out, adjoints = values[result:], tape.adjoints[result : result + count]
        for operand in range(3):
            fields = instruction[OPERANDS + FIELDS * operand :]
            if not fields[VARIES]:
                continue
            slopes = tape.slopes[:count]
            if operation <= SUBTRACT or (operation == MULTIPLY_ADD and operand == 2):
                fill(slopes, -1.0 if operation == SUBTRACT and operand else 1.0)
            elif operation <= MULTIPLY_ADD:
                slopes = values[_fetch(tape, instruction, 1 - operand) :]
            elif operation == EXP:
                slopes = out
            elif operation == DIVIDE:
                b = values[_fetch(tape, instruction, 1) :]
                for i in range(count):
                    quotient = out[i]
                    slopes[i] = (-quotient if operand else 1.0) / b[i]
            else:
                a = values[_fetch(tape, instruction, 0) :]
                if operation == SELECT:
                    for i in range(count):
                        slopes[i] = (a[i] != 0.0) == (operand == 1)
                elif operation <= LOG1P:
                    shift = 1.0 if operation == LOG1P else 0.0
                    for i in range(count):
                        slopes[i] = 1.0 / (a[i] + shift)
                else:
                    b = values[_fetch(tape, instruction, 1) :]
                    for i in range(count):
                        slopes[i] = _library_slope(operation, operand, a[i], b[i], out[i])
            _pass_back(tape, fields, adjoints, slopes)
        fill(adjoints, 0.0)
