"""The inner loops of the vector search, as intrinsics, since numba cannot write them.

They name no CPU's instructions: LLVM picks the best that the machine has, such as VNNI's.
tests/index/test_kernels.py compares them with NumPy.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from shortlist_index.arrays import Bytes, Counts, Floats, Matrix, Offsets
from shortlist_index.kernels.compiler import address_of, in_every_lane, start_loading

Weights = NDArray[np.int16]
Words = NDArray[np.uint32]

LANES = 32
"""`dot_block` multiplies this many bytes of a code at a time."""
BLOCK_ROWS = 8
"""`dot_block` and `dot_floats` score this many rows in one call."""
NIBBLE_ROWS = 16
"""`dot_nibbles` scores this many rows in one call."""
BLOCK_SCORES = 64
"""`block_between` compares this many scores in one call."""

_INT64 = ir.IntType(64)


def _vector(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _load(builder: Any, array: Any, offset: Any, form: Any) -> Any:
    return builder.load(address_of(builder, array, offset, form), align=1)


def _store(builder: Any, array: Any, offset: Any, value: Any) -> None:
    builder.store(value, address_of(builder, array, offset, value.type), align=1)


def _add_pairs(builder: Any, left: Any, right: Any, count: int) -> Any:
    """Add adjacent elements of the two vectors joined. LLVM makes this a horizontal add."""
    add = builder.add if isinstance(left.type.element, ir.IntType) else builder.fadd
    sides = (_vector(32, count)(list(range(side, 2 * count, 2))) for side in (0, 1))
    return add(*(builder.shuffle_vector(left, right, side) for side in sides))


def _sum_each(builder: Any, slots: list[Any]) -> Any:
    """The sums of a block's rows. Together they take three instructions a row, and alone ten."""
    sums = [builder.load(slot) for slot in slots]
    while len(sums) > 1:
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [_add_pairs(builder, left, right, 2 * BLOCK_ROWS) for left, right in pairs]
    return _add_pairs(builder, sums[0], sums[0], BLOCK_ROWS)


