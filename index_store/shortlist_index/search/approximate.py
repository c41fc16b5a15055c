"""The approximate index kinds, behind one protocol."""

from pathlib import Path
from typing import ClassVar, Literal, Protocol

import faiss
import numpy as np

from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_index.search.faiss_memory import coarse_quantizer, fill_ivf
from shortlist_index.search.ivf_sq import IvfSqIndex
from shortlist_index.search.ivf_sq4 import IvfSq4Index
from shortlist_index.search.partition import CHUNK_ROWS, Partition, sample_rows

IndexKind = Literal["exact", "ivf-sq", "ivf-sq4", "ivf-pq", "hnsw"]


class ApproximateIndex(Protocol):
    """An index that proposes unfiltered candidates for a query. The planner re-scores them."""

    RESCORES: ClassVar[tuple[float, ...]]
    """The numbers of candidates to re-score, as multiples of k, that tuning chooses among."""
    RESCORE_COST: ClassVar[float]
    """The cost of re-scoring one candidate, in units of `scan_size`."""

    @classmethod
    def build(cls, folder: Path, vectors: Matrix, cells: Partition) -> None:
        """Write files named KIND.*, for vectors that are in the order of their cells."""

    def __init__(self, folder: Path) -> None: ...

    def candidates(self, query: Floats, count: int, scan_size: int) -> Rows:
        """About `count` distinct rows, unordered. A larger `scan_size` trades time for recall."""


class IvfPqIndex:
    """An IVF index over 4-bit product codes, searched by Faiss's fast-scan.

    A search scans about `scan_size` rows.
    """

    FILE: ClassVar = "ivf-pq.faiss"
    RESCORES: ClassVar[tuple[float, ...]] = (1.25, 1.6, 2.5, 5.0, 12.0)
    RESCORE_COST: ClassVar = 100.0

    @classmethod
    def build(cls, folder: Path, vectors: Matrix, cells: Partition) -> None:
        width = vectors.shape[1]
        parts = max(parts for parts in range(1, 129) if width % parts == 0)  # At most 64 bytes.
        index = faiss.IndexIVFPQ(
            coarse_quantizer(cells),
            width,
            len(cells.centroids),
            parts,
            4,
            faiss.METRIC_INNER_PRODUCT,
        )
        fill_ivf(index, vectors, cells)
        faiss.write_index(faiss.IndexIVFPQFastScan(index), str(folder / cls.FILE))

    def __init__(self, folder: Path) -> None:
        self._index = faiss.read_index(str(folder / self.FILE))  # Faiss cannot map these codes.
        self._cells_per_row = self._index.nlist / self._index.ntotal

    def candidates(self, query: Floats, count: int, scan_size: int) -> Rows:
        params = faiss.SearchParametersIVF()
        params.nprobe = 1 + int(scan_size * self._cells_per_row)
        return _search(self._index, query, count, params)


class HnswIndex:
    """An HNSW graph over 8-bit codes. `scan_size` is its efSearch, the length of its queue."""

    FILE: ClassVar = "hnsw.faiss"
    RESCORES: ClassVar[tuple[float, ...]] = (1.1, 2.0)
    RESCORE_COST: ClassVar = 0.02

    @classmethod
    def build(cls, folder: Path, vectors: Matrix, cells: Partition) -> None:
        index = faiss.index_factory(vectors.shape[1], "HNSW32,SQ8", faiss.METRIC_INNER_PRODUCT)
        index.hnsw.efConstruction = 100
        index.train(vectors[sample_rows(len(vectors), CHUNK_ROWS)])
        index.add(vectors)
        faiss.write_index(index, str(folder / cls.FILE))

    def __init__(self, folder: Path) -> None:
        self._index = faiss.read_index(str(folder / self.FILE), faiss.IO_FLAG_MMAP_IFC)

    def candidates(self, query: Floats, count: int, scan_size: int) -> Rows:
        params = faiss.SearchParametersHNSW()
        params.efSearch = max(scan_size, count)
        return _search(self._index, query, count, params)


APPROXIMATE: dict[IndexKind, type[ApproximateIndex]] = {
    "ivf-sq": IvfSqIndex,
    "ivf-sq4": IvfSq4Index,
    "ivf-pq": IvfPqIndex,
    "hnsw": HnswIndex,
}


def _search(index: faiss.Index, query: Floats, count: int, params: faiss.SearchParameters) -> Rows:
    # One query gains nothing from more threads. The setting is the calling thread's, so restore it.
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        rows = index.search(query[None], count, params=params)[1][0].astype(np.int32)
    finally:
        faiss.omp_set_num_threads(threads)
    return rows[rows >= 0]  # Faiss pads with -1, which NumPy would read as the last row.
