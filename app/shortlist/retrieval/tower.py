"""One query vector for each request that searches, from one tower call for the batch."""

import logging
from collections.abc import Sequence

from shortlist.retrieval.query import Query
from shortlist.state.view import View
from shortlist_index.arrays import is_usable, unit_length
from shortlist_models.runtime.session import ModelError

logger = logging.getLogger(__name__)


def embed(view: View, queries: Sequence[Query]) -> None:
    """Set each query's `vector`, or else flag why it has none."""
    for_tower = []
    for query in queries:
        if query.vector is not None:
            continue
        if view.release.tower.knows(query):
            if "ann" in query.sources:
                for_tower.append(query)
        elif len(query.seeds):
            query.vector = view.items.vectors.take(query.seeds).mean(axis=0)
            if not query.vector.any():  # The seeds are still waiting for their vectors.
                query.vector = None
        else:
            query.flags.append("cold_start")
    if for_tower:
        _run_tower(view, for_tower)
    if view.release.about.metric == "cosine":
        for query in queries:
            if query.vector is not None:
                query.vector = unit_length(query.vector)


def _run_tower(view: View, queries: Sequence[Query]) -> None:
    try:
        vectors = view.release.tower.embed(queries, view)
    except ModelError as error:
        if len(queries) == 1:
            logger.debug("%s", error)  # No louder, as it may quote the request.
            queries[0].flag("degraded")
        else:
            for query in queries:  # One bad request fails alone.
                _run_tower(view, [query])
        return
    for query, vector, usable in zip(queries, vectors, is_usable(vectors).tolist(), strict=True):
        if usable:
            query.vector = vector
        else:
            query.flag("degraded")
