"""The decorators that compile kernels, and two intrinsics for instructions that numba lacks."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shortlist_index.kernels.cache import CompileProgress, enable_cache

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALARS = {int: types.int64, float: types.float32}
_INT32 = ir.IntType(32)
_progress = CompileProgress()


def kernel(function: Function) -> Function:
    """Compile a request-path function at import, for contiguous arrays of its annotated types.

    By default numba compiles on first use, and again for each mix of read-only (mapped) and
    writable arrays, which would stall a request for a second.
    """
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(map(_numba_type, parameters))
    dispatcher = _dispatcher(function, fastmath=True, error_model="numpy")
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    _progress.note(dispatcher)
    return cast(Function, dispatcher)


def lazy_kernel(function: Function) -> Function:
    """Compile a build-time function on first use, so that a server never compiles it."""
    return cast(Function, _dispatcher(function))


def _dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    enable_cache(dispatcher)
    return dispatcher


def _numba_type(parameter: inspect.Parameter) -> Any:
    """Only an array whose name starts with `out` may be written to."""
    if parameter.annotation in _SCALARS:
        return _SCALARS[parameter.annotation]
    shape, dtype = get_args(parameter.annotation)
    element = numba.from_dtype(get_args(dtype)[0])
    rank = 2 if shape == tuple[int, int] else 1
    return types.Array(element, rank, "C", readonly=not parameter.name.startswith("out"))


def address_of(builder: Any, array: Any, offset: Any, form: Any) -> Any:
    """Emit a pointer to a value of that LLVM type, at `array.flat[offset]`."""
    return builder.bitcast(builder.gep(array.data, [offset]), form.as_pointer())


def in_every_lane(builder: Any, number: Any, count: int) -> Any:
    """Emit a vector of that many copies."""
    first = builder.insert_element(ir.VectorType(number.type, count)(None), number, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, count)(None))


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    array = context.make_array(array_type)(context, builder, array)
    return address_of(builder, array, offset, ir.IntType(8))


def start_loading(builder: Any, pointer: Any) -> None:
    """Emit a prefetch, from inside an intrinsic."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    form = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    instruction = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
    for_reading, into_every_level, of_data = _INT32(0), _INT32(3), _INT32(1)
    builder.call(instruction, [address, for_reading, into_every_level, of_data])


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start_loading(builder, _address(context, builder, signature.args[0], *arguments))

    return types.void(array, types.int64), emit


def _copy_bytes(_: Any, target: Any, offset: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to = _address(context, builder, signature.args[0], *arguments[:2])
        origin = _address(context, builder, signature.args[2], *arguments[2:4])
        cgutils.raw_memcpy(builder, to, origin, arguments[4], 1)
        return builder.add(arguments[1], arguments[4])

    return types.int64(target, types.int64, source, types.int64, types.int64), emit


prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""prefetch(array, offset): start to load array.flat[offset] into the cache."""

copy_bytes: Callable[[Any, Any, Any, Any, Any], int] = intrinsic(_copy_bytes)
"""copy_bytes(target, offset, source, start, count): copy unchecked, and return offset + count."""
