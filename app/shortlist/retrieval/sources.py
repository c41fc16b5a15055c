"""Where candidates come from. Each source gives eligible rows, best first."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shortlist.retrieval.merge import sum_neighbours
from shortlist.retrieval.query import Query
from shortlist.schema import Source
from shortlist.state.view import View
from shortlist_index.arrays import NO_HITS, Floats, Hits
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.vectors.planner import Search
from shortlist_index.vectors.selection import best

SHARE = 100
"""What each source brings to a blend at least, so that k = 10 gives the start of k = 100."""

_RECENT_ITEMS = 5
_NEIGHBOURS_EACH = 20


def search_vectors(view: View, queries: Sequence[Query]) -> None:
    """Set `found` on the queries that search, with one call for the batch."""
    searching = [it for it in queries if it.vector is not None and "ann" in it.sources]
    searches = [
        Search(it.vector, _depth(it), it.eligible)  # type: ignore[arg-type]
        for it in searching
    ]
    for query, found in zip(searching, view.items.searcher.search(searches), strict=True):
        query.found = found


def ann(view: View, query: Query) -> Hits:
    return query.found.hits if query.found else NO_HITS


def related(view: View, query: Query) -> Hits:
    """The neighbours of the seeds and of the latest items, summed, the latest counting most."""
    leads = not query.found or query.eligible.count < query.eligible.allowed.size // 2
    recent = query.history[-(max(query.request.k, SHARE) if leads else _RECENT_ITEMS) :]
    each = SHARE if leads else _NEIGHBOURS_EACH
    summed = Hits(*sum_neighbours(*view.release.neighbours, recent, query.seeds, each))
    return best(query.eligible.first(summed, len(summed.rows)), _depth(query))


def popular(view: View, query: Query) -> Hits:
    count = SHARE if query.found else _depth(query)
    hits = first_eligible(
        view.release.by_popularity, view.release.popularity, query.eligible, count
    )
    if len(hits.rows) and hits.scores[-1] == 0:
        liked = np.count_nonzero(hits.scores)
        return Hits(hits.rows[:liked], hits.scores[:liked])
    return hits


def first_eligible(ordered: Hits, scores: Floats, eligible: Eligible, count: int) -> Hits:
    """The start of a list of every row, whose `scores` by row are given too."""
    allowed = eligible.allowed
    if 4 * allowed.count**2 >= count * allowed.size:
        return eligible.first(ordered, count)
    # So few are allowed that ranking them is quicker than walking the list to find them.
    rows = allowed.rows()
    return eligible.first(best(Hits(rows, scores[rows]), count + eligible.blocked_count), count)


def _depth(query: Query) -> int:
    return query.request.k if len(query.sources) == 1 else max(query.request.k, SHARE)


SOURCES: Mapping[Source, Callable[[View, Query], Hits]] = {
    "ann": ann,
    "related": related,
    "popular": popular,
}
