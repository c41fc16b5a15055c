"""The `ivf-sq` index: Faiss's IVF with 8-bit codes, scanned in place.

Faiss trains, encodes, stores and maps it. The scan is ours: it skips ineligible rows 64 at a time,
and multiplies integers where Faiss decodes each code to floats.
"""

from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import faiss
import numpy as np

from shortlist_index.arrays import Counts, Floats, Hits, Matrix, Offsets, Rows
from shortlist_index.catalogue.bitmap import Bitmap, rows_between
from shortlist_index.compiled import kernel
from shortlist_index.vectors.partition import Partition, empty_ivf_quantizer, fill_ivf
from shortlist_index.vectors.scoring import dot_codes, dot_residuals
from shortlist_index.vectors.selection import leading_positions, threshold

ABOVE_ALL = float(np.finfo(np.float32).max)


class Cells:
    """Its breadth is the number of rows to scan."""

    FILE: ClassVar = "ivf-sq.faiss"
    RESCORES: ClassVar[tuple[float, ...]] = (1.05, 1.5, 4.0)
    BREADTH_PER_RESCORE: ClassVar = 6.0

    @classmethod
    def build(cls, folder: Path, vectors: Matrix, cells: Partition) -> None:
        index = faiss.IndexIVFScalarQuantizer(
            empty_ivf_quantizer(cells),
            vectors.shape[1],
            len(cells.centroids),
            faiss.ScalarQuantizer.QT_8bit,
            faiss.METRIC_INNER_PRODUCT,
        )
        fill_ivf(index, vectors, cells)
        faiss.write_index(index, str(folder / cls.FILE))

    def __init__(self, folder: Path) -> None:
        self.faiss_index = index = faiss.read_index(str(folder / self.FILE), faiss.IO_FLAG_MMAP_IFC)
        lists, width = index.invlists, index.d
        self._sizes = np.array([lists.list_size(cell) for cell in range(index.nlist)], np.int32)
        self._boundaries = np.concatenate([[0], np.cumsum(self._sizes)])
        self._everything = Bitmap.of(np.ones(index.ntotal, np.bool_))
        self._counts: WeakKeyDictionary[Bitmap, Counts] = WeakKeyDictionary()

        # Every list points into one mapping of the file, so one array spans all their codes.
        starts = np.array([int(lists.get_codes(cell)) for cell in range(index.nlist)])
        starts -= starts[0]
        length = int(starts[-1]) + int(self._sizes[-1]) * width
        self._codes = faiss.rev_swig_ptr(lists.get_codes(0), length)
        self._origins = starts - self._boundaries[:-1] * width
        self._steps = faiss.vector_to_array(index.sq.trained)[width:] / 255

        # At a byte a dimension the centroids stay in the cache, which floats would not.
        self._centroids = index.quantizer.reconstruct_n(0, index.nlist)
        above_lowest = self._centroids - self._centroids.min(axis=0)
        self._centroid_steps = np.maximum(above_lowest.max(axis=0) / 255, np.float32(1e-30))
        self._centroid_codes = np.rint(above_lowest / self._centroid_steps).astype(np.uint8).ravel()
        self._centroid_starts = np.arange(index.nlist) * width

    def candidates(self, query: Floats, count: int, breadth: int) -> Rows:
        promise = self.promise(query)
        lowest = threshold(promise, self._sizes, breadth)
        rows, scores = self.scan(query, self._everything, self._sizes, promise, lowest, ABOVE_ALL)
        return rows.take(leading_positions(scores, count))

    def promise(self, query: Floats) -> Floats:
        """A score for each cell, by which to order them."""
        return dot_codes(self._centroid_codes, self._centroid_starts, self._centroid_steps, query)

    def counts(self, allowed: Bitmap) -> Counts:
        """How many allowed rows each cell holds."""
        counts = self._counts.get(allowed)
        if counts is None:
            counts = self._counts[allowed] = allowed.counts(self._boundaries)
        return counts

    def scan(
        self,
        query: Floats,
        allowed: Bitmap,
        counts: Counts,
        promise: Floats,
        lowest: float,
        below: float,
    ) -> Hits:
        """Score, up to a constant, the allowed rows of cells with lowest <= promise < below."""
        cells, spans, total = _cells_between(promise, lowest, below, counts, self._boundaries)
        rows = rows_between(allowed.bits, spans, total)
        scores = dot_residuals(
            self._codes, self._origins, self._centroids, self._steps, cells, counts, rows, query
        )
        return Hits(rows, scores)


@kernel
def _cells_between(
    promise: Floats, lowest: float, below: float, counts: Counts, boundaries: Offsets
) -> tuple[Rows, Offsets, int]:
    cells, spans = np.empty(len(promise), np.int32), np.empty(2 * len(promise), np.int64)
    found = total = 0
    for cell in range(len(promise)):
        if lowest <= promise[cell] < below and counts[cell]:
            cells[found] = cell
            spans[2 * found], spans[2 * found + 1] = boundaries[cell], boundaries[cell + 1]
            found += 1
            total += counts[cell]
    return cells[:found], spans[: 2 * found], total
