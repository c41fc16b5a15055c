"""Tuning the peers to the recall target, and timing any side."""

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
from benchmarks.search.peers import Peer, Searcher, Way
from benchmarks.search.sets import UNFILTERED, Case, Sample, SearchSet
from shortlist_index.arrays import Matrix, Rows
from shortlist_index.store.files import load_json, save_json

PASSES = 3
PASS_S = 0.2
"""A pass ends after this long, once it has made FEWEST_QUERIES."""
FEWEST_QUERIES = 30


class Entry(NamedTuple):
    """A peer's way, at an effort that reaches the recall target."""

    peer: str
    way: Way
    effort: int

    def __str__(self) -> str:
        return self.way.label.format(self.effort)

    def searcher(self) -> Searcher:
        return self.way.searcher(self.effort)


class Timed(NamedTuple):
    microseconds: float
    recall: float


def entries(data: SearchSet, peers: Mapping[str, Peer], case: Case) -> list[Entry]:
    """Every way that can reach the target, at its least effort. Tuning is kept on disk."""
    path = data.folder / f"efforts-{xxhash.xxh32_hexdigest(case.tuning.bars.tobytes())}.json"
    efforts = load_json(path, dict[str, int | None]) if path.exists() else {}
    tuned = []
    for name, peer in peers.items():
        for way in peer(case):
            key = f"{name}: {way.label}, k = {case.k}"
            if key not in efforts:
                say(f"Tuning {key}, filter: {case.name}")
                efforts[key] = least_effort(way, case, data.vectors)
                save_json(path, efforts)
            if effort := efforts[key]:
                tuned.append(Entry(name, way, effort))
    return tuned


def least_effort(way: Way, case: Case, vectors: Matrix) -> int | None:
    """Peers aim at the target itself, while Shortlist's tuner adds a margin."""

    def reaches(effort: int) -> bool:
        answers = map(way.searcher(effort), case.tuning.queries)
        coming, recalls = case.tuning.recalls(vectors, answers), list[float]()
        for count in (15, 40, 100, 400) if case.name == UNFILTERED else (15, 40, 100):
            recalls += islice(coming, count - len(recalls))
            # A few queries can miss the rare poor answer, hence the floor under the spread.
            error = max(stdev(recalls), 0.02) / count**0.5
            if abs(fmean(recalls) - TARGET_RECALL) > 4 * error:
                break
        return fmean(recalls) >= TARGET_RECALL

    if not reaches(way.most):
        return None
    rungs = 128 if case.name == UNFILTERED else 64
    ladder = np.unique(np.geomspace(way.least, way.most, rungs).round().astype(int)).tolist()
    return ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=reaches)]


def fastest(choices: Iterable[Entry], case: Case) -> Entry:
    return min(choices, key=lambda entry: trial_microseconds(entry, case))


def trial_microseconds(entry: Entry, case: Case) -> float:
    """A short timing on the tuning queries, to choose among entries."""
    return _one_pass(entry.searcher(), case.tuning.queries, PASS_S / 4, fewest=3)[0]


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
