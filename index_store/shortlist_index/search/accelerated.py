"""Batched search, on a GPU or by matrix product on a CPU."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import faiss
import numpy as np

from shortlist_index.arrays import Hits, Matrix, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import DeviceError
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.search.backend import HOST, Backend
from shortlist_index.search.batched_exact import BatchedExactSearch, SearchRequest, upload
from shortlist_index.search.ivf_sq import IvfSqIndex
from shortlist_index.search.params import IndexSettings, candidate_count, params_for
from shortlist_index.search.planner import Planner, Search, SearchResult

FAISS_GPU_LIMIT = 2048
"""The largest k, and the most probes, that Faiss takes on a GPU."""

_ROUNDING_MARGIN = 1.06
_SCRATCH_BYTES_PER_SCORE = 24
_FEW_BLOCKED = 512
_HOST_BATCH_FROM_ROWS = 30_000


class Accelerator(Protocol):
    """Proposes candidate rows for a whole batch of searches at once."""

    exact: bool
    """If true, it applies filters and misses nothing. If false, it ignores filters."""

    def candidates(self, requests: Sequence[SearchRequest], /) -> list[Rows]: ...


class ClonedIvfIndex:
    """An accelerator that holds a copy of the `ivf-sq` index. Use it from one thread only.

    It passes Faiss no selector, since most of Faiss's GPU indexes accept one and ignore it.
    """

    exact = False

    def __init__(self, folder: Path, settings: IndexSettings, backend: Backend) -> None:
        self._index = backend.clone_index(IvfSqIndex(folder).faiss_index)
        self._curve = settings.efforts["ivf-sq"]

    def candidates(self, requests: Sequence[SearchRequest]) -> list[Rows]:
        # One call for each power of two, so that no answer depends on the rest of its batch.
        groups: dict[int, list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            groups[1 << (request.count - 1).bit_length()].append(position)
        found: dict[int, Rows] = {}
        for depth, group in groups.items():
            params = params_for(self._curve, 2 * depth)
            share = params.scan_size / self._index.ntotal if params else 1
            probes = min(2 + int(share * self._index.nlist), FAISS_GPU_LIMIT)
            queries = np.array([requests[member].query for member in group])
            probing = faiss.SearchParametersIVF(nprobe=probes)
            labels = self._index.search(queries, depth, params=probing)[1].astype(np.int32)
            found |= {member: rows[rows >= 0] for member, rows in zip(group, labels, strict=True)}
        return [found[position] for position in range(len(requests))]


def load_accelerator(
    folder: Path, vectors: Matrix, settings: IndexSettings, backend: Backend
) -> Accelerator:
    """Load the exact search if the vectors fit the device, or else the index, at half the size."""
    free = backend.free_bytes()
    scratch = _SCRATCH_BYTES_PER_SCORE * backend.scores_at_once
    needed = vectors.size * np.dtype(backend.precision).itemsize + scratch
    if needed <= free:
        return BatchedExactSearch(upload(vectors, backend), backend)
    if "ivf-sq" in settings.efforts:
        needed = vectors.size + 4 * len(vectors) + scratch // 2
        if needed <= free:
            return ClonedIvfIndex(folder, settings, backend)
    raise DeviceError(
        f"Release {folder.name} needs {needed / 1e9:.1f} GB on the GPU, and {free / 1e9:.1f} GB "
        "are free. Free some, use a larger GPU, or serve with --device cpu."
    )


class BatchSearcher:
    """Searches a batch on an accelerator, and re-scores its candidates exactly.

    Any search that the accelerator cannot answer in full goes to the planner.
    """

    def __init__(
        self, vectors: Matrix, accelerator: Accelerator, planner: Planner, min_rows: int = 0
    ) -> None:
        """A batch goes to the accelerator only if it has `min_rows` eligible rows in total."""
        self._vectors, self._accelerator, self._planner = vectors, accelerator, planner
        self._min_rows = min_rows

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        if sum(search.eligible.count for search in searches) < self._min_rows:
            return self._planner.search(searches)
        requests = [self._request(search) for search in searches]
        sent = [request for request in requests if request]
        candidates = iter(self._accelerator.candidates(sent) if sent else [])
        results = []
        for search, request in zip(searches, requests, strict=True):
            result = self._rescored(search, next(candidates)) if request else None
            results.append(result or self._planner.search([search])[0])
        return results

    def _request(self, search: Search) -> SearchRequest | None:
        query, k, eligible = search
        allowed, blocked = eligible.allowed, eligible.blocked_count
        if eligible.count == 0:
            return None
        if self._accelerator.exact:
            if blocked > _FEW_BLOCKED:
                allowed = allowed & ~Bitmap.of_rows(eligible.blocked_rows(), allowed.size)
                blocked = 0
            return SearchRequest(query, candidate_count(k + blocked, _ROUNDING_MARGIN), allowed)
        depth = blocked + round((k + 3 * k**0.5) * allowed.size / allowed.count)
        count = candidate_count(depth, _ROUNDING_MARGIN)
        return SearchRequest(query, count, allowed) if count <= FAISS_GPU_LIMIT else None

    def _rescored(self, search: Search, rows: Rows) -> SearchResult | None:
        query, k, eligible = search
        hits = eligible.best(Hits(rows, dot_rows(self._vectors, rows, query)), k)
        if len(hits.rows) < min(k, eligible.count):
            return None
        return SearchResult(hits, "sweep" if self._accelerator.exact else "overfetch")


def searcher_for(
    folder: Path, vectors: Matrix, settings: IndexSettings, accelerator: Accelerator | None
) -> Planner | BatchSearcher:
    planner = Planner(folder, vectors, settings)
    if accelerator:
        return BatchSearcher(vectors, accelerator, planner)
    if settings.kind == "exact" and len(vectors) > _HOST_BATCH_FROM_ROWS // 8:
        # A matrix product reads the vectors once for the batch, and pays from a few searches.
        min_rows = max(3 * len(vectors), _HOST_BATCH_FROM_ROWS)
        return BatchSearcher(vectors, BatchedExactSearch(vectors, HOST), planner, min_rows)
    return planner
