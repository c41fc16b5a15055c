"""Batched search, on a GPU or by matrix product on a CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from shortlist_index.arrays import Hits, Matrix, Rows, distinct
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.search.batched_exact import BatchedExactSearch, SearchRequest
from shortlist_index.search.params import IndexSettings, candidate_count
from shortlist_index.search.planner import Planner, Search, SearchResult

FAISS_GPU_LIMIT = 2048
"""The largest k, and the most probes, that Faiss takes on a GPU."""

_FEW_BLOCKED = 512
_FEW_ALLOWED = 2000
"""The planner scores so few rows of a large catalogue in less time than a pass over them all."""
_HOST_BATCH_FROM_ROWS = 30_000


class Accelerator(Protocol):
    """Proposes candidate rows for a whole batch of searches at once."""

    exact: bool
    """If true, it applies filters and scores every row. If false, it ignores filters."""

    def candidates(self, requests: Sequence[SearchRequest], /) -> list[Rows]:
        """The rows of each request, in any order. No rows means that it cannot answer that one."""


def accelerated(
    accelerator: Accelerator, vectors: Matrix, searches: Sequence[Search]
) -> list[SearchResult | None]:
    """Re-score the accelerator's candidates exactly. None for a search that they do not fill."""
    exact = accelerator.exact
    requests = [_request(search, exact) for search in searches]
    sent = [request for request in requests if request]
    candidates = iter(accelerator.candidates(sent) if sent else [])
    found = [
        _rescored(vectors, search, next(candidates)) if request else None
        for search, request in zip(searches, requests, strict=True)
    ]
    return [hits and SearchResult(hits, "sweep" if exact else "overfetch") for hits in found]


def _request(search: Search, exact: bool) -> SearchRequest | None:
    query, k, eligible = search
    allowed, blocked = eligible.allowed, eligible.blocked_count
    if eligible.count == 0 or allowed.count < min(_FEW_ALLOWED, allowed.size // 1000):
        return None
    if exact:
        if blocked > _FEW_BLOCKED:
            allowed = allowed & ~Bitmap.of_rows(eligible.blocked_rows(), allowed.size)
            blocked = 0
        return SearchRequest(query, candidate_count(k + blocked, 1), allowed)
    depth = blocked + round((k + 3 * k**0.5) * allowed.size / allowed.count)
    return SearchRequest(query, depth, allowed) if depth <= FAISS_GPU_LIMIT else None


def _rescored(vectors: Matrix, search: Search, rows: Rows) -> Hits | None:
    """A device is not trusted: it can neither repeat a row, nor invent one, nor pass a filter."""
    query, k, eligible = search
    rows = distinct(rows)  # In rising order, which is how the CPU breaks ties too.
    if not len(rows) or rows[0] < 0 or rows[-1] >= len(vectors):
        return None
    hits = eligible.best_of(vectors, rows, query, k)
    return hits if len(hits.rows) == min(k, eligible.count) else None


class BatchSearcher:
    """Searches a batch on an accelerator. What that cannot answer in full goes to `fallback`."""

    def __init__(
        self,
        vectors: Matrix,
        accelerator: Accelerator,
        fallback: "Planner | BatchSearcher",
        min_rows: int = 0,
    ) -> None:
        """A batch goes to the accelerator only if it has `min_rows` eligible rows in total."""
        self._vectors, self._accelerator, self._fallback = vectors, accelerator, fallback
        self._min_rows = min_rows

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        if sum(search.eligible.count for search in searches) < self._min_rows:
            return self._fallback.search(searches)
        results = accelerated(self._accelerator, self._vectors, searches)
        left = [search for search, result in zip(searches, results, strict=True) if not result]
        taken_over = iter(self._fallback.search(left))
        return [result or next(taken_over) for result in results]


def searcher_for(
    folder: Path, vectors: Matrix, settings: IndexSettings, accelerator: Accelerator | None
) -> Planner | BatchSearcher:
    on_cpu: Planner | BatchSearcher = Planner(folder, vectors, settings)
    if settings.kind == "exact" and len(vectors) > _HOST_BATCH_FROM_ROWS // 8:
        # A matrix product reads the vectors once for the batch, and pays from a few searches.
        min_rows = max(3 * len(vectors), _HOST_BATCH_FROM_ROWS)
        on_cpu = BatchSearcher(vectors, BatchedExactSearch(vectors), on_cpu, min_rows)
    return BatchSearcher(vectors, accelerator, on_cpu) if accelerator else on_cpu
