"""Raw-pointer access to Faiss's IVF indexes: filling their lists, and reading codes in place.

Reading the codes in place lets our own kernel scan them. At 128 dimensions it was measured at
4.4 ns a row, against 14.8 ns for Faiss's scanner. Filling the lists directly keeps each vector in
the cell that `partition` chose, so that a cell stays a range of rows. tests/index/test_search.py
checks both against Faiss's public `search` and `reconstruct_n`.
"""

import faiss
import numpy as np

from shortlist_index.arrays import Bytes, Counts, Matrix, Offsets
from shortlist_index.search.partition import CHUNK_ROWS, Partition, sample_rows


def mapped_codes(index: faiss.IndexIVF) -> tuple[Bytes, Offsets, Counts]:
    """All the codes of a memory-mapped index, where each cell starts in them, and its row count.

    Every list points into one mapping of the file, so a single array spans them all. The file's
    header lies before that array, so `dot_codes` can safely read a few bytes before the first code.
    """
    lists = index.invlists
    sizes = np.array([lists.list_size(cell) for cell in range(index.nlist)], np.int32)
    starts = np.array([int(lists.get_codes(cell)) for cell in range(index.nlist)])
    starts -= starts[0]
    length = int(starts[-1]) + int(sizes[-1]) * index.code_size
    return faiss.rev_swig_ptr(lists.get_codes(0), length), starts, sizes


def coarse_quantizer(cells: Partition) -> faiss.Index:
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
    for start in range(0, len(vectors), CHUNK_ROWS):
        chunk = np.ascontiguousarray(vectors[start : start + CHUNK_ROWS])
        assigned = cells.cells_of(np.arange(start, start + len(chunk), dtype=np.int32))
        index.add_core(len(chunk), faiss.swig_ptr(chunk), None, faiss.swig_ptr(assigned))
