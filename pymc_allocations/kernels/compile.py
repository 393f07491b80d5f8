"""Compile kernels on first use, cache them on disk, and call them by address."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from pymc_allocations.kernels.state import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels neither allocate nor raise. Full fastmath would assume that infinities never occur.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "fastmath": {"contract"}}


def _source_hash() -> str:
    package = Path(__file__).parents[1]
    folders = ("kernels", "families", "targets", "moves")
    files = sorted(file for folder in folders for file in (package / folder).glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


_SOURCE_HASH = _source_hash()


def helper(function: Function) -> Function:
    """Let kernels call `function`."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """A `helper` for inner loops."""
    return register_jitable(**_OPTIONS, forceinline=True)(function)


def view(function: Function) -> Function:
    """A `helper` that returns part of an array, which numba allows only with reference counts."""
    return numba.njit(inline="always")(function)


def summing(function: Function) -> Function:
    """A `helper` whose sums may be reordered, which lets them vectorise."""
    options = _OPTIONS | {"fastmath": {"contract", "reassoc", "nsz"}}
    return register_jitable(**options, forceinline=True)(function)


class kernel:
    """A function with an address, typed by its annotations.

    Python can call it if it takes only states and numbers.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        # numba checks only the function's own file, and would serve stale helpers.
        function.__qualname__ += f"_{_SOURCE_HASH}"
        self._function = function

    @cached_property
    def _signature(self) -> Any:
        *arguments, result = get_type_hints(self._function, include_extras=True).values()
        return numba_type(result)(*map(numba_type, arguments))

    @cached_property
    def compiled(self) -> Any:
        try:
            return numba.cfunc(self._signature, cache=True, **_OPTIONS)(self._function)
        except RuntimeError:  # Neither the install nor the user's cache folder can be written.
            return numba.cfunc(self._signature, **_OPTIONS)(self._function)

    @property
    def address(self) -> int:
        return self.compiled.address

    @cached_property
    def _entry(self) -> Callable[..., Any]:
        numbers = {types.float64: ctypes.c_double, types.int64: ctypes.c_int64, types.void: None}
        kinds = (self._signature.return_type, *self._signature.args)
        c_types: list[Any] = [numbers.get(kind, ctypes.c_void_p) for kind in kinds]
        return ctypes.CFUNCTYPE(*c_types)(self.address)

    def __call__(self, *arguments: Any) -> Any:
        return self._entry(*arguments)


def _caller(result: types.Type) -> Any:
    @intrinsic
    def call_address(_: Any, address: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            passed = [builder.extract_value(values[1], i) for i in range(len(arguments))]
            returned = ir.VoidType() if result == types.void else context.get_value_type(result)
            pointer = ir.FunctionType(returned, [value.type for value in passed]).as_pointer()
            outcome = builder.call(builder.inttoptr(values[0], pointer), passed)
            return context.get_dummy_value() if result == types.void else outcome

        return result(address, arguments), generate

    return call_address


# `call(address, arguments)` returns the kernel's float; `run` is for kernels that return nothing.
call = _caller(types.float64)
run = _caller(types.void)
