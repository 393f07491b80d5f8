"""Log weights and random draws inside kernels."""

import math

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.state import Floats, Generator, Ints

# The log weight of probability zero. Being finite, it can be subtracted without a NaN, and a
# sum of log weights counts the violated constraints, which guides the search for a start.
IMPOSSIBLE = -(2.0**900)
# Drawn logarithms stay where their exponentials, and PyMC's log density of them, are finite.
LOG_LIMIT = 600.0
# Below this, a Gamma distribution is too skewed to be reflected, and is drawn afresh.
MIN_REFLECTED_SHAPE = 3.0

_EXP_TERMS = tuple(1 / math.factorial(power) for power in range(13))


@inlined
def possible(log_weight: float) -> bool:
    return log_weight > 0.5 * IMPOSSIBLE


@inlined
def as_log_weight(value: float) -> float:
    """Map -inf and NaN to `IMPOSSIBLE`."""
    return value if value > IMPOSSIBLE else IMPOSSIBLE


@inlined
def clamp_log(value: float) -> float:
    return min(max(value, -LOG_LIMIT), LOG_LIMIT)


@inlined
def exp_below_one(x: float) -> float:
    """exp(x) for x <= 0, in operations that vectorise; 0 below -700."""
    # Adding 2**52 rounds to an integer, and leaves the biased exponent in the low bits.
    shifted = x * 1.4426950408889634 + (2.0**52 + 1023.0)
    rest = x - (shifted - (2.0**52 + 1023.0)) * 0.6931471805599453
    # Taylor's series in Estrin's arrangement, whose parts do not wait for each other.
    c, square = _EXP_TERMS, rest * rest
    fourth = square * square
    low = (c[0] + rest * c[1]) + square * (c[2] + rest * c[3])
    middle = (c[4] + rest * c[5]) + square * (c[6] + rest * c[7])
    high = (c[8] + rest * c[9]) + square * (c[10] + rest * c[11] + square * c[12])
    series = low + fourth * (middle + fourth * high)
    scale = np.int64(np.float64(shifted).view(np.int64) << 52).view(np.float64)
    return series * scale if x > -700.0 else 0.0  # type: ignore[return-value]


@inlined
def log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


@helper
def log_rising(base: float, count: float) -> float:
    """log Gamma(base + count) - log Gamma(base)."""
    if count == 0.0:
        return 0.0
    if count == 1.0:
        return math.log(base)
    if count == 0.5 and base > 30:
        r = 1 / (base * base)
        series = -1 / 8 + r * (1 / 192 + r * (-1 / 640 + r * 17 / 14336))
        return 0.5 * math.log(base) + series / base
    if base < 1e4:
        return math.lgamma(base + count) - math.lgamma(base)
    # The two lgammas would cancel; this is the difference of their Stirling series.
    top = base + count
    leading = (base - 0.5) * math.log1p(count / base) + count * (math.log(top) - 1.0)
    return leading - count / (12.0 * base * top)


@inlined
def below(rng: Generator, count: int) -> int:
    """A uniform integer in [0, count)."""
    return int(rng.random() * count)


@inlined
def other_than(rng: Generator, count: int, taken: int) -> int:
    """A uniform integer in [0, count) that differs from `taken`."""
    value = below(rng, count - 1)
    return value + (value >= taken)


@inlined
def log_uniform(rng: Generator) -> float:
    return math.log(1.0 - rng.random())


@inlined
def stream_uniform(seed: int, position: int) -> float:
    """Uniform number `position` of the SplitMix64 stream `seed`; unlike a Generator, vectorises."""
    bits = np.uint64(seed) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = (bits ^ (bits >> np.uint64(31))) >> np.uint64(12)
    return np.uint64(bits | np.uint64(0x3FF0000000000000)).view(np.float64) - 1.0  # type: ignore


@helper
def draw_log_gamma(rng: Generator, shape: float) -> float:
    """The logarithm of a Gamma(shape, 1) draw; tiny shapes do not underflow."""
    if shape >= 1.0:
        return math.log(rng.standard_gamma(shape))
    return math.log(rng.standard_gamma(shape + 1.0)) + log_uniform(rng) / shape


@helper
def next_log_gamma(rng: Generator, shape: float, current: float, reflect: int) -> float:
    """`draw_log_gamma` or, with `reflect`, a Metropolis step to the far side of the mode."""
    if not reflect or shape < MIN_REFLECTED_SHAPE:
        return draw_log_gamma(rng, shape)
    gap = math.log(shape) - current
    accepted = rng.random() < math.exp(2 * shape * (gap - math.sinh(gap)))
    return current + 2 * gap if accepted else current


@inlined
def largest(values: Floats) -> float:
    top = values[0]
    for value in values:
        top = value if value > top else top
    return top


@helper
def exponentiate(weights: Floats) -> float:
    """Turn log weights into weights whose largest is 1, and return their sum."""
    top, total = largest(weights), 0.0
    for j in range(len(weights)):
        weights[j] = exp_below_one(weights[j] - top)
        total += weights[j]
    return total


@helper
def choose(rng: Generator, weights: Floats, total: float) -> int:
    """Draw an index in proportion to `weights`, never one of weight zero."""
    remaining, chosen = rng.random() * total, 0
    for j in range(len(weights)):
        if weights[j] > 0.0:
            chosen = j
            remaining -= weights[j]
            if remaining < 0.0:
                break
    return chosen


@helper
def shuffle_front(rng: Generator, items: Ints, count: int) -> None:
    """Bring a uniform ordered sample of `count` items to the front."""
    for position in range(count):
        other = position + below(rng, len(items) - position)
        items[position], items[other] = items[other], items[position]


@inlined
def fill(values: np.ndarray, value: float) -> None:
    for j in range(len(values)):
        values[j] = value


@inlined
def copy_into(destination: np.ndarray, source: np.ndarray) -> None:
    for j in range(len(source)):
        destination[j] = source[j]
