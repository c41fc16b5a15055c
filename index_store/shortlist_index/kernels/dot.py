"""Dot products with scattered rows. Memory is the limit, so each loop fetches well ahead."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from shortlist_index.arrays import Bytes, Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch

Weights = NDArray[np.int16]

LANES = 32
"""Codes are multiplied this many bytes at a time."""

_ROWS_AT_ONCE = 8
_BYTES_AHEAD = 8192


@kernel
def take_rows(vectors: Matrix, rows: Rows) -> Matrix:
    """The vectors of the rows, and zeros for a negative one."""
    width = vectors.shape[1]
    for row in rows:
        for column in range(0, width if row >= 0 else 0, 16):
            prefetch(vectors, row * width + column)
    taken = np.zeros((len(rows), width), np.float32)
    for position, row in enumerate(rows):
        for column in range(width if row >= 0 else 0):
            taken[position, column] = vectors[np.uint64(row), column]
    return taken


@kernel
def dot_rows(vectors: Matrix, rows: Rows, query: Floats) -> Floats:
    """Exact scores. A row's score does not depend on which rows are asked for with it."""
    width = len(query)
    ahead = _BYTES_AHEAD // (4 * width) + 1
    scores = np.empty(len(rows), np.float32)
    for position in range(-ahead, len(rows)):
        if position + ahead < len(rows):
            start = rows[position + ahead] * width
            for column in range(0, width, 16):
                prefetch(vectors, start + column)
            prefetch(vectors, start + width - 1)
        if position >= 0:
            row = np.uint64(rows[position])
            total = np.float32(0)
            for column in range(width):
                total += vectors[row, column] * query[column]
            scores[position] = total
    return scores


def _emit_dot_block(_: Any, codes: Any, starts: Any, at: Any, weights: Any, totals: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, starts, weights, totals = (
            context.make_array(signature.args[it])(context, builder, arguments[it])
            for it in (0, 1, 3, 4)
        )
        int64 = ir.IntType(64)

        def vector(bits: int, count: int = LANES) -> Any:
            return ir.VectorType(ir.IntType(bits), count)

        def load(array: Any, offset: Any, form: Any) -> Any:
            address = builder.bitcast(builder.gep(array.data, [offset]), form.as_pointer())
            return builder.load(address, align=1)

        def add_pairs(left: Any, right: Any, count: int) -> Any:
            """Of neighbours in the two vectors, end to end. LLVM has instructions for this."""
            sides = (vector(32, count)(list(range(side, 2 * count, 2))) for side in (0, 1))
            return builder.add(*(builder.shuffle_vector(left, right, it) for it in sides))

        positions = [builder.add(arguments[2], int64(row)) for row in range(_ROWS_AT_ONCE)]
        firsts = [load(starts, position, int64) for position in positions]
        slots = [cgutils.alloca_once_value(builder, vector(32, LANES // 2)(None)) for _ in firsts]
        with cgutils.for_range_slice(builder, int64(0), weights.nitems, int64(LANES)) as (at, _):
            factors = builder.sext(load(weights, at, vector(16)), vector(32))
            for first, slot in zip(firsts, slots, strict=True):
                code = builder.zext(load(codes, builder.add(first, at), vector(8)), vector(32))
                products = builder.mul(code, factors)
                pairs = add_pairs(products, products, LANES // 2)
                builder.store(builder.add(builder.load(slot), pairs), slot)
        # Summing the rows together takes three instructions a row, where one alone takes ten.
        sums = [builder.load(slot) for slot in slots]
        while len(sums) > 1:
            sums = [add_pairs(sums[at], sums[at + 1], LANES // 2) for at in range(0, len(sums), 2)]
        result = add_pairs(sums[0], sums[0], _ROWS_AT_ONCE)
        target = builder.bitcast(builder.gep(totals.data, [arguments[2]]), result.type.as_pointer())
        builder.store(result, target, align=4)

    return types.void(codes, starts, types.int64, weights, totals), emit


_dot_block: Callable[[Bytes, Offsets, int, Weights, Counts], None] = intrinsic(_emit_dot_block)
"""totals[i] = weights @ codes[starts[i] :][: len(weights)], for _ROWS_AT_ONCE i from `at`."""


@kernel
def _whole_weights(query: Floats, steps: Floats) -> tuple[Weights, float]:
    """Integers and a unit, such that `unit * weights @ code` is `query @ (steps * code)`.

    Zeros come first, to make up a multiple of LANES.
    """
    largest = np.float32(1e-30)
    for column in range(len(query)):
        largest = max(largest, abs(query[column] * steps[column]))
    unit = largest / min(32767, 2**31 // (256 * len(query)))  # The sum must fit 32 bits.
    padding = -len(query) % LANES
    weights = np.zeros(padding + len(query), np.int16)
    for column in range(len(query)):
        weights[padding + column] = np.int16(np.rint(query[column] * steps[column] / unit))
    return weights, np.float32(unit)  # type: ignore[return-value]


@kernel
def dot_codes(
    codes: Bytes,
    origins: Offsets,
    steps: Floats,
    bases: Floats,
    counts: Counts,
    cells: Rows,
    rows: Rows,
    query: Floats,
) -> Floats:
    """`bases[c] + query @ (steps * code)` for rows that are listed cell by cell, counts[c] of each.

    Row r of cell c has a byte a dimension at origins[c] + r * width. The LANES bytes before a code
    are read too, and weigh nothing.
    """
    weights, unit = _whole_weights(query, steps)
    width, padding = len(query), len(weights) - len(query)
    ahead = _ROWS_AT_ONCE * (1 + _BYTES_AHEAD // (_ROWS_AT_ONCE * width))
    starts = np.empty(len(rows) + ahead + _ROWS_AT_ONCE, np.int64)
    scores = np.empty(len(rows), np.float32)
    first = 0
    for cell in cells:
        origin, base = origins[cell] - padding, bases[cell]
        for position in range(np.uint64(first), np.uint64(first + counts[cell])):
            starts[position], scores[position] = origin + rows[position] * width, base
        first += counts[cell]
    starts[len(rows) :] = starts[len(rows) - 1] if len(rows) else 0

    totals = np.empty(len(rows) + _ROWS_AT_ONCE, np.int32)
    for at in range(-ahead, len(rows), _ROWS_AT_ONCE):
        for column in range(padding, len(weights) + 63, 64):
            for row in range(_ROWS_AT_ONCE):
                prefetch(codes, starts[np.uint64(at + ahead + row)] + min(column, len(weights) - 1))
        if at >= 0:
            _dot_block(codes, starts, at, weights, totals)
    for position in range(len(rows)):
        scores[position] += unit * np.float32(totals[position])
    return scores
