"""The `ivf-sq` index: Faiss's IVF with 8-bit codes, scanned in place.

Faiss trains, encodes, stores and maps it. The scan is ours: it skips ineligible rows 64 at a time,
and multiplies integers where Faiss decodes each code to floats.
"""

from functools import partial
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import faiss
import numpy as np

from shortlist_index.arrays import Bits, Bytes, Counts, Floats, Hits, Matrix, Offsets, Rows
from shortlist_index.catalogue.bitmap import Bitmap, rows_in
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.dot import LANES, dot_codes
from shortlist_index.kernels.top_k import (
    ABOVE_ALL,
    leading_positions,
    positions_between,
    threshold,
)
from shortlist_index.search.partition import Partition, as_bytes, empty_ivf_quantizer, fill_ivf


class IvfSqIndex:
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
        # The file's header comes before them, and is what `dot_codes` reads before the first.
        starts = np.array([int(lists.get_codes(cell)) for cell in range(index.nlist)])
        starts -= starts[0]
        length = int(starts[-1]) + int(self._sizes[-1]) * width
        self._codes = faiss.rev_swig_ptr(lists.get_codes(0), length)
        self._origins = starts - self._boundaries[:-1] * width
        self._steps = faiss.vector_to_array(index.sq.trained)[width:] / 255

        # At a byte a dimension the centroids stay in the cache, which floats would not.
        codes, _, steps = as_bytes(index.quantizer.reconstruct_n(0, index.nlist))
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

    def candidates(self, query: Floats, count: int, breadth: int) -> Rows:
        cells = self._everything.bits, self._boundaries, self._sizes
        codes = self._codes, self._origins, self._steps
        return _candidates(*cells, *codes, self.promise(query), query, count, breadth)

    def promise(self, query: Floats) -> Floats:
        """The score of each cell's centroid, up to a constant."""
        return self._score_centroids(query)

    def noise(self, query: Floats) -> float:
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
        promise: Floats,
        lowest: float,
        below: float,
    ) -> Hits:
        """Score, up to a constant, the allowed rows of cells with lowest <= promise < below."""
        cells = positions_between(promise, lowest, below)
        rows = rows_in(allowed.bits, self._boundaries, counts, cells)
        codes = self._codes, self._origins, self._steps
        return Hits(rows, dot_codes(*codes, promise, counts, cells, rows, query))


@kernel
def _candidates(
    bits: Bits,
    boundaries: Offsets,
    sizes: Counts,
    codes: Bytes,
    origins: Offsets,
    steps: Floats,
    promise: Floats,
    query: Floats,
    count: int,
    breadth: int,
) -> Rows:
    """`scan` and a choice of leaders in one call, as five would take a fifth of a search."""
    cells = positions_between(promise, threshold(promise, sizes, breadth), ABOVE_ALL)
    rows = rows_in(bits, boundaries, sizes, cells)
    scores = dot_codes(codes, origins, steps, promise, sizes, cells, rows, query)
    leaders = leading_positions(scores, count)
    for at in range(len(leaders)):
        leaders[at] = rows[leaders[at]]
    return leaders
