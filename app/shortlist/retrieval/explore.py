"""Exploration: a share of a page's slots goes to new and little-shown items."""

import math
import os
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from shortlist.retrieval.query import Query
from shortlist.retrieval.ranked import EXPLORED, PINNED, Ranked
from shortlist.retrieval.rerank import Reranker
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist.state.impressions import LiveImpressionCounts
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import Rows
from shortlist_models.ranker.thompson import choose

_SPARE_CANDIDATES = 24
"""How many more items compete than there are slots."""

_random = np.random.default_rng()
os.register_at_fork(  # Or a backend's forked workers would all make the same draws.
    after_in_child=lambda: setattr(_random.bit_generator, "state", np.random.PCG64().state)
)


class Explorer:
    """Places items by Thompson sampling. A page keeps its length, its pins and its caps."""

    def __init__(
        self, counts: LiveImpressionCounts | None, reranker: Reranker, sources: SourceRegistry
    ) -> None:
        self._counts, self._reranker, self._sources = counts, reranker, sources

    def explore(self, queries: Sequence[Query], pages: Sequence[Ranked]) -> list[Ranked]:
        """Other items move down to make room, and the last drop out."""
        return [*map(self._explore, queries, pages)]

    def _explore(self, query: Query, page: Ranked) -> Ranked:
        counts, share = self._counts, query.request.explore
        if not (counts and share and self._sources.allow_backfill(query.sources)):
            return page
        free = np.flatnonzero(page.origins != PINNED)
        wanted = share * len(free)
        if not (count := int(wanted + _random.random())):
            return page
        pool = _pool(counts.candidates, query, page.rows, math.ceil(wanted) + _SPARE_CANDIDATES)
        if query.request.cap:
            within_caps = self._reranker.within_caps
            fitting = within_caps(query, np.delete(page.rows, free[-count:]), pool)
            pool = fitting if len(fitting) >= count else within_caps(query, page.rows, pool)
        if not len(pool):
            return page
        chosen, probabilities = choose(*counts.counts(pool), count, wanted, _random)

        is_taken = np.zeros(len(free), np.bool_)
        is_taken[_random.permutation(len(free))[: len(chosen)]] = True
        order = np.arange(len(page.rows))
        order[free] = free[np.cumsum(~is_taken) - ~is_taken]
        taken = _random.permutation(free[is_taken])
        # Each takes the score of the item that it pushes down, so that scores stay in order.
        explored = page.placed(pool[chosen], page.scores[order[taken]], EXPLORED)
        order[taken] = len(page.rows) + np.arange(len(taken))
        propensities = dict(zip(explored.rows.tolist(), probabilities.tolist(), strict=True))
        return replace(page.followed_by(explored).take(order), propensities=propensities)


def _pool(candidates: RankedItems, query: Query, on_page: Rows, size: int) -> Rows:
    eligible = query.eligible.without(on_page)
    rows = candidates.leaders(eligible, size).rows
    return rows if len(rows) > size - _SPARE_CANDIDATES else candidates.first(eligible, size).rows
