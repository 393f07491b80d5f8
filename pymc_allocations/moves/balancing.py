"""Balancing functions: those with g(r) = r g(1 / r), which weigh a neighbour by its ratio r."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from pymc_allocations.kernels.compile import call, inlined
from pymc_allocations.kernels.numerics import exp_below_one

NAMES = ("barker", "sqrt", "min", "max", "uniform")
BARKER, SQRT, MIN, MAX, UNIFORM, CUSTOM = range(6)

# Beyond this log ratio g stays level, which keeps it balanced and every sum of weights finite.
_LEVEL_FROM = 100.0
_CHECKED = np.exp([0.0, 0.01, 0.1, 0.3, 0.7, 1, 1.5, 2, 3, 5, 10, 20])


@inlined
def balanced_weight(kind: int, address: int, log_ratio: float) -> float:
    """g is read only where r >= 1, and mirrored, so that the balance is exact."""
    fall, rise = exp_below_one(-abs(log_ratio)), min(abs(log_ratio), _LEVEL_FROM)
    if kind == BARKER:
        uphill = 1 / (1 + fall)
    elif kind == MIN:
        uphill = 1.0
    elif kind == CUSTOM:
        uphill = call(address, (math.exp(rise),))
        uphill = uphill if 0 < uphill < 1e200 else 0.0
    else:
        uphill = math.exp(0.5 * rise if kind == SQRT else rise)
    return uphill if log_ratio >= 0 else uphill * fall


@dataclass(frozen=True)
class Balancing:
    """A checked balancing function.

    One that `can_stick` is far from level at large ratios. Away from a mode it then proposes
    steps uphill that are all but never accepted, or fails to propose them.
    """

    name: str
    kind: int
    can_stick: bool
    function: Callable[[float], float] | None = None

    @classmethod
    def of(cls, balancing: str | Callable[[float], float]) -> "Balancing":
        if isinstance(balancing, str) and balancing in NAMES:
            kind = NAMES.index(balancing)
            return cls(balancing, kind, kind in (SQRT, MAX))
        if not callable(balancing):
            raise ValueError(
                f"balancing must be a function or one of {', '.join(map(repr, NAMES))}, "
                f"not {balancing!r}."
            )
        name = getattr(balancing, "__name__", type(balancing).__name__)
        for r in _CHECKED.tolist():
            up, down = float(balancing(r)), float(balancing(1 / r))
            if not (0 < up < math.inf and math.isclose(up, r * down, rel_tol=1e-6)):
                raise ValueError(
                    f"The balancing function '{name}' must be positive, with g(r) = r g(1/r). "
                    f"At r = {r:.4g}, g(r) is {up:.6g} and r g(1/r) is {r * down:.6g}."
                )
        growth = balancing(_CHECKED[-1].item()) / balancing(1.0)
        return cls(name, CUSTOM, not 0.1 < growth < 10, balancing)

    def compile(self) -> tuple[int, Any]:
        """The address of the user's function, and an object that keeps it valid."""
        if (function := self.function) is None:
            return 0, None
        try:
            compiled = numba.cfunc("float64(float64)", error_model="numpy")(function)
            return compiled.address, compiled
        except Exception:  # Whatever numba cannot compile, the interpreter can still run.
            pass

        def guarded(ratio: float) -> float:
            try:
                return float(function(ratio))
            except ArithmeticError:
                return 0.0

        callback = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(guarded)
        return ctypes.cast(callback, ctypes.c_void_p).value or 0, callback
