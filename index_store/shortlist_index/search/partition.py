"""The k-means clustering of item vectors into the cells (inverted lists) of an IVF index.

A release numbers its items cell by cell. Each cell is then a contiguous range of rows in every
table and every filter's bitmap, and the items of one answer lie close together in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shortlist_index.arrays import Bytes, Floats, Matrix, Offsets, Rows, unit_length

CHUNK_ROWS = 100_000

_MAX_CELLS = 8192
"""The time that k-means takes grows with the square of the cell count."""
_SAMPLE_PER_CELL = 40
_KMEANS_ROUNDS = 8
_ROWS_IN_CACHE = 256
_CELLS_PER_GROUP = 64


class Partition(NamedTuple):
    """The cells of an IVF index: their centroids, and the range of rows in each."""

    centroids: Matrix
    boundaries: Offsets
    """Cell c holds the rows from boundaries[c] up to boundaries[c + 1]. None is empty."""

    def cells_of(self, rows: Rows) -> Offsets:
        return np.searchsorted(self.boundaries, rows, side="right") - 1


def partition(count: int, read: Callable[[Rows], Matrix]) -> tuple[Rows, Partition]:
    """Cluster the vectors. Return the order that sorts them by cell, and the cells."""
    cell_count = max(1, min(round(4 * count**0.5), count // 64, _MAX_CELLS))
    sample = read(sample_rows(count, _SAMPLE_PER_CELL * cell_count))
    centroids = _kmeans(sample, cell_count)
    assign = _assigner(sample, centroids)
    cells, lengths = np.empty(count, np.int32), np.empty(count, np.float32)
    for rows in chunks(np.arange(count, dtype=np.int32)):
        vectors = read(rows)
        cells[rows], lengths[rows] = assign(vectors), np.linalg.norm(vectors, axis=1)
    sizes = np.bincount(cells, minlength=cell_count)
    used = sizes > 0
    # The mean of a scattered cell is short, which would rank the cell below its best rows.
    mean_lengths = np.bincount(cells, lengths, cell_count)[used] / sizes[used]
    stretched: Any = unit_length(centroids[used]) * mean_lengths[:, None]
    codes, lowest, steps = quantize(stretched)
    centroids = (lowest + steps * codes).astype(np.float32)  # Exact as 8-bit codes.
    order = np.argsort(cells, kind="stable").astype(np.int32)
    return order, Partition(centroids, np.concatenate([[0], np.cumsum(sizes[used])]))


def quantize(vectors: Matrix) -> tuple[Bytes, Floats, Floats]:
    """Return 8-bit `codes`, `lowest` and `steps`: `lowest + steps * codes` is the vectors."""
    lowest = vectors.min(axis=0)
    steps = np.maximum((vectors.max(axis=0) - lowest) / 255, np.float32(1e-30))
    return np.rint((vectors - lowest) / steps).astype(np.uint8), lowest, steps


def _kmeans(sample: Matrix, count: int) -> Matrix:
    """Lloyd's algorithm. NumPy's BLAS runs it three times as fast as the BLAS in Faiss's wheel."""
    centroids = sample[sample_rows(len(sample), count)]
    for _ in range(_KMEANS_ROUNDS):
        cells = nearest(sample, centroids)
        order = np.argsort(cells)
        used, starts = np.unique(cells[order], return_index=True)
        centroids[used] = [sample[rows].mean(axis=0) for rows in np.split(order, starts[1:])]
    return centroids


def _assigner(sample: Matrix, centroids: Matrix) -> Callable[[Matrix], Rows]:
    """Return a function that assigns vectors to cells in two levels, to save comparisons.

    It finds a vector's nearest group of centroids. It then compares the vector only with the cells
    that hold the sample's vectors from that group.
    """
    group_centroids = _kmeans(centroids, 1 + len(centroids) // _CELLS_PER_GROUP)
    sample_groups, sample_cells = nearest(sample, group_centroids), nearest(sample, centroids)
    known = np.unique(sample_groups)
    choices = [np.unique(sample_cells[sample_groups == group]) for group in known]

    def assign(vectors: Matrix) -> Rows:
        cells, groups = np.empty(len(vectors), np.int32), nearest(vectors, group_centroids[known])
        for group, likely in enumerate(choices):
            members = np.flatnonzero(groups == group)
            cells[members] = likely[nearest(vectors[members], centroids[likely])]
        return cells

    return assign


def nearest(vectors: Matrix, centroids: Matrix) -> Rows:
    """The number of the centroid that is nearest to each vector."""
    columns, half_squares = centroids.T.copy(), (centroids**2).sum(axis=1) / 2
    found = np.empty(len(vectors), np.int32)
    for start in range(0, len(vectors), _ROWS_IN_CACHE):
        similarity = vectors[start : start + _ROWS_IN_CACHE] @ columns
        similarity -= half_squares
        found[start : start + _ROWS_IN_CACHE] = similarity.argmax(axis=1)
    return found


def chunks(rows: Rows) -> list[Rows]:
    return [rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS)]


def sample_rows(count: int, at_most: int) -> Rows:
    rows = np.random.default_rng(0).choice(count, min(count, at_most), replace=False)
    return np.sort(rows).astype(np.int32)
