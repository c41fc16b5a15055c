"""Sixteen float32 lanes as one value, for kernels that must keep several sums in registers.

numba vectorises only an innermost loop, so it would keep a block of a matrix product in memory.
LLVM splits these values to suit a processor with narrower registers. Offsets are into the flat
array, and are not checked. tests/app/test_interaction.py checks the kernels that use them.
"""

from collections.abc import Callable
from typing import Any, NewType

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from shortlist_index.kernels.compiler import address_of, in_every_lane

WIDTH = 16

Lanes = NewType("Lanes", object)

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    """What numba calls such a value."""


_lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    array = context.make_array(array_type)(context, builder, array)
    return address_of(builder, array, offset, _VECTOR)


def _call(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    form = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, form, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, fastmath=("fast",))


def _load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *arguments), align=4)

    return _lanes(array, types.int64), emit


def _store(_: Any, array: Any, offset: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.int64, _lanes), emit


def _splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return in_every_lane(builder, arguments[0], WIDTH)

    return _lanes(types.float32), emit


def _fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "fmuladd", _VECTOR, arguments)

    return _lanes(_lanes, _lanes, _lanes), emit


def _relu(_: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "maxnum", _VECTOR, [arguments[0], _VECTOR(None)])

    return _lanes(_lanes), emit


def _total(_: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = ir.FloatType()(-0.0)
        return _call(builder, "vector.reduce.fadd", zero.type, [zero, *arguments])

    return types.float32(_lanes), emit


load: Callable[[Any, Any], Lanes] = intrinsic(_load)
"""load(array, offset): the WIDTH values of a float32 array from that offset."""

store: Callable[[Any, Any, Lanes], None] = intrinsic(_store)
"""store(array, offset, lanes)."""

splat: Callable[[Any], Lanes] = intrinsic(_splat)
"""splat(value): that value in every lane."""

fma: Callable[[Lanes, Lanes, Lanes], Lanes] = intrinsic(_fma)
"""fma(a, b, c): a * b + c."""

relu: Callable[[Lanes], Lanes] = intrinsic(_relu)
"""relu(lanes): each negative value becomes zero."""

total: Callable[[Lanes], float] = intrinsic(_total)
"""total(lanes): their sum."""
