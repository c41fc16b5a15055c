"""The vectors that the search benchmark runs on, their filters, and the true answers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import faiss
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from benchmarks.harness.workload import Workload, cached_folder
from shortlist_index.arrays import Floats, Mask, Matrix, Rows, unit_length
from shortlist_index.errors import InputError
from shortlist_index.kernels.dot import take_rows
from shortlist_index.search.partition import sample_rows
from shortlist_index.store.files import load_array, load_json
from shortlist_models.onnx.feeds import TOWER_FILE, TowerSettings, UserState, damped
from shortlist_models.onnx.user_tower import OnnxTower

KS = (100, 1_000)
TUNING_QUERIES, TEST_QUERIES = 1_000, 500
QUERIES = TUNING_QUERIES + TEST_QUERIES
CATEGORIES = 200
UNFILTERED = "none"
WIDE_AND_FAR = {"far tenth": CATEGORIES // 10, "far half": CATEGORIES // 2}
"""Filters that remove most queries' neighbourhoods, yet leave too many rows to scan."""


class ReleaseMetadata(msgspec.Struct):
    """The part of a release's about.json that this benchmark reads."""

    tower: TowerSettings


class Sample(NamedTuple):
    """Queries, and the score of each one's true k-th result."""

    queries: Matrix
    thresholds: Floats
    length: int
    """Of a right answer: min(k, eligible)."""

    def recalls(self, vectors: Matrix, answers: Iterable[Rows]) -> Iterator[float]:
        """The recall of each answer. A result that ties with the true k-th counts as a hit."""
        for rows, query, threshold in zip(answers, self.queries, self.thresholds, strict=False):
            hits = vectors[rows[rows >= 0]] @ query >= threshold
            yield float(np.count_nonzero(hits)) / self.length

    def recall(self, vectors: Matrix, answers: Iterable[Rows]) -> float:
        return fmean(self.recalls(vectors, answers))


class Case(NamedTuple):
    """One filter at one k. Every side is tuned on `tuning` and measured on `test`."""

    name: str
    k: int
    filter: Mapping[str, Any]
    mask: Mask
    tuning: Sample
    test: Sample


@dataclass(frozen=True)
class SearchSet:
    """A data set for the search benchmark: vectors, queries, and attributes to filter on."""

    name: str
    folder: Path
    """Keeps every side's indexes."""
    vectors: Matrix
    queries: Matrix
    items: pa.Table
    """`price` has nothing to do with an item's vector, and `category` is a cluster of vectors."""

    def cases(self) -> list[Case]:
        filters = self._filters()
        truth = cached_folder(self.folder / "truth", partial(self._write_truth, filters=filters))
        cases = []
        for number, (name, (filter, mask)) in enumerate(filters.items()):
            scores = np.load(truth / f"{number}.npy")
            for k in KS:
                count = min(k, int(mask.sum()))
                thresholds = scores[:, count - 1] - 1e-5 * np.abs(scores[:, 0])
                tuning, test = (
                    Sample(self.queries[part], thresholds[part], count)
                    for part in (slice(TUNING_QUERIES), slice(TUNING_QUERIES, QUERIES))
                )
                cases.append(Case(name, k, filter, mask, tuning, test))
        return cases

    def _filters(self) -> dict[str, tuple[Mapping[str, Any], Mask]]:
        """Each filter with its mask, which NumPy computes independently of the code under test."""
        prices = self.items["price"].to_numpy()
        categories = self.items["category"].combine_chunks().dictionary_encode()
        codes, names = categories.indices.to_numpy(), categories.dictionary.to_pylist()
        filters: dict[str, tuple[Mapping[str, Any], Mask]] = {
            UNFILTERED: ({}, np.ones(len(prices), np.bool_))
        }
        for share in (0.9, 0.3, 0.05, 0.01, 0.001):
            limit = float(np.quantile(prices, share))
            filters[f"{100 * share:g}%"] = {"price": {"$lte": limit}}, prices <= limit
        similarity = np.bincount(codes, self.vectors @ self.queries.mean(axis=0))
        far_first = np.argsort(similarity / np.bincount(codes))
        for name, count in ({"far category": 1} | WIDE_AND_FAR).items():
            kept = far_first[:count]
            kept_names = [names[code] for code in kept]
            filters[name] = {"category": {"$in": kept_names}}, np.isin(codes, kept)
        return filters

    def _write_truth(self, folder: Path, filters: Mapping[str, tuple[Any, Mask]]) -> None:
        for number, (_, mask) in enumerate(filters.values()):
            eligible = self.vectors[mask]
            scores, _ = faiss.knn(self.queries, eligible, max(KS), faiss.METRIC_INNER_PRODUCT)
            np.save(folder / f"{number}.npy", scores)


def of_workload(workload: Workload) -> SearchSet:
    vectors, queries = load_array(workload.vectors), np.load(workload.queries)[:QUERIES]
    items = pq.read_table(workload.items)
    return SearchSet("Workload", workload.folder / "search", vectors, queries, items)


def of_vectors(path: Path, data: Path, count: int | None = None) -> SearchSet:
    """The first `count` vectors, by cosine. The queries are rows that are taken out of the set."""
    vectors = unit_length(np.load(path)[: count and count + QUERIES].astype(np.float32))
    if len(vectors) < 10 * QUERIES:
        raise InputError(f"{path} has {len(vectors):,} rows, and needs {10 * QUERIES:,} or more.")
    held_out = np.random.default_rng(0).choice(len(vectors), QUERIES, replace=False)
    return _with_attributes(path.stem, data, np.delete(vectors, held_out, 0), vectors[held_out])


def of_release(release: Path, data: Path) -> SearchSet:
    """The item vectors of a release from `train`, with its users' tower outputs as queries."""
    vectors, lines = (load_array(release / f"{name}.npy") for name in ("vectors", "item_lines"))
    offsets, events, weights, times = (
        load_array(release / f"histories.{name}.npy")
        for name in ("offsets", "item", "weight", "time")
    )
    users = np.random.default_rng(0).permutation(np.flatnonzero(np.diff(offsets)))[:QUERIES]
    if len(users) < QUERIES:
        raise InputError(f"{release} has {len(users):,} users with events, and needs {QUERIES:,}.")
    spans = (slice(offsets[user], offsets[user + 1]) for user in users)
    states = [
        UserState(events[span], weights=damped(weights[span]), times=times[span]) for span in spans
    ]
    tables: Any = SimpleNamespace(item_vectors=partial(take_rows, vectors), item_lines=lines.take)
    tower = OnnxTower(
        release / TOWER_FILE, load_json(release / "about.json", ReleaseMetadata).tower
    )
    return _with_attributes(f"Release {release.name}", data, vectors, tower.embed(states, tables))


def _with_attributes(name: str, data: Path, vectors: Matrix, queries: Matrix) -> SearchSet:
    def write_items(folder: Path) -> None:
        clusters = faiss.Kmeans(vectors.shape[1], CATEGORIES, niter=10, min_points_per_centroid=1)
        clusters.train(vectors[sample_rows(len(vectors), 100 * CATEGORIES)])
        columns = {
            "id": np.arange(len(vectors)).astype(str),
            "category": clusters.assign(vectors)[1].astype(str),
            "price": np.random.default_rng(0).lognormal(3.5, 0.8, len(vectors)),
        }
        pq.write_table(pa.table(columns), folder / "items.parquet")

    folder = cached_folder(data / f"search-{xxhash.xxh32_hexdigest(vectors.data)}", write_items)
    return SearchSet(name, folder, vectors, queries, pq.read_table(folder / "items.parquet"))
