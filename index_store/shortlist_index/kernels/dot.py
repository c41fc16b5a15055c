"""Dot products of a query with scattered rows. They are memory-bound, so each loop prefetches."""

import numpy as np

from shortlist_index.arrays import Bytes, Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.blocks import BLOCK_ROWS, LANES, Weights, dot_block, dot_floats
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_index.kernels.magnitude import largest_magnitude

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
    """Score the rows exactly. A row's score does not depend on the other rows in the call."""
    width = len(query)
    ahead = BLOCK_ROWS * (1 + _BYTES_AHEAD // (8 * BLOCK_ROWS * width))
    starts = np.zeros(len(rows) + ahead + BLOCK_ROWS, np.int64)  # The padding scores row 0.
    for position in range(len(rows)):
        starts[position] = rows[position] * width
    for position in range(min(ahead, len(rows))):
        for column in range(0, width, 16):
            prefetch(vectors, starts[position] + column)
    scores = np.empty(len(rows) + BLOCK_ROWS, np.float32)
    for block in range(0, len(rows), BLOCK_ROWS):
        dot_floats(vectors, starts, block, block + ahead, query, scores)
    return scores[: len(rows)]


@kernel
def _quantize_query(query: Floats, steps: Floats) -> tuple[Weights, float]:
    """Integer weights and a scale, so that `scale * weights @ code` is `query @ (steps * code)`.

    The weights are padded with leading zeros to a multiple of LANES.
    """
    scaled = np.empty_like(query)
    for column in range(len(query)):
        scaled[column] = query[column] * steps[column]
    largest = largest_magnitude(scaled)
    scale = largest / min(32767, 2**31 // (256 * len(query)))  # The sum must fit 32 bits.
    padding = -len(query) % LANES
    weights = np.zeros(padding + len(query), np.int16)
    for column in range(len(query)):
        weights[padding + column] = np.int16(np.rint(scaled[column] / scale))
    return weights, np.float32(scale)  # type: ignore[return-value]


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
    """Score 8-bit codes: `bases[c] + query @ (steps * code)` for each row of cell c.

    `rows` lists counts[c] rows for each of the `cells` in turn. The code of row r in cell c starts
    at origins[c] + r * width. Up to LANES bytes before a code are read too, with a weight of zero.
    """
    weights, scale = _quantize_query(query, steps)
    width, padding = len(query), len(weights) - len(query)
    ahead = BLOCK_ROWS * (1 + _BYTES_AHEAD // (BLOCK_ROWS * width))
    starts = np.empty(len(rows) + ahead + BLOCK_ROWS, np.int64)
    scores = np.empty(len(rows), np.float32)
    first = 0
    for cell in cells:
        origin, base = origins[cell] - padding, bases[cell]
        for position in range(np.uint64(first), np.uint64(first + counts[cell])):
            starts[position], scores[position] = origin + rows[position] * width, base
        first += counts[cell]
    starts[len(rows) :] = starts[len(rows) - 1] if len(rows) else 0

    totals = np.empty(len(rows) + BLOCK_ROWS, np.int32)
    for block in range(-ahead, len(rows), BLOCK_ROWS):
        for column in range(padding, len(weights) + 63, 64):
            for row in range(BLOCK_ROWS):
                prefetch(
                    codes, starts[np.uint64(block + ahead + row)] + min(column, len(weights) - 1)
                )
        if block >= 0:
            dot_block(codes, starts, block, weights, totals)
    for position in range(len(rows)):
        scores[position] += scale * np.float32(totals[position])
    return scores
