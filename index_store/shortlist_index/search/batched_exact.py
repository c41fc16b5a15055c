"""Exact, filtered top-K for a whole batch on a CPU, in one pass over the vectors.

It never sorts a whole row of scores. A sample of the rows gives each query a score threshold that
about twice as many rows reach as the query needs. The pass keeps the rows that reach the threshold
and are in the filter's bitmap. A query that gets too few is retried with a lower threshold.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import NO_HITS, Floats, Hits, Mask, Matrix, Rows, unit_length
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.top_k import best, top_positions
from shortlist_index.search.partition import sample_rows

_SAMPLE_GROUPS = 1024
_SCORES_AT_ONCE = 1 << 19
"""How many scores a scan holds at a time, which bounds its memory."""

_Piece = tuple[NDArray[np.int16], Rows, Floats]
"""The query, row and score of each hit in one chunk of the vectors."""


class SearchRequest(NamedTuple):
    """A request to an accelerator for `count` candidates among the allowed rows."""

    query: Floats
    count: int  # type: ignore[assignment]
    allowed: Bitmap


class BatchedExactSearch:
    """An accelerator that scores every vector by matrix product. `explain` calls it `sweep`."""

    exact = True

    def __init__(self, vectors: Matrix, scores_at_once: int = _SCORES_AT_ONCE) -> None:
        self._vectors, self._scores_at_once = vectors, scores_at_once
        count = len(vectors)
        self._stride = min(max(count // 2048, 8), 64)
        self._groups = min(_SAMPLE_GROUPS, max(count // self._stride, 1))
        size = self._groups * max(count // self._stride // self._groups, 1)
        self._sample_rows = sample_rows(count, size)
        self._sample = vectors[self._sample_rows]
        self._sample_masks: WeakKeyDictionary[Bitmap, Mask] = WeakKeyDictionary()

    def candidates(self, requests: Sequence[SearchRequest]) -> list[Rows]:
        """Each request's `count` best allowed rows and a few runners-up, in row order."""
        limit = max(self._scores_at_once // max(len(self._sample), 64), 1)
        return [
            rows
            for start in range(0, len(requests), limit)
            for rows in self._top(requests[start : start + limit])
        ]

    def _top(self, requests: Sequence[SearchRequest], slack: float = 1) -> list[Rows]:
        directions = unit_length(np.array([request.query for request in requests], float))
        queries, filters = directions.astype(np.float32), [request.allowed for request in requests]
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

    def _sample_mask(self, allowed: Bitmap) -> Mask:
        if allowed not in self._sample_masks:
            self._sample_masks[allowed] = allowed.holds(self._sample_rows)
        return self._sample_masks[allowed]

    def _thresholds(self, queries: Matrix, filters: Sequence[Bitmap], counts: Floats) -> Floats:
        """Estimate scores that `counts` allowed rows reach, with four standard deviations spare."""
        lowest, masks = np.float32(-np.inf), [self._sample_mask(allowed) for allowed in filters]
        scores = np.where(masks, queries @ self._sample.T, lowest)
        # The r-th best of the groups' maxima is at most the r-th best of all, and cheap to find.
        maxima = np.sort(scores.reshape(len(queries), -1, self._groups).max(axis=1), axis=1)
        expected = counts * len(self._sample) / len(self._vectors)
        ranks = self._groups - np.ceil(expected + 4 * np.sqrt(expected) + 2).astype(np.int64)
        ranks = np.maximum(ranks, -1)
        return np.where(ranks < 0, lowest, maxima[np.arange(len(queries)), ranks])

    def _scan(
        self, queries: Matrix, thresholds: Floats, filters: Sequence[Bitmap], counts: Rows
    ) -> list[Hits]:
        """Every allowed row that reaches its query's threshold, in row order."""
        step = max(self._scores_at_once // len(queries) // 64, 1) * 64
        limit = 16 * (int(counts.sum()) + self._stride * len(queries))
        kept, pieces = [NO_HITS] * len(queries), []
        for start in range(0, len(self._vectors), step):
            pieces.append(self._scan_chunk(queries, thresholds, filters, start, step))
            if sum(len(piece[0]) for piece in pieces) > limit:  # Ties, or a threshold too low.
                kept, pieces = self._by_query(kept, pieces), []
                kept, thresholds = self._pruned(kept, thresholds, counts)
        return self._by_query(kept, pieces) if pieces else kept

    def _scan_chunk(
        self, queries: Matrix, thresholds: Floats, filters: Sequence[Bitmap], start: int, step: int
    ) -> _Piece:
        """The allowed rows of one chunk that reach each threshold."""
        scores = queries @ self._vectors[start : start + step].T
        words = -(-scores.shape[1] // 64)
        reached = np.empty((len(queries), 64 * words), np.bool_)  # No filter allows the padding.
        np.greater_equal(scores, thresholds[:, None], out=reached[:, : scores.shape[1]])
        packed = np.packbits(reached, bitorder="little").view(np.uint64)
        span = slice(start // 64, start // 64 + words)
        packed &= np.concatenate([allowed.bits[span] for allowed in filters])
        nonzero = np.flatnonzero(packed)
        bits = np.flatnonzero(np.unpackbits(packed[nonzero].view(np.uint8), bitorder="little"))
        word = nonzero[bits >> 6]
        query_index, column = word // words, word % words * 64 + (bits & 63)
        return (
            query_index.astype(np.int16),
            (start + column).astype(np.int32),
            scores[query_index, column],
        )

    def _by_query(self, kept: list[Hits], pieces: list[_Piece]) -> list[Hits]:
        query_index, rows, scores = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        order = np.argsort(query_index, kind="stable")
        ends = query_index[order].searchsorted(np.arange(len(kept) + 1, dtype=np.int16)).tolist()
        rows, scores = rows[order], scores[order]
        return [
            Hits(np.append(old.rows, rows[start:end]), np.append(old.scores, scores[start:end]))
            for old, start, end in zip(kept, ends, ends[1:], strict=False)
        ]

    def _pruned(
        self, kept: list[Hits], thresholds: Floats, counts: Rows
    ) -> tuple[list[Hits], Floats]:
        """Keep each query's best rows so far, and raise its threshold above the last of them."""
        raised = thresholds.copy()
        pruned = []
        for position, (hits, count) in enumerate(zip(kept, counts.tolist(), strict=True)):
            rows, scores = best(hits, count)
            if len(rows) == count:
                raised[position] = np.nextafter(scores[-1], np.float32(np.inf))
            order = rows.argsort()
            pruned.append(Hits(rows[order], scores[order]))
        return pruned, raised
