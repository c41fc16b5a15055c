"""The `ivf-sq` index.

Faiss trains, encodes, stores and maps it, but the scan is our own. It skips ineligible rows 64 at a
time, and it multiplies integers where Faiss would decode each code to floats.
"""

from functools import partial
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import faiss
import numpy as np

from shortlist_index.arrays import Bits, Bytes, Counts, Floats, Hits, Matrix, Offsets, Rows
from shortlist_index.catalogue.bitmap import Bitmap, rows_in
from shortlist_index.kernels.blocks import LANES
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.dot import dot_codes
from shortlist_index.kernels.top_k import ABOVE_ALL, positions_between, threshold, top_positions
from shortlist_index.search.faiss_memory import coarse_quantizer, fill_ivf, mapped_codes
from shortlist_index.search.partition import Partition, quantize


class IvfSqIndex:
    """An IVF index over 8-bit codes. A search scans `scan_size` rows, nearest cells first."""

    FILE: ClassVar = "ivf-sq.faiss"
    RESCORES: ClassVar[tuple[float, ...]] = (1.05, 1.5, 4.0)
    RESCORE_COST: ClassVar = 6.0

    @classmethod
    def build(cls, folder: Path, vectors: Matrix, cells: Partition) -> None:
        index = faiss.IndexIVFScalarQuantizer(
            coarse_quantizer(cells),
            vectors.shape[1],
            len(cells.centroids),
            faiss.ScalarQuantizer.QT_8bit,
            faiss.METRIC_INNER_PRODUCT,
        )
        fill_ivf(index, vectors, cells)
        faiss.write_index(index, str(folder / cls.FILE))

    def __init__(self, folder: Path) -> None:
        self.faiss_index = index = faiss.read_index(str(folder / self.FILE), faiss.IO_FLAG_MMAP_IFC)
        self._codes, starts, self._sizes = mapped_codes(index)
        self._boundaries = np.concatenate([[0], np.cumsum(self._sizes)])
        self._everything = Bitmap.of(np.ones(index.ntotal, np.bool_))
        self._counts: WeakKeyDictionary[Bitmap, Counts] = WeakKeyDictionary()
        self._origins = starts - self._boundaries[:-1] * index.d
        self._steps = faiss.vector_to_array(index.sq.trained)[index.d :] / 255

        # As 8-bit codes the centroids fit in the CPU cache, which they would not as floats.
        codes, _, steps = quantize(index.quantizer.reconstruct_n(0, index.nlist))
        self._score_centroids = partial(
            dot_codes,
            np.concatenate([np.zeros(LANES, np.uint8), codes.ravel()]),
            np.array([LANES]),
            steps,
            np.zeros(1, np.float32),
            np.array([index.nlist], np.int32),
            np.zeros(1, np.int32),
            np.arange(index.nlist, dtype=np.int32),
        )

    def candidates(self, query: Floats, count: int, scan_size: int) -> Rows:
        cells = self._everything.bits, self._boundaries, self._sizes
        codes = self._codes, self._origins, self._steps
        return _candidates(*cells, *codes, self.centroid_scores(query), query, count, scan_size)

    def centroid_scores(self, query: Floats) -> Floats:
        """The score of each cell's centroid, up to a constant."""
        return self._score_centroids(query)

    def quantization_error(self, query: Floats) -> float:
        """The standard deviation of the error that rounding to codes puts in a score."""
        return float(np.linalg.norm(query * self._steps.astype(np.float64))) / 12**0.5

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
        centroid_scores: Floats,
        low: float,
        high: float,
    ) -> Hits:
        """Score the allowed rows of the cells whose centroid scores are in [low, high).

        All the scores for one query are offset by the same constant.
        """
        cells = positions_between(centroid_scores, low, high)
        rows = rows_in(allowed.bits, self._boundaries, counts, cells)
        codes = self._codes, self._origins, self._steps
        return Hits(rows, dot_codes(*codes, centroid_scores, counts, cells, rows, query))


@kernel
def _candidates(
    bits: Bits,
    boundaries: Offsets,
    sizes: Counts,
    codes: Bytes,
    origins: Offsets,
    steps: Floats,
    centroid_scores: Floats,
    query: Floats,
    count: int,
    scan_size: int,
) -> Rows:
    """An unfiltered `scan` and top-K in one kernel. Five calls would cost a fifth of a search."""
    low = threshold(centroid_scores, sizes, scan_size)
    cells = positions_between(centroid_scores, low, ABOVE_ALL)
    rows = rows_in(bits, boundaries, sizes, cells)
    scores = dot_codes(codes, origins, steps, centroid_scores, sizes, cells, rows, query)
    top = top_positions(scores, count)
    for position in range(len(top)):
        top[position] = rows[top[position]]
    return top
