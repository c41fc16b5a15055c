"""Shortlist's side of the search benchmark: the index builder, filter compiler and planner."""

import shutil
import time
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks.harness.output import say
from benchmarks.harness.recall import TARGET_RECALL
from benchmarks.harness.workload import cached_folder
from benchmarks.search.datasets import TUNING_QUERIES, Case, SearchSet
from benchmarks.search.peers import Searcher
from shortlist_index.arrays import Floats, Rows
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.catalogue.filters import parse_filter
from shortlist_index.catalogue.matcher import Matcher
from shortlist_index.search.builder import INDEX_SETTINGS, VECTORS, IndexBuilder
from shortlist_index.search.params import IndexSettings
from shortlist_index.search.planner import Planner, Search
from shortlist_index.store.files import load_array, load_json

FIRST_USES = 21


class Ours:
    """Shortlist's index and planner, built on one data set."""

    def __init__(self, data: SearchSet, kind: Literal["auto", "exact"], reuse: bool) -> None:
        def build(folder: Path) -> None:
            say(f"Building Shortlist's index, {kind}")
            builder = IndexBuilder(folder, kind, TARGET_RECALL)
            order = builder.write_vectors(data.vectors, normalise=False)
            builder.write_index(data.queries[:TUNING_QUERIES])
            np.save(folder / "order.npy", order)
            Catalogue.save(folder / "items", data.items.take(order))

        folder = data.folder / f"shortlist-{kind}"
        if folder.exists() and not reuse:
            shutil.rmtree(folder)
        cached_folder(folder, build)
        self.settings = load_json(folder / INDEX_SETTINGS, IndexSettings)
        self.order: Rows = np.load(folder / "order.npy")
        """Where each of our rows is in the set."""
        self._catalogue = Catalogue(folder / "items")
        self._planner = Planner(folder, load_array(folder / VECTORS), self.settings)

    def searcher(self, case: Case) -> Searcher:
        """A search function with an empty filter cache. Each call looks up its filter."""
        matcher, k = Matcher(self._catalogue), case.k
        clause = parse_filter(case.filter, self._catalogue.fields)

        def search(query: Floats) -> Rows:
            eligible = Eligible(matcher.match(clause, now=0).bitmap)
            return self._planner.search([Search(query, k, eligible)])[0].hits.rows

        return search

    def first_use_microseconds(self, case: Case) -> float:
        """Parsing the filter, matching every row, and one search."""
        times = []
        for query in case.test.queries[:FIRST_USES]:
            started = time.perf_counter()
            self.searcher(case)(query)
            times.append(time.perf_counter() - started)
        return 1e6 * float(np.median(times))
