"""The decorators that compile kernels, and four intrinsics for instructions that numba lacks.

The intrinsics are the project's only LLVM IR, and tests/index/test_kernels.py compares them with
NumPy. `dot_block` and `block_between` are the inner loops of the `ivf-sq` search. With them it
takes 87 µs on GloVe at k = 100, against 139 µs for Faiss's fast-scan (docs/vector-search.md). No
intrinsic has been timed on its own.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from shortlist_index.arrays import Bytes, Counts, Floats, Offsets
from shortlist_index.kernels.cache import CompileProgress, enable_cache

Function = TypeVar("Function", bound=Callable[..., Any])
Weights = NDArray[np.int16]

LANES = 32
"""`dot_block` multiplies this many bytes of a code at a time."""
BLOCK_ROWS = 8
"""`dot_block` scores this many rows in one call."""
BLOCK_SCORES = 64
"""`block_between` compares this many scores in one call."""

_SCALARS = {int: types.int64, float: types.float32}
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
    """Only an array named `out` may be written to."""
    if parameter.annotation in _SCALARS:
        return _SCALARS[parameter.annotation]
    shape, dtype = get_args(parameter.annotation)
    element = numba.from_dtype(get_args(dtype)[0])
    rank = 2 if shape == tuple[int, int] else 1
    return types.Array(element, rank, "C", readonly=parameter.name != "out")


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


def _copy_bytes(_: Any, target: Any, offset: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to = _address(context, builder, signature.args[0], *arguments[:2])
        origin = _address(context, builder, signature.args[2], *arguments[2:4])
        cgutils.raw_memcpy(builder, to, origin, arguments[4], 1)
        return builder.add(arguments[1], arguments[4])

    return types.int64(target, types.int64, source, types.int64, types.int64), emit


def _dot_block(_: Any, codes: Any, starts: Any, block: Any, weights: Any, totals: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, starts, weights, totals = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 1, 3, 4)
        )
        int64 = ir.IntType(64)

        def vector(bits: int, count: int = LANES) -> Any:
            return ir.VectorType(ir.IntType(bits), count)

        def load(array: Any, offset: Any, form: Any) -> Any:
            address = builder.bitcast(builder.gep(array.data, [offset]), form.as_pointer())
            return builder.load(address, align=1)

        def add_pairs(left: Any, right: Any, count: int) -> Any:
            """Add adjacent elements of the two vectors joined. LLVM makes this a horizontal add."""
            sides = (vector(32, count)(list(range(side, 2 * count, 2))) for side in (0, 1))
            return builder.add(*(builder.shuffle_vector(left, right, side) for side in sides))

        positions = [builder.add(arguments[2], int64(row)) for row in range(BLOCK_ROWS)]
        firsts = [load(starts, position, int64) for position in positions]
        slots = [cgutils.alloca_once_value(builder, vector(32, LANES // 2)(None)) for _ in firsts]
        columns = cgutils.for_range_slice(builder, int64(0), weights.nitems, int64(LANES))
        with columns as (column, _):
            factors = builder.sext(load(weights, column, vector(16)), vector(32))
            for first, slot in zip(firsts, slots, strict=True):
                code = builder.zext(load(codes, builder.add(first, column), vector(8)), vector(32))
                products = builder.mul(code, factors)
                pairs = add_pairs(products, products, LANES // 2)
                builder.store(builder.add(builder.load(slot), pairs), slot)
        # Summing the rows together takes three instructions a row, where one alone takes ten.
        sums = [builder.load(slot) for slot in slots]
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [add_pairs(left, right, LANES // 2) for left, right in pairs]
        result = add_pairs(sums[0], sums[0], BLOCK_ROWS)
        target = builder.bitcast(builder.gep(totals.data, [arguments[2]]), result.type.as_pointer())
        builder.store(result, target, align=4)

    return types.void(codes, starts, types.int64, weights, totals), emit


def _block_between(_: Any, scores: Any, start: Any, low: Any, high: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats = ir.VectorType(ir.FloatType(), BLOCK_SCORES)
        lanes = ir.VectorType(ir.IntType(32), BLOCK_SCORES)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), floats.as_pointer())
        block = builder.load(address, align=4)

        def compare(operator: str, bound: Any) -> Any:
            first = builder.insert_element(floats(None), bound, ir.IntType(32)(0))
            everywhere = builder.shuffle_vector(first, first, lanes(None))
            return builder.fcmp_ordered(operator, block, everywhere)

        within = builder.and_(compare(">=", arguments[2]), compare("<", arguments[3]))
        return builder.bitcast(within, ir.IntType(BLOCK_SCORES))

    return types.uint64(scores, types.int64, types.float32, types.float32), emit


prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""prefetch(array, offset): start to load array.flat[offset] into the cache."""

copy_bytes: Callable[[Any, Any, Any, Any, Any], int] = intrinsic(_copy_bytes)
"""copy_bytes(target, offset, source, start, count): copy unchecked, and return offset + count."""

dot_block: Callable[[Bytes, Offsets, int, Weights, Counts], None] = intrinsic(_dot_block)
"""dot_block(codes, starts, block, weights, totals): for BLOCK_ROWS values of i from `block` on,
set totals[i] = weights @ codes[starts[i] :][: len(weights)]."""

block_between: Callable[[Floats, int, float, float], np.uint64] = intrinsic(_block_between)
"""block_between(scores, start, low, high): bit i is set if low <= scores[start + i] < high."""
