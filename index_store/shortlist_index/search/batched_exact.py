"""Exact, filtered top-K for a whole batch in one pass over the vectors, on NumPy or CuPy.

It never sorts a whole row of scores. A sample of the rows gives each query a score threshold that
about twice as many rows reach as the query needs. The pass keeps the rows that reach the threshold
and are in the filter's bitmap. A query that gets too few is retried with a lower threshold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shortlist_index.arrays import NO_HITS, Floats, Hits, Matrix, Rows, unit_length
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.top_k import best, top_positions
from shortlist_index.search.backend import Backend
from shortlist_index.search.partition import CHUNK_ROWS, sample_rows

Array = Any
"""An array of the backend's library."""

_SAMPLE_GROUPS = 1024
_HALF_PRECISION_LENGTH = 128
"""The longest vector's length in fp16. Its square still fits, and short ones keep their digits."""


class SearchRequest(NamedTuple):
    """A request to an accelerator for `count` candidates among the allowed rows."""

    query: Floats
    count: int  # type: ignore[assignment]
    allowed: Bitmap


class _Filter(NamedTuple):
    """A filter's bitmap, copied to the backend."""

    bits: Array
    sampled: Array
    """Which rows of the sample are allowed."""


class BatchedExactSearch:
    """An accelerator that scores every vector by matrix product. `explain` calls it `sweep`."""

    exact = True

    def __init__(self, vectors: Array, backend: Backend) -> None:
        """`vectors` must be on the backend already; see `upload`."""
        self._vectors, self._backend, self._xp = vectors, backend, backend.xp
        count = len(vectors)
        self._stride = min(max(count // 2048, 8), 64)
        self._groups = min(_SAMPLE_GROUPS, max(count // self._stride, 1))
        size = self._groups * max(count // self._stride // self._groups, 1)
        self._sample_rows = self._xp.asarray(sample_rows(count, size))
        self._sample = vectors[self._sample_rows]
        self._filters: WeakKeyDictionary[Bitmap, _Filter] = WeakKeyDictionary()

    def candidates(self, requests: Sequence[SearchRequest]) -> list[Rows]:
        """Each request's `count` best allowed rows and a few runners-up, in row order."""
        limit = max(self._backend.scores_at_once // max(len(self._sample), 64), 1)
        return [
            rows
            for start in range(0, len(requests), limit)
            for rows in self._top(requests[start : start + limit])
        ]

    def _top(self, requests: Sequence[SearchRequest], slack: float = 1) -> list[Rows]:
        xp = self._xp
        directions = _HALF_PRECISION_LENGTH * unit_length(
            np.array([request.query for request in requests], float)
        )
        queries = xp.asarray(directions.astype(self._backend.precision))
        filters = [self._filter(request.allowed) for request in requests]
        counts = np.array([request.count for request in requests])
        found = self._scan(
            queries, self._thresholds(queries, filters, slack * counts), filters, counts
        )

        tops = [
            rows.take(top_positions(scores, count))
            for (rows, scores), count in zip(found, counts.tolist(), strict=True)
        ]
        short = [
            position
            for position, request in enumerate(requests)
            if len(tops[position]) < min(request.count, request.allowed.count)
        ]
        if short:
            retried = self._top([requests[position] for position in short], slack * 16)
            for index, rows in zip(short, retried, strict=True):
                tops[index] = rows
        return tops

    def _filter(self, allowed: Bitmap) -> _Filter:
        if allowed not in self._filters:
            bits = self._xp.asarray(allowed.bits)
            sampled = bits.view(np.uint8)[self._sample_rows >> 3] >> (self._sample_rows & 7) & 1
            self._filters[allowed] = _Filter(bits, sampled.astype(np.bool_))
        return self._filters[allowed]

    def _thresholds(self, queries: Array, filters: Sequence[_Filter], counts: Floats) -> Array:
        """Estimate scores that `counts` allowed rows reach, with four standard deviations spare."""
        xp, lowest = self._xp, self._backend.precision(-np.inf)
        scores = xp.where(
            xp.stack([mask.sampled for mask in filters]), queries @ self._sample.T, lowest
        )
        # The r-th best of the groups' maxima is at most the r-th best of all, and cheap to find.
        maxima = xp.sort(scores.reshape(len(queries), -1, self._groups).max(axis=1), axis=1)
        expected = counts * len(self._sample) / len(self._vectors)
        ranks = self._groups - np.ceil(expected + 4 * np.sqrt(expected) + 2).astype(np.int64)
        ranks = xp.asarray(np.maximum(ranks, -1))
        return xp.where(ranks < 0, lowest, maxima[xp.arange(len(queries)), ranks])

    def _scan(
        self, queries: Array, thresholds: Array, filters: Sequence[_Filter], counts: Rows
    ) -> list[Hits]:
        """Every allowed row that reaches its query's threshold, in row order."""
        step = max(self._backend.scores_at_once // len(queries) // 64, 1) * 64
        limit = 16 * (int(counts.sum()) + self._stride * len(queries))
        kept, pieces = [NO_HITS] * len(queries), []
        for start in range(0, len(self._vectors), step):
            pieces.append(self._scan_chunk(queries, thresholds, filters, start, step))
            if sum(len(piece[0]) for piece in pieces) > limit:  # Ties, or a threshold too low.
                kept, pieces = self._by_query(kept, pieces), []
                kept, thresholds = self._pruned(kept, thresholds, counts)
        return self._by_query(kept, pieces) if pieces else kept

    def _scan_chunk(
        self, queries: Array, thresholds: Array, filters: Sequence[_Filter], start: int, step: int
    ) -> tuple[Array, Array, Array]:
        """The query, row and score of each allowed pair in one chunk that reaches its threshold."""
        xp = self._xp
        scores = queries @ self._vectors[start : start + step].T
        words = -(-scores.shape[1] // 64)
        reached = xp.empty((len(queries), 64 * words), np.bool_)  # No filter allows the padding.
        xp.greater_equal(scores, thresholds[:, None], out=reached[:, : scores.shape[1]])
        packed = xp.packbits(reached, bitorder="little").view(np.uint64)
        span = slice(start // 64, start // 64 + words)
        packed &= xp.concatenate([mask.bits[span] for mask in filters])
        nonzero = xp.flatnonzero(packed)
        bits = xp.flatnonzero(xp.unpackbits(packed[nonzero].view(np.uint8), bitorder="little"))
        word = nonzero[bits >> 6]
        query_index, column = word // words, word % words * 64 + (bits & 63)
        return (
            query_index.astype(np.int16),
            (start + column).astype(np.int32),
            scores[query_index, column],
        )

    def _by_query(self, kept: list[Hits], pieces: list[tuple[Array, Array, Array]]) -> list[Hits]:
        xp, to_host = self._xp, self._backend.to_host
        query_index, rows, scores = (xp.concatenate(parts) for parts in zip(*pieces, strict=True))
        order = xp.argsort(query_index, kind="stable")
        ends = (
            to_host(query_index[order])
            .searchsorted(np.arange(len(kept) + 1, dtype=np.int16))
            .tolist()
        )
        rows, scores = to_host(rows[order]), to_host(scores[order].astype(np.float32))
        return [
            Hits(np.append(old.rows, rows[start:end]), np.append(old.scores, scores[start:end]))
            for old, start, end in zip(kept, ends, ends[1:], strict=False)
        ]

    def _pruned(
        self, kept: list[Hits], thresholds: Array, counts: Rows
    ) -> tuple[list[Hits], Array]:
        """Keep each query's best rows so far, and raise its threshold above the last of them."""
        raised = self._backend.to_host(thresholds).copy()
        pruned = []
        for position, (hits, count) in enumerate(zip(kept, counts.tolist(), strict=True)):
            rows, scores = best(hits, count)
            if len(rows) == count:
                raised[position] = np.nextafter(
                    raised.dtype.type(scores[-1]), raised.dtype.type(np.inf)
                )
            order = rows.argsort()
            pruned.append(Hits(rows[order], scores[order]))
        return pruned, self._xp.asarray(raised)


def upload(vectors: Matrix, backend: Backend) -> Array:
    """Copy the vectors to the backend a chunk at a time, scaled to suit half precision."""
    chunks = [slice(start, start + CHUNK_ROWS) for start in range(0, len(vectors), CHUNK_ROWS)]
    longest = max(float(np.linalg.norm(vectors[rows], axis=1).max()) for rows in chunks)
    scale = _HALF_PRECISION_LENGTH / max(longest, 1e-30)
    uploaded = backend.xp.empty(vectors.shape, backend.precision)
    for chunk in chunks:
        uploaded[chunk] = backend.xp.asarray(vectors[chunk]) * scale
    return uploaded
