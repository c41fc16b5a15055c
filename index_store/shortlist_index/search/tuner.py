"""Finding the least effort that reaches a recall target, on the queries that will be served."""

import time
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Matrix
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.top_k import ABOVE_ALL, best_positions, positions_between
from shortlist_index.search.approximate import ApproximateIndex
from shortlist_index.search.params import Tuned, candidate_count

DEPTHS = (10, 40, 100, 300, 1000, 3000, 12_000)
_RACED_AT = 100
_RUNG = 1.07
_BLOCK_ROWS = 16_384


def highest_scores(queries: Matrix, vectors: Matrix, k: int) -> Matrix:
    """Each query's min(k, vectors) highest scores, best first, in one pass over the vectors."""
    kept = [np.empty(0, np.float32)] * len(queries)
    floors = [-ABOVE_ALL] * len(queries)
    for start in range(0, len(vectors), _BLOCK_ROWS):
        for at, scores in enumerate(queries @ vectors[start : start + _BLOCK_ROWS].T):
            risen = scores.take(positions_between(scores, floors[at], ABOVE_ALL))
            kept[at] = np.concatenate([kept[at], risen])
            if len(kept[at]) > 2 * k:
                kept[at] = np.partition(kept[at], -k)[-k:].copy()
                floors[at] = float(kept[at][0])
    return np.array([np.sort(scores)[: -k - 1 : -1] for scores in kept])


class Tuner:
    def __init__(self, vectors: Matrix, queries: Matrix, recall_target: float) -> None:
        self._vectors, self._queries, self._target = vectors, queries, recall_target
        # Deeper than this, a scan of everything is about as quick.
        self._depths = [k for k in DEPTHS if 8 * k <= len(vectors)]
        true_scores = highest_scores(queries, vectors, max(self._depths, default=1))
        # A result counts when it scores as the true k-th does, so ties are no misses.
        rounding = 1e-5 * np.abs(true_scores[:, 0])
        self._bars = {k: true_scores[:, k - 1] - rounding for k in self._depths}

    def tune(self, index: ApproximateIndex) -> list[Tuned]:
        """One point for each k, up to the first at which the index cannot reach the target."""
        curve: list[Tuned] = []
        for k in self._depths:
            chosen = self._cheapest(index, k, start=curve[-1].breadth // 2 + 1 if curve else k)
            if chosen is None:
                break
            curve.append(chosen)
        return curve

    def microseconds(self, index: ApproximateIndex) -> float:
        """The time of one tuned search, or of the scan that serves when the index cannot."""
        k = _RACED_AT
        tuned = self._cheapest(index, k, start=k) if k in self._depths else None
        everything = np.arange(len(self._vectors), dtype=np.int32)
        times = []
        for query in self._queries[: 500 if tuned else 5]:
            started = time.perf_counter()
            rows = everything
            if tuned:
                rows = index.candidates(query, candidate_count(k, tuned.rescore), tuned.breadth)
            best_positions(dot_rows(self._vectors, rows, query), k)
            times.append(time.perf_counter() - started)
        return round(1e6 * float(np.median(times)), 1)

    def _cheapest(self, index: ApproximateIndex, k: int, start: int) -> Tuned | None:
        """Trade re-scoring for breadth while that pays. A count, unlike a timing, repeats."""
        chosen, lowest_cost = None, index.BREADTH_PER_RESCORE * len(self._vectors)
        for rescore in sorted(index.RESCORES, reverse=True):
            rescoring = index.BREADTH_PER_RESCORE * k * rescore
            limit = min(len(self._vectors), int(lowest_cost - rescoring))
            if point := self._least_breadth(index, k, rescore, start, limit):
                chosen, lowest_cost, start = point, point.breadth + rescoring, point.breadth
            elif chosen:
                break
        return chosen

    def _least_breadth(
        self, index: ApproximateIndex, k: int, rescore: float, start: int, limit: int
    ) -> Tuned | None:
        recalls: dict[int, float] = {}

        def reaches(breadth: int) -> bool:
            each = self._recalls(index, k, candidate_count(k, rescore), breadth)
            recalls[breadth] = float(each.mean())
            # Two standard errors to spare, so that other queries reach the target too.
            return bool(each.mean() - 2 * each.std() / len(each) ** 0.5 >= self._target)

        if limit < start:
            return None
        low = high = start
        while not reaches(high):
            if high == limit:
                return None
            low, high = high, min(2 * high, limit)
        ladder = sorted({min(high, round(low * _RUNG**rung)) for rung in range(1, 11)} | {high})
        breadth = ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=reaches)]
        return Tuned(k, breadth, rescore, round(recalls[breadth], 4))

    def _recalls(
        self, index: ApproximateIndex, k: int, count: int, breadth: int
    ) -> NDArray[np.float64]:
        queries = self._queries[
            : max(150, 1_000_000 // k)
        ]  # Deep searches are slow, and vary less.
        found = [
            np.count_nonzero(
                dot_rows(self._vectors, index.candidates(query, count, breadth), query) >= bar
            )
            for query, bar in zip(queries, self._bars[k], strict=False)
        ]
        return np.minimum(found, k) / k
