"""The audit of live recall: a sample of served searches is repeated exactly, on a thread."""

import time
from concurrent.futures import Future
from threading import Thread

import numpy as np

from shortlist.retrieval.pipeline import Retrieval
from shortlist.retrieval.query import NO_PROPOSAL
from shortlist.state.view import View
from shortlist_index.arrays import NO_HITS, Hits, Matrix
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.top_k import best
from shortlist_index.search.planner import Search

_ROWS_PER_SLICE = 8192
_REST_SECONDS = 0.1
"""The pause after each slice, so that far fewer than 1% of requests compete with an audit."""


class RecallAuditor:
    """The runner of recall audits, one at a time."""

    def __init__(self) -> None:
        self._running: Future[float] | None = None

    def poll(self, view: View, retrieval: Retrieval) -> float | None:
        """Return the recall of a finished audit, if any. When idle, start one on this request."""
        if self._running:
            if not self._running.done():
                return None
            ended, self._running = self._running, None
            return ended.result()
        query, scores = retrieval.query, retrieval.proposals.get("ann", NO_PROPOSAL).scores
        if query.vector is not None and len(scores):
            search = Search(
                query.vector, len(scores), view.items.vectors.within_index(query.eligible)
            )
            self._running = future = Future[float]()
            vectors = view.release.vectors
            Thread(
                target=lambda: future.set_result(_recall(vectors, search, scores)), daemon=True
            ).start()
        return None


def _recall(vectors: Matrix, search: Search, served: np.ndarray) -> float:
    query, k, eligible = search
    exact = NO_HITS
    for start in range(0, len(vectors), _ROWS_PER_SLICE):
        rows = np.arange(start, min(start + _ROWS_PER_SLICE, len(vectors)), dtype=np.int32)
        rows = eligible.first(Hits(rows, np.empty(len(rows), np.float32)), len(rows)).rows
        scores = np.append(exact.scores, dot_rows(vectors, rows, query))
        exact = best(Hits(np.append(exact.rows, rows), scores), k)
        time.sleep(_REST_SECONDS)
    threshold = exact.scores[-1] if len(exact.rows) == k else -np.inf
    return float(np.mean(served >= threshold))
