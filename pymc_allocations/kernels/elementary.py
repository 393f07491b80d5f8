"""Elementary functions in operations that vectorise, which those of the C library do not."""

import math
from typing import Any

import numpy as np

from pymc_allocations.kernels.compile import helper, inlined
from pymc_allocations.kernels.numerics import exp_below_one

_ATANH_TERMS = tuple(2 / (2 * power + 1) for power in range(10))
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD


@inlined
def exp(x: float) -> float:
    """Zero below -700."""
    # The series holds for positive arguments too. Adding infinity keeps a NaN.
    return exp_below_one(x) if x < 709.0 else x + math.inf


@inlined
def log(x: float) -> float:
    is_tiny = x < 1e-300
    bits = np.float64(x * 2.0**100 if is_tiny else x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # Within a factor 2**0.5 of 1.
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    c, s = _ATANH_TERMS, ratio * ratio
    s2 = s * s
    high = (c[4] + s * c[5]) + s2 * ((c[6] + s * c[7]) + s2 * (c[8] + s * c[9]))
    series = (c[0] + s * c[1]) + s2 * ((c[2] + s * c[3]) + s2 * high)
    result: Any = ratio * series + (exponent - (100.0 if is_tiny else 0.0)) * 0.6931471805599453
    result = result if x < math.inf else x
    return result if x > 0.0 else (-math.inf if x == 0.0 else math.nan)


@inlined
def log1p(x: float) -> float:
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + (lost if abs(x) < 1.0 else 0.0)


@helper
def digamma(x: float) -> float:
    """To about nine digits, which is ample for a gradient."""
    result = 0.0
    if x < 0.0:
        result, x = -math.pi / math.tan(math.pi * x), 1.0 - x
    while x < 6.0:
        result, x = result - 1.0 / x, x + 1.0
    r = 1.0 / (x * x)
    return result + math.log(x) - 0.5 / x - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
