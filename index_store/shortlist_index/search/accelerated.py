"""Searching a whole batch at once: on a GPU, or by matrix product on a CPU."""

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
from shortlist_index.search.params import IndexSettings, candidate_count, effort_at
from shortlist_index.search.planner import Planner, Search, SearchResult

FAISS_GPU_LIMIT = 2048
"""The largest k, and the most probes, that Faiss takes on a GPU."""

_ROUNDING_MARGIN = 1.06
_SCRATCH_BYTES_A_SCORE = 24
_FEW_BLOCKED = 512
_HOST_SWEEP_FROM_ROWS = 30_000


class Accelerator(Protocol):
    exact: bool
    """Whether it honours filters and misses nothing. If not, it ignores the filters it is given."""

    def candidates(self, asks: Sequence[SearchRequest]) -> list[Rows]: ...


class ClonedCells:
    """The release's IVF-SQ index, on a backend. Use it from one thread only.

    It is never given a selector, since most of Faiss's GPU indexes take one and ignore it.
    """

    exact = False

    def __init__(self, folder: Path, settings: IndexSettings, backend: Backend) -> None:
        self._index = backend.clone_index(IvfSqIndex(folder).faiss_index)
        self._curve = settings.efforts["ivf-sq"]

    def candidates(self, asks: Sequence[SearchRequest]) -> list[Rows]:
        # One call for each power of two, so that no answer depends on the rest of its batch.
        groups: dict[int, list[int]] = defaultdict(list)
        for at, ask in enumerate(asks):
            groups[1 << (ask.count - 1).bit_length()].append(at)
        found: dict[int, Rows] = {}
        for depth, group in groups.items():
            effort = effort_at(self._curve, 2 * depth)
            share = effort.breadth / self._index.ntotal if effort else 1
            probes = min(2 + int(share * self._index.nlist), FAISS_GPU_LIMIT)
            queries = np.array([asks[at].query for at in group])
            settings = faiss.SearchParametersIVF(nprobe=probes)
            labels = self._index.search(queries, depth, params=settings)[1].astype(np.int32)
            found |= {at: rows[rows >= 0] for at, rows in zip(group, labels, strict=True)}
        return [found[at] for at in range(len(asks))]


def load_accelerator(
    folder: Path, vectors: Matrix, settings: IndexSettings, backend: Backend
) -> Accelerator:
    """The exact sweep if the vectors fit, and else the index, at half their size."""
    free = backend.free_bytes()
    scratch = _SCRATCH_BYTES_A_SCORE * backend.scores_at_once
    needed = vectors.size * np.dtype(backend.precision).itemsize + scratch
    if needed <= free:
        return BatchedExactSearch(upload(vectors, backend), backend)
    if "ivf-sq" in settings.efforts:
        needed = vectors.size + 4 * len(vectors) + scratch // 2
        if needed <= free:
            return ClonedCells(folder, settings, backend)
    raise DeviceError(
        f"Release {folder.name} needs {needed / 1e9:.1f} GB on the GPU, and {free / 1e9:.1f} GB "
        "are free. Free some, use a larger GPU, or serve with --device cpu."
    )


class BatchSearcher:
    """Scores an accelerator's candidates exactly. The planner takes what it cannot answer."""

    def __init__(
        self, vectors: Matrix, accelerator: Accelerator, planner: Planner, least_work: int = 0
    ) -> None:
        """A batch goes to the accelerator if its searches allow `least_work` rows in all."""
        self._vectors, self._accelerator, self._planner = vectors, accelerator, planner
        self._least_work = least_work

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        if sum(it.eligible.count for it in searches) < self._least_work:
            return self._planner.search(searches)
        asks = {at: ask for at, it in enumerate(searches) if (ask := self._ask(it))}
        answers = self._accelerator.candidates([*asks.values()]) if asks else []
        found = {
            at: it
            for at, rows in zip(asks, answers, strict=True)
            if (it := self._rescored(searches[at], rows))
        }
        return [found.get(at) or self._planner.search([it])[0] for at, it in enumerate(searches)]

    def _ask(self, search: Search) -> SearchRequest | None:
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
    if settings.kind == "exact" and len(vectors) > _HOST_SWEEP_FROM_ROWS // 8:
        # A matrix product reads the vectors once for the batch, and pays from a few searches.
        least_work = max(3 * len(vectors), _HOST_SWEEP_FROM_ROWS)
        return BatchSearcher(vectors, BatchedExactSearch(vectors, HOST), planner, least_work)
    return planner
