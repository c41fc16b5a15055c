"""A vector search whose time is fixed, where that of the planner follows from a recall target."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shortlist_index.arrays import Floats, Hits, Matrix, Rows
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.top_k import ABOVE_ALL, best, threshold
from shortlist_index.search.builder import VECTORS
from shortlist_index.search.ivf_sq import IvfSqIndex
from shortlist_index.search.params import candidate_count
from shortlist_index.search.partition import partition
from shortlist_index.search.planner import Search, SearchResult
from shortlist_index.store.files import load_array

SCANNED_ROWS = 10_000
_RESCORE = 1.2


class FixedEffortSearch:
    """Scans 10,000 eligible rows of the nearest IVF cells, or all of them if there are fewer.

    It suits queries that no build can sample to tune on, such as what shoppers will type.
    """

    @staticmethod
    def build(folder: Path, vectors: Matrix) -> Rows:
        """Store the vectors cell by cell. Return the position of each stored row in the input."""
        order, cells = partition(len(vectors), vectors.__getitem__)
        np.save(folder / VECTORS, vectors[order])
        IvfSqIndex.build(folder, load_array(folder / VECTORS), cells)
        return order

    def __init__(self, folder: Path, vectors: Matrix) -> None:
        self._vectors, self._ivf = vectors, IvfSqIndex(folder)

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        return [SearchResult(self._search(*search), "probe") for search in searches]

    def _search(self, query: Floats, k: int, eligible: Eligible) -> Hits:
        counts, cell_scores = self._ivf.counts(eligible.allowed), self._ivf.centroid_scores(query)
        low = threshold(cell_scores, counts, max(SCANNED_ROWS, k) + eligible.blocked_count)
        scanned = self._ivf.scan(query, eligible.allowed, counts, cell_scores, low, ABOVE_ALL)
        count = candidate_count(k, _RESCORE)
        rows = eligible.first(best(scanned, count + eligible.blocked_count), count).rows
        return best(Hits(rows, dot_rows(self._vectors, rows, query)), k)
