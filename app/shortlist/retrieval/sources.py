"""Where candidates come from. Each source gives eligible rows, best first."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shortlist.retrieval.neighbours import DEEP, QUICK, Neighbourhood, sum_neighbours
from shortlist.retrieval.query import Query
from shortlist.schema import Source
from shortlist.state.orders import Order
from shortlist.state.view import View
from shortlist_index.arrays import NO_HITS, Hits
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.vectors.planner import Search

SHARE = 100
"""What each source brings to a blend at least, so that k = 10 gives the start of k = 100."""

_AGAIN_HALF_LIFE_PURCHASES = 100


def search_vectors(view: View, queries: Sequence[Query]) -> None:
    """Set `found` on the queries that search, with one call for the batch."""
    searching = [it for it in queries if it.vector is not None and "ann" in it.sources]
    searches = [
        Search(it.vector, _depth(it), it.eligible)  # type: ignore[arg-type]
        for it in searching
    ]
    for query, found in zip(searching, view.items.vectors.search(searches), strict=True):
        query.found = found


def ann(view: View, query: Query) -> Hits:
    return query.found.hits if query.found else NO_HITS


def related(view: View, query: Query) -> Hits:
    """The neighbours of the seeds and of the history, summed, the latest counting most."""
    # Beside a search, fixed weights make little of the longer past. A learned blend does.
    reach = QUICK if query.found and not view.release.about.blend else DEEP
    near = Neighbourhood(
        *sum_neighbours(*view.release.neighbours, query.history, query.seeds, *reach)
    )
    query.neighbourhood = near
    return query.eligible.best(Hits(near.rows, near.scores), _depth(query))


def popular(view: View, query: Query) -> Hits:
    return _listed(view.items.popular, query)


def trending(view: View, query: Query) -> Hits:
    hits = _listed(view.trends, query)
    if len(query.sources) > 1:  # A blend reads its scores from the trends themselves.
        return hits
    return Hits(hits.rows, hits.scores / np.float32(view.trends.user_weight))


def fresh(view: View, query: Query) -> Hits:
    return view.items.fresh(query.recipe.fresh).first(query.eligible, _depth(query))


def following(view: View, query: Query) -> Hits:
    """The newest items of those that the user follows."""
    attribute, follows = query.recipe.following, query.follows
    values: list[str] | list[int] = [*follows]
    if view.items.attributes.fields[attribute] not in ("text", "list"):
        values = [int(it) for it in follows if re.fullmatch(r"-?[0-9]{1,18}", it)]
    followed = view.items.filters.allowed({attribute: {"$in": values}})
    eligible = Eligible(followed & query.eligible.allowed, query.eligible.blocked_rows())
    return view.items.fresh(query.recipe.fresh).first(eligible, _depth(query), with_zeros=True)


def again(view: View, query: Query) -> Hits:
    """What was bought most often, with recent purchases counting more."""
    rows, places = np.unique(query.bought, return_inverse=True)
    recency = np.exp2(-np.arange(len(places))[::-1] / _AGAIN_HALF_LIFE_PURCHASES)
    scores = np.bincount(places, recency, len(rows)).astype(np.float32)
    return query.eligible.best(Hits(rows, scores), _depth(query))


def _listed(order: Order, query: Query) -> Hits:
    if not order.top_score():
        return NO_HITS
    if query.found:
        return order.leaders(query.eligible, SHARE)
    return order.first(query.eligible, _depth(query))


def _depth(query: Query) -> int:
    return query.depth if len(query.sources) == 1 else max(query.depth, SHARE)


SOURCES: Mapping[Source, Callable[[View, Query], Hits]] = {
    "ann": ann,
    "related": related,
    "popular": popular,
    "trending": trending,
    "fresh": fresh,
    "following": following,
    "again": again,
}
