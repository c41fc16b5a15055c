"""The search planner: top-K among the eligible rows, by the plan that suits each request."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from shortlist_index.arrays import NO_HITS, Floats, Hits, Matrix
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.top_k import ABOVE_ALL, positions_near_top, threshold
from shortlist_index.search.approximate import APPROXIMATE
from shortlist_index.search.ivf_sq import IvfSqIndex
from shortlist_index.search.packed_filters import ANY_ERROR, PackedFilters
from shortlist_index.search.params import IndexSettings, SearchParams, params_for

_OVERFETCH_FROM_SHARE = 0.25
"""Below this, the searches that fall short, as under a category, waste more than the rest save."""
_OVERFETCH_PACKABLE_FROM_SHARE = 0.7
"""For a filter of so few rows that they can be packed."""
_OVERFETCH_UP_TO_BLOCKED = 128
_NOISE_MARGIN = 5.0
"""In standard deviations of quantization error."""
_MIN_ROUND_ROWS = 1500
"""A round of probing that scans fewer rows spends most of its time on overhead."""
_SCAN_UP_TO_SPARE_ROWS = 2000
"""Scoring this many rows exactly takes as long as ranking the cells."""
_PACK_FROM_SPARE_ROWS = 1000
"""Scoring this many rows exactly takes as long as ruling them out."""


class Search(NamedTuple):
    """One top-K search: a query vector, k, and the rows that it may return."""

    query: Floats
    k: int
    eligible: Eligible


class SearchResult(NamedTuple):
    """The hits of one search, and the plan that found them."""

    hits: Hits
    """Exactly min(k, eligible) rows, best first, with exact scores."""
    plan: Literal["scan", "overfetch", "probe", "sweep"]
    rounds: int = 1


class Planner:
    """Searches a release on the CPU, one query at a time, by one of three plans.

    `overfetch` searches with no filter and filters afterwards. `probe` filters as it scans IVF
    cells. `scan` scores every allowed row. See docs/vector-search.md.
    """

    def __init__(self, folder: Path, vectors: Matrix, settings: IndexSettings) -> None:
        self._vectors, self._packed = vectors, PackedFilters(vectors)
        self._tolerance = (1 - settings.recall_target) / 2
        kind, efforts = settings.kind, settings.efforts
        self._margin = ANY_ERROR if kind == "exact" else _NOISE_MARGIN
        curve = efforts.get(kind, [])
        self._ivf_params = lru_cache(1024)(partial(params_for, efforts.get("ivf-sq", curve)))
        self._index_params = lru_cache(1024)(partial(params_for, curve))
        if kind != "exact":
            self._ivf = IvfSqIndex(folder)
            self._index = self._ivf if kind == "ivf-sq" else APPROXIMATE[kind](folder)

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        return [self._search(*search) for search in searches]

    def _search(self, query: Floats, k: int, eligible: Eligible) -> SearchResult:
        allowed, depth = eligible.allowed, k + eligible.blocked_count
        is_small = allowed.count <= self._packed.most_rows
        least_share = _OVERFETCH_PACKABLE_FROM_SHARE if is_small else _OVERFETCH_FROM_SHARE
        is_wide = allowed.count > depth and allowed.count >= least_share * allowed.size
        if is_wide and (hits := self._overfetch(query, k, eligible)):
            return SearchResult(hits, "overfetch")
        if not is_small or allowed.count > _PACK_FROM_SPARE_ROWS + 4 * depth:
            if is_small and (packed := self._packed.use(allowed)):
                rows = packed.contenders(self._vectors, query, depth, self._margin)
                return SearchResult(eligible.best_of(self._vectors, rows, query, k), "scan")
            params = self._ivf_params(k)
            if params and eligible.count > params.candidates + _SCAN_UP_TO_SPARE_ROWS:
                return self._probe(query, k, eligible, params)
        return SearchResult(eligible.best_of(self._vectors, allowed.rows(), query, k), "scan")

    def _overfetch(self, query: Floats, k: int, eligible: Eligible) -> Hits | None:
        """Search deeper with no filter. None if the plan does not apply or falls short."""
        share = eligible.allowed.count / eligible.allowed.size
        # Little of a long history is usually near the query. That is checked below.
        blocked = min(eligible.blocked_count, max(k, _OVERFETCH_UP_TO_BLOCKED))
        # Deep enough, by three standard deviations, if the filter is independent of the scores.
        depth = blocked + round((k + 3 * (k * (1 - share)) ** 0.5) / share)
        # Recall is lowest among the last results, which the filter may need, so scan more.
        extra = 2 * (depth - k) ** 2 // depth
        params, wider = self._index_params(depth), self._index_params(depth + extra)
        if params is None or wider is None:
            return None
        rows = self._index.candidates(query, params.candidates, wider.scan_size)
        if blocked < eligible.blocked_count and eligible.blocked_among(rows) > blocked:
            return None
        hits = eligible.best_of(self._vectors, rows, query, k)
        return hits if len(hits.rows) == k else None

    def _probe(
        self, query: Floats, k: int, eligible: Eligible, params: SearchParams
    ) -> SearchResult:
        """Scan the eligible rows of the nearest cells, doubling the scan until the top k settles.

        A filter can remove the query's neighbourhood, and then no tuned scan size is enough. So the
        search stops only when a round's new rows add almost nothing to the top k.
        """
        allowed = eligible.allowed
        counts, centroid_scores = self._ivf.counts(allowed), self._ivf.centroid_scores(query)
        scan_size = max(params.scan_size // 2, _MIN_ROUND_ROWS) + eligible.blocked_count
        # With the best rows filtered out, scores can differ by less than the quantization error.
        margin = _NOISE_MARGIN * self._ivf.quantization_error(query)
        # Stopping early would save little, or would answer otherwise than the packed rows will.
        if allowed.count <= max(4 * scan_size, self._packed.most_rows):
            scan_size = allowed.count
        top, rounds, high = NO_HITS, 0, ABOVE_ALL
        while True:
            low = threshold(centroid_scores, counts, scan_size)
            new = self._ivf.scan(query, allowed, counts, centroid_scores, low, high)
            earlier, has_enough_rows = len(top.rows), len(new.rows) >= k + eligible.blocked_count
            near = positions_near_top(new.scores, k + eligible.blocked_count, margin)
            new = eligible.first(Hits(new.rows.take(near), new.scores.take(near)), len(near))
            rows = np.concatenate([top.rows, new.rows])
            scores = np.concatenate([top.scores, new.scores])
            positions = positions_near_top(scores, k, margin)
            top = Hits(rows.take(positions), scores.take(positions))
            rounds += 1
            newcomers = len(positions) - positions.searchsorted(earlier)
            settled = has_enough_rows and newcomers <= self._tolerance * len(positions)
            if scan_size >= allowed.count or settled:
                hits = eligible.best_of(self._vectors, top.rows, query, k)
                return SearchResult(hits, "probe", rounds)
            scan_size, high = 2 * int(counts @ (centroid_scores >= low)), low
