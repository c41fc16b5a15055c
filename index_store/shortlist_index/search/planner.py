"""Top-K among the eligible rows, by whichever of three plans suits the request."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from shortlist_index.arrays import NO_HITS, Floats, Hits, Matrix, Rows
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.top_k import ABOVE_ALL, best, positions_near_top, threshold
from shortlist_index.search.approximate import APPROXIMATE
from shortlist_index.search.ivf_sq import IvfSqIndex
from shortlist_index.search.params import IndexSettings, SearchParams, effort_at

_OVERFETCH_FROM_SHARE = 0.7
_OVERFETCH_UP_TO_BLOCKED = 128
_NOISE_MARGIN = 5
_ROUND_ROWS = 1500
"""A round that scans fewer spends most of its time on setting out."""
_SCAN_UP_TO_SPARE_ROWS = 2000
"""Scoring this many rows exactly takes as long as ranking the cells."""


class Search(NamedTuple):
    query: Floats
    k: int
    eligible: Eligible


class SearchResult(NamedTuple):
    hits: Hits
    """Exactly min(k, eligible) rows, best first, with exact scores."""
    plan: Literal["scan", "overfetch", "probe", "sweep"]
    rounds: int = 1


class Planner:
    def __init__(self, folder: Path, vectors: Matrix, settings: IndexSettings) -> None:
        self._vectors = vectors
        self._tolerance = (1 - settings.recall_target) / 2
        kind, efforts = settings.kind, settings.efforts
        self._cell_effort = lru_cache(1024)(partial(effort_at, efforts.get("ivf-sq", [])))
        self._index_effort = lru_cache(1024)(partial(effort_at, efforts.get(kind, [])))
        if kind != "exact":
            self._cells = IvfSqIndex(folder)
            self._index = self._cells if kind == "ivf-sq" else APPROXIMATE[kind](folder)

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        return [self._search(*search) for search in searches]

    def _search(self, query: Floats, k: int, eligible: Eligible) -> SearchResult:
        if eligible.count == 0:
            return SearchResult(NO_HITS, "scan")
        if hits := self._overfetch(query, k, eligible):
            return SearchResult(hits, "overfetch")
        effort = self._cell_effort(k)
        if effort is None or eligible.allowed.count <= effort.candidates + _SCAN_UP_TO_SPARE_ROWS:
            return SearchResult(self._best_of(eligible.allowed.rows(), query, k, eligible), "scan")
        return self._probe(query, k, eligible, effort)

    def _overfetch(self, query: Floats, k: int, eligible: Eligible) -> Hits | None:
        """Search with no filter, a little deeper. None if that cannot, or did not, give k."""
        share = eligible.allowed.count / eligible.allowed.size
        blocked = eligible.blocked_count
        if share < _OVERFETCH_FROM_SHARE or blocked > max(k, _OVERFETCH_UP_TO_BLOCKED):
            return None
        # Deep enough for a filter that falls at random, by three standard deviations.
        depth = blocked + round((k + 3 * (k * (1 - share)) ** 0.5) / share)
        # A search misses most among its last results, and here those may be the ones wanted.
        extra = 2 * (depth - k) ** 2 // depth
        effort, wider = self._index_effort(depth), self._index_effort(depth + extra)
        if effort is None or wider is None:
            return None
        rows = self._index.candidates(query, effort.candidates, wider.breadth)
        hits = eligible.best(Hits(rows, dot_rows(self._vectors, rows, query)), k)
        return hits if len(hits.rows) == k else None

    def _probe(
        self, query: Floats, k: int, eligible: Eligible, effort: SearchParams
    ) -> SearchResult:
        """Scan the eligible rows of the most promising cells, doubling until more adds little.

        A filter can remove the query's neighbourhood, and then no tuned effort is enough. So
        each round asks how many of the top k came from the less promising half of the rows.
        """
        allowed = eligible.allowed
        counts, promise = self._cells.counts(allowed), self._cells.promise(query)
        breadth, below = max(effort.breadth // 2, _ROUND_ROWS) + eligible.blocked_count, ABOVE_ALL
        # Behind removed rows the best scores can lie closer together than the codes can tell.
        margin = _NOISE_MARGIN * self._cells.noise(query)
        if 4 * breadth >= allowed.count:  # No rounds could save much.
            breadth = allowed.count
        leaders, rounds = NO_HITS, 0
        while True:
            lowest = threshold(promise, counts, breadth)
            new = self._cells.scan(query, allowed, counts, promise, lowest, below)
            earlier, is_telling = len(leaders.rows), len(new.rows) >= k + eligible.blocked_count
            near = positions_near_top(new.scores, k + eligible.blocked_count, margin)
            new = eligible.first(Hits(new.rows.take(near), new.scores.take(near)), len(near))
            rows = np.concatenate([leaders.rows, new.rows])
            scores = np.concatenate([leaders.scores, new.scores])
            positions = positions_near_top(scores, k, margin)
            leaders = Hits(rows.take(positions), scores.take(positions))
            rounds += 1
            newcomers = len(positions) - positions.searchsorted(earlier)
            settled = is_telling and newcomers <= self._tolerance * len(positions)
            if breadth >= allowed.count or settled:
                return SearchResult(
                    self._best_of(leaders.rows, query, k, eligible), "probe", rounds
                )
            breadth, below = 2 * int(counts @ (promise >= lowest)), lowest

    def _best_of(self, rows: Rows, query: Floats, k: int, eligible: Eligible) -> Hits:
        scored = Hits(rows, dot_rows(self._vectors, rows, query))
        return eligible.first(best(scored, k + eligible.blocked_count), k)
