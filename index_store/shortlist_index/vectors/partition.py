"""Grouping similar vectors into cells.

A release numbers its items cell by cell. A cell is then a run of rows in every table and in every
filter's bitmap, and the items of one answer lie close together in memory.
"""

from typing import NamedTuple

import faiss
import numpy as np

from shortlist_index.arrays import Matrix, Offsets, Rows

CHUNK_ROWS = 100_000


class Partition(NamedTuple):
    centroids: Matrix
    boundaries: Offsets
    """Cell c holds the rows from boundaries[c] up to boundaries[c + 1]. None is empty."""

    def cells_of(self, rows: Rows) -> Offsets:
        return np.searchsorted(self.boundaries, rows, side="right") - 1


def partition(vectors: Matrix) -> tuple[Rows, Partition]:
    """Return the order to put the vectors in, and their cells once they are in it."""
    count, width = vectors.shape
    cell_count = max(1, min(round(2.5 * count**0.5), count // 64))
    kmeans = faiss.Kmeans(width, cell_count, niter=10, seed=0, min_points_per_centroid=1)
    kmeans.train(vectors[sample_rows(count, 48 * cell_count)])
    cells = np.concatenate(
        [kmeans.assign(vectors[at : at + CHUNK_ROWS])[1] for at in range(0, count, CHUNK_ROWS)]
    )
    sizes = np.bincount(cells, minlength=cell_count)
    boundaries = np.concatenate([[0], np.cumsum(sizes[sizes > 0])])
    order = np.argsort(cells, kind="stable").astype(np.int32)
    return order, Partition(kmeans.centroids[sizes > 0], boundaries)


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
