"""Records of arrays that compiled code reaches through one pointer.

A move calls the terms of a target by address, so every move and every term compiles once,
whatever model combines them. That needs state of any layout behind a plain pointer, without
reference counts: `State`. Python owns the arrays and keeps them alive.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, dataclass_transform, get_type_hints

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

Floats = Annotated[np.ndarray, types.float64[::1]]
Floats2 = Annotated[np.ndarray, types.float64[:, ::1]]
Floats3 = Annotated[np.ndarray, types.float64[:, :, ::1]]
Ints = Annotated[np.ndarray, types.int64[::1]]
Ints2 = Annotated[np.ndarray, types.int64[:, ::1]]
Generator = Annotated[np.random.Generator, types.npy_rng]

_GENERATOR_CALLS = ("next_uint64", "next_uint32", "next_double")


def aligned_zeros(*shape: int) -> np.ndarray:
    """Floats that begin on a cache line, so that no vector load straddles two."""
    buffer = np.zeros(math.prod(shape) + 7)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + math.prod(shape)].reshape(shape)


def numba_type(hint: Any) -> types.Type:
    """Translate an annotation."""
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    if issubclass(hint, State):
        return hint.pointer_type
    return {int: types.int64, float: types.float64, type(None): types.void}[hint]


class _Pointer(types.Type):
    def __init__(self, name: str, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        super().__init__(name)

    def offset(self, field: str) -> int:
        names = list(self.fields)
        return sum(_width(self.fields[name]) for name in names[: names.index(field)])


def _width(kind: types.Type) -> int:
    if isinstance(kind, types.Array):
        return 1 + kind.ndim
    return 1 + len(_GENERATOR_CALLS) if kind == types.npy_rng else 1


def _words(value: Any, kind: Any) -> list[int]:
    if isinstance(kind, types.Array):
        if (value.dtype.name, value.ndim) != (kind.dtype.name, kind.ndim):
            raise TypeError(f"expected {kind}, got {value.dtype} with {value.ndim} axes")
        if not value.flags.c_contiguous:
            raise TypeError("expected a C-contiguous array")
        return [value.ctypes.data, *value.shape]
    if kind == types.npy_rng:
        source = value.bit_generator.ctypes
        calls = [ctypes.cast(getattr(source, name), ctypes.c_void_p) for name in _GENERATOR_CALLS]
        return [source.state_address, *(call.value or 0 for call in calls)]
    if kind == types.float64:
        return [int(np.float64(value).view(np.int64))]
    return [int(value)]


@dataclass_transform(eq_default=False)
class State:
    """A dataclass that kernels take as an argument.

    Fields are arrays, integers, floats, a generator or other states. Kernels may assign to a
    number, but only kernels see the new value; what Python reads back belongs in an array.
    """

    pointer_type: ClassVar[_Pointer]

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False)
        hints = get_type_hints(cls, include_extras=True)
        del hints["pointer_type"]
        fields = {name: numba_type(hint) for name, hint in hints.items()}
        cls.pointer_type = _Pointer(f"{cls.__module__}.{cls.__name__}", fields)

    def __post_init__(self) -> None:
        fields = self.pointer_type.fields.items()
        words = [word for name, kind in fields for word in _words(getattr(self, name), kind)]
        self._header = np.array(words, np.int64)
        self._address: int = self._header.ctypes.data
        self._as_parameter_ = ctypes.c_void_p(self._address)

    def __int__(self) -> int:
        return self._address

    def __reduce__(self) -> Any:
        raise TypeError("a State holds addresses that mean nothing in another process")


@register_model(_Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Pointer) -> None:
        super().__init__(manager, kind, cgutils.intp_t)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = _Pointer

    def generic_resolve(self, pointer: _Pointer, field: str) -> types.Type | None:
        return pointer.fields.get(field)


def _slot(builder: Any, address: Any, position: int, held: Any) -> Any:
    return builder.inttoptr(builder.add(address, address.type(8 * position)), held.as_pointer())


@lower_getattr_generic(_Pointer)
def _read(context: Any, builder: Any, pointer: _Pointer, address: Any, field: str) -> Any:
    kind, offset = pointer.fields[field], pointer.offset(field)

    def word(position: int, held: Any = cgutils.intp_t) -> Any:
        loaded = builder.load(_slot(builder, address, offset + position, held))
        if not isinstance(kind, types.Number):  # Never assigned, so it need not be read again.
            loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder)
        shape = [word(1 + axis) for axis in range(kind.ndim)]
        strides = [cgutils.intp_t(8)]
        for length in shape[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        data = word(0, array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=8, meminfo=None
        )
        return array._getvalue()
    if kind == types.npy_rng:
        source = cgutils.create_struct_proxy(types.npy_bitgen)(context, builder)
        source.state = source.state_address = word(0)
        for position, name in enumerate(_GENERATOR_CALLS, 1):
            setattr(source, f"fnptr_{name}", word(position))
        generator = cgutils.create_struct_proxy(kind)(context, builder)
        generator.bit_generator = source._getvalue()
        return generator._getvalue()
    return word(0, context.get_value_type(kind))


@lower_setattr_generic(_Pointer)
def _write(context: Any, builder: Any, signature: Any, arguments: Any, field: str) -> None:
    (pointer, given), (address, value) = signature.args, arguments
    value = context.cast(builder, value, given, pointer.fields[field])
    builder.store(value, _slot(builder, address, pointer.offset(field), value.type))
