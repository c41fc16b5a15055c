"""Dot products with scattered rows. Memory is the limit, so each loop fetches well ahead."""

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Bytes, Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.compiled import kernel, prefetch

Weights = NDArray[np.int16]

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
            for column in range(0, width, 16):
                prefetch(vectors, rows[position + ahead] * width + column)
        if position >= 0:
            row = np.uint64(rows[position])
            total = np.float32(0)
            for column in range(width):
                total += vectors[row, column] * query[column]
            scores[position] = total
    return scores


@kernel
def _whole_weights(query: Floats, steps: Floats) -> tuple[Weights, float]:
    """Integers and a unit, such that `unit * weights @ code` is `query @ (steps * code)`."""
    largest = np.float32(1e-30)
    for column in range(len(query)):
        largest = max(largest, abs(query[column] * steps[column]))
    unit = largest / min(32767, 2**31 // (256 * len(query)))  # The sum must fit 32 bits.
    weights = np.empty(len(query), np.int16)
    for column in range(len(query)):
        weights[column] = np.int16(np.rint(query[column] * steps[column] / unit))
    return weights, np.float32(unit)  # type: ignore[return-value]


@kernel
def dot_codes(codes: Bytes, starts: Offsets, steps: Floats, query: Floats) -> Floats:
    """`query @ (steps * code)` for the one-byte-a-dimension code at each start."""
    weights, unit = _whole_weights(query, steps)
    width = len(query)
    ahead = _BYTES_AHEAD // width + 1
    scores = np.empty(len(starts), np.float32)
    for position in range(-ahead, len(starts)):
        if position + ahead < len(starts):
            for column in range(0, width, 64):
                prefetch(codes, starts[position + ahead] + column)
        if position >= 0:
            start = np.uint64(starts[position])
            total = np.int32(0)
            for column in range(width):
                code = np.int32(codes[start + np.uint64(column)])
                total = np.int32(total + code * np.int32(weights[column]))
            scores[position] = unit * np.float32(total)
    return scores


@kernel
def dot_residuals(
    codes: Bytes,
    origins: Offsets,
    centroids: Matrix,
    steps: Floats,
    cells: Rows,
    counts: Counts,
    rows: Rows,
    query: Floats,
) -> Floats:
    """Approximate scores, up to a constant, of rows that are listed cell by cell.

    Row r of cell c is its centroid plus the code at origins[c] + r * width.
    """
    starts = np.empty(len(rows), np.int64)
    first = 0
    for cell in cells:
        for position in range(first, first + counts[cell]):
            starts[np.uint64(position)] = origins[cell] + rows[np.uint64(position)] * len(query)
        first += counts[cell]
    scores = dot_codes(codes, starts, steps, query)
    centroid_scores = dot_rows(centroids, cells, query)
    first = 0
    for at, cell in enumerate(cells):
        for position in range(first, first + counts[cell]):
            scores[np.uint64(position)] += centroid_scores[at]
        first += counts[cell]
    return scores
