"""Tuning the peers to the recall target, and timing a search."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean, median, stdev
from typing import NamedTuple

import numpy as np
import xxhash

from benchmarks.harness.output import say
from benchmarks.harness.recall import TARGET_RECALL
from benchmarks.search.datasets import UNFILTERED, Case, Sample, SearchSet
from benchmarks.search.peers import Method, Peer, Searcher
from shortlist_index.arrays import Matrix, Rows
from shortlist_index.store.files import load_json, save_json

PASSES = 3
PASS_S = 0.2
"""A pass ends after this long, once it has made FEWEST_QUERIES."""
FEWEST_QUERIES = 30


class TunedMethod(NamedTuple):
    """A peer's method, at an effort that reaches the recall target."""

    peer: str
    method: Method
    effort: int

    def __str__(self) -> str:
        return self.method.label.format(self.effort)

    def searcher(self) -> Searcher:
        return self.method.searcher(self.effort)


class Timed(NamedTuple):
    """A search's mean time and recall."""

    microseconds: float
    recall: float


def tune_peers(data: SearchSet, peers: Mapping[str, Peer], case: Case) -> list[TunedMethod]:
    """Every method that can reach the target, at its least effort. Tuning is kept on disk."""
    path = data.folder / f"efforts-{xxhash.xxh32_hexdigest(case.tuning.thresholds.tobytes())}.json"
    efforts = load_json(path, dict[str, int | None]) if path.exists() else {}
    tuned = []
    for name, peer in peers.items():
        for method in peer(case):
            key = f"{name}: {method.label}, k = {case.k}"
            if key not in efforts:
                say(f"Tuning {key}, filter: {case.name}")
                efforts[key] = least_effort(method, case, data.vectors)
                save_json(path, efforts)
            if effort := efforts[key]:
                tuned.append(TunedMethod(name, method, effort))
    return tuned


def least_effort(method: Method, case: Case, vectors: Matrix) -> int | None:
    """Peers aim at the target itself, while Shortlist's tuner adds a margin."""

    def reaches(effort: int) -> bool:
        answers = map(method.searcher(effort), case.tuning.queries)
        coming, recalls = case.tuning.recalls(vectors, answers), list[float]()
        for count in (15, 40, 100, 400) if case.name == UNFILTERED else (15, 40, 100):
            recalls += islice(coming, count - len(recalls))
            # A few queries can miss the rare poor answer, hence the floor under the spread.
            error = max(stdev(recalls), 0.02) / count**0.5
            if abs(fmean(recalls) - TARGET_RECALL) > 4 * error:
                break
        return fmean(recalls) >= TARGET_RECALL

    if not reaches(method.most):
        return None
    points = 128 if case.name == UNFILTERED else 64
    grid = np.unique(np.geomspace(method.least, method.most, points).round().astype(int)).tolist()
    return grid[bisect_left(grid, True, hi=len(grid) - 1, key=reaches)]


def fastest(choices: Iterable[TunedMethod], case: Case) -> TunedMethod:
    return min(choices, key=lambda choice: _trial_microseconds(choice, case))


def _trial_microseconds(choice: TunedMethod, case: Case) -> float:
    """A short timing on the tuning queries, to choose among methods."""
    return _one_pass(choice.searcher(), case.tuning.queries, PASS_S / 4, fewest=3)[0]


def timed(search: Searcher, sample: Sample, vectors: Matrix) -> Timed:
    """The mean time of a query in the median pass."""
    passes = [_one_pass(search, sample.queries, PASS_S, FEWEST_QUERIES) for _ in range(PASSES)]
    answers = passes[-1][1]
    recall = sample.recall(vectors, answers)
    return Timed(median(microseconds for microseconds, _ in passes), recall)


def _one_pass(
    search: Searcher, queries: Matrix, seconds: float, fewest: int
) -> tuple[float, Sequence[Rows]]:
    answers, started = [], time.perf_counter()
    for query in queries:
        answers.append(search(query))
        elapsed = time.perf_counter() - started
        if elapsed > seconds and len(answers) >= fewest:
            break
    return 1e6 * elapsed / len(answers), answers