def _multiply_add(builder: Any, slot: Any, left: Any, right: Any) -> None:
    """Add each pair of products to a lane of the slot: one instruction with VNNI, and else two."""
    products = builder.mul(left, right)
    pairs = _add_pairs(builder, products, products, LANES // 2)
    builder.store(builder.add(builder.load(slot), pairs), slot)


def _dot_block(_: Any, codes: Any, starts: Any, block: Any, weights: Any, totals: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, starts, weights, totals = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 1, 3, 4)
        )
        wide = _vector(32, LANES)
        positions = [builder.add(arguments[2], _INT64(row)) for row in range(BLOCK_ROWS)]
        firsts = [_load(builder, starts, position, _INT64) for position in positions]
        slots = [cgutils.alloca_once_value(builder, _vector(32, LANES // 2)(None)) for _ in firsts]
        columns = cgutils.for_range_slice(builder, _INT64(0), weights.nitems, _INT64(LANES))
        with columns as (column, _):
            factors = builder.sext(_load(builder, weights, column, _vector(16, LANES)), wide)
            for first, slot in zip(firsts, slots, strict=True):
                code = _load(builder, codes, builder.add(first, column), _vector(8, LANES))
                _multiply_add(builder, slot, builder.zext(code, wide), factors)
        _store(builder, totals, arguments[2], _sum_each(builder, slots))

    return types.void(codes, starts, types.int64, weights, totals), emit


def _dot_floats(
    _: Any, vectors: Any, starts: Any, block: Any, coming: Any, query: Any, scores: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors, starts, query, scores = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 1, 4, 5)
        )
        lanes = 2 * BLOCK_ROWS
        floats, width = ir.VectorType(ir.FloatType(), lanes), query.nitems
        firsts, laters = (
            [
                _load(builder, starts, builder.add(first, _INT64(row)), _INT64)
                for row in range(BLOCK_ROWS)
            ]
            for first in arguments[2:4]
        )
        slots = [cgutils.alloca_once_value(builder, floats(None)) for _ in firsts]

        def prefetch_at(column: Any) -> None:
            for later in laters:
                start_loading(builder, builder.gep(vectors.data, [builder.add(later, column)]))

        def add_products(column: Any, load: Callable[[Any, Any], Any]) -> None:
            prefetch_at(column)
            factors = load(query, column)
            for first, slot in zip(firsts, slots, strict=True):
                products = builder.fmul(load(vectors, builder.add(first, column)), factors)
                builder.store(builder.fadd(builder.load(slot), products), slot)

        def load_rest(array: Any, offset: Any) -> Any:
            counts = in_every_lane(builder, builder.sub(width, whole), lanes)
            mask = builder.icmp_signed("<", _vector(64, lanes)([*range(lanes)]), counts)
            address = address_of(builder, array, offset, floats)
            operands = [address, ir.IntType(32)(4), mask, floats(None)]
            form = ir.FunctionType(floats, [operand.type for operand in operands])
            name = f"llvm.masked.load.v{lanes}f32.p0"
            return builder.call(
                cgutils.get_or_insert_function(builder.module, form, name), operands
            )

        whole = builder.and_(width, _INT64(-lanes))
        with cgutils.for_range_slice(builder, _INT64(0), whole, _INT64(lanes)) as (column, _):
            add_products(column, lambda array, offset: _load(builder, array, offset, floats))
        with builder.if_then(builder.icmp_signed("<", whole, width)):
            add_products(whole, load_rest)
            prefetch_at(builder.sub(width, _INT64(1)))
        _store(builder, scores, arguments[2], _sum_each(builder, slots))

    return types.void(vectors, starts, types.int64, types.int64, query, scores), emit


def _dot_nibbles(
    _: Any,
    words: Any,
    scales: Any,
    block: Any,
    coming: Any,
    weights: Any,
    terms: Any,
    scores: Any,
    place: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words, scales, weights, scores = (
            context.make_array(signature.args[index])(context, builder, arguments[index])
            for index in (0, 1, 4, 6)
        )
        block_words = builder.mul(weights.nitems, _INT64(NIBBLE_ROWS // 4))
        start, coming = (builder.mul(block, block_words) for block in arguments[2:4])
        halves, sums, wide = _vector(16, LANES), _vector(32, NIBBLE_ROWS), _vector(32, LANES)
        slots = [cgutils.alloca_once_value(builder, sums(None)) for _ in range(4)]
        with cgutils.for_range_slice(builder, _INT64(0), weights.nitems, _INT64(4)) as (first, _):
            offset = builder.mul(first, _INT64(NIBBLE_ROWS // 4))
            start_loading(builder, builder.gep(words.data, [builder.add(coming, offset)]))
            line = _load(builder, words, builder.add(start, offset), halves)
            for nibble, slot in enumerate(slots):
                pair = _load(builder, weights, builder.add(first, _INT64(nibble)), sums.element)
                factors = builder.bitcast(in_every_lane(builder, pair, NIBBLE_ROWS), halves)
                shifted = builder.ashr(line, halves([4 * nibble] * LANES))
                _multiply_add(
                    builder, slot, builder.sext(shifted, wide), builder.sext(factors, wide)
                )
        floats = ir.VectorType(ir.FloatType(), NIBBLE_ROWS)
        total = builder.sitofp(reduce(builder.add, map(builder.load, slots)), floats)
        terms = cgutils.unpack_tuple(builder, arguments[5])
        offset, unit, base = (in_every_lane(builder, term, NIBBLE_ROWS) for term in terms)
        scale = _load(builder, scales, builder.mul(arguments[2], _INT64(NIBBLE_ROWS)), floats)
        score = builder.fmul(builder.fmul(builder.fadd(total, offset), unit), scale)
        _store(builder, scores, arguments[7], builder.fadd(score, base))

    number, terms = types.int64, types.UniTuple(types.float32, 3)
    return types.void(words, scales, number, number, weights, terms, scores, number), emit


def _block_between(_: Any, scores: Any, start: Any, low: Any, high: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scores = context.make_array(signature.args[0])(context, builder, arguments[0])
        form = ir.VectorType(arguments[2].type, BLOCK_SCORES)
        block = _load(builder, scores, arguments[1], form)
        is_integer = isinstance(form.element, ir.IntType)

        def compare(operator: str, bound: Any) -> Any:
            instruction = builder.icmp_signed if is_integer else builder.fcmp_ordered
            return instruction(operator, block, in_every_lane(builder, bound, BLOCK_SCORES))

        within = builder.and_(compare(">=", arguments[2]), compare("<", arguments[3]))
        return builder.bitcast(within, ir.IntType(BLOCK_SCORES))

    return types.uint64(scores, types.int64, scores.dtype, scores.dtype), emit


dot_block: Callable[[Bytes, Offsets, int, Weights, Counts], None] = intrinsic(_dot_block)
"""dot_block(codes, starts, block, weights, totals): for BLOCK_ROWS values of i from `block` on,
set totals[i] = weights @ codes[starts[i] :][: len(weights)]."""

dot_floats: Callable[[Matrix, Offsets, int, int, Floats, Floats], None] = intrinsic(_dot_floats)
"""dot_floats(vectors, starts, block, coming, query, scores): the same for floats, and prefetch the
rows from starts[coming] on."""

dot_nibbles: Callable[..., None] = intrinsic(_dot_nibbles)
"""dot_nibbles(words, scales, block, coming, weights, (offset, unit, base), scores, place): score a
block of four_bit.py's rows into scores[place:], and prefetch the block `coming`. A row's score is
base + scale * unit * (offset + weights @ codes)."""

block_between: Callable[[NDArray[Any], int, float, float], np.uint64] = intrinsic(_block_between)
"""block_between(scores, start, low, high): bit i is set if low <= scores[start + i] < high."""
