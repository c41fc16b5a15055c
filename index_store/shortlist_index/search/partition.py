"""Grouping similar vectors into cells.

A release numbers its items cell by cell. A cell is then a run of rows in every table and in every
filter's bitmap, and the items of one answer lie close together in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import faiss
import numpy as np

from shortlist_index.arrays import Bytes, Floats, Matrix, Offsets, Rows, unit_length

CHUNK_ROWS = 100_000

_MOST_CELLS = 8192
"""Training takes time by the square of the cell count."""
_SAMPLE_PER_CELL = 40
_KMEANS_ROUNDS = 8
_ROWS_IN_CACHE = 256
_CELLS_PER_DISTRICT = 64


class Partition(NamedTuple):
    centroids: Matrix
    boundaries: Offsets
    """Cell c holds the rows from boundaries[c] up to boundaries[c + 1]. None is empty."""

    def cells_of(self, rows: Rows) -> Offsets:
        return np.searchsorted(self.boundaries, rows, side="right") - 1


def partition(count: int, read: Callable[[Rows], Matrix]) -> tuple[Rows, Partition]:
    """Return the order to put the vectors in, and their cells once they are in it."""
    cell_count = max(1, min(round(4 * count**0.5), count // 64, _MOST_CELLS))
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
    codes, lowest, steps = as_bytes(stretched)
    centroids = (lowest + steps * codes).astype(np.float32)  # So that bytes lose nothing.
    order = np.argsort(cells, kind="stable").astype(np.int32)
    return order, Partition(centroids, np.concatenate([[0], np.cumsum(sizes[used])]))


def as_bytes(vectors: Matrix) -> tuple[Bytes, Floats, Floats]:
    """Codes, and the `lowest` and `steps` that make `lowest + steps * codes` the vectors."""
    lowest = vectors.min(axis=0)
    steps = np.maximum((vectors.max(axis=0) - lowest) / 255, np.float32(1e-30))
    return np.rint((vectors - lowest) / steps).astype(np.uint8), lowest, steps


def _kmeans(sample: Matrix, count: int) -> Matrix:
    """Lloyd's method. NumPy's BLAS runs it three times as fast as that in Faiss's wheel."""
    centroids = sample[sample_rows(len(sample), count)]
    for _ in range(_KMEANS_ROUNDS):
        cells = _nearest(sample, centroids)
        order = np.argsort(cells)
        used, starts = np.unique(cells[order], return_index=True)
        centroids[used] = [sample[rows].mean(axis=0) for rows in np.split(order, starts[1:])]
    return centroids


def _assigner(sample: Matrix, centroids: Matrix) -> Callable[[Matrix], Rows]:
    """Find a vector's district, then its cell among those that the sample there fell in."""
    districts = _kmeans(centroids, 1 + len(centroids) // _CELLS_PER_DISTRICT)
    sample_districts, sample_cells = _nearest(sample, districts), _nearest(sample, centroids)
    known = np.unique(sample_districts)
    choices = [np.unique(sample_cells[sample_districts == it]) for it in known]

    def assign(vectors: Matrix) -> Rows:
        cells, homes = np.empty(len(vectors), np.int32), _nearest(vectors, districts[known])
        for district, likely in enumerate(choices):
            members = np.flatnonzero(homes == district)
            cells[members] = likely[_nearest(vectors[members], centroids[likely])]
        return cells

    return assign


def _nearest(vectors: Matrix, centroids: Matrix) -> Rows:
    columns, half_squares = centroids.T.copy(), (centroids**2).sum(axis=1) / 2
    nearest = np.empty(len(vectors), np.int32)
    for at in range(0, len(vectors), _ROWS_IN_CACHE):
        closeness = vectors[at : at + _ROWS_IN_CACHE] @ columns
        closeness -= half_squares
        nearest[at : at + _ROWS_IN_CACHE] = closeness.argmax(axis=1)
    return nearest


def chunks(rows: Rows) -> list[Rows]:
    return [rows[at : at + CHUNK_ROWS] for at in range(0, len(rows), CHUNK_ROWS)]


def sample_rows(count: int, at_most: int) -> Rows:
    rows = np.random.default_rng(0).choice(count, min(count, at_most), replace=False)
    return np.sort(rows).astype(np.int32)


def empty_ivf_quantizer(cells: Partition) -> faiss.Index:
    quantizer = faiss.IndexFlatIP(cells.centroids.shape[1])
    quantizer.add(cells.centroids)
    return quantizer


def fill_ivf(index: faiss.IndexIVF, vectors: Matrix, cells: Partition) -> None:
    """Train the index's codes on the residuals, and add every vector to its own cell."""
    sample = sample_rows(len(vectors), CHUNK_ROWS)
    residuals = vectors[sample] - cells.centroids[cells.cells_of(sample)]
    residuals = np.resize(residuals, (max(len(sample), 1024), vectors.shape[1]))  # PQ's minimum.
    index.train_encoder(len(residuals), faiss.swig_ptr(residuals), None)
    index.is_trained = True
    for at in range(0, len(vectors), CHUNK_ROWS):
        chunk = np.ascontiguousarray(vectors[at : at + CHUNK_ROWS])
        assigned = cells.cells_of(np.arange(at, at + len(chunk), dtype=np.int32))
        index.add_core(len(chunk), faiss.swig_ptr(chunk), None, faiss.swig_ptr(assigned))
