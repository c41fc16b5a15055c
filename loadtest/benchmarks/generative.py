"""The time that the source `generative` takes as the catalogue grows, and what its beam misses."""

import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.releases import import_release
from benchmarks.harness.workload import USER_PREFIX, cached
from shortlist.api.schema import Request
from shortlist.config import CONFIG_FILE, read_config
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources.generative import Generative
from shortlist.state.view import View
from shortlist_index.search.partition import chunks
from shortlist_index.store.releases import ReleaseStore

NAME, K = "generative", 100
SIZES = 100_000, 1_000_000
FILTERS: dict[str, dict[str, Any] | None] = {
    "none": None,
    "half of the items, by price": {"price": {"$lte": 33}},
    "1%, by price": {"price": {"$lte": 5.2}},
    "one topic of 200": {"category": "topic-7"},
}
ROUNDS, USERS_A_ROUND, USERS_FOR_RECALL = 10, 100, 20


class Subject:
    """An imported release with the source, and the queries of its users."""

    def __init__(self, home: Path, data: Path, items: int, seed: int) -> None:
        say(f"Importing {items:,} items")
        home.mkdir()
        (home / CONFIG_FILE).write_text(f"[sources.{NAME}]")
        import_release(home, cached(data, items, seed))
        self._view = View(Release.open(ReleaseStore(home).live_folder()), read_config(home))
        self._pipeline = Pipeline(self._view)
        self._source = self._pipeline.sources.by_name[NAME]

    def queries(self, users: range, filter: dict[str, Any] | None) -> list[Query]:
        requests = (
            Request(user=f"{USER_PREFIX}{user}", k=K, filter=filter, sources=[NAME])
            for user in users
        )
        return [*map(self._pipeline.decoder.decode, requests)]

    def microseconds(self, users: range, filter: dict[str, Any] | None) -> float:
        """The mean for one query at a time, with the checks that the pipeline puts around it."""
        queries, started = self.queries(users, filter), perf_counter()
        proposals = [self._source.propose([query])[0] for query in queries]
        took = perf_counter() - started
        assert all(len(proposal.rows) == K for proposal in proposals)
        return 1e6 * took / len(users)

    def recall(self, filter: dict[str, Any] | None) -> float:
        """The share of the model's best K, of all eligible items, that the search finds."""
        model, shares = Generative(), []
        model.item_vectors = self._view.items.vectors
        model.load(self._view.release.folder / "sources" / NAME, self._view.items.ids)
        for query in self.queries(range(USERS_FOR_RECALL), filter):
            rows, pools = query.eligible.allowed.rows(), model.pools_of(query)
            scores = np.concatenate([model.scores(pools, some) for some in chunks(rows)])
            best = query.best(scores, rows).rows
            shares.append(np.isin(best, self._source.propose([query])[0].rows).mean())
        return float(np.mean(shares))


def main(
    data: Annotated[Path, typer.Option(help="Keeps the workloads.")] = Path("bench-data"),
    seed: Annotated[int, typer.Option(min=0, help="Picks the workloads.")] = 0,
) -> None:
    table = []
    with TemporaryDirectory() as scratch:
        subjects = [Subject(Path(scratch, str(items)), data, items, seed) for items in SIZES]
        for title, filter in FILTERS.items():
            starts = range(0, (ROUNDS + 1) * USERS_A_ROUND, USERS_A_ROUND)
            rounds = [
                [own.microseconds(range(start, start + USERS_A_ROUND), filter) for own in subjects]
                for start in starts
            ]
            small, large = map(statistics.median, zip(*rounds[1:], strict=True))  # One warms up.
            recalls = " / ".join(f"{subject.recall(filter):.2f}" for subject in subjects)
            table.append([title, f"{small:,.0f}", f"{large:,.0f}", f"{large / small:.1f}", recalls])
    print_table(["Filter", *(f"{items:,} items, µs" for items in SIZES), "Ratio", "Recall"], table)


if __name__ == "__main__":
    run_benchmark(main)
