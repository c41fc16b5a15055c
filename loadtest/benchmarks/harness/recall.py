"""Recall of an approximate search, measured against brute force."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import faiss
import numpy as np

from benchmarks.harness.workload import EVENTS_PER_USER, Workload
from shortlist_index.arrays import Floats, Rows

TARGET_RECALL = 0.95
SAMPLED_USERS = 500


@dataclass(frozen=True)
class GroundTruth:
    """The first users' queries, and the best items that each of those users has not seen."""

    queries: Floats
    seen: Rows
    best: Rows

    @classmethod
    def of(cls, workload: Workload, depth: int) -> Self:
        queries = np.load(workload.queries)[:SAMPLED_USERS]
        seen = workload.histories()[: len(queries)]
        vectors = np.load(workload.vectors, mmap_mode="r")
        _, rows = faiss.knn(queries, vectors, depth + EVENTS_PER_USER, faiss.METRIC_INNER_PRODUCT)
        return cls(queries, seen, first_unseen(rows, seen, depth))

    def recall(self, answers: Iterable[Rows], k: int) -> float:
        """The mean share of the true top k in each user's answer."""
        pairs = zip(self.best[:, :k], answers, strict=True)
        return float(np.mean([np.isin(best, answer[:k]).mean() for best, answer in pairs]))


def first_unseen(rankings: Rows, seen: Rows, k: int) -> Rows:
    pairs = zip(rankings, seen, strict=True)
    return np.array([ranking[~np.isin(ranking, rows)][:k] for ranking, rows in pairs])
