"""Index tuning: the cheapest search parameters that reach a recall target."""

import time
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Matrix
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.top_k import ABOVE_ALL, best_positions, positions_between
from shortlist_index.search.approximate import ApproximateIndex
from shortlist_index.search.params import TuningPoint, candidate_count

_TUNED_KS = (10, 40, 100, 300, 1000, 3000, 12_000)
_TIMED_K = 100
_GRID_RATIO = 1.07
_BLOCK_ROWS = 16_384


def highest_scores(queries: Matrix, vectors: Matrix, k: int) -> Matrix:
    """Each query's min(k, vectors) highest scores, best first, in one pass over the vectors."""
    kept = [np.empty(0, np.float32)] * len(queries)
    cutoffs = [-ABOVE_ALL] * len(queries)
    for start in range(0, len(vectors), _BLOCK_ROWS):
        for position, scores in enumerate(queries @ vectors[start : start + _BLOCK_ROWS].T):
            above = scores.take(positions_between(scores, cutoffs[position], ABOVE_ALL))
            kept[position] = np.concatenate([kept[position], above])
            if len(kept[position]) > 2 * k:
                kept[position] = np.partition(kept[position], -k)[-k:].copy()
                cutoffs[position] = float(kept[position][0])
    return np.array([np.sort(scores)[: -k - 1 : -1] for scores in kept])


class Tuner:
    """Tunes and times an index on sample queries, against their brute-force results."""

    def __init__(self, vectors: Matrix, queries: Matrix, recall_target: float) -> None:
        self._vectors, self._queries, self._target = vectors, queries, recall_target
        # For a larger k, an exact scan is about as fast.
        self._ks = [k for k in _TUNED_KS if 8 * k <= len(vectors)]
        true_scores = highest_scores(queries, vectors, max(self._ks, default=1))
        # A result is a hit if it scores at least as high as the true k-th, so ties count.
        rounding = 1e-5 * np.abs(true_scores[:, 0])
        self._thresholds = {k: true_scores[:, k - 1] - rounding for k in self._ks}

    def tune(self, index: ApproximateIndex, up_to: int = _TUNED_KS[-1]) -> list[TuningPoint]:
        """One point for each k, up to the first at which the index cannot reach the target."""
        curve: list[TuningPoint] = []
        for k in (k for k in self._ks if k <= up_to):
            chosen = self._cheapest(index, k, start=curve[-1].scan_size // 2 + 1 if curve else k)
            if chosen is None:
                break
            curve.append(chosen)
        return curve

    def microseconds(self, index: ApproximateIndex) -> float:
        """The median time of a tuned search, or of an exact scan if the index misses the target."""
        k = _TIMED_K
        curve = self.tune(index, up_to=k)  # A kind that misses at a smaller k has no curve at all.
        tuned = curve[-1] if curve and curve[-1].k == k else None
        everything = np.arange(len(self._vectors), dtype=np.int32)
        times = []
        for query in self._queries[: 500 if tuned else 5]:
            started = time.perf_counter()
            rows = everything
            if tuned:
                rows = index.candidates(query, candidate_count(k, tuned.rescore), tuned.scan_size)
            best_positions(dot_rows(self._vectors, rows, query), k)
            times.append(time.perf_counter() - started)
        return round(1e6 * float(np.median(times)), 1)

    def _cheapest(self, index: ApproximateIndex, k: int, start: int) -> TuningPoint | None:
        """Re-score fewer candidates and scan more rows, for as long as that lowers the cost.

        The cost is a count of work, not a timing, so that tuning is repeatable.
        """
        chosen, lowest_cost = None, index.RESCORE_COST * len(self._vectors)
        for rescore in sorted(index.RESCORES, reverse=True):
            rescoring = index.RESCORE_COST * k * rescore
            limit = min(len(self._vectors), int(lowest_cost - rescoring))
            if point := self._least_scan_size(index, k, rescore, start, limit):
                chosen, lowest_cost, start = point, point.scan_size + rescoring, point.scan_size
            elif chosen:
                break
        return chosen

    def _least_scan_size(
        self, index: ApproximateIndex, k: int, rescore: float, start: int, limit: int
    ) -> TuningPoint | None:
        recalls: dict[int, float] = {}

        def reaches(scan_size: int) -> bool:
            each = self._recalls(index, k, candidate_count(k, rescore), scan_size)
            recalls[scan_size] = float(each.mean())
            # A margin, so that other queries reach the target too, with their seen items left out.
            margin = max(2 * each.std() / len(each) ** 0.5, (1 - self._target) / 10)
            return bool(each.mean() - margin >= self._target)

        if limit < start:
            return None
        low = high = start
        while not reaches(high):
            if high == limit:
                return None
            low, high = high, min(2 * high, limit)
        grid = sorted(
            {min(high, round(low * _GRID_RATIO**power)) for power in range(1, 11)} | {high}
        )
        scan_size = grid[bisect_left(grid, True, hi=len(grid) - 1, key=reaches)]
        return TuningPoint(k, scan_size, rescore, round(recalls[scan_size], 4))

    def _recalls(
        self, index: ApproximateIndex, k: int, count: int, scan_size: int
    ) -> NDArray[np.float64]:
        # Deep searches are slow and their recall varies less, so they get fewer queries.
        queries = self._queries[: max(150, 1_000_000 // k)]
        found = [
            np.count_nonzero(
                dot_rows(self._vectors, index.candidates(query, count, scan_size), query)
                >= threshold
            )
            for query, threshold in zip(queries, self._thresholds[k], strict=False)
        ]
        return np.minimum(found, k) / k
