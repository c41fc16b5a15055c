"""The baseline server's data: item-to-item neighbours, and the fastest Faiss index for each k."""

import math
import time
import timeit
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import faiss
import msgspec
import numpy as np

from benchmarks.harness.output import say
from benchmarks.harness.recall import TARGET_RECALL, GroundTruth, first_unseen
from benchmarks.harness.workload import EVENTS_PER_USER, Workload
from shortlist_index.arrays import Floats, Rows

NEIGHBOURS = 20
NEIGHBOURS_FILE = "neighbours.npy"
PLANS_FILE = "plans.json"

CODECS = {"SQ8": (None,), "PQ64x4fs,RFlat": (1.5, 2.0, 3.0)}
"""Each with the depths of exact re-scoring to try, as multiples of k."""


class SearchPlan(msgspec.Struct, frozen=True):
    """The Faiss index and the search parameters that the baseline uses at one k."""

    factory: str
    probes: int
    rescore: float | None

    def __str__(self) -> str:
        rescoring = f", {self.rescore:g}x re-scored" if self.rescore else ""
        return f"{self.factory}, {self.probes} probes{rescoring}"

    def parameters(self) -> Any:
        probing = faiss.SearchParametersIVF(nprobe=self.probes)
        if self.rescore is None:
            return probing
        return faiss.IndexRefineSearchParameters(k_factor=self.rescore, base_index_params=probing)


def index_path(folder: Path, k: int) -> str:
    return str(folder / f"k{k}.faiss")


def read_plans(folder: Path) -> dict[int, SearchPlan]:
    return msgspec.json.decode((folder / PLANS_FILE).read_bytes(), type=dict[int, SearchPlan])


def build(folder: Path, workload: Workload, truth: GroundTruth, ks: Sequence[int]) -> None:
    vectors = np.load(workload.vectors, mmap_mode="r")
    np.save(folder / NEIGHBOURS_FILE, neighbours(workload.histories(), len(vectors)))
    plans: dict[int, SearchPlan] = {}
    fastest_s = dict.fromkeys(ks, math.inf)
    for factory, index, rescorings in candidates(vectors):
        for k in ks:
            tuned = (fewest_probes(index, factory, rescore, truth, k) for rescore in rescorings)
            for plan in filter(None, tuned):
                took_s = search_time_s(index, plan, truth.queries, k)
                say(f"Baseline, k = {k}: {plan}: {1e6 * took_s:.0f} µs")
                if took_s < fastest_s[k]:
                    plans[k], fastest_s[k] = plan, took_s
                    faiss.write_index(index, index_path(folder, k))
    (folder / PLANS_FILE).write_bytes(msgspec.json.encode(plans))


def neighbours(histories: Rows, items: int) -> Rows:
    """Each item's most frequent companions in a history: [items, NEIGHBOURS], padded with -1."""
    pairs = histories[:, :, None].astype(np.int64) * items + histories[:, None, :]
    pairs, counts = np.unique(
        pairs[histories[:, :, None] != histories[:, None, :]], return_counts=True
    )
    item, companion = np.divmod(pairs[np.lexsort((-counts, pairs // items))], items)
    rank = np.arange(len(item)) - np.searchsorted(item, item)
    kept = rank < NEIGHBOURS
    table = np.full((items, NEIGHBOURS), -1, np.int32)
    table[item[kept], rank[kept]] = companion[kept]
    return table


def candidates(vectors: Floats) -> Iterator[tuple[str, Any, Sequence[float | None]]]:
    """Each codec at about 1, 2 and 4 times the square root of the item count in lists."""
    count, width = vectors.shape
    root = 2 ** round(math.log2(count) / 2)
    for lists in (root, 2 * root, 4 * root):
        sample = vectors[: 64 * lists]  # The workload's items are in random order.
        clusters = faiss.Kmeans(width, lists, niter=10, spherical=True, min_points_per_centroid=1)
        clusters.train(sample)
        for codec, rescorings in CODECS.items():
            factory = f"IVF{lists},{codec}"
            index = faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
            faiss.extract_index_ivf(index).quantizer.add(np.asarray(clusters.centroids))
            index.train(sample)
            index.add(vectors)
            yield factory, index, rescorings


def fewest_probes(
    index: Any, factory: str, rescore: float | None, truth: GroundTruth, k: int
) -> SearchPlan | None:
    """The cheapest plan that reaches the target recall, if any does."""

    def is_enough(probes: int) -> bool:
        return recall_of(index, SearchPlan(factory, probes, rescore), truth, k) >= TARGET_RECALL

    ceiling = 1
    while not is_enough(ceiling):
        if ceiling >= faiss.extract_index_ivf(index).nlist:
            return None
        ceiling *= 2
    probes = bisect_left(range(ceiling), True, lo=ceiling // 2 + 1, key=is_enough)
    return SearchPlan(factory, probes, rescore)


def recall_of(index: Any, plan: SearchPlan, truth: GroundTruth, k: int) -> float:
    _, rows = index.search(truth.queries, k + EVENTS_PER_USER, params=plan.parameters())
    return truth.recall(first_unseen(rows, truth.seen, k), k)


def search_time_s(index: Any, plan: SearchPlan, queries: Floats, k: int) -> float:
    """The time for one query on one thread, as the server searches: the best of three passes."""
    parameters = plan.parameters()

    def one_pass() -> None:
        for query in queries:
            index.search(query[None], k + EVENTS_PER_USER, params=parameters)

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    took_s = min(timeit.repeat(one_pass, timer=time.thread_time, number=1, repeat=3))
    faiss.omp_set_num_threads(threads)
    return took_s / len(queries)
