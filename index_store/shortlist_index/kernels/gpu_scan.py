"""The GPU's kernels: a scan of 8-bit codes on tensor cores, and the choice of its thresholds.

The scan scores, compares, filters and appends in one pass, so no score is ever written out unless
it is a hit. A warp holds one tile of 16 rows in registers, and multiplies it by each group of 8
queries in turn. `pack_rows` and `pack_queries` store the codes in the order that the warp's lanes
want them, so every load is coalesced and no shared memory is needed.

The kernels are plain functions, which `Gpu.kernels` compiles and the tests also simulate. Both
loop over their work, so any grid of whole warps gives the same result.
"""

# numba.cuda makes its names at import, where mypy cannot see them.
# mypy: disable-error-code="attr-defined"

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic
from numpy.typing import NDArray

WARP = 32
TILE_ROWS = 16
GROUP_QUERIES = 8
STEP_COLUMNS = 32
"""One instruction multiplies TILE_ROWS rows by GROUP_QUERIES queries over this many columns."""

HEADER = 2
"""A query's part of the output holds its hit count and threshold, then rows, then scores."""

Array = Any
"""A one-dimensional array on the device."""
Sums = tuple[np.int32, np.int32, np.int32, np.int32]
Multiply = Callable[[int, int, int, Sums], Sums]

_LONGS, _INTS, _FLOATS = types.int64[::1], types.int32[::1], types.float32[::1]
SCAN_SIGNATURE = (
    *(_LONGS, _FLOATS, _LONGS, _FLOATS, _LONGS, _LONGS),
    *[types.int64] * 5,
    *(_FLOATS, _INTS, _FLOATS),
)
THRESHOLDS_SIGNATURE = (_FLOATS, _INTS, *[types.int64] * 3, _FLOATS, _INTS, _FLOATS)


