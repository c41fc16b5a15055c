"""How loops are compiled, and two instructions that numba lacks."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALARS = {int: types.int64, float: types.float32}


def kernel(function: Function) -> Function:
    """For the request path: compile at import, for the annotated types of contiguous arrays.

    Left to itself numba compiles on first use, and again for each mix of mapped (read-only)
    and fresh arrays, which would stall a request for a second.
    """
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(_numba_type(parameter.annotation) for parameter in parameters)
    compiler = numba.njit(signature, cache=True, nogil=True, fastmath=True, error_model="numpy")
    return cast(Function, compiler(function))


def lazy_kernel(function: Function) -> Function:
    """For a build's loops: compile at first use, so that a server, which runs none, never pays."""
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    shape, dtype = get_args(annotation)
    element = numba.from_dtype(get_args(dtype)[0])
    return types.Array(element, 2 if shape == tuple[int, int] else 1, "C", readonly=True)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    start = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [offset]), cgutils.voidptr_t)


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature.args[0], *arguments)
        int32 = ir.IntType(32)
        form = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        instruction = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
        for_reading, into_every_level, of_data = int32(0), int32(3), int32(1)
        builder.call(instruction, [address, for_reading, into_every_level, of_data])

    return types.void(array, types.int64), emit


def _copy_bytes(_: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to = _address(context, builder, signature.args[0], *arguments[:2])
        origin = _address(context, builder, signature.args[2], *arguments[2:4])
        cgutils.raw_memcpy(builder, to, origin, arguments[4], 1)
        return builder.add(arguments[1], arguments[4])

    return types.int64(target, types.int64, source, types.int64, types.int64), emit


prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""prefetch(array, offset): start to load array.flat[offset] into the cache."""

copy_bytes: Callable[[Any, Any, Any, Any, Any], int] = intrinsic(_copy_bytes)
"""copy_bytes(target, at, source, start, count): copy, unchecked, and return at + count."""
