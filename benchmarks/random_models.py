"""Check the targets of many random models against the models' own log densities."""

import argparse
import ctypes
import itertools
import traceback
import warnings
from collections import Counter
from functools import cache
from typing import Any

import numba
import numpy as np
import pytensor
from pytensor.graph.basic import Variable

from pymc_allocations.targets import general, linear
from tests.harness import INTERPRETED
from tests.random_models import check_random_model

_functions: dict[int, Any] = {}
_slots = itertools.cycle(range(12))  # More than any one model needs.


@ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 5)
def _interpret(slot: int, *places: int) -> float:
    """`places` are the address and the length of each of two arrays."""
    function, dtype = _functions[slot]
    first, floats = (
        np.frombuffer(ctypes.string_at(address, 8 * length), kind)
        for address, length, kind in zip(places[::2], places[1::2], (dtype, float), strict=True)
    )
    return float(function(first, floats))


@cache
def _entry(slot: int, dtype: str) -> Any:
    def entry(first: np.ndarray, floats: np.ndarray) -> float:
        return _interpret(slot, first.ctypes.data, len(first), floats.ctypes.data, len(floats))

    vector = numba.from_dtype(np.dtype(dtype))[::1]
    return numba.cfunc(numba.float64(vector, numba.float64[::1]))(entry)


def _interpreted(first: Variable, floats: Variable, output: Variable) -> Any:
    """Stands in for `compile_callable`, which takes most of the time."""
    slot, options = next(_slots), {"on_unused_input": "ignore", **INTERPRETED}
    _functions[slot] = pytensor.function([first, floats], output, **options), first.dtype
    return _entry(slot, first.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_models", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--interpret", action="store_true", help="compile no general terms")
    args = parser.parse_args()
    if args.interpret:
        general.compile_callable = linear.compile_callable = _interpreted
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for seed in range(args.first, args.first + args.count):
        try:
            kinds = check_random_model(seed)
            counts.update([*kinds, "checked" if kinds else "without a feasible start"])
        except Exception as error:
            counts["FAILED"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1].name
            print(f"seed {seed}: {place}: {' '.join(repr(error).split())[:200]}", flush=True)
        if seed % 100 == 99 or seed == args.first + args.count - 1:
            print(f"up to seed {seed}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