def pack_rows(codes: NDArray[np.int8]) -> NDArray[np.int64]:
    """Order whole tiles as [tile, step, half of the step, lane].

    Lane 4r + c gets four bytes of row r, then the same four of row r + 8, from column 4c of a half.
    """
    tiles = codes.view(np.int32).reshape(-1, 2, 8, codes.shape[1] // STEP_COLUMNS, 2, 4)
    return tiles.transpose(0, 3, 4, 2, 5, 1).ravel().view(np.int64)


def pack_queries(codes: NDArray[np.int8]) -> NDArray[np.int64]:
    """Order whole groups as [group, step, lane].

    Lane 4q + c gets four bytes of query q from column 4c of each half of a step.
    """
    groups = codes.view(np.int32).reshape(-1, 8, codes.shape[1] // STEP_COLUMNS, 2, 4)
    return groups.transpose(0, 2, 1, 4, 3).ravel().view(np.int64)


_AMPERE = """
mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32
    {$0, $1, $2, $3}, {a0, a1, a2, a3}, {b0, b1}, {$0, $1, $2, $3};
"""
_TURING = """
mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$0, $1}, {a0}, {b0}, {$0, $1};
mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$2, $3}, {a1}, {b0}, {$2, $3};
mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$0, $1}, {a2}, {b1}, {$0, $1};
mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$2, $3}, {a3}, {b1}, {$2, $3};
"""
_UNPACK = """
.reg .b32 a0, a1, a2, a3, b0, b1;
mov.b64 {a0, a1}, $4;
mov.b64 {a2, a3}, $5;
mov.b64 {b0, b1}, $6;
"""


def tensor_core_multiply(capability: tuple[int, int]) -> Multiply:
    """A device function that adds one step's products to the sums. A whole warp must call it.

    Lane 4r + c holds the sums of row r with queries 2c and 2c + 1, and then those of row r + 8.
    """
    assembly = "{" + _UNPACK + (_AMPERE if capability >= (8, 0) else _TURING) + "}"
    sums_type = types.UniTuple(types.int32, 4)

    def generate(context: Any, builder: Any, _: object, arguments: Any) -> Any:
        *fragments, sums = arguments
        operands = [*fragments, *(builder.extract_value(sums, index) for index in range(4))]
        returned = ir.LiteralStructType([ir.IntType(32)] * 4)
        function = ir.FunctionType(returned, [operand.type for operand in operands])
        instruction = ir.InlineAsm(function, assembly, "=r,=r,=r,=r,l,l,l,0,1,2,3", True)
        # `convergent` stops the optimiser from copying it into branches that split the warp.
        result = builder.call(instruction, operands, attrs=("convergent",))
        parts = [builder.extract_value(result, index) for index in range(4)]
        return context.make_tuple(builder, sums_type, parts)

    def multiply(typing_context: Any, first: Any, second: Any, queries: Any, sums: Any) -> Any:
        return sums_type(types.int64, types.int64, types.int64, sums_type), generate

    return intrinsic(multiply)


def scan_kernel(steps: int, multiply: Multiply) -> Callable[..., None]:
    """The scan for codes of `steps` steps. That is a constant, so a tile stays in registers."""
    halves = 2 * steps

    def scan(
        codes: Array,
        scales: Array,
        queries: Array,
        thresholds: Array,
        filters: Array,
        filter_starts: Array,
        batch: int,
        row_count: int,
        stride: int,
        buckets: int,
        capacity: int,
        out_maxima: Array,
        out: Array,
        out_floats: Array,
    ) -> None:
        """Find the allowed rows that reach each query's threshold.

        `codes` holds every `stride`-th row. With a stride of 1, hits are appended to `out`, and
        those past `capacity` are only counted. Otherwise the codes are a sample, and only the best
        score in each of `buckets` (a power of two) is kept. Padding queries have a threshold of
        infinity. `out_floats` is the memory of `out`, seen as floats.
        """
        lane, zero = cuda.threadIdx.x & 31, np.int32(0)
        fragments = cuda.local.array(halves, np.int64)
        for tile in range(cuda.grid(1) >> 5, len(scales) // TILE_ROWS, cuda.gridsize(1) >> 5):
            for half in range(halves):
                fragments[half] = codes[np.uint64((tile * halves + half) * WARP + lane)]
            upper = tile * TILE_ROWS + (lane >> 2)
            upper_scale, lower_scale = scales[np.uint64(upper)], scales[np.uint64(upper + 8)]
            for group in range((batch + GROUP_QUERIES - 1) // GROUP_QUERIES):
                cuda.syncwarp(0xFFFFFFFF)  # Lanes that had hits must rejoin the others.
                sums = (zero, zero, zero, zero)
                for step in range(steps):
                    packed = queries[np.uint64((group * steps + step) * WARP + lane)]
                    sums = multiply(fragments[2 * step], fragments[2 * step + 1], packed, sums)
                left = group * GROUP_QUERIES + 2 * (lane & 3)
                scores = (
                    np.float32(sums[0]) * upper_scale,
                    np.float32(sums[1]) * upper_scale,
                    np.float32(sums[2]) * lower_scale,
                    np.float32(sums[3]) * lower_scale,
                )
                low, next_low = thresholds[np.uint64(left)], thresholds[np.uint64(left + 1)]
                hits = (
                    scores[0] >= low,
                    scores[1] >= next_low,
                    scores[2] >= low,
                    scores[3] >= next_low,
                )
                if not hits[0] | hits[1] | hits[2] | hits[3]:  # Nearly always.
                    continue
                reached = hits[0] + 2 * hits[1] + 4 * hits[2] + 8 * hits[3]
                while reached:
                    index = cuda.ffs(reached) - 1
                    reached &= reached - 1
                    query, position = left + (index & 1), upper + 4 * (index & 2)
                    row, score = position * stride, scores[index & 3]
                    if row >= row_count:
                        continue
                    if not filters[filter_starts[query] + (row >> 6)] >> (row & 63) & 1:
                        continue
                    if stride > 1:
                        bucket = query * buckets + (position & (buckets - 1))
                        if score > out_maxima[bucket]:  # A stale value costs only an atomic.
                            cuda.atomic.max(out_maxima, bucket, score)
                    else:
                        start = query * (HEADER + 2 * capacity)
                        place = cuda.atomic.add(out, start, 1)
                        if place < capacity:
                            out[start + HEADER + place] = row
                            out_floats[start + HEADER + capacity + place] = score

    return scan


def choose_thresholds(
    maxima: Array,
    ranks: Array,
    batch: int,
    buckets: int,
    capacity: int,
    out_thresholds: Array,
    out: Array,
    out_floats: Array,
) -> None:
    """Set each query's threshold to its bucket maximum of that rank, and write its header.

    A rank of 0 keeps the threshold that was given. Ties are broken by position, so exactly one
    thread writes for each query.
    """
    for bucket in range(cuda.grid(1), batch * buckets, cuda.gridsize(1)):
        query = bucket // buckets
        first, wanted, score = query * buckets, ranks[query], maxima[bucket]
        rank, other = 1, first
        while rank <= wanted and other < first + buckets:
            if maxima[other] > score or (maxima[other] == score and other < bucket):
                rank += 1
            other += 1
        if rank == wanted or (wanted == 0 and bucket == first):
            if wanted:
                out_thresholds[query] = score
            start = query * (HEADER + 2 * capacity)
            out[start] = 0
            out_floats[start + 1] = out_thresholds[query]
