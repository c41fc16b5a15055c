"""Retrieval: one function of a View and a batch of queries, behind every interface."""

from collections.abc import Sequence
from time import perf_counter

from shortlist.retrieval.blend import Ranked, blend
from shortlist.retrieval.exploration import explore
from shortlist.retrieval.fill import fill
from shortlist.retrieval.query import Query
from shortlist.retrieval.ranker import rank
from shortlist.retrieval.rules import apply_rules
from shortlist.retrieval.sources import SOURCES, search_vectors
from shortlist.retrieval.tower import embed
from shortlist.state.view import View
from shortlist_index.arrays import Hits

STAGES = ("journal", "decode", "tower", "search", "sources", "blend", "ranker", "rules", "encode")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = perf_counter()

    def lap(self, stage: str) -> None:
        """A stage that runs again in one batch adds to its time."""
        started, self._last = self._last, perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + self._last - started


def retrieve(view: View, queries: Sequence[Query], stopwatch: Stopwatch) -> list[Ranked]:
    proposals = propose(view, queries, stopwatch)
    answers = [
        fill(view, query, blend(view, query, proposed))
        for query, proposed in zip(queries, proposals, strict=True)
    ]
    stopwatch.lap("blend")
    for at, query in enumerate(queries):
        if query.recipe.has_later_stages:
            answers[at] = _finish(view, query, answers[at], stopwatch)
            stopwatch.lap("rules")
    return answers


def _finish(view: View, query: Query, ranked: Ranked, stopwatch: Stopwatch) -> Ranked:
    """From `depth` candidates to a page: the ranker, the rules, exploration, and the cut to k."""
    if query.is_ranked:
        ranked = rank(view, query, ranked)
        stopwatch.lap("ranker")
    ranked = apply_rules(view, query, ranked, lambda deeper: _candidates(view, deeper))
    page = ranked.at(slice(query.recipe.k))
    return explore(view, query, page) if query.recipe.explore else page


def _candidates(view: View, query: Query) -> Ranked:
    (proposed,) = propose(view, [query], Stopwatch())
    return fill(view, query, blend(view, query, proposed))


def propose(view: View, queries: Sequence[Query], stopwatch: Stopwatch) -> list[list[Hits]]:
    """What each query's sources offer, in the order of its `sources`."""
    embed(view, queries)
    stopwatch.lap("tower")
    search_vectors(view, queries)
    stopwatch.lap("search")
    proposals = [[SOURCES[name](view, query) for name in query.sources] for query in queries]
    stopwatch.lap("sources")
    return proposals
