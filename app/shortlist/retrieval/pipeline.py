"""The retrieval cascade, which is behind HTTP, the Engine, fitting and evaluation alike.

    decode -> user tower -> sources -> blend -> backfill -> rank -> re-rank -> encode

Each stage takes a whole batch and returns new values. None changes what it was given.
`Pipeline.retrieve` runs from the user tower to re-rank, which is the page rules and then
exploration. Its caller runs `decoder` and `encoder`, since either may refuse a single request.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from shortlist.retrieval.blend import Blender, backfill
from shortlist.retrieval.decode import Decoder
from shortlist.retrieval.encode import Encoder
from shortlist.retrieval.explore import Explorer
from shortlist.retrieval.features import ItemTables
from shortlist.retrieval.query import Proposals, Query
from shortlist.retrieval.rank import RankStage
from shortlist.retrieval.ranked import Ranked
from shortlist.retrieval.rerank import Reranker
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist.retrieval.tower import TowerStage
from shortlist.state.view import View

STAGES = ("journal", "decode", "tower", "search", "sources", "blend", "ranker", "rules", "encode")
"""As `explain` and the metrics name them. The source `ann` is timed apart, as "search"."""


class Stopwatch:
    """The seconds that each stage took for one batch."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = perf_counter()

    def lap(self, stage: str) -> None:
        """A stage that runs again in one batch adds to its time."""
        started, self._last = self._last, perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + self._last - started


class Retrieval(NamedTuple):
    """What the cascade made of one query."""

    query: Query
    """With its vector, if the tower gave one."""
    proposals: Proposals
    ranked: Ranked


class Pipeline:
    """The stages for one View, and one thread. Each is given only the parts that it reads."""

    def __init__(self, view: View, is_fitting: bool = False) -> None:
        """While blends are being fitted, the sources work as they will once there are some."""
        release, items = view.release, view.items
        blends = release.metadata.blends
        tables = ItemTables(
            items.vectors,
            items.popular,
            view.trends,
            release.contents,
            release.content_index,
            release.repeat_rates,
            items.text,
        )
        self.view = view
        self.sources = SourceRegistry(view, is_fitting or bool(blends))
        self.decoder = Decoder(
            view.config, items, view.users, self.sources, view.tower, view.ranker
        )
        self.tower = TowerStage(view.tower, view, self.sources, release.metadata.metric)
        self.blender = Blender(blends, self.sources, tables)
        self.ranker = RankStage(view.ranker, view, tables, view.users, release.impressions)
        self._reranker = Reranker(items)
        self._explorer = Explorer(view.impressions, self._reranker, self.sources)
        self.encoder = Encoder(items, self.sources)

    def retrieve(
        self, queries: Sequence[Query], stopwatch: Stopwatch | None = None
    ) -> list[Retrieval]:
        """From decoded queries to their pages."""
        stopwatch = stopwatch or Stopwatch()
        queries = self.tower.embed(queries)
        stopwatch.lap("tower")
        return self.retrieve_embedded(queries, stopwatch)

    def retrieve_embedded(self, queries: Sequence[Query], stopwatch: Stopwatch) -> list[Retrieval]:
        """The stages after the user tower."""
        proposals = self.sources.propose(queries, stopwatch.lap)  # It times its own stages.
        ranked = self._blend_and_backfill(queries, proposals)
        stopwatch.lap("blend")
        if any(query.request.has_later_stages for query in queries):
            ranked = self.ranker.rank(queries, proposals, ranked)
            stopwatch.lap("ranker")
            ranked = self._apply_rules(queries, ranked)
            ranked = self._explorer.explore(queries, ranked)
            stopwatch.lap("rules")
        return [*map(Retrieval, queries, proposals, ranked)]

    def _blend_and_backfill(
        self, queries: Sequence[Query], proposals: Sequence[Proposals]
    ) -> list[Ranked]:
        ranked = self.blender.blend(queries, proposals)
        return backfill(queries, ranked, self.sources, self.view.items.popular)

    def _apply_rules(self, queries: Sequence[Query], ranked: Sequence[Ranked]) -> list[Ranked]:
        """While caps leave a page short, the sources are asked again for items that still fit."""
        pages = self._reranker.start(queries, ranked)
        while short := {
            index: page.next_query for index, page in enumerate(pages) if page.next_query
        }:
            asked = [*short.values()]
            found = self._blend_and_backfill(asked, self.sources.propose(asked))
            for index, more in zip(short, found, strict=True):
                pages[index] = self._reranker.extend(pages[index], more)
        return self._reranker.finish(pages)
